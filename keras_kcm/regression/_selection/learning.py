"""Fits a Matern kernel's order, length scales and metric by marginal likelihood."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from keras_kcm.regression._kernels.kernels import RBF, Kernel, Matern, MetricBlend
from keras_kcm.regression._kernels.profiles import CLOSED_ORDERS
from keras_kcm.regression._selection.likelihood import (
    Parameters,
    gradient_products,
    negative_log_likelihood,
)
from keras_kcm.regression._solvers.training import Training
from keras_kcm.regression._tables.neighbors import nearest, partition
from keras_kcm.regression._tables.rows import Rows, usual_weight
from keras_kcm.regression._tables.scaling import Scaling, constant_columns

_BLOCK = 280  # Rows in a block, to the nearest whole number of blocks.
_ONE_BLOCK = 1.5 * _BLOCK
# With many rows the first look costs little, and covering the data matters more than block size.
_MANY_ROWS, _FIRST_LOOK, _SMALL_BLOCK = 3072, 384, 256
_MAX_ROWS = 12_000  # In all blocks together.
_BYTES_PER_ROW = 24 * 8 * _BLOCK
_ORDER_BLOCKS = 16  # On which the orders are compared.
_MAX_RANK = 32
_DETAIL_ROWS = 30
_SLIGHT = 0.01  # Of the typical weight.
# Widths of normal priors, on log length scales and on relative changes to the metric that the
# gradients gave. They matter only for few rows.
_SCALE_WIDTH, _METRIC_WIDTH = 3.0, 0.3


class Learned(NamedTuple):
    """A kernel in the learner's own units."""

    value: float  # The negative log posterior per row.
    nu: float
    at: Parameters


