"""Compares kernels and smoothing scales on held-out rows."""

import math

import numpy as np
import tensorflow as tf

from keras_kcm.noise import Gaussian
from keras_kcm.regression._folds import held_out_folds
from keras_kcm.regression._forms import tiles
from keras_kcm.regression._kernels import Kernel, ScaledKernel, StationaryKernel
from keras_kcm.regression._memory import Limits, plan
from keras_kcm.regression._path import follow
from keras_kcm.regression._profiles import squared_distances
from keras_kcm.regression._smoothing import smoothed
from keras_kcm.regression._training import Training

_ROWS = 1400
_PRODUCTS = 200
_NOISE_LEVELS = (0.25, 0.5, 1.0, 2.0)  # Typical length of a draw, over the spacing of the rows.


class Search:
    """Scores candidates on the same folds of the same random subset of the rows."""

    def __init__(
        self, training: Training, x: np.ndarray, y: np.ndarray, groups: np.ndarray
    ) -> None:
        rng = np.random.default_rng(training.seed)
        self._training, self._x, self._order = training, x, rng.permutation(len(x))
        rows = self._order[:_ROWS]
        self._subset, self._targets = x[rows], y[rows]
        self._folds = held_out_folds(groups[rows], rng)
        self._scored: dict[Kernel, np.ndarray] = {}

    def _row_errors(self, kernel: Kernel) -> np.ndarray:
        if kernel not in self._scored:
            training, x, y = self._training, self._subset, self._targets
            limits = Limits("auto", training.limits.memory_budget, _PRODUCTS, None)
            route = plan(limits, x.shape, y.shape[1], list(map(len, self._folds)))
            form = kernel.form(x.shape[1])
            descent = training.descent(form, self._x)
            # Only the full matrix knows the stability limit, so the search stays below it.
            safe = descent._replace(
                step_size=min(descent.step_size, 1 / (len(x) * (form.peak(x) or 1)))
            )
            system = training.system(form, x, y, self._folds, route)
            self._scored[kernel] = follow(system, safe, training.num_steps, None).row_errors
        return self._scored[kernel]

    def _beats(self, challenger: Kernel, holder: Kernel) -> bool:
        """Whether the held-out error falls by more than one standard error."""
        gains = self._row_errors(holder) - self._row_errors(challenger)
        return bool(gains.mean() > gains.std() / math.sqrt(len(gains)))

    def choose_kernel(self, candidates: list[Kernel]) -> Kernel:
        """The first candidate, unless a later one clearly beats it."""
        return next(
            (each for each in candidates[1:] if self._beats(each, candidates[0])), candidates[0]
        )

    def choose_noise(self, kernel: Kernel) -> Gaussian | None:
        """Gaussian noise in proportion to the length scales, if it clearly beats none.

        What carries over from the subset to all rows is the ratio of the noise to the spacing
        of the rows, which the theory holds constant.
        """
        num_samples, seed = self._training.num_samples, self._training.seed
        has_limit = isinstance(kernel, StationaryKernel)
        if not isinstance(kernel, ScaledKernel) or not (has_limit or num_samples):
            return None
        inverse_scales = kernel.inverse_scales(self._x.shape[1])
        active = inverse_scales > 0
        z = self._x[np.ix_(self._order, active)] * inverse_scales[active]
        spacing = _spacing(z[:_ROWS])
        if not spacing:
            return None
        # An ignored feature has no length scale to follow, and any noise there is idle.
        unit = 1 / (np.where(active, inverse_scales, 1) * math.sqrt(active.sum()))
        best: Kernel = kernel
        for level in _NOISE_LEVELS:
            candidate = smoothed(kernel, Gaussian(level * spacing * unit), num_samples, seed=seed)
            if self._row_errors(candidate).mean() >= self._row_errors(best).mean():
                break
            best, chosen = candidate, level
        if not self._beats(best, kernel):
            return None
        return Gaussian(chosen * (_spacing(z) or spacing) * unit)


def _spacing(z: np.ndarray) -> float:
    """The median distance from the first rows to their nearest different row; 0 if none."""
    if not z.size:
        return 0.0
    probes = tf.constant(z[:256])
    nearest = np.full(len(probes), np.inf)
    for part in tiles(z):
        squared = squared_distances(probes, part).numpy()
        nearest = np.minimum(nearest, np.where(squared > 0, squared, np.inf).min(1))
    median = float(np.median(nearest))
    return math.sqrt(median) if median < math.inf else 0.0
