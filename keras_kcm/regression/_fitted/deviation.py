"""The standard deviation of a new observation about a prediction.

Its shape is a Gaussian process's variance given a few of the rows, the *doubt*. Held-out rows
set how much that counts, and the scale. Beyond any doubt that they had, the variance grows as
the process's would.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy.stats import norm

from keras_kcm.regression._kernels.forms import Form, tiles
from keras_kcm.regression._solvers.spectrum import Descent
from keras_kcm.regression._tables.rows import Fold, Rows, held_weights

_LANDMARKS = 512
_LEVEL = 0.9  # The central interval that is made exact. Others are as for normal errors.
_SLOPES = np.array([0, 0.03, 0.1, 0.3, 1, 3, 10])


class Deviation(NamedTuple):
    """`sqrt(floor + slope * doubt + growth * max(doubt - edge, 0))` for each of T targets."""

    landmarks: np.ndarray  # (m, D)
    whitener: np.ndarray  # (m, m)
    edge: np.ndarray  # (1,)
    floor: np.ndarray  # (T,)
    slope: np.ndarray  # (T,)
    growth: np.ndarray  # (T,)
    unit: np.ndarray  # (T,), by which the result is multiplied

    def __call__(self, form: Form, x: tf.Tensor) -> tf.Tensor:
        doubt = _doubt(form, x, self.landmarks, self.whitener)[:, None]
        beyond = tf.maximum(doubt - self.edge, 0)
        return self.unit * tf.sqrt(self.floor + self.slope * doubt + self.growth * beyond)


def _doubt(form: Form, x: tf.Tensor, landmarks: np.ndarray, whitener: np.ndarray) -> tf.Tensor:
    white = tf.matmul(form.block(x, tf.convert_to_tensor(landmarks)), whitener, transpose_b=True)
    return tf.maximum(form.diagonal(x) - tf.reduce_sum(tf.square(white), 1), 0)


def _conditioned(form: Form, rows: Rows, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """The first rows, and the inverse factor of their covariance."""
    x, weights = rows.x[:_LANDMARKS].copy(), rows.weights[:_LANDMARKS]
    matrix = form.matrix(x, x)
    noise = np.maximum(penalty / weights, 1e-11 * (float(tf.linalg.trace(matrix)) or 1))
    factor = tf.linalg.cholesky(matrix + np.diag(noise))
    return x, tf.linalg.triangular_solve(factor, np.eye(len(x))).numpy()


def calibrated(
    form: Form,
    rows: Rows,
    folds: list[Fold],
    misses: np.ndarray,
    descent: Descent,
    num_steps: int,
    unit: np.ndarray,
) -> Deviation:
    """`misses`, `(h, T)`, are the errors of each fold's fit at its held-out rows."""
    penalty = (1 / max(num_steps, 1) + descent.weight_decay) / descent.step_size
    parts = []
    for fold in folds:
        given = _conditioned(form, rows.trained_on(fold), penalty)
        parts += [_doubt(form, x, *given) for x in tiles(rows.x[fold.held])]
    doubt, weights = np.concatenate(parts), held_weights(folds)

    def quantile(values: np.ndarray, level: float) -> np.ndarray:
        # A new row ranks among the held-out ones and itself, so few of them need a higher level.
        level = min(1, level * (1 + weights @ weights))
        return np.quantile(values, level, axis=0, weights=weights, method="inverted_cdf")

    # The most likely slope under Laplace errors, which a few large ones do not decide.
    slopes = _SLOPES / (weights @ doubt or 1)
    shapes = np.sqrt(1 + doubt[:, None] * slopes)
    sizes = np.einsum("h,ht,hs->ts", weights, np.abs(misses), 1 / shapes)
    chosen = np.argmin(np.log(sizes + 1e-300) + weights @ np.log(shapes), 1)
    floor = np.square(
        quantile(np.abs(misses) / shapes[:, chosen], _LEVEL) / norm.ppf(0.5 + _LEVEL / 2)
    )

    landmarks, whitener = _conditioned(form, rows, penalty)
    edge, peak = quantile(doubt, 0.99), form.peak(landmarks) or 1
    signal = np.mean(np.square(tf.matmul(whitener, rows.y[:_LANDMARKS])), 0)
    # Far from all rows the prediction is 0, and misses by as much as the targets' own size.
    far = np.average(np.square(rows.y), 0, rows.weights) / max(peak - edge, 1e-3 * peak)
    growth = np.maximum(signal, far)
    return Deviation(landmarks, whitener, edge[None], floor, floor * slopes[chosen], growth, unit)
