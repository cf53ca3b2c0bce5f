"""Rows that lie near each other, at a cost close to linear in their number."""

import numpy as np
import tensorflow as tf

from keras_kcm.regression._kernels.profiles import squared_distances

_AXIS_ROWS = 512
_LEAF = 1024


def partition(z: np.ndarray, count: int) -> list[np.ndarray]:
    """Indices of `count` compact parts, equal to within a row, cut along principal axes."""

    def cut(rows: np.ndarray, count: int) -> list[np.ndarray]:
        if count == 1:
            return [np.sort(rows)]
        along = np.einsum("nd,d->n", z[rows], _principal_axis(z[np.sort(rows)[:_AXIS_ROWS]]))
        rows, left = rows[np.argsort(along, kind="stable")], count // 2
        edge = len(rows) * left // count
        return cut(rows[:edge], left) + cut(rows[edge:], count - left)

    return cut(np.arange(len(z)), count)


def _principal_axis(z: np.ndarray) -> np.ndarray:
    z = np.clip(z, *np.quantile(z, [0.02, 0.98], axis=0))  # A far row would be the axis.
    z = z - z.mean(0)
    axis = z[np.einsum("nd,nd->n", z, z).argmax()]
    for _ in range(8):
        axis = np.einsum("n,nd->d", np.einsum("nd,d->n", z, axis), z)
        axis /= np.linalg.norm(axis) or 1
    return axis


def leaves(z: np.ndarray) -> list[np.ndarray]:
    """Parts that are small enough for `nearest`."""
    return partition(z, -(-len(z) // _LEAF))


def nearest(z: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's distances to its nearest others, ascending, and their indices: `(n, count)`."""
    squared = squared_distances(tf.constant(z), tf.constant(z))
    squared = tf.linalg.set_diag(squared, np.full(len(z), np.inf))
    values, indices = tf.math.top_k(-squared, min(count, len(z) - 1))
    return np.sqrt(-values.numpy()), indices.numpy()
