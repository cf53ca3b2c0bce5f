"""Products with a kernel matrix that is stored in tiles, or recomputed, as memory allows."""

import math

import numpy as np
import tensorflow as tf

from keras_kcm.regression._kernels.forms import TILE, Form, pad_rows, tiles

TILE_BYTES = 8 * TILE**2
DENSE_ROWS = 2048  # Up to here the matrix is one tensor.
_FEW = 4  # Vectors up to which a product takes them one at a time.
_GROUP = 12  # Tiles handed to TensorFlow at once, which spreads them over the cores.


def count_tiles(num_rows: int) -> int:
    """Tiles on and below the diagonal."""
    side = -(-num_rows // TILE)
    return side * (side + 1) // 2


@tf.function(jit_compile=True, autograph=False)
def _by_vector(tile: tf.Tensor, left: tf.Tensor, right: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    # For a few vectors, matrix-vector products are three times as fast as a matrix product.
    return (
        tf.concat([tf.matmul(row[None], tile) for row in tf.unstack(left)], 0),
        tf.stack([tf.matmul(tile, row[:, None])[:, 0] for row in tf.unstack(right)]),
    )


@tf.function(autograph=False)
def _apply(
    group: list[tf.Tensor], left: tf.Tensor, right: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """`left @ tile` and `right @ tile'` for each tile. Both have shape `(tiles, c, TILE)`."""
    pairs = []
    for tile, a, b in zip(group, tf.unstack(left), tf.unstack(right), strict=True):
        few = a.shape[0] <= _FEW
        pairs.append(_by_vector(tile, a, b) if few else (a @ tile, tf.matmul(b, tile, False, True)))
    mirrored, direct = zip(*pairs, strict=True)
    return tf.stack(mirrored), tf.stack(direct)


class KernelMatrix:
    """Multiplies by `K(x, x)`, keeping tiles of its lower triangle within `max_bytes`.

    The other tiles are computed again for every product. Products are limited by memory
    traffic, so float32 tiles make them twice as fast.
    """

    def __init__(self, form: Form, x: np.ndarray, max_bytes: int, dtype: str = "float64") -> None:
        self._form, self._size, self._dtype = form, len(x), np.dtype(dtype)
        self._dense = form.matrix(x, x) if len(x) <= DENSE_ROWS else None
        if self._dense is None:
            self._blocks = [pad_rows(rows, TILE) for rows in tiles(x)]
            self._rows, self._columns = np.tril_indices(len(self._blocks))
            count = min(max_bytes // (self._dtype.itemsize * TILE**2), len(self._rows))
            self._stored = [self._compute(index) for index in range(count)]

    def _compute(self, index: int) -> tf.Tensor:
        rows, columns = self._blocks[self._rows[index]], self._blocks[self._columns[index]]
        return tf.cast(self._form.block(rows, columns, compiled=True), self._dtype)

    def rounding(self, num_vectors: int) -> float:
        """Estimates the error of a product with a unit vector, when so many are taken at once.

        It is twice the error on one tile, scaled up as for independent errors in the rest. The
        number matters: a GPU may round a product of matrices to 10 bits, and not one with a vector.
        """
        if self._dense is not None or self._dtype == np.float64:
            return 0.0
        tile = self._form.block(self._blocks[0], self._blocks[0], compiled=True)
        probes = np.random.default_rng(0).standard_normal((1, num_vectors, TILE)) / math.sqrt(TILE)
        rounded = tf.constant(probes.astype(self._dtype))
        products = np.array(_apply([tf.cast(tile, self._dtype)], rounded, rounded))
        errors = np.linalg.norm(products - tf.matmul(probes, tile).numpy(), axis=-1)
        return float(2 * errors.mean(-1).max() * math.sqrt(len(self._blocks)))

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """`vectors @ K`, for rows of shape `(c, n)`."""
        if self._dense is not None:
            return symmetric_product(self._dense, vectors)
        padded = np.zeros((len(vectors), len(self._blocks) * TILE), self._dtype)
        padded[:, : self._size] = vectors
        blocks = padded.reshape(len(vectors), -1, TILE).swapaxes(0, 1)
        total = np.zeros(blocks.shape)
        for start in range(0, len(self._rows), _GROUP):
            part = slice(start, start + _GROUP)
            rows, columns, group = self._rows[part], self._columns[part], self._stored[part]
            group += [self._compute(start + index) for index in range(len(group), len(rows))]
            results = _apply(group, tf.constant(blocks[rows]), tf.constant(blocks[columns]))
            mirrored, direct = (result.numpy() for result in results)
            for index, (row, column) in enumerate(zip(rows, columns, strict=True)):
                total[row] += direct[index]
                if row != column:
                    total[column] += mirrored[index]
        return total.swapaxes(0, 1).reshape(len(vectors), -1)[:, : self._size]


def symmetric_product(matrix: tf.Tensor, vectors: np.ndarray) -> np.ndarray:
    """`vectors @ matrix`, by the faster route for the number of rows."""
    if len(vectors) > _FEW:
        return tf.matmul(vectors, matrix).numpy()
    return tf.matmul(matrix, vectors[:, :, None]).numpy()[:, :, 0]
