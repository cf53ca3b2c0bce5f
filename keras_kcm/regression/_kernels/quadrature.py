"""Smoothed Matern kernels as positive sums of Gaussian bumps.

In units of the length scale, a Matern kernel is `E exp(-r^2 / (2 V))` with `V = Gamma(nu) / nu`,
and `V = 1` for the RBF. The difference of two draws of the noise is normal with variance
`U s^2`, where `U = 2` for Gaussian noise and `U = 2 Gamma(2 degree)` for polynomial noise. Given
`V` and `U`, feature j contributes the factor

    sqrt(V / W) exp(-d_j^2 / (2 W)),   W = V + U s_j^2.

A radial kernel has one `V` for all features and a tensor kernel one each; the same goes for the
noise and `U`. Variables owned by a feature are averaged inside its factor, shared ones outside
the product. Every average is a trapezoid rule in the logarithm, which converges geometrically.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from keras_kcm.regression._kernels.forms import Mixture, Terms
from keras_kcm.regression._kernels.profiles import CLOSED_ORDERS, tabulate

MAX_SHAPE = 1e6  # Largest finite Matern order or noise degree.
_NEGLIGIBLE = math.log(1e-16)
_SMALLEST = math.log(1e-32)  # Squared distances below this are lost to rounding anyway.
_MAX_WORK = 20_000_000


class Variance(NamedTuple):
    """`mean * Gamma(shape) / shape`; the constant `mean` when `shape` is infinite."""

    shape: float
    mean: float
    per_feature: bool


class _Rule(NamedTuple):
    log_weights: np.ndarray
    nodes: np.ndarray


def _rule(variance: Variance, num_features: int, log_floor: float) -> _Rule:
    shape = variance.shape
    if shape == math.inf:
        return _Rule(np.zeros(1), np.array([variance.mean]))
    # The factors sqrt(V / W) act on the density like extra shape.
    total = shape + (1 if variance.per_feature else num_features) / 2
    step = 0.25 / math.sqrt(1 + total / 6)
    logs = np.arange(_SMALLEST, math.log((4 * total + 80) / shape), step)
    log_weights = shape * (logs - np.expm1(logs))
    log_weights[0] -= math.log(-math.expm1(-shape * step))  # It stands for the geometric tail.
    log_weights -= logsumexp(log_weights)
    keep = log_weights > log_floor
    return _Rule(log_weights[keep], variance.mean * np.exp(logs[keep]))


def _normalize(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns the indices that matter, their weights scaled to sum to 1, and the log total."""
    log_total = float(logsumexp(log_weights))
    keep = np.flatnonzero(log_weights > log_total + _NEGLIGIBLE)
    weights = np.exp(log_weights[keep] - log_total)
    return keep, weights / weights.sum(), log_total


def _limit(work: int) -> None:
    if work > _MAX_WORK:
        raise ValueError(
            f"The limit of this kernel and noise needs {work:,} quadrature terms, more than the "
            f"{_MAX_WORK:,} allowed. Use Gaussian noise with a scale proportional to the length "
            "scale, or pass `num_samples`."
        )


def matern_form(
    kernel: Variance, inverse_scales: np.ndarray, noise: Variance, noise_scales: np.ndarray
) -> Mixture:
    """The form of a Matern kernel under noise. Both arrays have shape `(D,)`."""
    ratios = np.square(noise_scales * inverse_scales)
    active = inverse_scales > 0
    num_active = int(active.sum())
    if not ratios.any():
        if kernel.shape in CLOSED_ORDERS:
            return _single(inverse_scales, kernel.shape, kernel.per_feature)
        noise = Variance(math.inf, 0.0, False)
    if num_active and np.ptp(ratios[active]) <= 1e-14 * ratios.max():
        ratios = np.full_like(ratios, ratios.max())
    # Up to a small factor, K_S(0) is at least its value at the typical variances.
    log_floor = _NEGLIGIBLE - 2 - np.log1p(noise.mean * ratios[active]).sum() / 2
    v, u = _rule(kernel, num_active, log_floor), _rule(noise, num_active, log_floor)
    _limit(v.nodes.size * u.nodes.size * len(np.unique(ratios)))
    grid = _Grid(v.log_weights[:, None] + u.log_weights, v.nodes[:, None], u.nodes[None, :])
    owned = [part.per_feature and part.shape < math.inf for part in (kernel, noise)]
    if any(owned) and num_active > 1:
        return _products(grid, tuple(np.flatnonzero(owned)), inverse_scales, ratios)
    return _radial(grid, inverse_scales, ratios)


