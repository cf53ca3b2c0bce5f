"""Follows the path of gradient descent and picks where to stop."""

import dataclasses
from typing import NamedTuple, cast

import numpy as np

from keras_kcm.regression._spectrum import Descent, Spectrum
from keras_kcm.regression._systems import System

STOPPING_TIMES = np.unique(np.round(np.logspace(0, 12, 61)).astype(np.int64))
_FLAT = 0.005  # A held-out squared error within this share of the best is as good.


@dataclasses.dataclass(frozen=True)
class ValidationPath:
    """Held-out error along gradient descent.

    Attributes:
        num_steps: Stopping times, `(P,)`, as far as the solver resolved them.
        rmse: The root mean squared error at each, over held-out rows and targets, in the units
            that were fitted: standard deviations of the target if `standardize` is on.
    """

    num_steps: np.ndarray
    rmse: np.ndarray


class Stop(NamedTuple):
    """A point on the path."""

    num_steps: int
    residual: float
    converged: bool
    spectra: list[Spectrum]
    row_errors: np.ndarray  # The squared error of each held-out row.
    path: ValidationPath | None


def _row_errors(
    system: System, spectra: list[Spectrum], descent: Descent, steps: np.ndarray
) -> np.ndarray:
    """Squared errors `(held-out rows, P)`, averaged over targets."""
    errors = np.zeros((len(system.held_out), len(steps)))
    num_targets = system.y.shape[1]
    edges = np.cumsum([0, *map(len, system.folds)])
    for run, spectrum in enumerate(spectra):
        index, target = divmod(run, num_targets)
        if len(system.folds[index]):
            rows = slice(edges[index], edges[index + 1])
            predictions = spectrum.read_out(spectrum.coordinates(descent, steps))[rows]
            errors[rows] += np.square(predictions - system.y[system.folds[index], target, None])
    return errors / num_targets


def _earliest_best(errors: np.ndarray) -> int:
    return int(np.argmax(errors <= (1 + _FLAT) * errors.min()))


def follow(
    system: System, descent: Descent, num_steps: int | None, tolerance: float | None
) -> Stop:
    """Refines the solve until the stopping time, given or best so far, is resolved.

    Without a `tolerance`, the solver's error is held to 3% of the held-out error, and to
    between 1e-5 and 5e-3 of the targets. Where that leaves room for it, the matrix is first
    tried in float32.
    """
    stop = None
    if tolerance is None or tolerance >= 1e-4:
        stop = _follow(system, descent, num_steps, tolerance, "float32")
    stop = stop or _follow(system, descent, num_steps, tolerance, "float64")
    return cast(Stop, stop)


def _follow(
    system: System, descent: Descent, num_steps: int | None, tolerance: float | None, dtype: str
) -> Stop | None:
    """Returns `None` as soon as float32 rounding would take half of the tolerance."""
    steps = STOPPING_TIMES if num_steps is None else np.array([num_steps])
    size = np.sqrt(np.mean(np.square(system.y))) or 1.0
    for spectra in system.rounds(dtype):
        descent.check_stable(max(spectrum.eigenvalues[-1] for spectrum in spectra))
        rounding = system.rounding * np.max([each.gain(descent, steps) for each in spectra], 0)
        unsolved = np.max([each.residual(descent, steps) for each in spectra], 0)
        residuals = rounding + unsolved * system.residual_scale(descent, steps)
        rows = _row_errors(system, spectra, descent, steps)
        errors = rows.sum(0) / max(len(rows), 1)
        relative = np.sqrt(errors) / size
        allowed = np.clip(0.03 * relative, tolerance or 1e-5, tolerance or 5e-3)
        resolved = residuals <= allowed
        best = _earliest_best(errors)
        system.progress.set_postfix_str(
            f"{steps[best]:.2g} steps, residual {residuals[best]:.1e}", refresh=False
        )
        if rounding[best] > allowed[best] / 2:
            return None
        if resolved[best]:
            break
    converged = bool(resolved[best])
    if not converged and resolved.any():  # Settle for a time whose iterate is known.
        best = _earliest_best(np.where(resolved, errors, np.inf))
    path = None
    if num_steps is None:
        shown = np.logical_and.accumulate(residuals <= 0.2 * relative)
        shown[: best + 1] = True
        path = ValidationPath(steps[shown], np.sqrt(errors[shown]))
    return Stop(int(steps[best]), float(residuals[best]), converged, spectra, rows[:, best], path)
