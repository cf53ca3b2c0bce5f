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
from scipy.linalg import blas, lapack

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

    def pulls(self, half: np.ndarray) -> np.ndarray:
        """Row i of the derivative of `sum_j (half + half')[i, j] k(z_i, z_j)` in `z_i`."""
        slopes, z = half * self.slopes, np.hstack([self.z, np.ones((len(half), 1))])
        sums = slopes @ z + slopes.T @ z
        return 2 * self.factor * (sums[:, -1:] * self.z - sums[:, :-1])


class _Block:
    """One block's covariance, solved for its targets."""

    def __init__(self, at: Parameters, rows: Rows, nu: float) -> None:
        self.x = rows.x - rows.x.mean(0)
        self.first = _Term(nu, self.x * np.exp(-at.log_scales))
        self.second = _Term(nu, self.x @ at.metric) if at.metric.size else None
        added = math.exp(at.balance) * self.second.matrix if self.second else 0
        covariance = added + self.first.matrix
        self.same = rows.groups[:, None] == rows.groups if rows.groups.size else None
        if self.same is not None:
            covariance += math.exp(at.shared) * self.same
        self.noise = math.exp(at.noise) / rows.weights
        covariance.flat[:: len(covariance) + 1] += self.noise
        self.factor, failed = lapack.dpotrf(covariance.T, lower=True, overwrite_a=True)
        if failed:
            raise np.linalg.LinAlgError
        self.log_determinant = 2 * np.log(self.factor.diagonal()).sum()
        self.weights = lapack.dpotrs(self.factor, rows.y, lower=True)[0]
        self.squares = np.sum(self.weights * rows.y, 0)

    def gradient(self, at: Parameters, variances: np.ndarray) -> Parameters:
        """Of the block's whole negative log likelihood. It uses up the factor."""
        inverse = lapack.dpotri(self.factor, lower=True, overwrite_c=True)[0]
        # One triangle of twice the derivative in each entry of the covariance.
        scaled = self.weights / np.sqrt(variances * len(variances))
        half = blas.dsyrk(-1.0, scaled, 1.0, inverse, lower=True, overwrite_c=True).T
        half.flat[:: len(half) + 1] /= 2
        by_shared, by_balance, by_metric = 0.0, 0.0, at.metric
        if self.same is not None:
            by_shared = math.exp(at.shared) * np.vdot(half, self.same)
        if self.second:
            by_balance = math.exp(at.balance) * np.vdot(half, self.second.matrix)
            by_metric = math.exp(at.balance) * self.x.T @ self.second.pulls(half)
        by_scale = -np.sum(self.first.z * self.first.pulls(half), 0)
        return Parameters(by_scale, half.diagonal() @ self.noise, by_shared, by_balance, by_metric)


def negative_log_likelihood(
    at: Parameters, blocks: list[Rows], nu: float
) -> tuple[float, Parameters]:
    """The value per target entry, up to a constant, and its gradient.

    A block's `groups` are empty if no two rows share one.
    """
    solved, count = [_Block(at, rows, nu) for rows in blocks], sum(len(b.x) for b in blocks)
    variances = sum(block.squares for block in solved) / count + 1e-30
    value = np.log(variances).mean() + sum(block.log_determinant for block in solved) / count
    parts = zip(*(block.gradient(at, variances) for block in solved), strict=True)
    return value / 2, Parameters(*(np.sum(part, 0) / count for part in parts))


def gradient_products(at: Parameters, blocks: list[Rows], nu: float) -> np.ndarray:
    """The sum of `grad f grad f'` over rows and targets, for the blocks' fits f: `(D, D)`."""
    total = np.zeros((len(at.log_scales),) * 2)
    for block in (_Block(at, rows, nu) for rows in blocks):
        z, slopes = block.first.z, block.first.slopes
        for weights in block.weights.T[..., None]:
            gradients = ((slopes @ weights) * z - slopes @ (weights * z)) * np.exp(-at.log_scales)
            total += gradients.T @ gradients
    return total