class _Grid(NamedTuple):
    """The joint rule, with `V` along the first axis and `U` along the second."""

    log_weights: np.ndarray
    v: np.ndarray
    u: np.ndarray

    def log_shrink(self, ratio: float) -> np.ndarray:
        """`log sqrt(V / W)` for one feature."""
        return -0.5 * np.log1p(self.u * ratio / self.v)


def _single(inverse_scales: np.ndarray, nu: float, product: bool) -> Mixture:
    product = product and nu < math.inf
    index = np.zeros((1, len(inverse_scales) if product else 1), np.int32)
    return Mixture(Terms(np.ones(1), inverse_scales[None], index), nu, product)


def _radial(grid: _Grid, inverse_scales: np.ndarray, ratios: np.ndarray) -> Mixture:
    """All variances shared: one table if the noise follows the length scales, else many RBFs."""
    log_weights = grid.log_weights.copy()
    for ratio, repeats in zip(
        *np.unique(ratios[inverse_scales > 0], return_counts=True), strict=True
    ):
        log_weights += repeats * grid.log_shrink(ratio)
    keep, weights, log_scale = _normalize(log_weights.ravel())
    v, u = (part.ravel()[keep] for part in np.broadcast_arrays(grid.v, grid.u))
    if len(keep) > 1 and np.ptp(ratios) == 0:
        terms = Terms(np.ones(1), inverse_scales[None], np.zeros((1, 1), np.int32))
        return Mixture(terms, tabulate([(weights, v + u * ratios[0])]), False, log_scale)
    scales = inverse_scales / np.sqrt(v[:, None] + u[:, None] * ratios)
    terms = Terms(weights, scales, np.zeros((len(keep), 1), np.int32))
    return Mixture(terms, math.inf, False, log_scale)


def _products(
    grid: _Grid, owned_axes: tuple[int, ...], inverse_scales: np.ndarray, ratios: np.ndarray
) -> Mixture:
    """A sum over the shared variance of products of one table per feature."""
    # An ignored feature has distance 0, where every table is 1.
    distinct, which = np.unique(ratios, return_inverse=True)
    repeats = np.bincount(which, inverse_scales > 0)

    def by_shared_node(array: np.ndarray) -> np.ndarray:
        array = np.broadcast_to(array, grid.log_weights.shape)
        return (
            array.reshape(1, -1) if len(owned_axes) == 2 else np.moveaxis(array, owned_axes[0], 1)
        )

    joint = by_shared_node(grid.log_weights)
    outer = logsumexp(joint, axis=1)
    inner = [joint - outer[:, None] + by_shared_node(grid.log_shrink(r)) for r in distinct]
    outer = outer + sum(n * logsumexp(part, axis=1) for n, part in zip(repeats, inner, strict=True))
    keep, weights, log_scale = _normalize(outer)
    v, u = by_shared_node(grid.v), by_shared_node(grid.u)

    def factors() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for node in keep:
            for ratio, log_weights in zip(distinct, inner, strict=True):
                used, shares, _ = _normalize(log_weights[node])
                yield shares, v[node, used] + u[node, used] * ratio

    index = (np.arange(len(keep))[:, None] * len(distinct) + which).astype(np.int32)
    terms = Terms(weights, np.tile(inverse_scales, (len(keep), 1)), index)
    return Mixture(terms, tabulate(factors()), True, log_scale)
