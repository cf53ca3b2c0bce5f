"""Solves a table, and turns the solution into what the estimator keeps."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from keras_kcm._core.progress import progress
from keras_kcm.regression._fitted.deviation import Deviation, calibrated
from keras_kcm.regression._fitted.function import Function
from keras_kcm.regression._kernels.kernels import Kernel
from keras_kcm.regression._solvers.memory import Limits, plan
from keras_kcm.regression._solvers.training import Fit, Training
from keras_kcm.regression._tables.rows import Fold, Rows
from keras_kcm.regression._tables.table import Table

_thread_pools = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def working(stage: str, verbose: bool) -> Iterator[tqdm]:
    """A progress bar, and one thread for BLAS, whose idle ones would spin against TensorFlow's."""
    with (
        _thread_pools().limit(limits=1, user_api="blas"),
        progress(None, stage, " passes", verbose) as bar,
    ):
        yield bar


def solve(
    training: Training, kernel: Kernel, rows: Rows, all_folds: list[Fold], with_folds: bool
) -> tuple[str, Fit]:
    """The route's name and its fit.

    The approximate routes fit the folds even unasked. It costs them little, cells need it, and
    their model then need not keep all rows for later.
    """
    folds = all_folds if with_folds else []
    route = plan(training.limits, rows.x.shape, rows.y.shape[1], [len(f.held) for f in folds])
    if route.num_centers and not with_folds:
        return solve(training, kernel, rows, all_folds, with_folds=True)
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


class Deferred(NamedTuple):
    """What deviations are made from. Given steps need no folds, until deviations are wanted."""

    settings: dict[str, Any]
    kernel: Kernel
    rows: Rows
    folds: list[Fold]
    unit: np.ndarray
    optimism: float  # The factor by which the held-out errors are too small.
    shift: np.ndarray | float = 0.0
    suspects: float = 0.0
    follows_noise: bool = True

    @classmethod
    def of(cls, training: Training, kernel: Kernel, table: Table, optimism: float) -> "Deferred":
        settings = vars(dataclasses.replace(training, tolerance=training.tolerance or 1e-5))
        settings = {k: v for k, v in settings.items() if k != "progress"}
        settings["limits"] = training.limits._asdict()
        return cls(settings, kernel, table.rows, table.folds, table.y_scaling.scale, optimism)

    def run(self, verbose: bool) -> Deviation:
        settings = self.settings | {"limits": Limits(**self.settings["limits"])}
        with working("Fitting the folds", verbose) as bar:
            training = Training(**settings, progress=bar)
            return self.finish(solve(training, self.kernel, self.rows, self.folds, True)[1])

    def finish(self, fit: Fit) -> Deviation:
        form, misses = self.kernel.form(self.rows.x.shape[1]), self.optimism * fit.stop.misses
        return calibrated(
            form, self.rows, fit.folds, misses, fit.descent, fit.stop.num_steps, self.unit
        )
