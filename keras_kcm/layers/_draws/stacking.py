"""An input under several draws of the noise, one after the other along the batch axis."""

from collections.abc import Iterable, Sequence

import keras
import tensorflow as tf

from keras_kcm._core.keras_internals import get_mask, with_mask
from keras_kcm.layers._network.padding import Padding
from keras_kcm.noise.base import Noise, Size
from keras_kcm.noise.sampling import Draws


def can_stack(inputs: Iterable[tf.Tensor | None]) -> bool:
    return not any(isinstance(x, tf.RaggedTensor | tf.SparseTensor) for x in inputs)


def perturb(
    start: int | tf.Tensor,
    count: int,
    x: tf.Tensor | None,
    sources: Sequence[tuple[Noise, Draws]],
    padding: Padding | None,
) -> tf.Tensor | None:
    """`x` under `count` draws from `start` on, by each of `sources` in turn, with its mask."""
    if x is None:
        return None
    mask = _repeat(get_mask(x), count)
    if not sources:
        return with_mask(_repeat(x, count), mask)
    rows, *example_shape = keras.ops.shape(x)
    batch = count * rows if isinstance(rows, int) or 0 in x.shape[1:] else -1
    # It broadcasts to `(count, rows, *example_shape)`. Converters mistake a lower rank.
    stacked = unmoved = tf.reshape(x, [1, rows, *example_shape])
    for noise, draws in sources:
        drawn = draws(start, count)
        if noise.additive:
            if padding is not None:  # Noise would hide the padding from the Masking layer.
                drawn = tf.where(padding.of(x), tf.zeros((), x.dtype), drawn)
            stacked = noise.apply(stacked, drawn)
            continue
        if padding is not None or mask is not None:
            raise ValueError(moves_padding(noise))
        is_first = stacked is unmoved
        images = _repeat(x, count) if is_first else tf.reshape(stacked, [batch, *example_shape])
        drawn = for_each_row(drawn, count, rows)
        stacked = tf.reshape(noise.apply(images, drawn), [count, rows, *example_shape])
    return with_mask(tf.reshape(stacked, [batch, *example_shape]), mask)


def for_each_row(drawn: tf.Tensor, count: int, rows: Size) -> tf.Tensor:
    """A view's draws, which the rows may share, for each row of the stacked batch."""
    size = drawn.shape[-1]
    return tf.reshape(tf.broadcast_to(drawn, [count, rows, size]), [-1, size])


def moves_padding(view: Noise) -> str:
    return f"{view!r} would move a masked input's padding. Use additive noise."


def _repeat(x: tf.Tensor | None, count: int) -> tf.Tensor | None:
    if x is None or count == 1:
        return x
    return tf.tile(x, [count] + [1] * (len(x.shape) - 1))
