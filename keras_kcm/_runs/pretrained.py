"""A classifier on a pretrained backbone, and its two parts."""

import math

import keras
import numpy as np

from keras_kcm._core.errors import UsageError
from keras_kcm._core.keras_internals import all_layers
from keras_kcm._runs.presets import Preset
from keras_kcm._runs.snapshot import own_weights
from keras_kcm.layers._network.inputs import is_keras

NAME, FEATURES, LOGITS = "pretrained_classifier", "features", "logits"


def classifier(
    preset: Preset, example_shape: tuple[int, ...], classes: int, size: int | None = None
) -> keras.Model:
    """From pixels in [0, 1] to logits. The backbone sees images of that `size`, or of its own.

    The head is linear and starts at 0. The features are normalised in each example, so that one
    learning rate suits every backbone and no example depends on its batch.
    """
    if len(example_shape) != 3 or example_shape[2] not in (1, 3):
        raise UsageError(
            f"{preset.name} needs grayscale or RGB images, but the examples have shape "
            f"{example_shape}. Leave `model` out."
        )
    size = size or preset.size
    backbone = preset.backbone(size)
    hold_still(backbone)
    x = image = keras.Input(example_shape, name="image")
    if example_shape[:2] != (size, size):
        x = keras.layers.Resizing(size, size, name="resizing")(x)
    if example_shape[2] == 1:
        x = keras.layers.Concatenate(name="rgb")([x, x, x])
    x = keras.layers.Rescaling(preset.scale, preset.offset, name="preprocessing")(x)
    x = _pooled(backbone(keras.tree.pack_sequence_as(backbone.input, [x])))
    x = keras.layers.LayerNormalization(epsilon=1e-12, center=False, scale=False, name=FEATURES)(x)
    logits = keras.layers.Dense(classes, kernel_initializer="zeros", name=LOGITS)(x)
    return keras.Model(image, logits, name=NAME)


def _pooled(outputs: object) -> keras.KerasTensor:
    """The mean of the coarsest map. Of tokens also the first, which may be a class token."""
    x = min(keras.tree.flatten(outputs), key=lambda y: math.prod(filter(None, y.shape[1:-1])))
    if len(x.shape) == 4:
        return keras.layers.GlobalAveragePooling2D("channels_last", name="pooling")(x)
    if len(x.shape) == 3:
        mean = keras.layers.GlobalAveragePooling1D("channels_last", name="pooling")(x)
        return keras.layers.Concatenate(name="tokens")([x[:, 0], mean])
    return x


def hold_still(model: keras.Model) -> None:
    """Freezes what fine-tuning must not move. A saved backbone forgets that.

    Small batches of new images would overwrite BatchNormalization's statistics. And a layer that
    loads itself may not get back what it saved: DINOv2 resamples its position embeddings.
    """
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False
        elif not is_keras(layer) and "load_own_variables" in vars(type(layer)):
            for weight in own_weights(layer):
                weight.trainable = False


def rate_share(model: keras.Model) -> float:
    """The share of the head's learning rate at which the whole model trains, to one digit.

    Adam moves each weight by about the rate, whatever its size. ResNet-18's kernels are over ten
    times as large as DINOv2's, and a rate that suits the first wrecks the second.
    """
    kernels = (weight.numpy() for weight in model.trainable_weights if weight.ndim > 1)
    size = np.median([np.sqrt(np.mean(np.square(kernel, dtype=float))) for kernel in kernels])
    return float(f"{size / 5:.0e}")


def extractor(model: keras.Model) -> keras.Model:
    """From pixels to features."""
    return keras.Model(model.input, model.get_layer(FEATURES).output, name="extractor")


def head(model: keras.Model) -> keras.Model:
    """From features to logits."""
    features = keras.Input(model.get_layer(FEATURES).output.shape[1:])
    return keras.Model(features, model.get_layer(LOGITS)(features), name="head")


def frozen(model: keras.Model) -> keras.Model:
    """The classifier with the head's weights alone. Its backbone runs as at inference.

    `trainable = False` would leave the backbone's dropout on.
    """
    extract = extractor(model)
    features = keras.layers.Lambda(
        lambda x: extract(x, training=False), extract.output.shape[1:], name=FEATURES
    )
    image = keras.Input(model.input.shape[1:], name="image")
    return keras.Model(image, model.get_layer(LOGITS)(features(image)), name="frozen")
