"""Fits a Matern kernel's order and length scales by Gaussian-process marginal likelihood.

The likelihood is a product over small blocks of neighbouring rows. That costs far less than
one large block, and unlike a random subset it sees the data at their true density.
"""

import functools
import math

import numpy as np
import tensorflow as tf
from scipy.optimize import minimize
from tqdm import tqdm

from keras_kcm.regression._kernels import RBF, Kernel, Matern
from keras_kcm.regression._profiles import (
    CLOSED_ORDERS,
    closed_form,
    closed_form_slope,
    squared_distances,
)

_BLOCK = 384
# With many rows, covering the data matters more than the size of a block.
_SMALL_BLOCK = 256
_MAX_ROWS = 12_000  # In all blocks together.
_CLOSE = 0.05  # Nats per row within which the likelihood does not settle the order.
_PRIOR_WIDTH = 3.0  # Of a normal prior on log length scales; it matters only for few rows.


def negative_log_likelihood(
    parameters: np.ndarray, x: tf.Tensor, y: tf.Tensor, nu: float
) -> tuple[float, np.ndarray]:
    """The value per target entry, up to a constant, and its gradient.

    `parameters` holds D log length scales and the log ratio of noise to signal variance; each
    target's signal variance is maximised out. Shapes: `x` `(blocks, n, D)`, `y` `(blocks, n, T)`.
    """
    value, gradient = _traced(nu)(tf.constant(parameters), x, y)
    return float(value), gradient.numpy()


@functools.cache
def _traced(nu: float) -> tf.types.experimental.PolymorphicFunction:
    """One graph for each order, whatever the shapes."""
    specs = [tf.TensorSpec([None] * rank, tf.float64) for rank in (1, 3, 3)]
    graph = tf.function(lambda *arguments: _evaluate(nu, *arguments), autograph=False)
    return graph.get_concrete_function(*specs)


def _evaluate(
    nu: float, parameters: tf.Tensor, x: tf.Tensor, y: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    blocks, size, num_targets = tf.unstack(tf.cast(tf.shape(y), tf.float64))
    count, noise = blocks * size, tf.exp(parameters[-1])
    z = (x - tf.reduce_mean(x, 1, keepdims=True)) * tf.exp(-parameters[:-1])
    squared = squared_distances(z, z)
    matrix = closed_form(nu, squared)
    identity = tf.eye(tf.shape(y)[1], dtype=tf.float64)
    factor = tf.linalg.cholesky(matrix + noise * identity)
    half = tf.linalg.triangular_solve(factor, identity)
    inverse = tf.matmul(half, half, transpose_a=True)
    weights = tf.matmul(inverse, y)
    variances = tf.reduce_sum(weights * y, (0, 1)) / count + 1e-30
    log_determinant = 2 * tf.reduce_sum(tf.math.log(tf.linalg.diag_part(factor)))
    value = (tf.reduce_mean(tf.math.log(variances)) + log_determinant / count) / 2

    # Twice the derivative of count * value in each entry of the matrix.
    outer = inverse - tf.matmul(weights / (variances * num_targets), weights, transpose_b=True)
    slopes = outer * closed_form_slope(nu, squared, matrix)
    pulls = tf.reduce_sum(slopes, -1, keepdims=True) * z - tf.matmul(slopes, z)
    by_scale = -2 * tf.reduce_sum(z * pulls, (0, 1))
    by_noise = noise * tf.reduce_sum(tf.linalg.trace(outer)) / 2
    return value, tf.concat([by_scale, [by_noise]], 0) / count


def _neighborhoods(z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Indices `(blocks, n)` of equal cells, cut at medians along their principal axes."""
    cells = [np.arange(len(z))]
    while len(cells[0]) > (_BLOCK if len(cells) <= 8 else _SMALL_BLOCK):
        halves = []
        for cell in cells:
            centered = z[cell] - z[cell].mean(0)
            axis = rng.standard_normal(z.shape[1])
            for _ in range(8):
                axis = np.einsum("n,nd->d", np.einsum("nd,d->n", centered, axis), centered)
                axis /= np.linalg.norm(axis) or 1
            ordered, half = cell[np.argsort(np.einsum("nd,d->n", centered, axis))], len(cell) // 2
            halves += [ordered[:half], ordered[half : 2 * half]]
        cells = halves
    return rng.permutation(np.array(cells))[: _MAX_ROWS // len(cells[0])]


def _revived(parameters: np.ndarray) -> np.ndarray:
    """Caps scales at 20 times the shortest: longer ones have no gradient by which to return."""
    scales = parameters[:-1]
    return np.append(np.minimum(scales, scales.min() + 3), parameters[-1])


def likely_kernels(
    x: np.ndarray, y: np.ndarray, rng: np.random.Generator, progress: tqdm
) -> list[Kernel]:
    """The most likely kernel of order 1/2, 3/2, 5/2 or infinity, and a close runner-up if any.

    Constant features get an infinite length scale.
    """
    varies = np.ptp(x, axis=0) > 0
    spread = x[:, varies].std(0)
    z = x[:, varies] / spread
    y = y[:, y.any(0)]
    y = y / np.abs(y).max(0)
    prior = np.full(z.shape[1], math.log(max(z.shape[1], 1)) / 2)

    def optimize(rows: np.ndarray, nu: float, start: np.ndarray) -> tuple[float, np.ndarray]:
        blocks, targets = tf.constant(z[rows]), tf.constant(y[rows])
        precision = 1 / (_PRIOR_WIDTH**2 * rows.size)

        def objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            progress.update()
            value, gradient = negative_log_likelihood(parameters, blocks, targets, nu)
            if not math.isfinite(value):  # The factorisation failed; the search backs off.
                return 1e3, np.zeros_like(parameters)
            away = parameters[:-1] - prior
            return value + precision * away @ away / 2, gradient + np.append(precision * away, 0)

        bounds = [(-7.0, 9.0)] * len(prior) + [(-16.0, 4.0)]
        options = {"ftol": 1e-4, "maxfun": 30 if len(rows) == 1 else 15}
        result = minimize(
            objective, start, method="L-BFGS-B", jac=True, bounds=bounds, options=options
        )
        return result.fun, result.x

    def kernel(nu: float, parameters: np.ndarray) -> Kernel:
        length_scale = np.full(x.shape[1], math.inf)
        length_scale[varies] = spread * np.exp(parameters[:-1])
        return RBF(length_scale) if nu == math.inf else Matern(length_scale, nu)

    start = np.append(prior, -3.0)
    if not z.size or not y.size:
        return [kernel(1.5, start)]
    # A random subset gives the metric in which rows are neighbours, and a start for each order.
    subset = rng.permutation(len(z))[None, :_BLOCK]
    fits = {nu: optimize(subset, nu, start) for nu in CLOSED_ORDERS}
    if len(z) > _BLOCK:
        _, metric = min(fits.values(), key=lambda fit: fit[0])
        rows = _neighborhoods(z * np.exp(-metric[:-1]), rng)
        fits = {
            nu: optimize(rows, nu, _revived(parameters)) for nu, (_, parameters) in fits.items()
        }
    ranked = sorted(fits, key=lambda nu: fits[nu][0])
    return [
        kernel(nu, fits[nu][1]) for nu in ranked[:2] if fits[nu][0] < fits[ranked[0]][0] + _CLOSE
    ]
