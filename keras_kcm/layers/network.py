"""A wrapped model as the function that its `predict` computes, on inputs with noise in them."""

import keras

from keras_kcm._core.types import Tensors
from keras_kcm.layers.inspection import declared_inputs, has_preprocessor

# A model that declares one of these would round the noise away as it reads its input.
_NARROW = ("uint8", "float16", "bfloat16")


def as_network(layer: keras.Layer) -> keras.Layer:
    """`layer`, or a twin with the same weights that preprocesses and that reads floats whole."""
    return _Preprocessed(layer, layer) if has_preprocessor(layer) else _reading_floats(layer)


def preprocessing_as(task: keras.Layer, network: keras.Layer) -> keras.Layer:
    """`network` behind the preprocessor of `task`, if that has one."""
    return _Preprocessed(task, network) if has_preprocessor(task) else network


def _reading_floats(layer: keras.Layer) -> keras.Layer:
    declared = declared_inputs(layer)
    if declared is None or all(spec.dtype not in _NARROW for spec in keras.tree.flatten(declared)):
        return layer

    def widened(spec: keras.KerasTensor) -> keras.KerasTensor:
        dtype = "float32" if spec.dtype in _NARROW else spec.dtype
        return keras.Input(batch_shape=spec.shape, dtype=dtype, name=spec.name)

    if layer.compiled:  # Its clone would be compiled too, which fails for a custom loss.
        is_graph = isinstance(layer, keras.Function)
        layer = keras.Model(
            *(layer.input, layer.output) if is_graph else (declared, *layer.outputs)
        )
    inputs = layer.input if isinstance(layer, keras.Function) else declared
    inputs = keras.tree.map_structure(widened, inputs)
    return keras.models.clone_model(layer, inputs, clone_function=_reading_floats)


class _Preprocessed(keras.Layer):
    def __init__(self, task: keras.Model, network: keras.Layer) -> None:
        super().__init__(name=f"{task.name}_preprocessed", autocast=False, dtype="float32")
        self.task, self.network = task, network
        self.supports_masking = True
        self.built = True

    def call(self, inputs: Tensors, training: bool | None = None) -> Tensors:
        x, _, _ = keras.utils.unpack_x_y_sample_weight(self.task.preprocess_samples(inputs))
        return self.network(x, training=training)
