"""A Gaussian process's marginal likelihood, as a product over blocks of neighbouring rows.

That costs far less than one large block, and unlike a random subset it sees the data at their
true density. The covariance, up to a factor for each target, is

    k(x / l) + exp(balance) k(x A) + exp(noise) / weight + exp(shared) [same group]

The blocks are small and evaluated hundreds of times, so this is LAPACK's work: it inverts a
symmetric matrix in a third of TensorFlow's operations, and has no graph to trace.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, lapack

from keras_kcm.regression._tables.rows import Rows


class Parameters(NamedTuple):
    """Those of the covariance, or a gradient in them."""

    log_scales: np.ndarray  # (D,)
    noise: float
    shared: float
    balance: float
    metric: np.ndarray  # A, (D, r); with r = 0 its term is left out


class _Term:
    """A Matern kernel's matrix on the rows `z`, and its derivative in their squared distances."""

    def __init__(self, nu: float, z: np.ndarray) -> None:
        self.z, rate = z, 0.5 if nu == math.inf else 2 * nu
        norms, ones = np.einsum("nd,nd->n", z, z)[:, None], np.ones((len(z), 1))
        r = np.hstack([-2 * z, norms, ones]) @ (rate * np.hstack([z, ones, norms])).T
        if nu == 0.5:  # At the cusp, the rounding between equal rows would count.
            r[r < 4e-15 * norms] = 0
        # The upper bound keeps clear of subnormal numbers, which are slow.
        np.clip(r, 0, 60 if nu == math.inf else 3600, out=r)
        if nu != math.inf:
            np.sqrt(r, out=r)
        self.matrix = self.slopes = decay = np.exp(-r)
        self.factor = {1.5: -1.5, 2.5: -5 / 6}.get(nu, -0.5)  # Of `slopes`.
        if nu == 0.5:
            self.slopes = np.divide(decay, r, out=r, where=r > 0)
        elif nu == 1.5:
            self.matrix = (1 + r) * decay
        elif nu == 2.5:
            self.slopes = (1 + r) * decay
            self.matrix = r * r * decay / 3 + self.slopes

    def pulls(self, weights: np.ndarray) -> np.ndarray:
        """The gradient of `k(., z) @ weights` at each row, for each target: `(T, n, D)`."""
        weights = weights.T[..., None]
        return 2 * self.factor * (self.slopes @ weights * self.z - self.slopes @ (weights * self.z))

    def derivatives(self, half: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Those of `sum(half * matrix)` and of each `w' matrix w / 2` in `z`: `(1 + T, n, D)`."""
        slopes, z = half * self.slopes, np.hstack([self.z, np.ones((len(half), 1))])
        sums = slopes @ z + slopes.T @ z
        first = 2 * self.factor * (sums[:, -1:] * self.z - sums[:, :-1])
        return np.concatenate([first[None], weights.T[..., None] * self.pulls(weights)])


def _invert(lower: np.ndarray) -> np.ndarray:
    """In place. By halves, which at these sizes is twice as fast as LAPACK's own."""
    if (middle := len(lower) // 2) < 32:
        lower[:] = lapack.dtrtri(lower, lower=True)[0]
    else:
        first, second = _invert(lower[:middle, :middle]), _invert(lower[middle:, middle:])
        lower[middle:, :middle] = -second @ lower[middle:, :middle] @ first
    return lower


class _Block:
    """One block's covariance C, solved for its targets."""

    def __init__(self, at: Parameters, rows: Rows, nu: float) -> None:
        self.x = rows.x - rows.x.mean(0)
        self.first = _Term(nu, self.x * np.exp(-at.log_scales))
        self.second = _Term(nu, self.x @ at.metric) if at.metric.size else None
        added = math.exp(at.balance) * self.second.matrix if self.second else 0
        covariance = added + self.first.matrix
        self.same = 1.0 * (rows.groups[:, None] == rows.groups) if rows.groups.size else None
        if self.same is not None:
            covariance += math.exp(at.shared) * self.same
        self.noise = math.exp(at.noise) / rows.weights
        covariance.flat[:: len(covariance) + 1] += self.noise
        self.factor = cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)
        self.weights = lapack.dpotrs(self.factor, rows.y, lower=True)[0]
        self.values = np.append(
            2 * np.log(self.factor.diagonal()).sum(), np.sum(self.weights * rows.y, 0)
        )

    def derivatives(self, at: Parameters) -> list[np.ndarray]:
        """Of `log det C / 2` and of each `-y' C^-1 y / 2`, stacked. It uses up the factor."""
        # One triangle of the inverse stands for both, so its diagonal counts half.
        half, w = (
            lapack.dlauum(_invert(self.factor), lower=True, overwrite_c=True)[0].T,
            self.weights,
        )
        half.flat[:: len(half) + 1] /= 2

        def along(log_size: float, matrix: np.ndarray) -> np.ndarray:
            return math.exp(log_size) * np.append(
                np.vdot(half, matrix), np.sum(matrix @ w * w, 0) / 2
            )

        by_noise = self.noise @ np.column_stack([half.diagonal(), w * w / 2])
        by_shared = 0 * by_noise if self.same is None else along(at.shared, self.same)
        by_balance, by_metric = 0 * by_noise, np.zeros((len(by_noise), *at.metric.shape))
        if self.second:
            by_balance = along(at.balance, self.second.matrix)
            by_metric = math.exp(at.balance) * self.x.T @ self.second.derivatives(half, w)
        by_scale = -np.sum(self.first.z * self.first.derivatives(half, w), 1)
        return [by_scale, by_noise, by_shared, by_balance, by_metric]


def negative_log_likelihood(
    at: Parameters, blocks: list[Rows], nu: float
) -> tuple[float, Parameters]:
    """The value per target entry, up to a constant, and its gradient.

    A block's `groups` are empty if no two rows share one.
    """
    parts = [(b.values, *b.derivatives(at)) for b in (_Block(at, rows, nu) for rows in blocks)]
    count = sum(len(rows.x) for rows in blocks)
    values, *by = (np.sum(part, 0) / count for part in zip(*parts, strict=True))
    variances = values[1:] + 1e-30
    shares = np.append(1, -1 / (variances * len(variances)))
    gradient = Parameters._make(np.tensordot(shares, part, 1) for part in by)
    return (values[0] + np.log(variances).mean()) / 2, gradient


def gradient_products(at: Parameters, blocks: list[Rows], nu: float) -> np.ndarray:
    """The sum of `grad f grad f'` over rows and targets, for the blocks' fits f: `(D, D)`."""
    total = np.zeros((len(at.log_scales),) * 2)
    for block in (_Block(at, rows, nu) for rows in blocks):
        gradients = np.concatenate(block.first.pulls(block.weights)) * np.exp(-at.log_scales)
        total += gradients.T @ gradients
    return total
