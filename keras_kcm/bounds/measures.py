"""How steep and how curved a model is on given data."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_kcm._adapters.predictor import Predictor
from keras_kcm._core import arguments
from keras_kcm._core.graphs import compiled
from keras_kcm._core.progress import progress
from keras_kcm.bounds.estimate import Estimate, mean_of


class Smoothness(NamedTuple):
    """Means over the examples; smaller is smoother. Both are in the units of the output.

    Attributes:
        gradient_norm: The Frobenius norm of the Jacobian, for each unit of the input.
        nonlinearity: `|f((1 - t) a + t b) - (1 - t) f(a) - t f(b)|`, for an example `a`, another
            one `b` and `t` uniform on [0, 1]. It is zero for an affine model.
    """

    gradient_norm: Estimate
    nonlinearity: Estimate


def smoothness(
    model: Any,
    x: Any,
    *,
    batch_size: int = 128,
    output: str | int | None = None,
    seed: int | None = 0,
    verbose: bool = True,
) -> Smoothness:
    """Measures the two things that KCM and Mixup set out to reduce.

    KCM averages away steep local changes, and Mixup asks for linearity between examples. Both
    figures grow with the scale of the output, so compare logits with logits. The Jacobian is
    exact, at one pass for each output column. A random model's own noise counts as nonlinearity.

    Args:
        model: A Keras model, a loaded SavedModel or a function of tensors. It is left unchanged.
        x: At least two examples, shape `(n, ...)`.
        batch_size: Examples evaluated at a time.
        output: The key or index of the output to measure, if there are several.
        seed: Fixes the pairs and their `t`, so that models are compared on the same ones.
        verbose: Show a progress bar once it has run for a few seconds.
    """
    arguments.counts(batch_size=batch_size)
    predictor, rng = Predictor(model, x, output), np.random.default_rng(seed)
    rows: Any = predictor.examples.rows
    if len(rows) < 2:
        raise ValueError("Linearity is measured between examples. Pass at least two.")
    order = rng.permutation(len(rows))
    partners = np.roll(order, 1)[np.argsort(order)]
    shares = rng.random((len(rows), 1))

    def squared_gradient(batch: tf.Tensor, column: tf.Tensor) -> tf.Tensor:
        parts = predictor.examples.split(batch)
        outputs = predictor.outputs(parts)
        chosen = tf.one_hot(column, tf.shape(outputs)[1], dtype=outputs.dtype)
        return tf.reduce_sum(tf.square(predictor.gradient(outputs * chosen, parts)[0]), axis=1)

    norms: list[Any] = []
    gaps: list[Any] = []
    with predictor.running(rng), progress(len(rows), "Smoothness", " examples", verbose) as bar:
        squared = compiled(squared_gradient, predictor.spec, tf.TensorSpec((), tf.int32))
        for start in range(0, len(rows), batch_size):
            batch = slice(start, start + batch_size)
            a, b, t = rows[batch], rows[partners[batch]], shares[batch]
            at_a, at_b, between = (
                predictor(points).numpy().astype(np.float64) for points in (a, b, a + t * (b - a))
            )
            gaps.append(np.linalg.norm(between - (1 - t) * at_a - t * at_b, axis=1))
            points, columns = predictor.tensor(a), range(at_a.shape[1])
            norms.append(np.sqrt(sum(squared(points, tf.constant(j)).numpy() for j in columns)))
            bar.update(len(a))
    return Smoothness(mean_of(np.concatenate(norms)), mean_of(np.concatenate(gaps)))
