"""Compares kernels and smoothing scales on held-out rows."""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_kcm.noise import Gaussian
from keras_kcm.regression._checks import MAX_STEPS
from keras_kcm.regression._kernels.forms import tiles
from keras_kcm.regression._kernels.kernels import (
    Kernel,
    MetricBlend,
    ScaledKernel,
    StationaryKernel,
)
from keras_kcm.regression._kernels.profiles import squared_distances
from keras_kcm.regression._kernels.smoothing import smoothed
from keras_kcm.regression._selection.learning import Learned, Learner
from keras_kcm.regression._solvers.memory import Limits, plan
from keras_kcm.regression._solvers.path import follow
from keras_kcm.regression._solvers.training import Training
from keras_kcm.regression._tables.folds import few_folds
from keras_kcm.regression._tables.rows import Fold, Rows, held_weights

_ROWS, _HELD_OUT = 1600, 500
_PRODUCTS = 200
_CLOSE = 0.05  # Nats per row within which the likelihood does not settle the order.
_ROWS_PER_SCALE = 20  # With fewer, length scales can fit the rows that are to judge them.
_METRIC_ROWS, _METRIC_FEATURES = 80, 200  # The least and the most for a full metric.
_NOISE_LEVELS = (0.25, 0.5, 1.0, 2.0)  # Typical length of a draw, over the spacing of the rows.


