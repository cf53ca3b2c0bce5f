"""The signature of a model's inputs."""

import itertools

import keras
import tensorflow as tf

from keras_kcm._core.types import Specs
from keras_kcm.layers import dataflow
from keras_kcm.layers.inspection import declared_inputs, is_stateful
from keras_kcm.layers.reusable import Reusable
from keras_kcm.layers.unwrap import base_and_noise, smoothing_layer

_UNNAMED = "unnamed"


def signature(model: keras.Layer, input_signature: Specs = None) -> list[Specs]:
    """A `tf.TensorSpec` structure for each argument of `model`, which it builds if need be."""
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras 3 model or layer, got {type(model)}.")
    if input_signature is None:
        inputs = _inputs(model)
        input_signature = [keras.tree.map_structure(_tensor_spec, inputs)]
        if model.built and _needs_its_batch_size(model, inputs, input_signature):
            input_signature = [keras.tree.map_structure(_with_batch_size, inputs)]
    elif not isinstance(input_signature, (list, tuple)):
        input_signature = [input_signature]
    specs = list(keras.tree.map_structure(_tensor_spec, input_signature))
    if not model.built:
        if not base_and_noise(model)[0].built:
            raise ValueError(f"'{model.name}' has no weights yet. Train or call it before export.")
        build_for(model, specs)
    return specs


def build_for(model: keras.Layer, specs: list[Specs]) -> None:
    model(*tf.nest.map_structure(lambda s: keras.KerasTensor(s.shape, s.dtype.name), specs))


def _inputs(model: keras.Layer) -> Specs:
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
        lambda dims: keras.KerasTensor(dims, next(dtypes), name=_UNNAMED), shape
    )


def _declared_inputs(model: keras.Layer) -> Specs:
    """The model's own `Input`s, which unlike its build shapes have names and dtypes."""
    if isinstance(model, Reusable):
        return model.input_signature
    smoothed = smoothing_layer(model)
    return declared_inputs(model) if smoothed is None else _declared_inputs(smoothed.layer)


def _needs_its_batch_size(model: keras.Layer, inputs: Specs, unknown: list[Specs]) -> bool:
    """Whether the model has a batch size, and works for no other: a stateful RNN, say."""
    given = keras.tree.flatten(inputs)
    if all(x.shape[0] is None or isinstance(x, tf.TensorSpec) for x in given):
        return False
    flow = dataflow.trace(model, unknown[0], training=False)
    outputs = [y for y in flow.outputs if y is not None and y.shape.rank] if flow else []
    return is_stateful(model) or flow is None or any(y.shape[0] is not None for y in outputs)


def _with_batch_size(value: keras.KerasTensor) -> tf.TensorSpec:
    return tf.TensorSpec(value.shape, value.dtype, _tensor_spec(value).name)


def _tensor_spec(value: Specs) -> tf.TensorSpec:
    if isinstance(value, tf.TensorSpec):
        return value
    shape = value.shape if isinstance(value, keras.InputSpec) else (None, *value.shape[1:])
    name = value.name if isinstance(value, (keras.InputSpec, keras.KerasTensor)) else None
    return tf.TensorSpec(shape, value.dtype, None if name == _UNNAMED else name)
