"""An input under several draws of the noise, one after the other along the batch axis."""

from collections.abc import Iterable

import keras
import tensorflow as tf

from keras_kcm._core.keras_internals import get_mask, with_mask
from keras_kcm.layers.padding import Padding
from keras_kcm.noise.sampling import Draws


def can_stack(inputs: Iterable[tf.Tensor | None]) -> bool:
    return not any(isinstance(x, tf.RaggedTensor | tf.SparseTensor) for x in inputs)


def perturb(
    start: int | tf.Tensor,
    count: int,
    x: tf.Tensor | None,
    draws: Draws | None,
    padding: Padding | None,
) -> tf.Tensor | None:
    """`x` under `count` draws from `start` on, with its mask. Without `draws` it is repeated."""
    if x is None:
        return None
    mask = _repeat(get_mask(x), count)
    if draws is None:
        return with_mask(_repeat(x, count), mask)
    offsets = draws(start, count)
    if padding is not None:  # Noise would hide the padding from the Masking layer.
        offsets = tf.where(padding.of(x), tf.zeros((), x.dtype), offsets)
    rows, *example_shape = keras.ops.shape(x)
    batch = count * rows if isinstance(rows, int) or 0 in x.shape[1:] else -1
    return with_mask(tf.reshape(x - offsets, [batch, *example_shape]), mask)


def _repeat(x: tf.Tensor | None, count: int) -> tf.Tensor | None:
    if x is None or count == 1:
        return x
    return tf.tile(x, [count] + [1] * (len(x.shape) - 1))
