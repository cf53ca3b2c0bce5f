"""Gradient descent within each cell, on what a fit of low rank leaves over.

Fine detail needs so many steps that plain Lanczos is slow. A cell is small enough to factorise,
and Lanczos on `shift (K + shift)^-1` resolves all times near `1 / (step_size shift)` in about
twenty solves.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from keras_kcm.regression._checks import MAX_STEPS
from keras_kcm.regression._kernels.forms import Form
from keras_kcm.regression._solvers.cells import Cells
from keras_kcm.regression._solvers.lanczos import Lanczos
from keras_kcm.regression._solvers.memory import Plan
from keras_kcm.regression._solvers.path import ValidationPath, earliest_best
from keras_kcm.regression._solvers.spectrum import Descent, Spectrum
from keras_kcm.regression._tables.rows import Fold, Rows, held_weights

_PATH_SOLVES, _MAX_SOLVES = 24, 128
_DECADES = np.linspace(-2, 1.6, 19)  # The times tried, around that of the shift.
_PILOT_ROWS = 400
_LEAST_SHIFT = 1e-13  # Of the trace.


class Local(NamedTuple):
    """The cells' fit."""

    cells: Cells | None  # `None` if they do not lower the held-out error.
    path: ValidationPath
    misses: np.ndarray  # (h, T): the error of the whole model at each held-out row.
    residual: float


