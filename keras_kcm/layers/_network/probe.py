"""The facts about a network that cannot be traced, from running it on trial inputs."""

from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.keras_internals import ThrowawayScope, get_mask, with_mask
from keras_kcm._core.types import Specs, Tensors
from keras_kcm.layers._network import facts, precision
from keras_kcm.layers._network.indices import some_columns
from keras_kcm.layers._network.padding import Padding
from keras_kcm.layers._network.trace import like

_ANY_SIZE = 32


def from_trials(
    function: Callable[[Tensors], Tensors], layers: Sequence[keras.Layer], specs: Specs
) -> facts.Facts:
    """An index gives itself away by rounding down: 1.9 acts as 1 does, and 0.999 as 0.1."""
    flat = keras.tree.flatten(specs)
    ones = [like(spec, _ones) for spec in flat]

    def run(index: int = 0, change: np.ndarray | None = None) -> list[tf.Tensor]:
        inputs = list(ones)
        if change is not None:
            inputs[index] = with_mask(ones[index] + change, get_mask(ones[index]))
        with ThrowawayScope():
            return keras.tree.flatten(function(keras.tree.pack_sequence_as(specs, inputs)))

    plain = run()

    def is_index(index: int, where: np.ndarray) -> bool:
        if not _are_equal(run(index, 0.9 * where), plain):
            return False
        below = run(index, -0.001 * where)
        return not _are_equal(below, plain) and _are_equal(below, run(index, -0.9 * where))

    def discrete(index: int, x: Tensors) -> np.ndarray:
        if not isinstance(x, tf.Tensor) or not x.dtype.is_floating:
            return np.array(not facts.is_quantity(x))
        columns = list(np.eye(x.shape[1] if len(x.shape) == 2 else 1))
        return some_columns(np.array([is_index(index, where) for where in columns]), False)

    return facts.Facts(
        discrete=list(map(discrete, range(len(ones)), ones)),
        padding=_padding(layers, ones),
        masks=[[] for _ in flat],
        uncentred=[True] * len(flat),
        in_float32=precision.narrow_layers(layers),
        output_dtypes={},
        unrepeatable=None if _are_equal(run(), plain) else facts.DRAWS,
    )


def _are_equal(left: list[Tensors], right: list[Tensors]) -> bool:
    def contents(outputs: list[Tensors]) -> list[bytes]:
        dense = tf.nest.flatten(outputs, expand_composites=True)
        return [tf.io.serialize_tensor(y).numpy() for y in dense if y is not None]

    return contents(left) == contents(right)


def _padding(layers: Sequence[keras.Layer], inputs: list[Tensors]) -> list[Padding | None]:
    """Any sequence may reach any `Masking` layer. Without one, any flat input may."""
    masks = [layer for layer in layers if isinstance(layer, keras.layers.Masking)]
    values = tuple(np.asarray(mask.mask_value, np.float32) for mask in masks)
    ranks = [len(x.shape) if masks and isinstance(x, tf.Tensor) else 0 for x in inputs]
    least = 3 if max(ranks) > 2 else 2
    return [Padding(values, by_timestep=rank > 2) if rank >= least else None for rank in ranks]


def _ones(dtype: str, shape: Sequence[int | None]) -> tf.Tensor:
    sizes = [shape[0] or 2, *(size or _ANY_SIZE for size in shape[1:])]
    return tf.fill(sizes, "a") if dtype == "string" else tf.ones(sizes, dtype)