class Learner:
    """Learns kernels from `rows`. Constant features get an infinite length scale."""

    def __init__(self, rows: Rows, training: Training) -> None:
        rows = _counting(rows.without_copies())
        self._varies = ~constant_columns(rows.x)
        self._scaling = scaling = Scaling.robust(rows.x, rows.weights, rows.y)
        self._spread = scaling.scale[self._varies]
        y = rows.y[:, rows.y.any(0)]
        self._rows = rows._replace(x=scaling(rows.x)[:, self._varies], y=y / np.abs(y).max(0))
        self.num_rows, self.num_features = self._rows.x.shape
        self.is_trivial = not self.num_features or not y.size
        self._training = training
        self._prior = math.log(max(self.num_features, 1)) / 2
        self._start = Parameters(
            np.full(self.num_features, self._prior), -3.0, -3.0, 0.0, np.zeros((0, 0))
        )
        first = _FIRST_LOOK if self.num_rows > _MANY_ROWS else _BLOCK
        self._index = np.arange(self.num_rows if self.num_rows <= _ONE_BLOCK else first)[None]

    def rough_coordinates(self, x: np.ndarray) -> np.ndarray:
        """`x` in the length scales that a few rows give."""
        if self.is_trivial:
            return np.zeros((len(x), 1))
        fit = self._optimize(1.5, self._start, 15, self._index[:, :_BLOCK])
        return self._scaling(x)[:, self._varies] * np.exp(-fit.at.log_scales)

    def per_feature(self, orders: tuple[float, ...] = CLOSED_ORDERS) -> list[Learned]:
        """The two best of the orders, each with a length scale per feature."""
        if self.is_trivial:
            return [Learned(0.0, 1.5, self._start)]
        # A subset gives the metric in which rows are neighbours, and a start for each order.
        fits = _ranked([self._optimize(nu, self._start, 30, self._index) for nu in orders])
        if detail := self._finer_than(fits[0]):
            fits = [Learned(detail.value, nu, detail.at) for nu in orders]
            if self.num_rows <= _ONE_BLOCK:
                fits = _ranked([self._optimize(f.nu, f.at, 30, self._index) for f in fits])
        if self.num_rows > _ONE_BLOCK:
            self._index = self._neighborhoods(fits[0].at)
            # Which order is best can change with the density, so each gets a first look.
            some = self._index[:_ORDER_BLOCKS]
            fits = _ranked([self._optimize(f.nu, _revived(f.at), 4, some) for f in fits])
            fits = _ranked([self._optimize(f.nu, f.at, 12, some) for f in fits[:2]])
            if len(some) < len(self._index):
                best, lead = self._optimize(fits[0].nu, fits[0].at, 4, self._index), fits[0].value
                fits = [best, *(f._replace(value=best.value + f.value - lead) for f in fits[1:])]
        return fits[:2]

    def _finer_than(self, coarse: Learned) -> Learned | None:
        """A better fit from short scales, if any. From long ones, fine detail looks like noise."""
        if self.num_rows < _DETAIL_ROWS:
            return None
        index = self._neighborhoods(self._start)[:3]
        spacing = np.median(nearest(self._rows.x[index[0]], 4)[0][:, -1])
        if not 0 < 2 * spacing < math.exp(self._prior):
            return None
        start = self._start._replace(log_scales=np.full(self.num_features, math.log(2 * spacing)))
        fine = self._optimize(2.5, start, 15, index)
        if self.num_rows > _ONE_BLOCK:
            coarse = self._optimize(coarse.nu, coarse.at, 4, index)
        return fine if fine.value < coarse.value - 0.02 else None

    def _neighborhoods(self, at: Parameters) -> np.ndarray:
        count = max(1, round(self.num_rows / _BLOCK))
        if self.num_rows > _MANY_ROWS:
            count = -(-self.num_rows // _SMALL_BLOCK)
        parts = partition(self._rows.x * np.exp(-at.log_scales), count)
        size = min(map(len, parts))
        most = min(_MAX_ROWS, int(self._training.limits.memory_budget // _BYTES_PER_ROW))
        order = np.random.default_rng(self._training.seed).permutation(count)
        return np.array([parts[index][:size] for index in order[: max(1, most // size)]])

    def refit(self, fit: Learned) -> Learned:
        """Moves the scales that other rows gave to where these rows put them."""
        self._index = self._neighborhoods(fit.at)
        return self._optimize(fit.nu, fit.at, 8, self._index)

    def one_scale(self, nu: float, start: Learned | None = None) -> Learned:
        """One length scale, in standard deviations, for all features."""
        at, most = (start.at, 3) if start else (self._start, 15)
        at = at._replace(log_scales=np.resize(at.log_scales, self.num_features))
        return self._optimize(nu, at, most, self._index, count=1)

    def with_metric(self, fit: Learned) -> Learned:
        """Adds a term in a full metric, which starts from the gradients of `fit`.

        That start is one round of a recursive feature machine (Radhakrishnan et al., 2024). The
        likelihood then moves both terms, which lets them settle on different ranges.
        """
        blocks = self._blocks(self._index)
        try:
            values, vectors = np.linalg.eigh(gradient_products(fit.at, blocks, fit.nu))
        except np.linalg.LinAlgError:  # Scales from other rows need not factorise on these.
            return fit
        metric = (vectors * np.sqrt(np.maximum(values, 0)))[:, -_MAX_RANK:]
        steps = np.diff(blocks[0].x, axis=0)
        old, new = (
            np.median(np.linalg.norm(each, axis=1))
            for each in (steps * np.exp(-fit.at.log_scales), steps @ metric)
        )
        if not old or not new:
            return fit
        start = fit.at._replace(noise=fit.at.noise + math.log(2), metric=metric * old / new)
        return self._optimize(fit.nu, start, 30, self._index)

    def gain(self, new: Learned, old: Learned) -> float:
        """In nats."""
        return (old.value - new.value) * self._index.size

    def penalty(self, fit: Learned) -> float:
        """The ridge penalty that `fit` implies for its kernel."""
        signal = 1 + math.exp(fit.at.balance) * bool(fit.at.metric.size)
        noise = math.exp(fit.at.noise)
        if self._blocks(self._index)[0].groups.size:
            noise += math.exp(fit.at.shared) * self.num_rows / len(np.unique(self._rows.groups))
        return noise * self._rows.weights[self._index].mean() / signal

    def linear(self) -> Learned:
        """So wide that its whole path is that of a linear model, much like ridge regression."""
        scales = self._start.log_scales + math.log(500)
        return Learned(math.inf, math.inf, self._start._replace(log_scales=scales, noise=-12.0))

    def with_noise(self, fit: Learned) -> Learned:
        """Fits the noise alone."""
        return self._optimize(fit.nu, fit.at, 6, self._index, count=0)

    def kernel(self, fit: Learned) -> Kernel:
        """In the units of the rows."""
        scales = np.full(len(self._varies), math.inf)
        scales[self._varies] = self._spread * np.exp(fit.at.log_scales)
        kernel = RBF(scales) if fit.nu == math.inf else Matern(scales, fit.nu)
        if not fit.at.metric.size:
            return kernel
        active = np.flatnonzero(self._varies)
        columns = active[: fit.at.metric.shape[1]]
        metric = np.zeros((len(scales),) * 2)
        metric[np.ix_(active, columns)] = fit.at.metric / self._spread[:, None] * scales[columns]
        return MetricBlend(kernel, metric, float(expit(fit.at.balance)))

    def _blocks(self, index: np.ndarray) -> list[Rows]:
        x, y, weights, copies, groups = self._rows.take(index)
        if len(np.unique(groups)) == groups.size:
            groups = groups[:, :0]
        return list(map(Rows, x, y, weights / weights.mean(), copies, groups))

    def _optimize(
        self, nu: float, start: Parameters, most: int, index: np.ndarray, count: int | None = None
    ) -> Learned:
        """Moves `count` length scales: none, one for all, or by default each.

        The metric is `start.metric (I + change) exp(stretch)`.
        """
        blocks, rank = self._blocks(index), start.metric.shape[1]
        count = self.num_features if count is None else count

        def unpack(vector: np.ndarray) -> Parameters:
            scales, (noise, shared, balance, stretch), change = np.split(vector, [count, count + 4])
            metric = start.metric @ (np.eye(rank) + change.reshape(rank, rank)) * math.exp(stretch)
            scales = np.broadcast_to(scales, self.num_features) if count else start.log_scales
            return Parameters(scales, noise, shared, balance, metric)

        def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
            self._training.progress.update()
            at = unpack(vector)
            try:
                value, by = negative_log_likelihood(at, blocks, nu)
            except np.linalg.LinAlgError:  # The search backs off.
                return 1e3, np.zeros_like(vector)
            by_change = start.metric.T @ by.metric * math.exp(vector[count + 3])
            gradient = np.concatenate(
                [
                    by.log_scales.reshape(count or 1, -1).sum(1)[:count],
                    [by.noise, by.shared, by.balance, np.sum(by.metric * at.metric)],
                    by_change.ravel(),
                ]
            )
            away = vector - center
            return value + (precision * away) @ away / 2, gradient + precision * away

        sizes = count, 4, rank**2
        center = np.repeat([self._prior, 0, 0], sizes)
        precision = np.repeat([_SCALE_WIDTH**-2, 0, _METRIC_WIDTH**-2], sizes) / index.size
        others = [(-16.0, 4.0), (-16.0, 4.0), (-12.0, 12.0), (-7.0, 7.0)]
        result = minimize(
            objective,
            np.concatenate([start.log_scales[:count], start[1:4], np.zeros(1 + rank**2)]),
            method="L-BFGS-B",
            jac=True,
            bounds=[(-7.0, 9.0)] * count + others + [(-100.0, 100.0)] * rank**2,
            options={"ftol": 1e-4, "maxfun": most},
        )
        return Learned(result.fun, nu, unpack(result.x))


def _counting(rows: Rows) -> Rows:
    """Leaves out rows of slight weight. To the likelihood they look too close to any fit."""
    typical = np.quantile(rows.weights, 0.5, weights=rows.weights, method="inverted_cdf")
    counts = rows.weights >= _SLIGHT * min(typical, usual_weight(rows.weights))
    return rows if counts.all() else rows.take(counts)


def _ranked(fits: list[Learned]) -> list[Learned]:
    return sorted(fits, key=lambda fit: fit.value)


def _revived(at: Parameters) -> Parameters:
    """Caps scales at 20 times the shortest, and lifts the noise off the floor.

    Beyond those there is no gradient by which to return.
    """
    scales = np.minimum(at.log_scales, at.log_scales.min() + 3)
    return at._replace(log_scales=scales, noise=max(at.noise, -7.0))