class LocalDescent:
    """Chooses one stopping time for all cells on held-out rows, and then fits them."""

    def __init__(
        self, form: Form, rows: Rows, descent: Descent, route: Plan, progress: tqdm
    ) -> None:
        self._form, self._rows, self._descent = form, rows, descent
        self._workers, self._progress = route.workers, progress
        self._cells = Cells.around(form, rows.x, route.cell_size, rows.y.shape[1])
        self._compiled = form.worth_compiling(self._cells.members.size * route.cell_size)
        trace = rows.weights[self._cells.members].sum(1).max() * (form.peak(rows.x) or 1)
        self._latest = min(MAX_STEPS, 1 / (descent.step_size * _LEAST_SHIFT * trace))

    def run(
        self,
        folds: list[Fold],
        leftovers: list[np.ndarray],
        start: int,
        most: int | None,
        tolerance: float | None,
    ) -> Local:
        """`leftovers` are the targets less each fold's fit, and last less the fit on all rows.

        The search for a time begins at `start` and does not go beyond `most`.
        """
        self._latest = min(self._latest, max(1, MAX_STEPS if most is None else most))
        shares = [self._cells.shares(self._form, self._rows.x[f.held]).numpy() for f in folds]
        visits = np.argwhere(np.transpose([each.any(0) for each in shares]))  # (cell, fold)
        visits = visits[np.random.default_rng(0).permutation(len(visits))]
        seen = np.cumsum([np.count_nonzero(shares[fold][:, cell]) for cell, fold in visits])
        pilot = visits[: 2 + np.searchsorted(seen, _PILOT_ROWS)]

        time = float(np.clip(start, 1, self._latest))
        for some, attempts in ((pilot, 6), (visits, 2)):
            for _ in range(attempts):
                steps, misses, weights = self._path(time, some, folds, shares, leftovers)
                errors = weights @ np.mean(np.square(misses), 1)
                # Left of its best the path can be flat for decades, so the pilot looks on.
                best = int(errors.argmin()) if some is pilot else earliest_best(errors)
                tried, time = time, float(steps[best] or time)
                if not best or 1 / 10 <= time / tried <= 10:
                    break
        best = best if most != 0 else 0
        path = ValidationPath(steps[1:], np.sqrt(errors[1:]))
        if not best:
            return Local(None, path, misses[..., 0], 0.0)
        size = np.sqrt(np.mean(np.square(self._rows.y))) or 1.0
        tolerance = tolerance or float(np.clip(0.03 * np.sqrt(errors[best]) / size, 1e-5, 5e-3))
        residual = self._fit(int(steps[best]), leftovers[-1], tolerance * size) / size
        return Local(self._cells, path, misses[..., best], residual)

    def _path(
        self,
        time: float,
        visits: np.ndarray,
        folds: list[Fold],
        shares: list[np.ndarray],
        leftovers: list[np.ndarray],
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Times `(P,)` from 0, misses `(h, T, P)`, and weights for the rows that were reached."""
        times = np.clip(time * 10**_DECADES, 1, self._latest)
        steps = np.unique(np.append(times, 0).round().astype(np.int64))

        def predict(visit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            cell, index = visit
            fold, inside = folds[index], np.flatnonzero(shares[index][:, cell])
            members = self._cells.members[cell]
            members = members[fold.train[members] > 0]
            x, values = self._rows.x, np.zeros((len(inside), self._rows.y.shape[1], len(steps)))
            if len(members):
                *_, spectra = self._rounds(
                    members, fold.train, leftovers[index], time, _PATH_SOLVES
                )
                cross = self._form.matrix(x[fold.held[inside]], x[members], compiled=False)
                for target, each in enumerate(spectra):
                    coefficients = each.expand(each.coordinates(self._descent, steps))
                    values[:, target] = tf.matmul(cross, coefficients)
            return inside, values

        sums = [np.zeros((len(f.held), self._rows.y.shape[1], len(steps))) for f in folds]
        totals = [np.zeros(len(fold.held)) for fold in folds]
        for (cell, index), (inside, values) in zip(
            visits, self._each(predict, visits), strict=True
        ):
            sums[index][inside] += shares[index][inside, cell, None, None] * values
            totals[index][inside] += shares[index][inside, cell]
        total = np.concatenate(totals)
        wanted = np.concatenate([leftovers[index][f.held] for index, f in enumerate(folds)])
        misses = np.concatenate(sums) / np.maximum(total, 1e-300)[:, None, None] - wanted[..., None]
        weights = held_weights(folds) * total
        return steps, misses, weights / weights.sum()

    def _fit(self, num_steps: int, leftover: np.ndarray, allowed: float) -> float:
        """Fills in the coefficients, and returns the most that a last round moved a cell's fit."""
        steps = np.array([num_steps])

        def fit(cell: int) -> float:
            members = self._cells.members[cell]
            values, error = np.full_like(leftover[members], np.inf), np.inf
            for spectra in self._rounds(
                members, self._rows.weights, leftover, num_steps, _MAX_SOLVES
            ):
                ends = [(each, each.coordinates(self._descent, steps)) for each in spectra]
                before, values = values, np.hstack([each.read_out(end) for each, end in ends])
                is_exact = not any(each.leak.any() for each in spectra) or len(members) <= 16
                error = 0.0 if is_exact else np.sqrt(np.mean(np.square(values - before)))
                if error <= allowed:
                    break
            self._cells.coefficients[cell] = np.hstack([each.expand(end) for each, end in ends])
            return error

        return max(self._each(fit, range(len(self._cells.members))))

    def _each(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """TensorFlow factorises a matrix on one core, so several cells are solved at once."""
        with ThreadPoolExecutor(self._workers) as pool:
            for result in pool.map(function, items):
                self._progress.update()
                yield result

    def _rounds(
        self, members: np.ndarray, weights: np.ndarray, y: np.ndarray, time: float, most: int
    ) -> Iterator[list[Spectrum]]:
        """Ever better spectra of a cell, which read out the values at its own rows."""
        x, roots = self._rows.x[members], np.sqrt(weights[members])
        shift = (1 / time + self._descent.weight_decay) / self._descent.step_size
        matrix = self._form.matrix(x, x, self._compiled)
        diagonal = tf.linalg.diag_part(matrix) + shift / weights[members]
        factor = tf.linalg.cholesky(tf.linalg.set_diag(matrix, diagonal))
        if not np.isfinite(tf.linalg.diag_part(factor)).all():
            yield from self._rounds(members, weights, y, time / 100, most)
            return

        def product(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            solved = tf.linalg.cholesky_solve(factor, (vectors / roots).T).numpy().T
            return shift * solved / roots, np.zeros((len(vectors), 0))

        def of_the_kernel(inverted: Spectrum) -> Spectrum:
            values = np.clip(inverted.eigenvalues, 1e-30, 1)

            def expand(coordinates: np.ndarray) -> np.ndarray:
                return roots[:, None] * inverted.expand(coordinates)

            return inverted._replace(
                eigenvalues=shift * (1 / values - 1),
                components=inverted.components / values,
                expand=expand,
                read_out=lambda coordinates: tf.matmul(matrix, expand(coordinates)).numpy(),
            )

        # Starting one solve in keeps errors out of the large eigenvalues, which would amplify them.
        for spectra in Lanczos(product, product(y[members].T * roots)[0]).rounds(most):
            yield [of_the_kernel(each) for each in spectra]
