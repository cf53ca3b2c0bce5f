"""A Gaussian process's marginal likelihood, as a product over blocks of neighbouring rows.

That costs far less than one large block, and unlike a random subset it sees the data at their
true density. The covariance, up to a factor for each target, is

    k(x / l) + exp(balance) k(x A) + exp(noise) / weight + exp(shared) [same group]
"""

import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_kcm.regression._kernels.profiles import closed_form, closed_form_slope, squared_distances


class Blocks(NamedTuple):
    """B blocks of n rows."""

    x: tf.Tensor  # (B, n, D)
    y: tf.Tensor  # (B, n, T)
    weights: tf.Tensor  # (B, n)
    groups: tf.Tensor  # (B, n); (B, 0) if no two rows share one


class Parameters(NamedTuple):
    """Those of the covariance, or a gradient in them."""

    log_scales: np.ndarray  # (D,)
    noise: float
    shared: float
    balance: float
    metric: np.ndarray  # A, (D, r); with r = 0 its term is left out


def negative_log_likelihood(at: Parameters, blocks: Blocks, nu: float) -> tuple[float, Parameters]:
    """The value per target entry, up to a constant, and its gradient."""
    graph = _traced(nu, bool(at.metric.size), bool(blocks.groups.shape[1]))
    value, gradient = graph(_tensors(at), blocks)
    return float(value), Parameters(*(part.numpy() for part in gradient))


def mean_gradient_product(at: Parameters, blocks: Blocks, nu: float) -> np.ndarray:
    """The mean of `grad f grad f'` over rows and targets, for the blocks' fits f: `(D, D)`."""
    inverse_scales = np.exp(-at.log_scales)
    term = _Term.of(nu, blocks.x * inverse_scales)
    factor = tf.linalg.cholesky(term.matrix + _noise(_tensors(at), blocks))
    total = np.zeros((len(inverse_scales),) * 2)
    for weights in tf.unstack(tf.linalg.cholesky_solve(factor, blocks.y), axis=-1):
        slopes = tf.reshape(term.pulls(weights[:, None]) * inverse_scales, (-1, len(total)))
        total += tf.matmul(slopes, slopes, transpose_a=True).numpy() / len(slopes)
    return total


def _tensors(at: Parameters) -> Parameters:
    return Parameters(*(tf.constant(part, tf.float64) for part in at))


class _Term(NamedTuple):
    z: tf.Tensor
    matrix: tf.Tensor
    slopes: tf.Tensor

    @classmethod
    def of(cls, nu: float, z: tf.Tensor) -> "_Term":
        squared = squared_distances(z, z)
        matrix = closed_form(nu, squared)
        return cls(z, matrix, closed_form_slope(nu, squared, matrix))

    def pulls(self, outer: tf.Tensor) -> tf.Tensor:
        """Row i of the derivative of `sum_j outer[i, j] k(z_i, z_j)` in `z_i`."""
        slopes = outer * self.slopes
        return 2 * (tf.reduce_sum(slopes, -1, keepdims=True) * self.z - tf.matmul(slopes, self.z))


def _same_group(blocks: Blocks) -> tf.Tensor:
    return tf.cast(blocks.groups[:, None] == blocks.groups[:, :, None], tf.float64)


def _noise(at: Parameters, blocks: Blocks) -> tf.Tensor:
    noise = tf.linalg.diag(tf.exp(at.noise) / blocks.weights)
    if blocks.groups.shape[1] == 0:
        return noise
    return noise + tf.exp(at.shared) * _same_group(blocks)


@functools.cache
def _traced(
    nu: float, has_metric: bool, has_groups: bool
) -> tf.types.experimental.PolymorphicFunction:
    """One graph for each kind of covariance, whatever the shapes."""

    def spec(rank: int) -> tf.TensorSpec:
        return tf.TensorSpec([None] * rank, tf.float64)

    groups = tf.TensorSpec((None, None if has_groups else 0), tf.int64)
    specs = Parameters(*map(spec, (1, 0, 0, 0, 2))), Blocks(spec(3), spec(3), spec(2), groups)
    graph = tf.function(lambda at, blocks: _evaluate(at, blocks, nu, has_metric), autograph=False)
    return graph.get_concrete_function(*specs)


def _evaluate(
    at: Parameters, blocks: Blocks, nu: float, has_metric: bool
) -> tuple[tf.Tensor, Parameters]:
    num_blocks, size, num_targets = tf.unstack(tf.cast(tf.shape(blocks.y), tf.float64))
    count = num_blocks * size
    x = blocks.x - tf.reduce_mean(blocks.x, 1, keepdims=True)
    first = _Term.of(nu, x * tf.exp(-at.log_scales))
    covariance = first.matrix + _noise(at, blocks)
    if has_metric:
        second = _Term.of(nu, tf.matmul(x, at.metric))
        covariance += tf.exp(at.balance) * second.matrix
    factor = tf.linalg.cholesky(covariance)
    half = tf.linalg.triangular_solve(factor, tf.eye(tf.shape(x)[1], dtype=tf.float64))
    inverse = tf.matmul(half, half, transpose_a=True)
    weights = tf.matmul(inverse, blocks.y)
    variances = tf.reduce_sum(weights * blocks.y, (0, 1)) / count + 1e-30
    log_determinant = 2 * tf.reduce_sum(tf.math.log(tf.linalg.diag_part(factor)))
    value = (tf.reduce_mean(tf.math.log(variances)) + log_determinant / count) / 2

    # Twice the derivative of count * value in each entry of the covariance.
    outer = inverse - tf.matmul(weights / (variances * num_targets), weights, transpose_b=True)
    by_scale = -tf.reduce_sum(first.z * first.pulls(outer), (0, 1))
    by_noise = tf.exp(at.noise) * tf.reduce_sum(tf.linalg.diag_part(outer) / blocks.weights) / 2
    by_shared = by_balance = tf.zeros((), tf.float64)
    by_metric = tf.zeros_like(at.metric)
    if blocks.groups.shape[1] != 0:
        by_shared = tf.exp(at.shared) * tf.reduce_sum(outer * _same_group(blocks)) / 2
    if has_metric:
        by_balance = tf.exp(at.balance) * tf.reduce_sum(outer * second.matrix) / 2
        pulls = tf.matmul(x, second.pulls(outer), transpose_a=True)
        by_metric = tf.exp(at.balance) * tf.reduce_sum(pulls, 0)
    gradient = by_scale, by_noise, by_shared, by_balance, by_metric
    return value, Parameters(*(part / count for part in gradient))
