"""What Mixup and views have to know of a compiled loss."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.keras_internals import ThrowawayScope
from keras_kcm._core.types import Tensors
from keras_kcm.noise.base import Shape

# Keras's losses on class indices, as classes and as functions.
_SPARSE = {
    "CTC",
    "CategoricalGeneralizedCrossEntropy",
    "Circle",
    "SparseCategoricalCrossentropy",
    "SparseCategoricalFocalCrossentropy",
    "categorical_generalized_cross_entropy",
    "circle",
    "ctc",
    "sparse_categorical_crossentropy",
    "sparse_categorical_focal_crossentropy",
}
_HINGES = {"Hinge", "SquaredHinge", "hinge", "squared_hinge"}
_BINARY = {"BinaryCrossentropy", "BinaryFocalCrossentropy"}
_BINARY |= {"binary_crossentropy", "binary_focal_crossentropy"}
_TRIAL_ROWS = 6


def _is_one_of(loss: keras.Loss, names: set[str]) -> bool:
    known = [getattr(keras.losses, name) for name in names if hasattr(keras.losses, name)]
    classes = tuple(entry for entry in known if isinstance(entry, type))
    return isinstance(loss, classes) or any(getattr(loss, "fn", None) is entry for entry in known)


def is_sparse(loss: keras.Loss) -> bool:
    return _is_one_of(loss, _SPARSE)


def guesses_signs(loss: keras.Loss) -> bool:
    """Whether it turns labels of 0 and 1 into -1 and +1, but only if the batch has no others."""
    return _is_one_of(loss, _HINGES)


def is_binary(given: Any) -> bool:
    """Whether that argument of `compile` asks yes or no of each output."""
    loss = keras.losses.get(given)
    return _is_one_of(loss, _BINARY) or any(loss is getattr(keras.losses, n) for n in _BINARY)


def is_for_regression(given: Any, shape: Shape) -> bool:
    """Whether that argument of `compile` is least where an output equals a target above 1."""
    with tf.init_scope(), ThrowawayScope():
        y = tf.fill([_TRIAL_ROWS, *(size or 3 for size in shape[1:])], 2.5)
        try:
            below, at, above = (np.sum(keras.losses.get(given)(y, y * k)) for k in (0.5, 1, 2))
        except Exception:  # It takes labels of another kind.
            return False
    return bool(min(below, above) > at + 1e-3 * abs(at))


def unreduced(loss: keras.Loss, y: Tensors, y_pred: Tensors) -> tf.Tensor | None:
    """The values that the loss would reduce; None if it gives one number for the whole batch."""
    y, y_pred = keras.tree.map_structure(lambda x: _as_read(x, loss.dtype), (y, y_pred))
    try:
        with ThrowawayScope():
            values = tf.convert_to_tensor(loss.call(y, y_pred))
    except NotImplementedError:  # It overrides `__call__`.
        return None
    return values if values.shape.rank else None


def _as_read(x: tf.Tensor, dtype: str) -> tf.Tensor:
    return x if x.dtype == tf.string else tf.cast(x, dtype)


def compares_rows(loss: keras.Loss, y: tf.Tensor, y_pred: tf.Tensor) -> bool:
    """Whether one row's label bears on what another row's prediction costs.

    The loss is tried on made-up batches of the same shapes. If it is a sum over rows, changing the
    labels of one half and the predictions of the other has the sum of the two effects.
    """
    rng, rows = np.random.default_rng(0), y.shape[0] or _TRIAL_ROWS
    first_half = np.arange(rows) < rows // 2

    def pair(like: tf.Tensor, changing: np.ndarray, binary: bool) -> list[tf.Tensor]:
        before, other = rng.uniform(0.1, 0.9, (2, rows, *[size or 3 for size in like.shape[1:]]))
        after = np.where(changing.reshape(-1, *[1] * (before.ndim - 1)), other, before)
        return [tf.constant(np.round(x) if binary else x, loss.dtype) for x in (before, after)]

    with tf.init_scope(), ThrowawayScope():
        for _ in range(4):
            labels, outputs = pair(y, first_half, True), pair(y_pred, ~first_half, False)
            try:
                costs = np.array([[np.sum(loss(a, b)) for b in outputs] for a in labels], float)
            except Exception:  # The user's code, on values that it was not made for.
                return False
            interaction = costs[0, 0] - costs[0, 1] - costs[1, 0] + costs[1, 1]
            if abs(interaction) > 1e-5 * np.abs(costs).max():
                return True
    return False


def compares_places(loss: keras.Loss, y: tf.Tensor, y_pred: tf.Tensor) -> bool:
    """Whether its value at one place of a made-up map depends on the prediction at another."""
    rng = np.random.default_rng(0)
    labels, before = (
        rng.uniform(0.1, 0.9, [1, *(n or 8 for n in x.shape[1:])]) for x in (y, y_pred)
    )
    stays = rng.random(before.shape[:-1]) < 0.5
    after = np.where(stays[..., None], before, before**3)
    with tf.init_scope():
        for targets in np.round(labels), 3 * labels:
            try:
                first, again, changed = (
                    np.array(unreduced(loss, tf.constant(targets), tf.constant(p)))[stays]
                    for p in (before, before, after)
                )
            except Exception:  # The user's code, on values that it was not made for.
                continue
            is_same = [np.allclose(first, other, equal_nan=True) for other in (again, changed)]
            if is_same == [True, False]:
                return True
    return False


def needs_exact_labels(loss: keras.Loss, y: tf.Tensor, y_pred: tf.Tensor) -> bool:
    """Whether it jumps as labels leave 0 or 1, as a loss does that tests `y == 1` or casts `y`."""
    if guesses_signs(loss):  # It is handed signs.
        return False
    rng = np.random.default_rng(0)
    labels, outputs = (
        [y.shape[0] or _TRIAL_ROWS, *(n or 3 for n in x.shape[1:])] for x in (y, y_pred)
    )
    with tf.init_scope(), ThrowawayScope():
        for _ in range(4):
            flags, guess = rng.integers(0, 2, labels), rng.uniform(0.1, 0.9, outputs)
            trials = [tf.constant(abs(flags - step), loss.dtype) for step in (0.0, 1e-5, 1e-4)]
            try:
                exact, near, far = (float(np.sum(loss(t, tf.cast(guess, t.dtype)))) for t in trials)
            except Exception:  # The user's code, on values that it was not made for.
                return False
            # A percentage error has a pole at 0, and does not settle as a jump does.
            if 10 * abs(near - far) < min(abs(near - exact), 0.1 * abs(near)) - 1e-4 * abs(near):
                return True
    return False
