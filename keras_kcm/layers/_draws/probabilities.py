"""Softmax and sigmoid outputs in log space, where a confident one keeps its gradient.

For both, `log p = z - s`, with `z` the logits and `s` the log-normaliser: `logsumexp(z)` over the
class axes, or `softplus(z)`. The logits of the mean of several draws are then

    log mean(p) - log mean(exp(-s)),

which is `z` itself when the draws agree.
"""

from typing import TypeAlias

import tensorflow as tf

from keras_kcm._core.keras_internals import get_logits, get_mask, with_logits, with_mask

# The axes of a softmax, counted from the end. A sigmoid has none.
ClassAxes: TypeAlias = tuple[int, ...]
LOG_OF_ZERO = -1e30  # Minus infinity would make differences NaN.


def log_terms(logits: tf.Tensor, axes: ClassAxes) -> list[tf.Tensor]:
    """`log p` and `-s`, the two quantities whose exponentials are averaged."""
    if axes:
        terms = [logits - (normaliser := log_sum(logits, axes)), -normaliser]
    else:
        terms = [-tf.nn.softplus(-logits), -tf.nn.softplus(logits)]
    return [tf.maximum(term, LOG_OF_ZERO) for term in terms]


def log_sum(x: tf.Tensor, axes: ClassAxes) -> tf.Tensor:
    """`logsumexp` with the axes kept, from operations that LiteRT and ONNX have."""
    largest = tf.stop_gradient(tf.reduce_max(x, axes, keepdims=True))
    return largest + tf.math.log(tf.reduce_sum(tf.exp(x - largest), axes, keepdims=True))


def averaged(mean: tf.Tensor, logits: tf.Tensor, axes: ClassAxes) -> tf.Tensor:
    """Marks a mean of probabilities with its logits, for losses and for an outer average."""
    mean.class_axes = axes
    return with_logits(mean, logits)


def chosen(where: tf.Tensor, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """`tf.where` for two outputs, with their logits and the first one's mask."""
    result = with_mask(tf.where(where, first, tf.cast(second, first.dtype)), get_mask(first))
    if (logits := get_logits(first)) is None or (other := get_logits(second)) is None:
        return result
    return averaged(result, tf.where(where, logits, other), getattr(first, "class_axes", (-1,)))


def class_axes(output: tf.Tensor) -> ClassAxes:
    """For an output with logits, of a layer that could not be traced on its own."""
    if hasattr(output, "class_axes"):
        return output.class_axes
    if tf.is_symbolic_tensor(output):
        return () if output.op.type == "Sigmoid" else (-1,)
    return best_fit(get_logits(output), output)


def best_fit(logits: tf.Tensor, probabilities: tf.Tensor) -> ClassAxes:
    logits, probabilities = (tf.cast(x, tf.float32) for x in (logits, probabilities))
    every = tuple(range(-1, -len(logits.shape) - 1, -1))

    def error(axes: ClassAxes) -> float:
        fitted = tf.exp(log_terms(logits, axes)[0])
        return float(tf.reduce_sum(tf.abs(fitted - probabilities)))

    return min([*((axis,) for axis in every), (), every], key=error)
