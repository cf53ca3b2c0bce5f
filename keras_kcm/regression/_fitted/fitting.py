"""Solves a table, and turns the solution into what the estimator keeps."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from keras_kcm._core.progress import progress
from keras_kcm.regression._fitted.function import Function
from keras_kcm.regression._kernels.kernels import Kernel
from keras_kcm.regression._solvers.memory import plan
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


def centered(function: Function, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Function:
    """With the intercept at which predictions at `x` average to the mean of `y`."""
    shift = weights / weights.sum() @ (y - function(x))
    return function._replace(intercept=function.intercept + shift)
