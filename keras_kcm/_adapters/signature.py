"""The signature of a model's inputs."""

import itertools
from collections import OrderedDict

import keras
import tensorflow as tf

from keras_kcm._adapters.unwrap import base_and_noise, network_of
from keras_kcm._core.types import Specs
from keras_kcm.layers._network.inputs import declared_inputs
from keras_kcm.layers._network.preprocessor import Preprocessed, has_preprocessor
from keras_kcm.layers.reusable import Reusable

_UNNAMED = "unnamed"


def as_predicted(model: keras.Layer) -> keras.Layer:
    """A layer whose call on plain dicts is the model's `predict`, with any preprocessor."""
    if isinstance(model, keras.Function) and isinstance(model.input, OrderedDict):
        return network_of(model).function
    return Preprocessed(model, model) if has_preprocessor(model) else model


def signature(model: keras.Layer, input_signature: Specs = None, text: bool = True) -> list[Specs]:
    """A `tf.TensorSpec` structure for each argument of `model`, which it builds if need be.

    Without `text`, that of a KerasHub task for text is of its token ids.
    """
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras 3 model or layer, got {type(model)}.")
    if input_signature is None:
        inputs = _inputs(model, text)
        input_signature = [keras.tree.map_structure(_tensor_spec, inputs)]
        if model.built and _needs_its_batch_size(model, inputs):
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


def _inputs(model: keras.Layer, text: bool) -> Specs:
    base = as_predicted(base_and_noise(model)[0])
    config = model.get_build_config() or {}
    shape = None if has_preprocessor(model) else config.get("input_shape")
    # A model's own `Input`s, unlike its build shapes, have names and dtypes.
    declared = base.input_signature if isinstance(base, Reusable) else declared_inputs(base)
    if isinstance(base, Preprocessed) and (shape is None or base.token_specs is not None):
        declared = base.raw_specs if text or base.token_specs is None else base.token_specs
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


def _needs_its_batch_size(model: keras.Layer, inputs: Specs) -> bool:
    """Whether the model has a batch size, and works for no other: a stateful RNN, say."""
    if all(x.shape[0] is None or isinstance(x, tf.TensorSpec) for x in keras.tree.flatten(inputs)):
        return False
    return not network_of(model).facts(inputs).takes_any_batch


def _with_batch_size(value: keras.KerasTensor) -> tf.TensorSpec:
    return tf.TensorSpec(value.shape, value.dtype, _tensor_spec(value).name)


def _tensor_spec(value: Specs) -> tf.TensorSpec:
    if isinstance(value, tf.TensorSpec):
        return value
    shape = value.shape if isinstance(value, keras.InputSpec) else (None, *value.shape[1:])
    name = value.name if isinstance(value, (keras.InputSpec, keras.KerasTensor)) else None
    return tf.TensorSpec(shape, value.dtype, None if name == _UNNAMED else name)
