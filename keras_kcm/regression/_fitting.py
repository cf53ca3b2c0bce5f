"""Solves a table, and turns the solution into what the estimator keeps."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from keras_kcm._core.progress import progress
from keras_kcm.regression._deviation import Deviation, calibrated
from keras_kcm.regression._function import Function
from keras_kcm.regression._kernels import Kernel
from keras_kcm.regression._memory import plan
from keras_kcm.regression._table import Table
from keras_kcm.regression._training import Fit, Training


def solve(training: Training, kernel: Kernel, table: Table, with_folds: bool) -> tuple[str, Fit]:
    """The route's name and its fit.

    The approximate routes fit the folds even unasked. It costs them little, cells need it, and
    their model then need not keep all rows for later.
    """
    rows, folds = table.rows, table.folds if with_folds else []
    route = plan(training.limits, rows.x.shape, rows.y.shape[1], [len(f.held) for f in folds])
    if route.num_centers and not with_folds:
        return solve(training, kernel, table, with_folds=True)
    return route.solver, training.run(kernel.form(rows.x.shape[1]), rows, folds, route)


def in_given_order(fit: Fit, table: Table, weights: np.ndarray) -> Fit:
    """An exact fit with a centre for each given row that it used. Copies share a coefficient."""
    used = table.position >= 0
    position = table.position[used]
    shares = weights[used] / table.rows.weights[position]
    return fit._replace(
        centers=fit.centers[position], weights=fit.weights[position] * shares[:, None]
    )


def as_function(fit: Fit, kernel: Kernel, table: Table) -> Function:
    """In the units of the given targets."""
    intercept, unit, _ = table.y_scaling
    cells = fit.local.cells if fit.local else None
    if cells is not None:
        cells = cells._replace(coefficients=cells.coefficients * unit)
    return Function(kernel, table.x_scaling, fit.centers, fit.weights * unit, intercept, cells)


def deviation_of(fit: Fit, kernel: Kernel, table: Table, optimism: float) -> Deviation:
    """From the held-out errors of `fit`, which are too small by the factor `optimism`."""
    form, misses = kernel.form(table.rows.x.shape[1]), optimism * fit.stop.misses
    unit = table.y_scaling.scale
    return calibrated(form, table.rows, fit.folds, misses, fit.descent, fit.stop.num_steps, unit)


class Deferred(NamedTuple):
    """What it takes to fit the folds later. Given steps need none, unless deviations are wanted."""

    settings: dict[str, Any]
    kernel: Kernel
    table: Table
    optimism: float

    @classmethod
    def of(cls, training: Training, kernel: Kernel, table: Table, optimism: float) -> "Deferred":
        settings = vars(dataclasses.replace(training, tolerance=training.tolerance or 1e-5))
        return cls({k: v for k, v in settings.items() if k != "progress"}, kernel, table, optimism)

    def run(self, verbose: bool) -> Deviation:
        with progress(None, "Fitting the folds", " passes", verbose) as bar:
            training = Training(**self.settings, progress=bar)
            _, fit = solve(training, self.kernel, self.table, with_folds=True)
        return deviation_of(fit, self.kernel, self.table, self.optimism)
