"""The linear systems of a fit: all rows and each fold, exact or of low rank."""

import abc
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from keras_kcm.regression._kernels.forms import TILE, Form
from keras_kcm.regression._solvers.lanczos import Lanczos, Product, eigen_spectra
from keras_kcm.regression._solvers.memory import Plan
from keras_kcm.regression._solvers.operators import KernelMatrix, symmetric_product
from keras_kcm.regression._solvers.spectrum import Descent, Spectrum
from keras_kcm.regression._tables.rows import Fold, Rows

_EIGEN_CENTERS = 1024


class System(abc.ABC):
    """The regression of `rows`, once with the weights W of each fold.

    The descent is on `sqrt(W) K sqrt(W)`, which for whole numbers is descent on repeated rows.
    Spectra come in the order of the folds and, within one, of the targets; each reads out
    predictions for the held-out rows of all folds, in order.
    """

    def __init__(
        self, form: Form, rows: Rows, folds: list[Fold], plan: Plan, progress: tqdm
    ) -> None:
        self.form, self.rows, self.folds = form, rows, folds
        self.plan, self.progress = plan, progress
        self.held_out = np.concatenate([fold.held for fold in folds])
        self.centers = rows.x
        self.num_products = 0
        self.rounding = 0.0  # The error of a product with a unit vector, if in float32.

    @abc.abstractmethod
    def rounds(self, dtype: str) -> Iterator[list[Spectrum]]:
        """Yields ever more accurate spectra. A large matrix may be stored as `dtype`."""

    def residual_scale(self, descent: Descent, steps: np.ndarray) -> np.ndarray | float:
        """Turns the solver's relative residual into a bound on the error relative to `y`."""
        return 1.0

    def weights(self, coefficients: np.ndarray) -> np.ndarray:
        """Turns what the last fold's spectra expand to into weights on `centers`."""
        return np.sqrt(self.folds[-1].train)[:, None] * coefficients

    def _lanczos(self, product: Product, start: np.ndarray) -> Iterator[list[Spectrum]]:
        def counted(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            self.num_products += 1
            self.progress.update()
            return product(vectors)

        return Lanczos(counted, start).rounds(self.plan.max_products)


class EigenSystem(System):
    """One eigendecomposition for each fold."""

    def rounds(self, dtype: str) -> Iterator[list[Spectrum]]:
        matrix = self.form.matrix(self.rows.x, self.rows.x)
        if not np.isfinite(matrix).all():
            raise ValueError("The kernel matrix is not finite. Rescale the data.")
        spectra = []
        for fold in self.folds:
            kept = np.flatnonzero(fold.train)
            roots = np.sqrt(fold.train[kept])[:, None]
            columns = tf.gather(matrix, kept, axis=1) * roots.T
            spectra += eigen_spectra(
                tf.gather(columns, kept) * roots,
                self.rows.y[kept] * roots,
                tf.gather(columns, self.held_out),
            )
            self.progress.update()
        yield spectra


class LanczosSystem(System):
    """One pass over the whole matrix advances every fold, as vectors with zeros in its rows."""

    def rounds(self, dtype: str) -> Iterator[list[Spectrum]]:
        x, y = self.rows.x, self.rows.y
        matrix = KernelMatrix(self.form, x, self.plan.matrix_bytes, dtype)
        roots = np.repeat(np.sqrt([fold.train for fold in self.folds]), y.shape[1], 0)
        self.rounding = matrix.rounding(len(roots)) * self.rows.weights.max()

        def product(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            image = matrix(vectors * roots)
            return image * roots, image[:, self.held_out]

        return self._lanczos(product, roots * np.tile(y.T, (len(self.folds), 1)))


class LowRankSystem(System):
    """Descent with the Nystrom kernel `K(., C) K(C, C)^-1 K(C, .)` of uniformly drawn centres C.

    With `K(C, C) = L L'` and features `F = K(X, C) L^-T`, the iterate is `g(F'WF) F'Wy` in feature
    space. One pass over the rows builds `F'WF`, and memory does not grow with their number.
    """

    def _factorize(self) -> tf.Tensor:
        matrix = self.form.matrix(self.centers, self.centers)
        diagonal = tf.linalg.diag_part(matrix)
        for jitter in (1e-13, 1e-11, 1e-9):
            shifted = tf.linalg.set_diag(matrix, diagonal + jitter * tf.reduce_sum(diagonal))
            factor = tf.linalg.cholesky(shifted)  # NaN, not an error, if it fails.
            if np.isfinite(tf.linalg.diag_part(factor)).all():
                return factor
        raise ValueError("The kernel matrix of the centres has no factor. Rescale the data.")

    def _features(self, rows: np.ndarray) -> tf.Tensor:
        compiled = self.form.worth_compiling(len(self.rows.x) * len(self.centers))
        return tf.linalg.triangular_solve(
            self._factor, self.form.matrix(self.centers, rows, compiled)
        )

    def _moments(self, weights: np.ndarray) -> tuple[tf.Tensor, tf.Tensor]:
        """`F'WF` and `F'Wy`. Only the lower triangle of the first is computed, in bands."""
        size, used = len(self.centers), np.flatnonzero(weights)
        edges = [(start, min(start + 512, size)) for start in range(0, size, 512)]
        bands = [tf.zeros((stop - start, stop), tf.float64) for start, stop in edges]
        moment = tf.zeros((size, self.rows.y.shape[1]), tf.float64)
        for first in range(0, len(used), TILE):
            part = used[first : first + TILE]
            features = self._features(self.rows.x[part])
            weighted = features * weights[part]
            moment += tf.matmul(weighted, self.rows.y[part])
            for index, (start, stop) in enumerate(edges):
                bands[index] += tf.matmul(weighted[start:stop], features[:stop], transpose_b=True)
            self.progress.update()
        gram = np.zeros((size, size))
        for (start, stop), band in zip(edges, bands, strict=True):
            gram[:stop, start:stop] = band.numpy().T
            gram[start:stop, :stop] = band.numpy()
        return tf.constant(gram), moment

    def rounds(self, dtype: str) -> Iterator[list[Spectrum]]:
        rows = self.rows
        self.centers = rows.x[: self.plan.num_centers].copy()
        self._factor = self._factorize()
        gram, moment = self._moments(rows.weights)
        size = np.linalg.norm(rows.y * np.sqrt(rows.weights)[:, None])
        self._start_over_y = float(np.linalg.norm(moment) / (size or 1.0))
        grams, moments = [], []
        for fold in self.folds:
            less = self._moments(rows.weights - fold.train)
            grams.append(gram - less[0])
            moments.append(moment - less[1])
        held = tf.transpose(self._features(rows.x[self.held_out]))
        if len(self.centers) <= _EIGEN_CENTERS:
            pairs = zip(grams, moments, strict=True)
            return iter([[each for pair in pairs for each in eigen_spectra(*pair, held)]])

        def product(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            images = map(symmetric_product, grams, np.split(vectors, len(grams)))
            return np.concatenate(list(images)), tf.matmul(vectors, held, transpose_b=True).numpy()

        return self._lanczos(product, np.hstack(moments).T)

    def residual_scale(self, descent: Descent, steps: np.ndarray) -> np.ndarray | float:
        # The residual is relative to F'y, and an error in it reaches the predictions through
        # F g(F'F), whose norm is at most the root of the filter's largest value.
        horizon = np.minimum(steps, 1 / descent.weight_decay) if descent.weight_decay else steps
        return self._start_over_y * np.sqrt(descent.step_size * horizon)

    def weights(self, coefficients: np.ndarray) -> np.ndarray:
        """The same for the spectra of any folds."""
        return tf.linalg.triangular_solve(self._factor, coefficients, adjoint=True).numpy()
