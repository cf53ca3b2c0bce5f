"""Sets the deviation's shape and scale from held-out errors."""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.stats import norm

from keras_kcm.regression._fitted.deviation import Deviation, doubt_at
from keras_kcm.regression._fitted.fitting import solve, working
from keras_kcm.regression._fitted.ramps import fitted_ramps
from keras_kcm.regression._kernels.forms import Form, tiles
from keras_kcm.regression._kernels.kernels import Kernel
from keras_kcm.regression._solvers.memory import Limits
from keras_kcm.regression._solvers.training import Fit, Training
from keras_kcm.regression._tables.rows import Fold, Rows, held_weights, usual_weight

_LANDMARKS = 512
_LEVEL = 0.9  # The central interval that is made exact. Others are as for normal errors.
_UNSEEN = 1 / 3  # Of the usual error: what is left where a rare value has not yet occurred.
_SLOPES = np.array([0, 0.03, 0.1, 0.3, 1, 3, 10])


class Calibration(NamedTuple):
    """What a `Deviation` is made from. With given steps the folds wait until one is wanted."""

    settings: dict[str, Any]  # Those of a `Training`.
    kernel: Kernel
    rows: Rows
    folds: list[Fold]
    intercept: np.ndarray  # A prediction is `intercept + unit * (fit + shift)`.
    unit: np.ndarray
    optimism: float  # The factor by which the held-out errors are too small.
    shift: np.ndarray | float = 0.0
    suspects: float = 0.0  # Their share of the weight. They are not among the rows.
    follows_noise: bool = True  # False in pickles of version 2.

    def run(self, verbose: bool) -> Deviation:
        settings: dict[str, Any] = self.settings | {"limits": Limits(**self.settings["limits"])}
        settings["tolerance"] = settings["tolerance"] or 1e-5
        with working("Fitting the folds", verbose) as bar:
            training = Training(**settings, progress=bar)
            return self.finish(solve(training, self.kernel, self.rows, self.folds, True)[1])

    def finish(self, fit: Fit) -> Deviation:
        rows, descent, form = self.rows, fit.descent, self.kernel.form(self.rows.x.shape[1])
        penalty = (1 / max(fit.stop.num_steps, 1) + descent.weight_decay) / descent.step_size
        parts = []
        for fold in fit.folds:
            given = _conditioned(form, rows.trained_on(fold), penalty)
            parts += [doubt_at(form, x, *given) for x in tiles(rows.x[fold.held])]
        doubt, weights = np.concatenate(parts), held_weights(fit.folds)
        errors = np.abs(self.optimism * fit.stop.misses + self.shift)
        largest = errors.max(0)
        if self.follows_noise:  # However heavy a row is, its error is one draw.
            weights = np.minimum(weights, usual_weight(weights))
            weights /= weights.sum()

        def quantile(values: np.ndarray, level: float) -> np.ndarray:
            # A new row ranks among the held-out ones and itself, so few need a higher level.
            level = min(1, level * (1 + weights @ weights))
            return np.quantile(values, level, axis=0, weights=weights, method="inverted_cdf")

        # The most likely slope under Laplace errors, which a few large ones do not decide.
        slopes = _SLOPES / (weights @ doubt or 1)
        shapes = np.sqrt(1 + doubt[:, None] * slopes)
        sizes = np.einsum("h,ht,hs->ts", weights, errors, 1 / shapes)
        chosen = np.argmin(np.log(sizes + 1e-300) + weights @ np.log(shapes), 1)
        errors, level = errors / shapes[:, chosen], _LEVEL / (1 - self.suspects)
        local: tuple[np.ndarray, ...] = ()
        # Where most targets are one value, so are most errors, and their quantile says nothing.
        is_lumped = self.follows_noise & (np.mean(rows.y == np.median(rows.y, 0), 0) > 0.5)
        if self.follows_noise:
            least = _UNSEEN * np.sqrt(weights @ np.square(errors)) * is_lumped
            errors, local = self._evened(fit, np.hypot(errors, least), weights, is_lumped)
            # Each term fitted to these errors, the stopping time too, costs (level - 1/2) a row.
            terms = 1 + (len(local[1]) / len(self.unit) if local else 0)
            level += (_LEVEL - 0.5) * terms * (weights @ weights)
        floor = np.square(quantile(errors, level) / norm.ppf(0.5 + _LEVEL / 2))
        floor = np.where(is_lumped, weights @ np.square(errors), floor)

        landmarks, whitener = _conditioned(form, rows, penalty)
        edge, peak = quantile(doubt, 0.99), form.peak(landmarks) or 1
        signal = np.mean(np.square(whitener @ rows.y[:_LANDMARKS]), 0)
        # Far from all rows the prediction is 0, and misses by as much as the targets' own size.
        far = np.average(np.square(rows.y), 0, rows.weights) / max(peak - edge, 1e-3 * peak)
        variance = floor, floor * slopes[chosen], np.maximum(signal, far)
        local = (*local, np.square(largest)) if local else ()
        return Deviation(landmarks, whitener, edge[None], *variance, self.unit, *local)

    def _evened(
        self, fit: Fit, errors: np.ndarray, weights: np.ndarray, is_lumped: np.ndarray
    ) -> tuple[np.ndarray, Any]:
        """The errors over their local size, and the three arrays that give that size, if any."""
        held = self.rows.take(np.concatenate([fold.held for fold in fit.folds]))
        mean = self.intercept + self.unit * (held.y + fit.stop.misses + self.shift)
        inputs, units = np.hstack([held.x, mean]), held.units()
        ramps, starts, gains = [], [], []
        for target, own in enumerate(errors.T):
            columns = [*range(held.x.shape[1]), held.x.shape[1] + target]
            for at, foot, top, gain in fitted_ramps(
                inputs[:, columns], own, weights, units, None if is_lumped[target] else _LEVEL
            ):
                ramps.append(np.eye(1, inputs.shape[1], columns[at])[0] / (top - foot))
                starts.append(-foot / (top - foot))
                gains.append(np.eye(1, errors.shape[1], target)[0] * gain)
        if not ramps:
            return errors, ()
        local = np.transpose(ramps), np.array(starts), np.array(gains)
        return errors / np.exp(np.clip(inputs @ local[0] + starts, 0, 1) @ gains), local


def _conditioned(form: Form, rows: Rows, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """The first rows, and the inverse factor of their covariance."""
    x, weights = rows.x[:_LANDMARKS].copy(), rows.weights[:_LANDMARKS]
    matrix = form.matrix(x, x).numpy()
    noise = np.maximum(penalty / weights, 1e-11 * (matrix.trace() or 1))
    factor, failed = lapack.dpotrf(matrix + np.diag(noise), lower=True)
    if failed:  # Rounding in the distances, beside wild cells, outweighs the noise.
        return _conditioned(form, rows, 100 * np.max(noise * weights))
    return x, lapack.dtrtri(factor, lower=True)[0]
