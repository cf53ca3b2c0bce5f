"""Networks that train in minutes on a CPU."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers
from scipy import fft

from keras_kcm.applications import blocks
from keras_kcm.applications.normalization import BatchNormalization


def small(
    input_shape: Sequence[int] = (32, 32, 3),
    num_classes: int = 10,
    *,
    mean: blocks.Channels = None,
    std: blocks.Channels = None,
    synchronized: bool = False,
) -> keras.Model:
    """A residual convnet of half a million parameters that halves the image at once."""
    inputs, x = blocks.image_input(input_shape, mean, std)
    x = blocks.norm_relu(blocks.conv(x, 32, size=2, stride=2, dtype="float32"), synchronized)
    return keras.Model(inputs, _residual_body(x, num_classes, synchronized), name="small")


def quick(
    input_shape: Sequence[int] = (32, 32, 3),
    num_classes: int = 10,
    *,
    mean: blocks.Channels = None,
    std: blocks.Channels = None,
    synchronized: bool = False,
) -> keras.Model:
    """`small` behind a frozen stem that whitens 2 x 2 patches, so that it learns in fewer steps.

    Cosines over position and colour are close to a photograph's principal components, so the stem
    needs no data. It amplifies faint detail, and with that any noise that training did not have.
    """
    inputs, x = blocks.image_input(input_shape, mean, std)
    x = _whitened(x, synchronized, strides=2, padding="same")
    return keras.Model(inputs, _residual_body(x, num_classes, synchronized), name="quick")


def quick_large(
    input_shape: Sequence[int] = (32, 32, 3),
    num_classes: int = 10,
    *,
    mean: blocks.Channels = None,
    std: blocks.Channels = None,
    synchronized: bool = False,
) -> keras.Model:
    """`quick`'s stem at a stride of 1, and three pairs of convolutions, as in cifar10-airbench.

    Each convolution starts as the identity, as far as it has inputs for that.
    """
    inputs, x = blocks.image_input(input_shape, mean, std)
    _require_side("quick_large", input_shape, 9)
    x = _whitened(x, synchronized)
    normalising = {"momentum": 0.6, "epsilon": 1e-5, "scale": False, "synchronized": synchronized}
    for filters in (64, 128, 128):
        x = layers.MaxPooling2D()(blocks.conv(x, filters))
        x = layers.Activation("gelu")(BatchNormalization(**normalising)(x))
        x = layers.Activation("gelu")(BatchNormalization(**normalising)(blocks.conv(x, filters)))
    # Each feature is the largest of several places, and would make the first logits too large.
    x = layers.Rescaling(1 / 9, name="features")(layers.GlobalMaxPooling2D()(x))
    model = keras.Model(inputs, blocks.logits(x, num_classes), name="quick_large")
    for layer in model.layers:
        if isinstance(layer, layers.Conv2D) and layer.trainable:
            _start_as_identity(layer)
    return model


def _start_as_identity(layer: layers.Conv2D) -> None:
    kernel = layer.kernel.numpy()
    kernel[..., : kernel.shape[2]] = 0
    kernel[1, 1] += np.eye(*kernel.shape[2:])
    layer.kernel.assign(kernel)


def _require_side(name: str, input_shape: Sequence[int], least: int) -> None:
    if any(side is not None and side < least for side in input_shape[:2]):
        raise ValueError(
            f"`{name}` needs {least} x {least} pixels, got {input_shape}. Enlarge the images."
        )


def _whitened(x: keras.KerasTensor, synchronized: bool, **placing: Any) -> keras.KerasTensor:
    patch = (2, 2, x.shape[-1])
    units = np.eye(np.prod(patch)).reshape(*patch, -1)
    cosines = fft.idctn(units, axes=(0, 1, 2), norm="ortho")
    kernel = np.concatenate([cosines, -cosines], -1)  # The ReLU then loses nothing.
    # oneDNN normalises a multiple of 16 channels up to ten times as fast.
    kernel = np.pad(kernel, [(0, 0)] * 3 + [(0, -kernel.shape[-1] % 16)])
    options = {"use_bias": False, "trainable": False, "dtype": "float32"}
    stem = layers.Conv2D(kernel.shape[-1], 2, **placing, **options)
    x = stem(x)
    stem.set_weights([kernel])
    options = {"center": False, "scale": False, "synchronized": synchronized}
    return layers.Activation("relu")(BatchNormalization(momentum=0.9, epsilon=5e-4, **options)(x))


def _residual_body(x: keras.KerasTensor, num_classes: int, synchronized: bool) -> keras.KerasTensor:
    for filters in (64, 128):
        x = layers.MaxPooling2D(padding="same")(blocks.conv(x, filters))
        x = blocks.norm_relu(x, synchronized)
        y = blocks.norm_relu(blocks.conv(x, filters), synchronized)
        x = layers.Add()([x, blocks.norm_relu(blocks.conv(y, filters), synchronized)])
    return blocks.pooled_logits(x, num_classes)


def cat_dog(
    input_shape: Sequence[int] = (32, 32, 3),
    num_classes: int = 1,
    *,
    mean: blocks.Channels = None,
    std: blocks.Channels = None,
    synchronized: bool = False,
) -> keras.Model:
    """The KCM paper's network for cats against dogs, with one output for a margin loss."""
    inputs, x = blocks.image_input(input_shape, mean, std)
    _require_side("cat_dog", input_shape, 12)
    for filters in (32, 64):
        first = {"dtype": "float32"} if filters == 32 else {}
        x = blocks.norm_relu(blocks.conv(x, filters, 3, 1, **first), synchronized)
        x = layers.MaxPooling2D()(blocks.norm_relu(blocks.conv(x, filters), synchronized))
    x = blocks.norm_relu(blocks.conv(x, 64, padding="valid"), synchronized)
    x = blocks.norm_relu(blocks.conv(x, 128, size=1), synchronized)
    return keras.Model(inputs, blocks.pooled_logits(x, num_classes), name="cat_dog")


def mlp(
    input_shape: Sequence[int] = (2,),
    num_classes: int = 1,
    *,
    hidden: Sequence[int] = (16, 16),
    mean: blocks.Channels = None,
    std: blocks.Channels = None,
) -> keras.Model:
    """A ReLU network; by default the KCM paper's 2-16-16-1 for the two moons."""
    inputs = keras.Input(tuple(input_shape), name="input")
    x = blocks.normalize(inputs, mean, std)
    if len(input_shape) > 1:
        x = layers.Flatten(dtype="float32")(x)
    for index, units in enumerate(hidden):
        name = "features" if index == len(hidden) - 1 else None
        x = blocks.dense(x, units, activation="relu", name=name, dtype=None if index else "float32")
    return keras.Model(inputs, blocks.logits(x, num_classes), name="mlp")
