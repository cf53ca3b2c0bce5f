"""The signature of a model's inputs."""

import itertools
from typing import Any

import keras
import tensorflow as tf

from keras_kcm.layers.inspection import declared_inputs
from keras_kcm.layers.reusable import Reusable
from keras_kcm.layers.unwrap import base_and_noise, smoothing_layer


def signature(model: Any, input_signature: Any = None) -> list[Any]:
    """A `tf.TensorSpec` structure for each argument of `model`, which it builds if need be."""
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras 3 model or layer, got {type(model)}.")
    if input_signature is None:
        input_signature = [_inputs(model)]
    elif not isinstance(input_signature, (list, tuple)):
        input_signature = [input_signature]
    specs = list(keras.tree.map_structure(_tensor_spec, input_signature))
    if not model.built:
        if not base_and_noise(model)[0].built:
            raise ValueError(f"'{model.name}' has no weights yet. Train or call it before export.")
        build_for(model, specs)
    return specs


def build_for(model: keras.Layer, specs: list[Any]) -> None:
    model(*tf.nest.map_structure(lambda s: keras.KerasTensor(s.shape, s.dtype.name), specs))


def _inputs(model: keras.Layer) -> Any:
    declared = _declared_inputs(model)
    config = model.get_build_config() or {}
    shape = config.get("input_shape")
    if declared is not None:
        return declared
    if shape is None:
        raise ValueError(
            f"The input shape of '{model.name}' is unknown. Train or call it before export, or "
            "pass `input_signature=[tf.TensorSpec(...)]`."
        )
    dtypes = iter(config.get("input_dtypes") or itertools.repeat(model.input_dtype))
    return keras.tree.map_shape_structure(
        lambda dims: tf.TensorSpec((None, *dims[1:]), next(dtypes)), shape
    )


def _declared_inputs(model: keras.Layer) -> Any:
    """The model's own `Input`s, which unlike its build shapes have names and dtypes."""
    if isinstance(model, Reusable):
        return model.input_signature
    smoothed = smoothing_layer(model)
    return declared_inputs(model) if smoothed is None else _declared_inputs(smoothed.layer)


def _tensor_spec(value: Any) -> tf.TensorSpec:
    if isinstance(value, tf.TensorSpec):
        return value
    shape = value.shape if isinstance(value, keras.InputSpec) else (None, *value.shape[1:])
    name = value.name if isinstance(value, (keras.InputSpec, keras.KerasTensor)) else None
    return tf.TensorSpec(shape, value.dtype, name)
