"""Margin losses for one real output and labels in [-1, 1], such as Mixup makes of -1 and +1."""

from typing import Any

import keras
from keras import ops

__all__ = ["Hinge", "Logistic"]


def _margin(y_true: Any, y_pred: Any) -> Any:
    """`y * f`, with the last axis that Keras losses average over."""
    rank = max(len(y_true.shape), len(y_pred.shape), 2)
    y_true, y_pred = (x if len(x.shape) == rank else x[..., None] for x in (y_true, y_pred))
    if None not in (y_true.shape[-1], y_pred.shape[-1]) and y_true.shape[-1] != y_pred.shape[-1]:
        raise ValueError(
            f"A margin loss needs one label in [-1, 1] per output, got labels of shape "
            f"{y_true.shape} for outputs of shape {y_pred.shape}. Give the model one output."
        )
    return y_true * y_pred


@keras.saving.register_keras_serializable(package="keras_kcm")
class Hinge(keras.Loss):
    """`max(0, 1 - y * f)`, for labels in [-1, 1].

    Labels are taken as they are, so code the classes as -1 and +1: a label of 0 is an even blend
    of the two. `keras.losses.Hinge` instead guesses the coding from each batch.

    >>> round(float(Hinge()(ops.array([0.4]), ops.array([[2.0]]))), 4)
    0.2
    """

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return ops.mean(ops.relu(1 - _margin(y_true, y_pred)), axis=-1)


@keras.saving.register_keras_serializable(package="keras_kcm")
class Logistic(keras.Loss):
    """`log(1 + exp(-y * f))`, for labels in [-1, 1], taken as they are."""

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return ops.mean(ops.softplus(-_margin(y_true, y_pred)), axis=-1)
