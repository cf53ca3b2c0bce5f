"""A wrapped model as the function that its `predict` computes, on inputs with noise in them."""

from collections import OrderedDict

import keras

from keras_kcm._core.types import Tensors
from keras_kcm.layers.inspection import (
    declared_inputs,
    has_preprocessor,
    is_its_graph,
    with_plain_dicts,
)

# A model that declares one of these would round the noise away as it reads its input.
_NARROW = ("uint8", "float16", "bfloat16")


def as_network(layer: keras.Layer) -> keras.Layer:
    """`layer`, or a twin with the same weights that preprocesses and that reads floats whole."""
    return _Preprocessed(layer, layer) if has_preprocessor(layer) else _reading_floats(layer)


def preprocessing_as(task: keras.Layer, network: keras.Layer) -> keras.Layer:
    """`network` behind the preprocessor of `task`, if that has one."""
    return _Preprocessed(task, network) if has_preprocessor(task) else network


def bare_graph(model: keras.Model) -> keras.Model:
    """A Functional twin with plain dicts as inputs. It is not compiled, so nor is its clone."""
    return keras.Model(with_plain_dicts(model.input), model.output, name=model.name)


def _reading_floats(layer: keras.Layer) -> keras.Layer:
    declared = declared_inputs(layer)
    if declared is None:
        return layer
    is_narrow = any(spec.dtype in _NARROW for spec in keras.tree.flatten(declared))
    is_ordered = isinstance(layer, keras.Function) and isinstance(layer.input, OrderedDict)
    if not (is_narrow or is_ordered):
        return layer
    if not is_its_graph(layer):
        raise ValueError(
            f"'{layer.name}' has a `call` or a regulariser of its own, and takes "
            f"{'an input that would round noise away' if is_narrow else 'an OrderedDict'}. Declare "
            "each `keras.Input` as float32, and hold several in a list or a plain dict."
        )

    def widened(spec: keras.KerasTensor) -> keras.KerasTensor:
        dtype = "float32" if spec.dtype in _NARROW else spec.dtype
        return keras.Input(batch_shape=spec.shape, dtype=dtype, name=spec.name)

    if isinstance(layer, keras.Sequential):
        x = inputs = widened(declared)  # A new Sequential would reset the layers' `trainable`.
        for part in layer.layers:
            x = _reading_floats(part)(x)
        return keras.Model(inputs, x, name=layer.name)
    graph = bare_graph(layer)
    if not is_narrow:
        return graph
    inputs = keras.tree.map_structure(widened, graph.input)
    return keras.models.clone_model(graph, inputs, clone_function=_reading_floats)


class _Preprocessed(keras.Layer):
    def __init__(self, task: keras.Model, network: keras.Layer) -> None:
        super().__init__(name=f"{task.name}_preprocessed", autocast=False, dtype="float32")
        self.task, self.network = task, network
        self.supports_masking = True
        self.built = True

    def call(self, inputs: Tensors, training: bool | None = None) -> Tensors:
        x, _, _ = keras.utils.unpack_x_y_sample_weight(self.task.preprocess_samples(inputs))
        return self.network(x, training=training)
