"""Lets `fit`, `evaluate` and `predict` take their inputs as a KerasHub task's do."""

import numbers
from typing import Any

import keras
import numpy as np

from keras_kcm._core.types import Tensors
from keras_kcm.layers._network.preprocessor import text_as_tensors


class TaskInputs(keras.Model):
    """They take lists of strings, and use the preprocessor that `base` has when they are called."""

    _traced_with = id(None)

    def _ready(self, x: Tensors) -> Tensors:
        if (preprocessor := id(getattr(self.base, "preprocessor", None))) != self._traced_with:
            self.train_function = self.test_function = self.predict_function = None
            self._traced_with = preprocessor
        return text_as_tensors(x)

    def fit(self, x: Tensors = None, y: Tensors = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(held_out := kwargs.get("validation_data"), tuple | list):
            kwargs["validation_data"] = text_as_tensors(held_out[0]), *map(_array, held_out[1:])
        return super().fit(self._ready(x), _array(y), *args, **kwargs)

    def evaluate(self, x: Tensors = None, y: Tensors = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(self._ready(x), _array(y), *args, **kwargs)

    def predict(self, x: Tensors, *args: Any, **kwargs: Any) -> Any:
        return super().predict(self._ready(x), *args, **kwargs)


def _array(y: Tensors) -> Tensors:
    """Labels come with such a list as a list of numbers, or of rows of them."""
    is_list = isinstance(y, list) and all(
        isinstance(v, numbers.Number) for v in keras.tree.flatten(y)
    )
    return np.asarray(y) if is_list else y
