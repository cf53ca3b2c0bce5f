"""The linear systems of a fit: all rows and each fold, exact or of low rank."""

import abc
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from keras_kcm.regression._forms import TILE, Form
from keras_kcm.regression._memory import Plan
from keras_kcm.regression._operators import KernelMatrix, symmetric_product
from keras_kcm.regression._solvers import Lanczos, Product, eigen_spectra
from keras_kcm.regression._spectrum import Descent, Spectrum


class System(abc.ABC):
    """Regression of `y` on `x`, once without the rows of each fold in `folds`.

    An empty fold gives the fit on all rows. The folds are disjoint. Spectra come in the order
    of the folds and, within one, of the targets; each reads out predictions for the rows of
    all folds, in order.
    """

    def __init__(
        self,
        form: Form,
        x: np.ndarray,
        y: np.ndarray,
        folds: list[np.ndarray],
        plan: Plan,
        progress: tqdm,
    ) -> None:
        self.form, self.x, self.y, self.folds = form, x, y, folds
        self.plan, self.progress = plan, progress
        self.held_out = np.concatenate(folds)
        self.centers = x
        self.num_products = 0
        self.rounding = 0.0  # The error of a product with a unit vector, if in float32.

    @abc.abstractmethod
    def rounds(self, dtype: str) -> Iterator[list[Spectrum]]:
        """Yields ever more accurate spectra. A large matrix may be stored as `dtype`."""

    def residual_scale(self, descent: Descent, steps: np.ndarray) -> np.ndarray | float:
        """Turns the solver's relative residual into a bound on the error relative to `y`."""
        return 1.0

    def weights(self, coefficients: np.ndarray) -> np.ndarray:
        """Turns what the spectra expand to into weights on `centers`."""
        return coefficients

    def _lanczos(self, product: Product, start: np.ndarray) -> Iterator[list[Spectrum]]:
        def counted(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            self.num_products += 1
            self.progress.update()
            return product(vectors)

        return Lanczos(counted, start).rounds(self.plan.max_products)


class EigenSystem(System):
    """One eigendecomposition for each fold."""

    def rounds(self, dtype: str) -> Iterator[list[Spectrum]]:
        matrix = self.form.matrix(self.x, self.x)
        if not np.isfinite(matrix).all():
            raise ValueError("The kernel matrix is not finite. Rescale the data.")
        spectra = []
        for fold in self.folds:
            kept = np.setdiff1d(np.arange(len(self.x)), fold)
            columns = tf.gather(matrix, kept, axis=1)
            spectra += eigen_spectra(
                tf.gather(columns, kept), self.y[kept], tf.gather(columns, self.held_out)
            )
            self.progress.update()
        yield spectra


class LanczosSystem(System):
    """One pass over the whole matrix advances every fold, as vectors with zeros in its rows."""

    def rounds(self, dtype: str) -> Iterator[list[Spectrum]]:
        matrix = KernelMatrix(self.form, self.x, self.plan.matrix_bytes, dtype)
        self.rounding = matrix.rounding
        kept = np.ones((len(self.folds), 1, len(self.x)))
        for index, fold in enumerate(self.folds):
            kept[index, :, fold] = 0
        start = (kept * self.y.T).reshape(-1, len(self.x))
        mask = np.repeat(kept[:, 0], self.y.shape[1], 0)

        def product(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            image = matrix(vectors)
            return image * mask, image[:, self.held_out]

        return self._lanczos(product, start)


class LowRankSystem(System):
    """Descent with the Nystrom kernel `K(., C) K(C, C)^-1 K(C, .)` of uniformly drawn centres C.

    With `K(C, C) = L L'` and features `F = K(X, C) L^-T`, the iterate is `g(F'F) F'y` in feature
    space. One pass over the rows builds `F'F`, and memory does not grow with their number.
    """

    def choose_centers(self, rng: np.random.Generator) -> None:
        """Draws the centres and factorises their matrix."""
        self.centers = self.x[np.sort(rng.choice(len(self.x), self.plan.num_centers, False))]
        matrix = self.form.matrix(self.centers, self.centers)
        diagonal = tf.linalg.diag_part(matrix)
        for jitter in (1e-13, 1e-11, 1e-9):
            shifted = tf.linalg.set_diag(matrix, diagonal + jitter * tf.reduce_sum(diagonal))
            self._factor = tf.linalg.cholesky(shifted)  # NaN, not an error, if it fails.
            if np.isfinite(tf.linalg.diag_part(self._factor)).all():
                return
        raise ValueError("The kernel matrix of the centres has no factor. Rescale the data.")

    def _features(self, rows: np.ndarray) -> tf.Tensor:
        compiled = self.form.worth_compiling(len(self.x) * len(self.centers))
        return tf.linalg.triangular_solve(
            self._factor, self.form.matrix(self.centers, rows, compiled)
        )

    def _moments(self) -> tuple[tf.Tensor, tf.Tensor]:
        """`F'F` and `y'F`. Only the lower triangle of the first is computed, in bands."""
        size = len(self.centers)
        edges = [(start, min(start + 512, size)) for start in range(0, size, 512)]
        bands = [tf.zeros((stop - start, stop), tf.float64) for start, stop in edges]
        moment = tf.zeros((size, self.y.shape[1]), tf.float64)
        for first in range(0, len(self.x), TILE):
            features = self._features(self.x[first : first + TILE])
            moment += tf.matmul(features, self.y[first : first + TILE])
            for index, (start, stop) in enumerate(edges):
                bands[index] += tf.matmul(features[start:stop], features[:stop], transpose_b=True)
            self.progress.update()
        gram = np.zeros((size, size))
        for (start, stop), band in zip(edges, bands, strict=True):
            gram[:stop, start:stop] = band.numpy().T
            gram[start:stop, :stop] = band.numpy()
        return tf.constant(gram), tf.transpose(moment)

    def rounds(self, dtype: str) -> Iterator[list[Spectrum]]:
        gram, moment = self._moments()
        self._start_over_y = float(np.linalg.norm(moment) / (np.linalg.norm(self.y) or 1.0))
        held = self._features(self.x[self.held_out])
        sizes, num_targets = list(map(len, self.folds)), self.y.shape[1]
        own = np.repeat(np.repeat(np.eye(len(sizes)), sizes, 1), num_targets, 0)
        held_targets = own * np.tile(self.y[self.held_out].T, (len(sizes), 1))
        start = tf.tile(moment, (len(sizes), 1)) - tf.matmul(held_targets, held, transpose_b=True)

        def product(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            predictions = tf.matmul(vectors, held).numpy()
            removed = tf.matmul(predictions * own, held, transpose_b=True).numpy()
            return symmetric_product(gram, vectors) - removed, predictions

        return self._lanczos(product, start.numpy())

    def residual_scale(self, descent: Descent, steps: np.ndarray) -> np.ndarray | float:
        # The residual is relative to F'y, and an error in it reaches the predictions through
        # F g(F'F), whose norm is at most the root of the filter's largest value.
        horizon = np.minimum(steps, 1 / descent.weight_decay) if descent.weight_decay else steps
        return self._start_over_y * np.sqrt(descent.step_size * horizon)

    def weights(self, coefficients: np.ndarray) -> np.ndarray:
        return tf.linalg.triangular_solve(self._factor, coefficients, adjoint=True).numpy()
