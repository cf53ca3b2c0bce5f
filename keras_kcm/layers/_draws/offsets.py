"""The stored offsets of fixed inference, which always belong to the noise that a layer reports."""

import hashlib
import math
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm.noise import Resize, sampling, stored_views
from keras_kcm.noise.base import Noise, Shape, Size
from keras_kcm.noise.transformations import View

_MAX_BYTES, _MAX_VIEWS = 2**31, 2**20
_TILE = 32  # The stored length of an axis whose size varies.
# The noises that each set of offsets in this process came from. `get_weights` returns bare arrays,
# so `set_weights` has no other way to know.
_ORIGINS: dict[bytes, set[str]] = defaultdict(set)


class Offsets(keras.Variable):
    """`(draws, *draw_shape)` offsets of one part of a noise. They tile larger examples.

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

    def draws(self, draw_shape: Sequence[Size]) -> sampling.Draws:
        values, last = tf.convert_to_tensor(self), self.shape[0] - 1

        def draws(start: int | tf.Tensor, count: int) -> tf.Tensor:
            chosen = tf.gather(values, tf.minimum(start + tf.range(count), last))
            for axis, size in enumerate(draw_shape, 1):
                if tf.is_tensor(size) or size != self.shape[axis]:
                    chosen = tf.gather(chosen, tf.range(size) % self.shape[axis], axis=axis)
            return chosen[:, None]

        return draws


def key(prefix: str, input_index: int, part_index: int) -> str:
    return f"{prefix}{input_index}_{part_index}" if part_index else f"{prefix}{input_index}"


def tile_shape(example_shape: Shape) -> tuple[int, ...]:
    return tuple(_TILE if size is None else size for size in example_shape)


def draw(
    noise: Noise,
    input_index: int,
    example_shape: Shape,
    *,
    scheme: str,
    count: int,
    seed: int | None,
    dtype: str,
    origin: str,
    prefix: str,
) -> dict[str, Offsets]:
    """By `key`, `count` offsets for each part of one input's noise, unless they are too large."""
    shape, found = tile_shape(example_shape), {}
    size = count * math.prod(shape) * np.dtype(dtype).itemsize
    if size > _MAX_BYTES and any(part.additive for part in noise.parts):
        raise ValueError(
            f"{count} fixed offsets of shape {shape} take {size / 2**30:.1f} GiB, above the limit "
            "of 2. Lower `inference_samples`, or pass `inference='random'`."
        )
    if count > _MAX_VIEWS and not noise.additive:
        raise ValueError(
            f"{count} stored views are above the limit of {_MAX_VIEWS}. Lower `inference_samples`."
        )
    views = {} if noise.additive else stored_views.draws(noise, example_shape, count)
    streams = sampling.streams(noise, input_index)
    for index, part in enumerate(noise.parts):
        if isinstance(part, Resize):  # A graph has to know its sizes, so they are no weights.
            continue
        if isinstance(part, View):
            values = views[part].astype(dtype)
        else:
            own = random.getrandbits(31) if seed is None else seed + 7919 * streams[index]
            values = sampling.fixed_offsets(scheme, part, shape, count, own, dtype)
        name = key(prefix, input_index, index)
        found[name] = Offsets(values, origin, f"offsets_{name}")
    return found


def mismatch(own: Mapping[str, Offsets], store: Mapping[str, np.ndarray]) -> str | None:
    """How the offsets in a file differ from a layer's, other than as tiles; None if they fit."""
    held = {variable.name: tuple(variable.shape) for variable in own.values()}
    found = {name: store[name].shape for name in sorted(store.keys()) if "offsets" in name}
    fits = found.keys() == held.keys() and all(
        (shape[0], len(shape)) == (held[name][0], len(held[name])) for name, shape in found.items()
    )
    return None if fits else f"holds {held}, but the file holds {found}"


def _digest(values: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(values, np.float32).data).digest()
