"""The state of some objects, which can be put back."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.keras_internals import all_layers


class Snapshot:
    """Of layers, optimisers and the like: their attributes and variables, and what trains."""

    def __init__(self, owners: Iterable[object]) -> None:
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        variables: dict[int, Any] = {}
        for owner in owners:
            own = {} if _is_variable(owner) else getattr(owner, "__dict__", {})
            self._attributes.append((own, dict(own)))
            listed = [part for value in own.values() if isinstance(value, list) for part in value]
            held = [owner, *own.values(), *listed, *getattr(owner, "variables", ())]
            variables |= {id(variable): variable for variable in filter(_is_variable, held)}
        self._variables = [(v, v.numpy(), v.trainable) for v in variables.values()]

    def restore(self) -> None:
        for own, before in self._attributes:
            own.update(before)
        for variable, value, trainable in self._variables:
            variable.assign(value)
            if variable.trainable != trainable:
                variable.trainable = trainable


def values_of(variables: Iterable[keras.Variable]) -> list[np.ndarray]:
    """In dtypes that an `.npz` file holds. `assign` turns them back."""
    values = (np.asarray(variable.numpy()) for variable in variables)
    return [
        value.astype(np.float32) if value.dtype.name == "bfloat16" else value for value in values
    ]


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Without those of the layers within it."""
    within = {id(weight) for part in all_layers(layer)[1:] for weight in part.weights}
    return [weight for weight in layer.weights if id(weight) not in within]


def _is_variable(value: object) -> bool:
    return isinstance(value, keras.Variable | tf.Variable)
