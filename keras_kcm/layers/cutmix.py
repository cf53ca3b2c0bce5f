"""The CutMix layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._core.images import ImageFormat, has_spatial_axes
from keras_kcm._core.types import Config, Tensors
from keras_kcm.layers._draws.pairing import Pairing, as_float
from keras_kcm.layers.mixup import Mixup


@keras.saving.register_keras_serializable(package="keras_kcm")
class CutMix(Mixup):
    """Pastes a box from another image of the batch into each (Yun et al., ICCV 2019).

    Use it wherever a `Mixup` is taken. The box has about the image's proportions and lambda of its
    area, and lies wholly inside it. The partner's share is the box's real area, at most 1/2. Other
    inputs are mixed by that share. Labels with a value for each pixel get the same box.

    >>> images = tf.stack([tf.zeros((8, 8, 1)), tf.ones((8, 8, 1))])
    >>> x, y = CutMix(1.0, num_classes=2, seed=0)(images, tf.constant([0, 1]))
    >>> bool(tf.reduce_all(tf.reduce_mean(x, (1, 2, 3)) == y[:, 1]))
    True

    Args:
        alpha: Lambda is drawn from Beta(alpha, alpha), and folded to at most 1/2.
        data_format: `"channels_last"` or `"channels_first"`. Default: Keras's.
        **options: Those of `Mixup`.
    """

    _CONSTANT = (*Mixup._CONSTANT, "data_format")

    def __init__(self, alpha: float = 1.0, *, data_format: str | None = None, **options: Any):
        super().__init__(alpha, **options)
        self._format = ImageFormat(data_format)
        self.data_format = self._format.name

    def check_inputs(self, quantities: Sequence[Tensors]) -> None:
        self._size(quantities)

    def _size(self, quantities: Sequence[Tensors]) -> tuple[Tensors, int]:
        """One of the images among the inputs, and the axis of its height."""
        ranks = [len(x.shape) for x in quantities]
        rank = next((rank for rank in (4, 3) if rank in ranks), ranks[0])
        images = [x for x in quantities if len(x.shape) == rank]
        axis = 1 + self._format.height_axis(images[0].shape[1:], "`CutMix`")
        if len(sizes := {tuple(x.shape[axis : axis + 2]) for x in images}) > 1:
            raise ValueError(f"`CutMix` has one box for all images, but their sizes are {sizes}.")
        return images[0], axis

    def pair(self, quantities: Sequence[tf.Tensor]) -> Pairing:
        pairing = super().pair(quantities)
        image, axis = self._size(quantities)
        rows = tf.shape(image)[0]
        height, width = (tf.cast(tf.shape(image)[axis + i], tf.float32) for i in (0, 1))
        top, left, swap = tf.unstack(tf.random.stateless_uniform([3, rows], self._next_seed()))
        if not self.per_example:
            top, left = top[:1], left[:1]
        tall = tf.round(height * tf.sqrt(pairing.share))
        whole = tf.math.divide_no_nan(height * width, tall)
        wide = tf.minimum(tf.round(pairing.share * whole), tf.minimum(tf.floor(whole / 2), width))

        def covered(length: tf.Tensor, side: tf.Tensor, place: tf.Tensor, at: int) -> tf.Tensor:
            start = tf.minimum(tf.floor(place * (length - side + 1)), length - side)[:, None]
            positions = tf.cast(tf.range(keras.ops.shape(image)[at]), tf.float32)
            return (positions >= start) & (positions < start + side[:, None])

        down, across = covered(height, tall, top, axis), covered(width, wide, left, axis + 1)
        share = tall * wide / (height * width)
        partner = tf.where(share > 0, pairing.partner, tf.range(rows))
        box = down[:, :, None] & across[:, None, :]
        is_first = self.data_format == "channels_first"
        return _Boxes(partner, share, swap < share, box=box, channels_first=is_first)

    def get_config(self) -> Config:
        return {**super().get_config(), "data_format": self.data_format}


@dataclass(frozen=True, kw_only=True)
class _Boxes(Pairing):
    """`box` is `(rows, height, width)`, and true where a pixel is the partner's."""

    box: tf.Tensor
    channels_first: bool

    def is_pasted(self, x: tf.Tensor) -> bool:
        axis = 2 if self.channels_first and len(x.shape) == 4 else 1
        return len(x.shape) in (3, 4) and self.box.shape[1:].is_compatible_with(x.shape[axis:][:2])

    def mix(self, x: tf.Tensor) -> tf.Tensor:
        return self.swap(as_float(x)) if self.is_pasted(x) else super().mix(x)

    def swap(self, x: tf.Tensor | None) -> tf.Tensor | None:
        if x is None or not self.is_pasted(x):
            return super().swap(x)
        box = self.box
        if len(x.shape) == 4:
            box = tf.expand_dims(box, 1 if self.channels_first else -1)
        return tf.where(box, self.partner_of(x), x)

    def blend(self, y: tf.Tensor, weight: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor | None]:
        if not self.is_pasted(y):
            return super().blend(y, weight)
        return self.mix(y), None if weight is None else self.mix(weight)

    def check_labels(self, y: Tensors, weight: Tensors, on_pixels: bool = True) -> None:
        labels, weights = ([x for x in keras.tree.flatten(p) if x is not None] for p in (y, weight))
        pixels = on_pixels and self.box.shape[1:].num_elements()
        for x in (*labels, *weights):
            size = x.shape[1:].num_elements()
            is_flattened = pixels and size and pixels > 1 and not size % pixels
            if (is_flattened or has_spatial_axes(x.shape)) and not self.is_pasted(x):
                raise ValueError(
                    f"`CutMix` cannot tell which of the labels, outputs or weights of shape "
                    f"{x.shape} lie in a box on images of {self.box.shape[1:]} pixels. Give them "
                    "that height and width, or use `Mixup`."
                )
        if weights and any(map(self.is_pasted, labels)) and not any(map(self.is_pasted, weights)):
            raise ValueError(
                "Under `CutMix`, labels for each pixel need a weight for each pixel too. Broadcast "
                "`sample_weight` to `(examples, height, width)`."
            )
