"""A wrapped model as the function that its `predict` computes, on inputs with noise in them."""

import keras

from keras_kcm._core.types import Tensors
from keras_kcm.layers.inspection import declared_inputs, has_preprocessor

# A model that declares one of these would round the noise away as it reads its input.
_NARROW = ("uint8", "float16", "bfloat16")


def as_network(layer: keras.Layer) -> keras.Layer:
    """`layer`, or a twin with the same weights that preprocesses and that reads floats whole."""
    return _Preprocessed(layer) if has_preprocessor(layer) else _reading_floats(layer)


def _reading_floats(layer: keras.Layer) -> keras.Layer:
    declared = declared_inputs(layer)
    if declared is None or all(spec.dtype not in _NARROW for spec in keras.tree.flatten(declared)):
        return layer

    def widened(spec: keras.KerasTensor) -> keras.KerasTensor:
        dtype = "float32" if spec.dtype in _NARROW else spec.dtype
        return keras.Input(batch_shape=spec.shape, dtype=dtype, name=spec.name)

    inputs = layer.input if isinstance(layer, keras.Function) else declared
    inputs = keras.tree.map_structure(widened, inputs)
    return keras.models.clone_model(layer, inputs, clone_function=_reading_floats)


class _Preprocessed(keras.Layer):
    def __init__(self, task: keras.Model) -> None:
        super().__init__(name=f"{task.name}_preprocessed", autocast=False, dtype="float32")
        self.task = task
        self.supports_masking = True
        self.built = True

    def call(self, inputs: Tensors, training: bool | None = None) -> Tensors:
        x, _, _ = keras.utils.unpack_x_y_sample_weight(self.task.preprocess_samples(inputs))
        return self.task(x, training=training)
