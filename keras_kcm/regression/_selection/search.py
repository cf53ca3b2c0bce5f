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
_JUDGES = 120  # Held-out rows that suffice to judge a metric, which is slow to learn again.
_CLEAR = 2  # A lead, in standard errors, that having seen the rows does not explain.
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
        self._fold_of = np.repeat(np.arange(len(self._folds)), [len(f.held) for f in self._folds])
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

    def _lead(self, challenger: np.ndarray, holder: np.ndarray) -> float:
        """The fall in held-out error, in standard errors, on the rows that the challenger scored.

        Rows of one group or one stretch of time are alike, so the spread between folds counts too.
        """
        weights, gains = self._weights[: len(challenger)], holder[: len(challenger)] - challenger
        by_row = weights * (gains - np.average(gains, weights=weights))
        parts = [np.bincount(each[: len(gains)], by_row) for each in (self._fold_of, self._groups)]
        return weights @ gains / (max(map(np.linalg.norm, [by_row, *parts])) + 1e-300)

    def choose_kernel(self, are_independent: bool) -> Kernel:
        """The linear kernel, unless a richer one does better on rows that it was not learned from.

        It must lead by one standard error, or by half of one if the likelihood is on its side. A
        likelier metric needs any lead. The likelihood counts only if the rows `are_independent`.
        A single fold is simply left out of the learning. With several, that is repeated.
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

        def relearned(
            count: int, again: Callable[[Learner, Learned], Learned] | None = None
        ) -> np.ndarray:
            """The errors on the first `count` folds, of kernels learned without each."""
            parts = []
            for index, fold in enumerate(self._folds[:count]):
                own, fit = afresh(index)
                fit = again(own, fit) if again and not own.is_trivial else fit
                parts.append(self._errors(own.kernel(fit), [fold], own.penalty(fit)))
            return np.concatenate(parts)

        def wins(own: np.ndarray, bar: np.ndarray, lead: float) -> bool:
            return self._lead(own, bar) > (lead if are_independent else 1)

        def is_likelier(new: Learned, old: Learned) -> bool:
            return learner.gain(new, old) > 2 + learner.num_features

        linear, plain = learner.linear(), learner.kernel(best)
        bar, errors = self._row_errors(learner.kernel(linear)), self._row_errors(plain)
        if not is_apart and (is_wide or self._lead(errors, bar) < _CLEAR):
            errors = relearned(len(folds))
        kernel, rival = plain, learner.one_scale(best.nu) if is_wide else others[0]
        if is_wide or rival.value < best.value + _CLOSE:
            own = (
                relearned(len(folds), lambda own, _: own.one_scale(best.nu, rival))
                if is_wide and not is_apart
                else self._row_errors(learner.kernel(rival))
            )
            if self._lead(own, errors if is_wide else self._row_errors(plain)) > 1:
                kernel, errors = learner.kernel(rival), own
        if not wins(errors, bar, 1) and not (
            wins(errors, bar, 0.5) and is_likelier(best, learner.with_noise(linear))
        ):
            kernel, errors = learner.kernel(linear), bar

        if learner.num_rows >= _METRIC_ROWS and self._rows.x.shape[1] <= _METRIC_FEATURES:
            fit = learner.with_metric(best)
            if is_likelier(fit, best):
                blend, count = learner.kernel(fit), 1 + self._fold_of[:_JUDGES][-1]
                own = self._row_errors(blend) if is_apart else relearned(count, Learner.with_metric)
                if wins(own, relearned(count) if kernel is plain and not is_apart else errors, 0):
                    kernel, errors = blend, own
        # Roots of absolute errors: like the quantiles that this corrects, no few rows decide them.
        weights, seen = self._weights[: len(errors)], self._row_errors(kernel)[: len(errors)]
        if size := weights @ seen**0.25:
            self.optimism = max(1.0, (weights @ errors**0.25 / size) ** 2)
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
        if self._lead(best, plain) <= 1:
            return None
        return Gaussian(chosen * (_spacing(z) or spacing) * unit)


def _spacing(z: np.ndarray) -> float:
    """The median distance from the first rows to their nearest different row; 0 if none."""
    probes = tf.constant(z[:256])
    nearest = np.full(len(probes), np.inf)
    for part in tiles(z):
        squared = squared_distances(probes, part).numpy()
        nearest = np.minimum(nearest, np.where(squared > 0, squared, np.inf).min(1))
    median = float(np.median(nearest))
    return math.sqrt(median) if median < math.inf else 0.0
