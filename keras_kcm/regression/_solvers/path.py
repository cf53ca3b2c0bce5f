"""Follows the path of gradient descent and picks where to stop."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
from matplotlib.axes import Axes

from keras_kcm.regression._solvers.spectrum import Descent, Spectrum
from keras_kcm.regression._solvers.systems import System
from keras_kcm.regression._tables.rows import held_weights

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


def plot_paths(
    path: ValidationPath, chosen: int, cells: ValidationPath | None, unit: str, ax: Axes | None
) -> Axes:
    """Draws a fit's path with its stopping time, and that of its cells if it has any."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    (line,) = ax.semilogx(path.num_steps, path.rmse, marker=".")
    ax.axvline(chosen, color=line.get_color(), linestyle="--", label=f"chosen: {chosen:.2g} steps")
    if cells is not None:
        ax.semilogx(cells.num_steps, cells.rmse, marker=".", label="the cells, from there")
    ax.set(xlabel="Gradient steps", ylabel=f"Held-out RMSE{unit}")
    ax.legend()
    return ax


class Stop(NamedTuple):
    """A point on the path."""

    num_steps: int
    residual: float
    converged: bool
    spectra: list[Spectrum]
    misses: np.ndarray  # (h, T): the prediction less the target, at each held-out row.
    path: ValidationPath | None


def _misses(
    system: System, spectra: list[Spectrum], descent: Descent, steps: np.ndarray
) -> Iterator[tuple[slice, int, np.ndarray]]:
    """For each run, its place among the held-out rows, its target, and its errors `(rows, P)`."""
    y = system.rows.y
    edges = np.cumsum([0, *(len(fold.held) for fold in system.folds)])
    for run, spectrum in enumerate(spectra):
        index, target = divmod(run, y.shape[1])
        if len(held := system.folds[index].held):
            place = slice(edges[index], edges[index + 1])
            predictions = spectrum.read_out(spectrum.coordinates(descent, steps))[place]
            yield place, target, predictions - y[held, target, None]


def earliest_best(errors: np.ndarray) -> int:
    """The first index whose squared error is as good as the least.

    Once the error has doubled, the fit swings wildly, and a later dip is a fluke of a few rows.
    """
    errors = errors[~np.logical_or.accumulate(errors > 2 * errors[0])]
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
    y, weights = system.rows.y, held_weights(system.folds)
    size = np.sqrt(np.average(np.square(y), 0, system.rows.weights).mean()) or 1.0
    for spectra in system.rounds(dtype):
        descent.check_stable(max(spectrum.eigenvalues[-1] for spectrum in spectra))
        rounding = system.rounding * np.max([each.gain(descent, steps) for each in spectra], 0)
        unsolved = np.max([each.residual(descent, steps) for each in spectra], 0)
        residuals = rounding + unsolved * system.residual_scale(descent, steps)
        errors = np.zeros(len(steps))
        for place, _, part in _misses(system, spectra, descent, steps):
            errors += np.einsum("h,hp->p", weights[place], np.square(part)) / y.shape[1]
        relative = np.sqrt(errors) / size
        allowed = np.clip(0.03 * relative, tolerance or 1e-5, tolerance or 5e-3)
        resolved = residuals <= allowed
        best = earliest_best(errors)
        system.progress.set_postfix_str(
            f"{steps[best]:.2g} steps, residual {residuals[best]:.1e}", refresh=False
        )
        if rounding[best] > allowed[best] / 2:
            return None
        if resolved[best]:
            break
    converged = bool(resolved[best])
    if not converged and resolved.any():  # Settle for a time whose iterate is known.
        best = earliest_best(np.where(resolved, errors, np.inf))
    path = None
    if num_steps is None:
        shown = np.logical_and.accumulate(residuals <= 0.2 * relative)
        shown[: best + 1] = True
        path = ValidationPath(steps[shown], np.sqrt(errors[shown]))
    misses = np.zeros((len(weights), y.shape[1]))
    for place, target, part in _misses(system, spectra, descent, steps[[best]]):
        misses[place, target] = part[:, 0]
    return Stop(int(steps[best]), float(residuals[best]), converged, spectra, misses, path)
