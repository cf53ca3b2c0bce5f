"""A KerasHub task's preprocessor, which runs in its `fit` and `predict` but not in a call."""

from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.types import Specs, Tensors


def has_preprocessor(layer: object) -> bool:
    return hasattr(layer, "preprocess_samples") and getattr(layer, "preprocessor", None) is not None


class Preprocessed(keras.Layer):
    """`model`, which is a task or a part of it, behind that task's preprocessor.

    A task that reads text also takes the token ids that its preprocessor would make of it.
    """

    def __init__(self, task: keras.Model, model: keras.Layer) -> None:
        super().__init__(name=task.name, autocast=False, dtype="float32")
        self.model, self.preprocessor = model, task.preprocessor
        self.task = lambda: task  # As an attribute, all its weights would be this layer's.
        self.supports_masking, self.supports_jit = True, False  # XLA lacks text and most resizing.
        self.built = True

    @property
    def token_specs(self) -> Specs:
        """Those of the token ids; None unless the task reads text."""
        specs = self.task().input if isinstance(self.task(), keras.Function) else None
        flat = [spec for spec in keras.tree.flatten(specs) if spec is not None]
        return specs if flat and not any("float" in spec.dtype for spec in flat) else None

    @property
    def raw_specs(self) -> Specs:
        """Those of strings, or of images of any size; None if it takes something else."""
        if self.token_specs is not None:
            return keras.KerasTensor((None,), "string", name="text")
        specs = keras.tree.flatten(getattr(self.task(), "inputs", None))
        converter = getattr(self.preprocessor, "image_converter", None)
        if converter is None or len(specs) != 1 or len(specs[0].shape) != 4:
            return None
        shape = list(specs[0].shape)
        if converter.image_size is not None:
            first = 2 if converter.data_format == "channels_first" else 1
            shape[first : first + 2] = None, None
        return keras.KerasTensor(shape, "float32", name="images")

    def preprocess(self, x: Tensors, y: Tensors = None, weight: Tensors = None) -> Tensors:
        """`(x, y, weight)` as the task's own `fit` passes them on."""
        if self.token_specs is not None and not has_text(x):
            return x, y, weight
        return keras.utils.unpack_x_y_sample_weight(self.task().preprocess_samples(x, y, weight))

    def call(self, inputs: Tensors, training: bool | None = None) -> Tensors:
        return self.model(self.preprocess(inputs)[0], training=training)


def has_text(x: Tensors) -> bool:
    return any(getattr(part, "dtype", None) == "string" for part in keras.tree.flatten(x))


def text_as_tensors(x: Tensors) -> Tensors:
    """`x` with its lists, arrays and columns of strings as tensors, which Keras can batch."""
    is_array = getattr(getattr(x, "dtype", None), "kind", "") in ("O", "S", "T", "U")
    if (is_array or isinstance(x, list)) and len(x):
        entries = np.asarray(x, object) if is_array else x
        if all(isinstance(entry, str | bytes) for entry in getattr(entries, "flat", entries)):
            return tf.constant(entries)
    if isinstance(x, Mapping):
        return {key: text_as_tensors(part) for key, part in x.items()}
    return type(x)(map(text_as_tensors, x)) if type(x) in (list, tuple) else x
