"""ResNets for small images: a 3x3 stem, no max-pooling, and basic blocks in four stages."""

from collections.abc import Callable, Sequence

import keras
from keras import layers

from keras_kcm.applications import blocks


def _basic_block(
    x: keras.KerasTensor, filters: int, stride: int, synchronized: bool
) -> keras.KerasTensor:
    y = blocks.norm_relu(blocks.conv(x, filters, stride=stride), synchronized)
    y = blocks.norm(blocks.conv(y, filters), synchronized)
    if stride > 1:
        x = blocks.norm(blocks.conv(x, filters, size=1, stride=stride), synchronized)
    return layers.Activation("relu")(layers.Add()([y, x]))


def _family(name: str, depths: Sequence[int], doc: str) -> Callable[..., keras.Model]:
    def build(
        input_shape: Sequence[int] = (32, 32, 3),
        num_classes: int = 10,
        *,
        mean: blocks.Channels = None,
        std: blocks.Channels = None,
        synchronized: bool = False,
    ) -> keras.Model:
        inputs, x = blocks.image_input(input_shape, mean, std)
        x = blocks.norm_relu(blocks.conv(x, 64, dtype="float32"), synchronized)
        for stage, depth in enumerate(depths):
            for index in range(depth):
                x = _basic_block(x, 64 << stage, 2 if stage and not index else 1, synchronized)
        return keras.Model(inputs, blocks.pooled_logits(x, num_classes), name=name)

    build.__name__ = build.__qualname__ = name
    build.__doc__ = doc
    return build


resnet10 = _family("resnet10", (1, 1, 1, 1), "The KCM paper's ResNet with one block per stage.")
resnet18 = _family("resnet18", (2, 2, 2, 2), "The KCM paper's ResNet with two blocks per stage.")
resnet34 = _family(
    "resnet34",
    (3, 4, 6, 3),
    "The KCM paper's CIFAR network: 21,282,122 trainable parameters for 10 classes.",
)
