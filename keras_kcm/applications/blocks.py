"""Building blocks with PyTorch's conventions, which the papers' results were obtained with."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_kcm._core import arguments
from keras_kcm.applications.normalization import BatchNormalization

Channels = Sequence[float] | float | None


def _uniform(fan_in: int) -> keras.Initializer:
    return keras.initializers.RandomUniform(-(fan_in**-0.5), fan_in**-0.5)


def image_input(
    input_shape: Sequence[int], mean: Channels, std: Channels
) -> tuple[keras.KerasTensor, keras.KerasTensor]:
    """The input, and the input normalised."""
    if len(input_shape) != 3:
        raise ValueError(
            f"`input_shape` must be (height, width, channels), got {tuple(input_shape)}. "
            "For tables, use `kcm.applications.mlp`."
        )
    inputs = keras.Input(tuple(input_shape), name="image")
    return inputs, normalize(inputs, mean, std)


def normalize(x: keras.KerasTensor, mean: Channels, std: Channels) -> keras.KerasTensor:
    if mean is None and std is None:
        return x
    scale = 1 / np.asarray(1.0 if std is None else std, float)
    offset = -scale * np.asarray(0.0 if mean is None else mean, float)
    return layers.Rescaling(scale.tolist(), offset.tolist(), dtype="float32")(x)


def conv(
    x: keras.KerasTensor, filters: int, size: int = 3, stride: int = 1, **options: Any
) -> keras.KerasTensor:
    options = {"padding": "same", "use_bias": False, **options}
    if stride > 1 and size == 3:  # "same" would pad the far sides only.
        x, options["padding"] = layers.ZeroPadding2D(1)(x), "valid"
    initializer = _uniform(size * size * x.shape[-1])
    return layers.Conv2D(filters, size, stride, kernel_initializer=initializer, **options)(x)


def norm(x: keras.KerasTensor, synchronized: bool) -> keras.KerasTensor:
    return BatchNormalization(momentum=0.9, epsilon=1e-5, synchronized=synchronized)(x)


def norm_relu(x: keras.KerasTensor, synchronized: bool) -> keras.KerasTensor:
    return layers.Activation("relu")(norm(x, synchronized))


def dense(x: keras.KerasTensor, units: int, **options: Any) -> keras.KerasTensor:
    fan_in = x.shape[-1]
    return layers.Dense(
        units, kernel_initializer=_uniform(fan_in), bias_initializer=_uniform(fan_in), **options
    )(x)


def logits(x: keras.KerasTensor, num_classes: int) -> keras.KerasTensor:
    return dense(x, arguments.count("num_classes", num_classes), dtype="float32", name="logits")


def pooled_logits(x: keras.KerasTensor, num_classes: int) -> keras.KerasTensor:
    return logits(layers.GlobalAveragePooling2D(name="features")(x), num_classes)
