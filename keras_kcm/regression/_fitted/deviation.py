"""The standard deviation of a new observation about a prediction."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_kcm.regression._kernels.forms import Form


class Deviation(NamedTuple):
    """`sqrt(local^2 (floor + slope doubt) + growth max(doubt - edge, 0))` for each of T targets.

    The *doubt* is a Gaussian process's variance given a few of the rows. Beyond any doubt that
    held-out rows had, the variance grows as the process's would. `local` follows the noise: it is
    `exp(clip([x, mean] @ ramps + starts, 0, 1) @ gains)`, or 1 without those. Ramps can overshoot,
    so the first term stops at `ceiling`, the largest held-out squared error.
    """

    landmarks: np.ndarray  # (m, D)
    whitener: np.ndarray  # (m, m)
    edge: np.ndarray  # (1,)
    floor: np.ndarray  # (T,)
    slope: np.ndarray  # (T,)
    growth: np.ndarray  # (T,)
    unit: np.ndarray  # (T,), by which the result is multiplied
    ramps: np.ndarray | None = None  # (D + T, R)
    starts: np.ndarray | None = None  # (R,)
    gains: np.ndarray | None = None  # (R, T)
    ceiling: np.ndarray | None = None  # (T,)

    def __call__(self, form: Form, x: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
        doubt = doubt_at(form, x, self.landmarks, self.whitener)[:, None]
        variance = self.floor + self.slope * doubt
        if self.ramps is not None:
            heights = tf.matmul(tf.concat([x, mean], 1), self.ramps) + self.starts
            sizes = tf.matmul(tf.clip_by_value(heights, 0, 1), self.gains)
            variance = tf.minimum(variance * tf.exp(2 * sizes), self.ceiling)
        return self.unit * tf.sqrt(variance + self.growth * tf.maximum(doubt - self.edge, 0))


def doubt_at(form: Form, x: tf.Tensor, landmarks: np.ndarray, whitener: np.ndarray) -> tf.Tensor:
    white = tf.matmul(form.block(x, tf.convert_to_tensor(landmarks)), whitener, transpose_b=True)
    return tf.maximum(form.diagonal(x) - tf.reduce_sum(tf.square(white), 1), 0)
