"""Spectra of a positive semi-definite matrix: exact, or from products with it alone."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from scipy.linalg import eigh, eigh_tridiagonal

from keras_kcm._core import arguments
from keras_kcm.regression import _checks
from keras_kcm.regression._solvers.spectrum import Descent, Spectrum

# Maps rows (c, n) to their products with the matrix, and to held-out predictions (c, h).
Product = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_CHUNK = 64  # Basis vectors per tensor: tensors are immutable, so appending copies one chunk.


def _times(*matrices: np.ndarray | tf.Tensor) -> Callable[[np.ndarray], np.ndarray]:
    """The map `v -> matrices[0] @ matrices[1] @ ... @ v`."""

    def apply(vectors: np.ndarray) -> np.ndarray:
        for matrix in reversed(matrices):
            vectors = tf.matmul(matrix, vectors)
        return np.asarray(vectors)

    return apply


def _unit(rows: np.ndarray, norms: np.ndarray) -> np.ndarray:
    return rows / np.where(norms > 0, norms, np.inf)[:, None]


def eigen_spectra(matrix: tf.Tensor, targets: np.ndarray, held_out: tf.Tensor) -> list[Spectrum]:
    """Exact spectra. Shapes: `matrix` `(n, n)`, `targets` `(n, T)`, `held_out` `(h, n)`."""
    # TensorFlow's own is slower, and fails to converge on some matrices of low numerical rank.
    values, vectors = eigh(matrix, driver="evd")
    values, vectors = np.maximum(values, 0), tf.constant(vectors)
    components = tf.matmul(targets, vectors, transpose_a=True).numpy()
    exact = np.zeros_like(values)
    expand, read_out = _times(vectors), _times(held_out, vectors)
    return [Spectrum(values, row, exact, expand, read_out) for row in components]


class Lanczos:
    """Independent Lanczos runs from the rows of `start`, sharing each pass over the matrix.

    With the basis `Q` and tridiagonal `T` of a run, `g(K) y ~ |y| Q g(T) e_1` for every `g`, so
    one run serves all stopping times. The basis is fully reorthogonalised.
    """

    def __init__(self, product: Product, start: np.ndarray) -> None:
        self._product = product
        self._norms = np.linalg.norm(start, axis=1)
        self._next = _unit(start, self._norms)
        self._previous = np.zeros_like(start)
        self._basis: list[tf.Tensor] = []  # Chunks of shape (c, at most _CHUNK, n).
        self._diagonal: list[np.ndarray] = []
        self._below: list[np.ndarray] = []
        self._read_outs: list[np.ndarray] = []
        self.num_products = 0

    def rounds(self, max_products: int) -> Iterator[list[Spectrum]]:
        """Yields ever better spectra, until the products run out or every run is exact."""
        limit = min(max_products, self._next.shape[1])
        while True:
            for _ in range(min(max(8, self.num_products // 10), limit - self.num_products)):
                self._step()
            if self.num_products >= min(16, limit):  # By now the largest eigenvalue is known.
                yield [self._spectrum(run) for run in range(len(self._norms))]
                if self.num_products == limit or not self._below[-1].any():
                    return

    def _step(self) -> None:
        vector = self._next
        image, read_out = self._product(vector)
        diagonal = np.einsum("cn,cn->c", image, vector)
        if not np.isfinite(diagonal).all():
            raise ValueError("A product with the matrix is not finite. Rescale the data.")
        image = image - diagonal[:, None] * vector - self._previous
        if self.num_products % _CHUNK:
            self._basis[-1] = tf.concat([self._basis[-1], tf.constant(vector[:, None])], 1)
        else:
            self._basis.append(tf.constant(vector[:, None]))

        # Twice is enough: what shrinks in two passes running lies in the span, and the run ends.
        norm = np.linalg.norm(image, axis=1)
        for _ in range(2):
            image = self._orthogonalize(image)
            before, norm = norm, np.linalg.norm(image, axis=1)
            shrank = norm < before / 2
            if not shrank.any():
                break
        norm[shrank] = 0
        self._previous, self._next = norm[:, None] * vector, _unit(image, norm)
        self._diagonal.append(diagonal)
        self._below.append(norm)
        self._read_outs.append(read_out)
        self.num_products += 1

    def _orthogonalize(self, vectors: np.ndarray) -> np.ndarray:
        rows = tf.constant(vectors[:, None])
        for chunk in self._basis:
            overlaps = tf.raw_ops.BatchMatMulV2(x=rows, y=chunk, adj_y=True)
            rows = tf.raw_ops.Sub(x=rows, y=tf.raw_ops.BatchMatMulV2(x=overlaps, y=chunk))
        return rows.numpy()[:, 0]

    def _spectrum(self, run: int) -> Spectrum:
        diagonal, below = np.array(self._diagonal)[:, run], np.array(self._below)[:, run]
        values, vectors = eigh_tridiagonal(diagonal, below[:-1])
        norm, basis, read_outs = self._norms[run], self._basis, self._read_outs
        size = len(values)

        def expand(coordinates: np.ndarray) -> np.ndarray:
            parts = np.split(_times(vectors)(coordinates), range(_CHUNK, size, _CHUNK))
            pairs = zip(basis, parts, strict=False)  # The basis may have grown since.
            terms = [tf.matmul(chunk[run, : len(part)], part, True) for chunk, part in pairs]
            return tf.add_n(terms).numpy()

        def read_out(coordinates: np.ndarray) -> np.ndarray:
            return _times(np.stack([row[run] for row in read_outs[:size]], 1), vectors)(coordinates)

        leak = below[-1] * vectors[-1] / (norm or 1)
        return Spectrum(np.maximum(values, 0), norm * vectors[0], leak, expand, read_out)


@dataclasses.dataclass(frozen=True)
class Solution:
    """The result of `gradient_descent`.

    Attributes:
        coefficients: The iterate, shaped like the targets, behind a leading axis of stopping
            times if several were asked for.
        converged: Whether `residual` met the tolerance.
        residual: The estimated `|K (w - exact w)| / |y|`, at worst over targets and times.
        num_products: Calls made to the matrix product.
    """

    coefficients: np.ndarray
    converged: bool
    residual: float
    num_products: int


def gradient_descent(
    product: Callable[[tf.Tensor], ArrayLike | tf.Tensor],
    targets: ArrayLike,
    num_steps: ArrayLike,
    step_size: float,
    weight_decay: float = 0.0,
    *,
    tolerance: float = 1e-8,
    max_products: int = 2000,
) -> Solution:
    """Returns `w_t` of `w <- (1 - weight_decay) w + step_size (y - K w)`, started at 0.

    This is Ding et al.'s kernel gradient descent in the coefficients of `f = K(., X) w`. The
    loop is not run: one Lanczos process gives every stopping time, at a cost set by the
    spectrum of `K`.

    Args:
        product: Maps a float64 tensor `(n, T)` to `K @` it, for a positive semi-definite `K`.
        targets: `y`, of shape `(n,)` or `(n, T)`.
        num_steps: One stopping time t from 0 to 1e15, or a sequence of them.
        step_size: Below `(2 - weight_decay) / largest eigenvalue`.
        weight_decay: From 0 to below 1.
        tolerance: The `Solution.residual` at which to stop.
        max_products: Stop after this many products, each of which stores `8 n T` bytes.

    >>> solution = gradient_descent(lambda v: 2 * v, [1.0], [1, 2, 10**12], step_size=0.25)
    >>> solution.coefficients.ravel().round(6), solution.converged
    (array([0.25 , 0.375, 0.5  ]), True)
    """
    y = _checks.finite_array("targets", targets)
    if y.ndim not in (1, 2) or not y.size:
        raise ValueError(f"`targets` must have shape (n,) or (n, T), got {y.shape}.")
    steps = np.array([_checks.count("num_steps", t, 0) for t in np.ravel(num_steps).tolist()])
    if not steps.size:
        raise ValueError("`num_steps` is empty. Give at least one stopping time.")
    descent = Descent(arguments.positive("step_size", step_size), _checks.decay(weight_decay))
    tolerance = arguments.positive("tolerance", tolerance)

    def by_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        columns = tf.constant(rows.T)
        image = np.asarray(product(columns), np.float64)
        if image.shape != columns.shape:
            raise ValueError(f"`product` must keep the shape {columns.shape}, got {image.shape}.")
        return image.T, np.zeros((len(rows), 0))

    lanczos = Lanczos(by_rows, y.reshape(len(y), -1).T)
    for spectra in lanczos.rounds(_checks.count("max_products", max_products)):
        descent.check_stable(max(spectrum.eigenvalues[-1] for spectrum in spectra))
        residual = float(max(spectrum.residual(descent, steps).max() for spectrum in spectra))
        if residual <= tolerance:
            break
    path = np.stack([each.expand(each.coordinates(descent, steps)).T for each in spectra], -1)
    coefficients = path.reshape(np.shape(num_steps) + y.shape)
    return Solution(coefficients, residual <= tolerance, residual, lanczos.num_products)
