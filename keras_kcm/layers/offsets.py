"""The stored offsets of fixed inference, which always belong to the noise that a layer reports."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm.noise import sampling
from keras_kcm.noise.base import Noise, Shape

_MAX_BYTES = 2**31
_TILE = 32  # The stored length of an axis whose size varies.
# The noises that each set of offsets in this process came from. `get_weights` returns bare arrays,
# so `set_weights` has no other way to know.
_ORIGINS: dict[bytes, set[str]] = defaultdict(set)


class Offsets(keras.Variable):
    """`(draws, *example_shape)` offsets. They repeat as a tile over larger examples.

    Args:
        values: The offsets.
        origin: The `identity` of the noise that they were drawn from.
    """

    def __init__(self, values: np.ndarray, origin: str, name: str) -> None:
        super().__init__(
            keras.initializers.Constant(values),
            values.shape,
            values.dtype.name,
            trainable=False,
            autocast=False,
            name=name,
        )
        self._origin = origin
        _ORIGINS[_digest(values)].add(self._origin)

    def assign(self, value: Any) -> Any:
        """Takes `value`, unless it is known to have been drawn from another noise."""
        if isinstance(value, np.ndarray):
            origins = _ORIGINS[_digest(value)]
            if origins and self._origin not in origins:
                return self.value
            origins.add(self._origin)
        return super().assign(value)

    def loaded(self, values: np.ndarray) -> "Offsets":
        """This variable with `values` in it, or a new one if they are a tile of another size."""
        values = np.asarray(values, self.dtype)
        _ORIGINS[_digest(values)].add(self._origin)
        if values.shape == self.shape:
            self.assign(values)
            return self
        # A function that was traced with this tile must not go on serving it.
        self.assign(tf.fill(self.shape, tf.constant(np.nan, self.dtype)))
        return Offsets(values, self._origin, self.name)

    def draws(self, x: tf.Tensor) -> sampling.Draws:
        """The offsets for a batch like `x`."""
        values, last = tf.convert_to_tensor(self), self.shape[0] - 1

        def draws(start: int | tf.Tensor, count: int) -> tf.Tensor:
            chosen = tf.gather(values, tf.minimum(start + tf.range(count), last))
            for axis in range(1, len(x.shape)):
                if x.shape[axis] != self.shape[axis]:
                    positions = tf.range(keras.ops.shape(x)[axis]) % self.shape[axis]
                    chosen = tf.gather(chosen, positions, axis=axis)
            return chosen[:, None]

        return draws


def tile_shape(example_shape: Shape) -> tuple[int, ...]:
    return tuple(_TILE if size is None else size for size in example_shape)


def draw(
    scheme: str, noise: Noise, shape: Sequence[int], count: int, seed: int, dtype: str
) -> np.ndarray:
    """`count` offsets of `shape`, unless they would be too large."""
    size = count * math.prod(shape) * np.dtype(dtype).itemsize
    if size > _MAX_BYTES:
        raise ValueError(
            f"{count} fixed offsets of shape {shape} take {size / 2**30:.1f} GiB, above the limit "
            "of 2. Lower `inference_samples`, or pass `inference='random'`."
        )
    return sampling.fixed_offsets(scheme, noise, shape, count, seed, dtype)


def _digest(values: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(values, np.float32).data).digest()
