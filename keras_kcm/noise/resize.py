"""The view that changes an image's size."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Self

import keras
import tensorflow as tf

from keras_kcm._core import arguments
from keras_kcm._core.types import Config
from keras_kcm.noise.base import Size
from keras_kcm.noise.transformations import Axes, View

_MAX_FACTOR = 8


class Resize(View):
    """Resizes a whole image, bilinearly, by one of `factors`: multi-scale inference.

    It is for `inference_noise`, and for a base that takes images of any size. By default,
    inference averages over every factor, and with `Flip()` over each one's mirror too.

    >>> Resize(0.5, multiple=4).apply(tf.zeros((1, 20, 32, 3)), [[0.5]]).shape
    TensorShape([1, 12, 16, 3])

    Args:
        *factors: Each above 0 and at most 8. Include 1 for the image as it is.
        multiple: The new height and width are the nearest multiples of this. A network that halves
            the image three times needs 8.
        data_format: `"channels_last"` or `"channels_first"`. Default: Keras's.
    """

    _remedy = "Give a grayscale image a last axis of 1."

    def __init__(self, *factors: float, multiple: int = 1, data_format: str | None = None) -> None:
        super().__init__(data_format)
        remedy = "They multiply the size, as in `Resize(0.75, 1, 1.25)`."
        self.factors = tuple(
            arguments.number("factors", factor, remedy, maximum=_MAX_FACTOR) for factor in factors
        )
        if not (factors and all(factors) and len(set(factors)) == len(factors)):
            raise ValueError(f"`Resize` needs different factors above 0, got {factors}. {remedy}")
        self.multiple = arguments.count("multiple", multiple)

    def get_config(self) -> Config:
        return {"factors": [*self.factors], "multiple": self.multiple, **super().get_config()}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(
            *config["factors"], multiple=config["multiple"], data_format=config["data_format"]
        )

    @property
    def still(self) -> list[float]:
        return [1]

    def mirror(self, draws: tf.Tensor) -> tf.Tensor:
        return draws

    def from_uniform(self, points: tf.Tensor, example_shape: Sequence[int]) -> tf.Tensor:
        chosen = tf.cast(points * len(self.factors), tf.int32) % len(self.factors)
        return tf.gather(tf.constant(self.factors, points.dtype), chosen)

    def apply(self, x: tf.Tensor, draws: Any) -> tf.Tensor:
        x, factors = tf.convert_to_tensor(x), tf.get_static_value(tf.convert_to_tensor(draws))
        if factors is None or len(set(factors.ravel())) != 1:
            raise ValueError(
                "A batch has one size, so `Resize` takes one constant draw for it all."
            )
        # Whole numbers give the same size in Python, in a graph and in every export.
        ratio = Fraction(float(factors.flat[0])).limit_denominator(1000) / self.multiple
        axes, shape = self.axes_in(x.shape[1:]), keras.ops.shape(x)
        if ratio == 1 == self.multiple:
            return x
        top, bottom = ratio.numerator, ratio.denominator
        counts = [(2 * shape[axis] * top + bottom) // (2 * bottom) for axis in axes]
        counts = [tf.maximum(n, 1) if tf.is_tensor(n) else max(n, 1) for n in counts]
        return resized(x, axes, [self.multiple * count for count in counts])


def resized(x: tf.Tensor, axes: Axes, sizes: list[Size]) -> tf.Tensor:
    """A batch of images with channels, whose height and width are along `axes`."""
    if all(isinstance(n, int) and n == x.shape[axis] for axis, n in zip(axes, sizes, strict=True)):
        return x
    if axes == (2, 3):
        return tf.transpose(resized(tf.transpose(x, [0, 2, 3, 1]), (1, 2), sizes), [0, 3, 1, 2])
    return tf.cast(tf.image.resize(x, sizes), x.dtype)
