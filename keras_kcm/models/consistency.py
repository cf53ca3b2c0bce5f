"""The consistency objective of Jeong and Shin (NeurIPS 2020), which trains for a certificate.

With `p_i` the probabilities of draw i and `p` their mean, an example costs

    mean_i loss(y, draw i) + weight * mean_i KL(p || p_i) + entropy(p) / 2.

The gradient flows through `p` too.
"""

import math

import keras
import tensorflow as tf

from keras_kcm._core import arguments
from keras_kcm._core.keras_internals import LossInterceptor, get_logits, with_logits, with_mask
from keras_kcm._core.types import Tensors
from keras_kcm.layers import KernelConvoluted

_ENTROPY_WEIGHT = 0.5
_LEAST_LOGIT = -1e9  # One that is masked with the least float would make the penalty NaN.
_NOT_A_CLASSIFIER = "`consistency` is for a model that gives each example one class, but"


def consistency_weight(value: float | None, layer: KernelConvoluted) -> float | None:
    """None for no consistency. Raises unless the layer has draws to compare."""
    if value is None or not arguments.number("consistency", value, "10 to 20 is usual."):
        return None
    if not any(keras.tree.flatten(layer.noise)):
        raise ValueError("`consistency` compares noisy copies of an example. Give a `noise`.")
    if layer.num_samples < 2:
        raise ValueError("`consistency` compares draws, so it needs `num_samples=2` or more.")
    if (layer.gradient_samples or layer.num_samples) < layer.num_samples:
        raise ValueError("`consistency` needs every draw's gradient. Leave `gradient_samples` out.")
    return float(value)


def only_output(outputs: Tensors, rank: int) -> tf.Tensor:
    """Raises unless there is one output, with a last axis of classes as its `rank`-th."""
    flat = keras.tree.flatten(outputs)
    if len(flat) != 1 or len(flat[0].shape) != rank:
        shapes = [tuple(y.shape[rank - 1 :]) for y in flat]
        raise ValueError(f"{_NOT_A_CLASSIFIER} its outputs have the shapes {shapes}. Leave it out.")
    return flat[0]


def consistency_objective(
    draws: tf.Tensor, weight: float, inner: LossInterceptor | None
) -> LossInterceptor:
    """What replaces the compiled loss. `inner` is the loss of one draw, if not that loss itself."""
    each, logits = tf.unstack(draws), get_logits(draws)
    if logits is not None:
        each = list(map(with_logits, each, tf.unstack(logits)))

    def value(loss: keras.Loss, y: Tensors, _: Tensors, weights: tf.Tensor | None) -> tf.Tensor:
        penalty = _Penalty(weight, loss)(y, _log_probabilities(draws, loss), weights)
        losses = [inner(loss, y, one, weights) if inner else loss(y, one, weights) for one in each]
        return tf.add_n(losses) / len(each) + penalty

    return value


def _log_probabilities(draws: tf.Tensor, loss: keras.Loss) -> tf.Tensor:
    """With shape `(rows, draws, classes)`. The loss says what the outputs are."""
    function = getattr(loss, "fn", None)
    name = getattr(function, "__name__", "")
    logits, width = get_logits(draws), draws.shape[-1]
    is_single = "crossentropy" in name and name.startswith("binary") == (width == 1)
    if not is_single or function is not getattr(keras.losses, name, None):
        raise ValueError(
            f"{_NOT_A_CLASSIFIER} its {width} output(s) have the loss '{loss.name}'. Use one of "
            "Keras's categorical cross-entropies, or the binary one for a single output."
        )
    scores = tf.cast(draws if logits is None else logits, loss.dtype)
    if logits is None and not loss.get_config().get("from_logits"):
        scores = tf.clip_by_value(scores, keras.config.epsilon(), 1 - keras.config.epsilon())
        scores = tf.math.log(scores / (1 - scores) if width == 1 else scores)
    if width == 1:
        scores = tf.concat([tf.zeros_like(scores), scores], -1)
    return tf.transpose(tf.nn.log_softmax(tf.maximum(scores, _LEAST_LOGIT)), [1, 0, 2])


class _Penalty(keras.Loss):
    """As a loss, so that examples and replicas are weighed exactly as in the user's."""

    def __init__(self, weight: float, like: keras.Loss) -> None:
        super().__init__(name="consistency", reduction=like.reduction, dtype=like.dtype)
        self._weight, self._ignored = weight, like.get_config().get("ignore_class")

    def call(self, y: Tensors, logs: tf.Tensor) -> tf.Tensor:
        log_mean = tf.reduce_logsumexp(logs, 1) - math.log(logs.shape[1])
        terms = self._weight * (log_mean - tf.reduce_mean(logs, 1)) - _ENTROPY_WEIGHT * log_mean
        values = tf.reduce_sum(tf.exp(log_mean) * terms, -1)
        return with_mask(
            values, None if self._ignored is None else tf.reshape(y, [-1]) != self._ignored
        )
