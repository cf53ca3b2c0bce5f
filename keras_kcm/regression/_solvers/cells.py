"""Overlapping cells of neighbouring rows, and a continuous blend of one expansion in each.

Every cell has an anchor. A point's margin to a cell is its squared distance to that anchor, less
that to the nearest anchor. A cell holds the rows of smallest margin, so all cells have one size
and overlap by one factor, however many there are.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_kcm.regression._kernels.forms import Form, tiles
from keras_kcm.regression._kernels.profiles import squared_distances
from keras_kcm.regression._tables.neighbors import partition

_OVERLAP = 3  # Cells that hold a row, on average.
_ANCHORS_AT_ONCE = 8


class Cells(NamedTuple):
    """C cells of M rows."""

    rows: np.ndarray  # (n, D)
    members: np.ndarray  # (C, M): indices of rows
    anchors: np.ndarray  # (C, r), in the kernel's coordinates
    reach: np.ndarray  # (C,): the largest margin of a member
    coefficients: np.ndarray  # (C, M, T)

    @classmethod
    def around(cls, form: Form, x: np.ndarray, size: int, num_targets: int) -> "Cells":
        """Cells of at most `size` rows that cover `x`, with coefficients of zero."""
        z, size = form.coordinates(x).numpy(), min(size, len(x))
        parts = partition(z, 1 if size == len(x) else -(-_OVERLAP * len(x) // size))
        anchors = np.array([np.median(z[part], 0) for part in parts])
        origin = np.median(anchors, 0)
        z, centered = tf.constant(z - origin), anchors - origin

        def distances(some: np.ndarray, rows: tf.Tensor) -> tf.Tensor:
            """Squared, less the rows' own squared length, which margins do not depend on."""
            return np.square(some).sum(1, keepdims=True) - tf.matmul(2 * some, rows, False, True)

        least = tf.concat([tf.reduce_min(distances(centered, rows), 0) for rows in tiles(z)], 0)
        members, reach = [], []
        for start in range(0, len(anchors), _ANCHORS_AT_ONCE):
            closeness = least - distances(centered[start : start + _ANCHORS_AT_ONCE], z)
            values, indices = tf.math.top_k(closeness, size, sorted=False)
            members.append(np.sort(indices, 1))
            reach.append(np.maximum(-np.min(values, 1), 1e-300))
        coefficients = np.zeros((len(anchors), size, num_targets))
        return cls(x, np.concatenate(members), anchors, np.concatenate(reach), coefficients)

    def shares(self, form: Form, x: tf.Tensor) -> tf.Tensor:
        """`(rows, C)`, summing to 1. A cell's share fades out where its members end."""
        squared = squared_distances(form.coordinates(x), self.anchors)
        margins = squared - tf.reduce_min(squared, 1, keepdims=True)
        shares = tf.maximum(1 - margins / self.reach, 0) ** 3
        return shares / tf.reduce_sum(shares, 1, keepdims=True)

    def __call__(self, form: Form, x: tf.Tensor) -> tf.Tensor:
        """The blend at `x`, `(rows, T)`. It visits only cells that have a share, in a graph too."""
        shares = tf.transpose(self.shares(form, x))
        visited = tf.where(tf.reduce_max(shares, 1) > 0)[:, 0]

        def add(index: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            share, members, coefficients = (
                tf.gather(part, visited[index])
                for part in (shares, self.members, self.coefficients)
            )
            inside = tf.where(share > 0)
            values = form.block(tf.gather_nd(x, inside), tf.gather(self.rows, members))
            values = tf.matmul(values, coefficients) * tf.gather(share, inside)
            return index + 1, tf.tensor_scatter_nd_add(total, inside, values)

        zeros = tf.zeros((tf.shape(x)[0], self.coefficients.shape[2]), tf.float64)
        return tf.while_loop(
            lambda index, _: index < tf.size(visited), add, (0, zeros), parallel_iterations=1
        )[1]