class Search:
    """Scores candidates on the same folds of the same subset of the rows.

    Attributes:
        optimism: The chosen kernel's error on rows that it was not learned from, over that on
            rows that it was.
    """

    def __init__(self, training: Training, rows: Rows, folds: list[Fold]) -> None:
        self._training, self._rows, self._all_folds = training, rows, few_folds(folds)
        share = len(rows.x) if len(rows.x) <= _ROWS else _HELD_OUT // len(self._all_folds)
        wanted = [fold.held[:share] for fold in self._all_folds]
        wanted += [np.flatnonzero(fold.train)[:share] for fold in self._all_folds]
        index = np.unique(np.concatenate(wanted))
        rest = np.setdiff1d(np.arange(min(len(rows.x), _ROWS)), index)
        index = np.union1d(index, rest[: max(0, _ROWS - len(index))])
        self._subset = rows.take(index)
        self._folds = [fold.take(index) for fold in self._all_folds]
        self._weights = held_weights(self._folds)
        self._groups = np.concatenate([self._subset.groups[fold.held] for fold in self._folds])
        self._scored: dict[Kernel, np.ndarray] = {}
        self.optimism = 1.0

    def _errors(self, kernel: Kernel, folds: list[Fold], penalty: float = 0) -> np.ndarray:
        """Squared, at the best stopping time or at the one that matches a ridge `penalty`."""
        training, rows = self._training, self._subset
        limits = Limits("auto", training.limits.memory_budget, _PRODUCTS, None)
        route = plan(limits, rows.x.shape, rows.y.shape[1], [len(fold.held) for fold in folds])
        form = kernel.form(rows.x.shape[1])
        descent = training.descent(form, self._rows)
        # Only the full matrix knows the stability limit, so the search stays below it.
        safe = 1 / (rows.weights.sum() * (form.peak(rows.x) or 1))
        descent = descent._replace(step_size=min(descent.step_size, safe))
        system = training.system(form, rows, folds, route)
        num_steps = training.num_steps
        if penalty and num_steps is None:
            num_steps = math.ceil(min(MAX_STEPS, 1 / (descent.step_size * penalty)))
        return np.mean(np.square(follow(system, descent, num_steps, None).misses), 1)

    def _row_errors(self, kernel: Kernel) -> np.ndarray:
        if kernel not in self._scored:
            self._scored[kernel] = self._errors(kernel, self._folds)
        return self._scored[kernel]

    def _beats(self, challenger: np.ndarray, holder: np.ndarray) -> bool:
        """Whether the held-out error falls by more than one standard error.

        Rows of one group or one stretch of time are alike, so the spread between folds counts too.
        """
        gains = holder - challenger
        mean = self._weights @ gains
        by_row = self._weights * (gains - mean)
        fold_of = np.repeat(np.arange(len(self._folds)), [len(fold.held) for fold in self._folds])
        parts = by_row, np.bincount(fold_of, by_row), np.bincount(self._groups, by_row)
        return bool(mean > max(map(np.linalg.norm, parts)))

    def choose_kernel(self, are_independent: bool) -> Kernel:
        """The most likely kernel with a scale per feature, unless another clearly beats it.

        The likelihood assumes that the rows `are_independent`. Where the caller's splitter hints
        that they are not, the kernel to beat is the linear one.

        What has many parameters is judged on rows that it was not learned from. A single fold is
        simply left out. With several, it is learned again without each.
        """
        folds, training = self._all_folds, self._training
        is_apart = len(folds) == 1
        learner = Learner(self._rows.trained_on(folds[0]) if is_apart else self._rows, training)
        best, *others = learner.per_feature()
        if learner.is_trivial:
            return learner.kernel(best)
        is_wide = learner.num_rows < _ROWS_PER_SCALE * learner.num_features

        @functools.cache
        def afresh(index: int) -> tuple[Learner, Learned]:
            own = Learner(self._rows.trained_on(folds[index]), training)
            if is_wide or own.num_features != learner.num_features or own.is_trivial:
                return own, own.per_feature((best.nu,))[0]
            return own, own.refit(best)

        def scored(
            kernel: Kernel, again: Callable[[Learner, Learned], Learned] | None = None
        ) -> tuple[Kernel, np.ndarray]:
            if is_apart or again is None:
                return kernel, self._row_errors(kernel)
            parts = []
            for index, fold in enumerate(self._folds):
                own, fit = afresh(index)
                fit = fit if own.is_trivial else again(own, fit)
                parts.append(self._errors(own.kernel(fit), [fold], own.penalty(fit)))
            return kernel, np.concatenate(parts)

        plain = learner.kernel(best)
        holder = scored(plain, _unchanged if is_wide else None)
        challengers = [scored(learner.linear())]
        if not are_independent:
            holder, challengers = challengers[0], [holder]
        if is_wide:
            challengers.append(scored(learner.kernel(learner.one_scale(best.nu))))
        elif others[0].value < best.value + _CLOSE:
            challengers.append(scored(learner.kernel(others[0])))
        winners = [each for each in challengers if self._beats(each[1], holder[1])]
        kernel, errors = min([holder, *winners], key=lambda each: self._weights @ each[1])

        if learner.num_rows >= _METRIC_ROWS and self._rows.x.shape[1] <= _METRIC_FEATURES:
            fit = learner.with_metric(best)
            if learner.gain(fit, best) > 2 + learner.num_features:
                blend, own = scored(learner.kernel(fit), Learner.with_metric)
                if not are_independent:
                    is_better = self._beats(own, errors)
                else:  # With the likelihood on its side, any fall in a fair contest will do.
                    bar = scored(plain, _unchanged)[1] if kernel is plain else errors
                    is_better = bool(self._weights @ own < self._weights @ bar)
                kernel, errors = (blend, own) if is_better else (kernel, errors)
        # Medians, because the deviations that this corrects are quantiles too.
        seen = np.median(self._row_errors(kernel))
        self.optimism = max(1.0, math.sqrt(np.median(errors) / seen)) if seen else 1.0
        return kernel

    def choose_noise(self, kernel: Kernel) -> Gaussian | None:
        """Gaussian noise in proportion to the length scales, if it clearly beats none.

        What carries over from the subset to all rows is the ratio of the noise to the spacing
        of the rows, which the theory holds constant.
        """
        num_samples, seed = self._training.num_samples, self._training.seed
        base = kernel.kernel if isinstance(kernel, MetricBlend) else kernel
        has_limit = isinstance(base, StationaryKernel)
        if not isinstance(base, ScaledKernel) or not (has_limit or num_samples):
            return None
        x = self._rows.without_copies().x
        inverse_scales = base.inverse_scales(x.shape[1])
        active = inverse_scales > 0
        z = kernel.form(x.shape[1]).coordinates(x).numpy()
        spacing = _spacing(z[:_ROWS])
        if not spacing:
            return None
        # An ignored feature has no length scale to follow, and any noise there is idle.
        unit = 1 / (np.where(active, inverse_scales, 1) * math.sqrt(active.sum()))
        best = plain = self._row_errors(kernel)
        for level in _NOISE_LEVELS:
            candidate = smoothed(kernel, Gaussian(level * spacing * unit), num_samples, seed=seed)
            errors = self._row_errors(candidate)
            if self._weights @ errors >= self._weights @ best:
                break
            best, chosen = errors, level
        if not self._beats(best, plain):
            return None
        return Gaussian(chosen * (_spacing(z) or spacing) * unit)


def _unchanged(learner: Learner, fit: Learned) -> Learned:
    return fit


def _spacing(z: np.ndarray) -> float:
    """The median distance from the first rows to their nearest different row; 0 if none."""
    probes = tf.constant(z[:256])
    nearest = np.full(len(probes), np.inf)
    for part in tiles(z):
        squared = squared_distances(probes, part).numpy()
        nearest = np.minimum(nearest, np.where(squared > 0, squared, np.inf).min(1))
    median = float(np.median(nearest))
    return math.sqrt(median) if median < math.inf else 0.0
