"""A Monte Carlo estimate of empirical Rademacher complexity."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._adapters.examples import Examples
from keras_kcm._core import arguments
from keras_kcm._core.graphs import compiled
from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.progress import progress
from keras_kcm.bounds.estimate import Estimate, mean_of
from keras_kcm.layers.reusable import Reusable


def rademacher_complexity(
    model: keras.Layer,
    x: Any,
    *,
    num_trials: int = 32,
    steps: int = 100,
    batch_size: int = 1024,
    seed: int | None = None,
    verbose: bool = True,
) -> Estimate:
    """Estimates `E sup_f mean(sign_i * f(x_i))` over random signs, for networks like `model`.

    Each trainable weight ranges over what its Keras `constraint` allows. One without a constraint
    ranges over the ball of its present spectral norm, as in the paper's class; a vector counts as
    one row, and a convolution's kernel as a matrix with a column for each filter.

    The supremum is sought by projected gradient ascent from the present weights. That finds it
    for a linear model; for a deep one, the result estimates a lower bound. The model runs in
    inference mode and is left unchanged.

    Args:
        model: A built Keras model with one real output, smoothed or not.
        x: The sample, shape `(n, ...)`.
        num_trials: Draws of the signs.
        steps: Ascent steps for each draw, each of them one pass over `x`.
        batch_size: Examples evaluated at a time.
        seed: Fixes the signs, so that two models can be compared on the same ones.
        verbose: Show a progress bar once the search has run for a few seconds.
    """
    arguments.counts(num_trials=num_trials, steps=steps, batch_size=batch_size)
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer, got {type(model).__name__}.")
    if any(isinstance(layer, Reusable) and layer.trainable for layer in all_layers(model)):
        raise ValueError("The weights inside a `Reusable` layer cannot be searched. Freeze it.")
    examples = Examples(x)
    rows = examples.rows.astype(np.float32, copy=False)
    if not model.built:
        model(examples.nest(examples.split(rows[:1])))
    if not model.trainable_variables:
        raise ValueError("The model has no trainable weights to range over. Unfreeze it.")
    start = [tf.convert_to_tensor(variable) for variable in model.trainable_variables]
    specs = [tf.TensorSpec.from_tensor(weight) for weight in start]
    correlate = compiled(
        _correlation(model, examples),
        specs,
        tf.TensorSpec((None, rows.shape[1])),
        tf.TensorSpec((None,)),
    )
    ascend = compiled(_ascent(model.trainable_variables), specs, specs, tf.TensorSpec(()))

    def supremum(signs: np.ndarray) -> float:
        batches = [
            (tf.constant(rows[i : i + batch_size]), tf.constant(signs[i : i + batch_size]))
            for i in range(0, len(rows), batch_size)
        ]
        weights, best = ascend(start, start, tf.constant(0.0)), -math.inf
        for step in range(steps + 1):
            total = correlate(weights, *batches[0])
            for batch in batches[1:]:
                total = tf.nest.map_structure(tf.add, total, correlate(weights, *batch))
            best = max(best, float(total[0]) / len(rows))
            weights = ascend(weights, total[1], tf.constant(0.9 * (1 - step / steps)))
        return best

    rng, suprema = np.random.default_rng(seed), []
    with progress(num_trials, "Rademacher", " trials", verbose) as bar:
        for _ in range(num_trials):
            suprema.append(supremum(rng.choice(np.array([-1, 1], np.float32), len(rows))))
            bar.update()
    return mean_of(suprema)


def _correlation(model: keras.Layer, examples: Examples) -> Callable[..., Any]:
    def correlate(weights: list[tf.Tensor], rows: tf.Tensor, signs: tf.Tensor) -> Any:
        inputs = examples.nest(examples.split(rows))
        outputs, _ = model.stateless_call(
            weights, model.non_trainable_variables, inputs, training=False
        )
        if not tf.is_tensor(outputs) or outputs.shape[1:].num_elements() != 1:
            raise ValueError(
                "Rademacher complexity is defined for one real output for each example. Pass a "
                "model that returns a single score."
            )
        total = tf.reduce_sum(signs * tf.cast(tf.reshape(outputs, [-1]), tf.float32))
        gradients = tf.gradients(total, weights, unconnected_gradients="zero")
        return total, [tf.convert_to_tensor(gradient) for gradient in gradients]

    return correlate


def _ascent(variables: list[keras.Variable]) -> Callable[..., Any]:
    """One step of each weight by a share of its own length, then its projection."""
    projections = [v.constraint or _spectral_ball(v.numpy()) for v in variables]
    # A constrained weight that starts at zero needs some length to move by.
    lengths = [float(np.linalg.norm(v.numpy())) or 1.0 for v in variables]

    def ascend(weights: list[tf.Tensor], gradients: list[tf.Tensor], share: tf.Tensor) -> Any:
        moved = []
        for weight, gradient, project, length in zip(
            weights, gradients, projections, lengths, strict=True
        ):
            size = tf.cast(share, weight.dtype) * tf.maximum(tf.norm(weight), length)
            moved.append(project(weight + size * tf.math.l2_normalize(gradient, epsilon=1e-30)))
        return moved

    return ascend


def _spectral_ball(present: np.ndarray) -> Callable[[tf.Tensor], tf.Tensor]:
    shape = (-1, present.shape[-1] if present.ndim else 1)
    radius = float(np.linalg.norm(present.reshape(shape), 2))

    def project(weight: tf.Tensor) -> tf.Tensor:
        values, left, right = tf.linalg.svd(tf.reshape(weight, shape))
        clipped = tf.matmul(left * tf.minimum(values, radius), right, transpose_b=True)
        return tf.reshape(clipped, present.shape)

    return project
