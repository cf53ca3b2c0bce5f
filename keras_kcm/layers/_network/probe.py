"""The facts about a network that cannot be traced, from running it on trial inputs."""

import dataclasses
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.keras_internals import ThrowawayScope, get_mask, with_mask
from keras_kcm._core.types import Specs, Tensors
from keras_kcm.layers._network import facts, precision
from keras_kcm.layers._network.indices import some_columns
from keras_kcm.layers._network.padding import Mark, Padding
from keras_kcm.layers._network.trace import like

_ANY_SIZE = 32


def without_a_trace(
    function: Callable[[Tensors], Tensors], layers: Sequence[keras.Layer], examples: Tensors
) -> facts.Facts:
    """From real or made-up `examples`. Raises if the network does not run on them."""
    repeats = _are_equal(_outputs(function, examples), _outputs(function, examples))
    return dataclasses.replace(
        provisional(layers, examples),
        unrepeatable=None if repeats else facts.DRAWS,
        discrete=find_indices(function, examples),
        is_provisional=False,
    )


def provisional(layers: Sequence[keras.Layer], specs: Specs) -> facts.Facts:
    """What the dtypes and the classes of the layers show."""
    flat = keras.tree.flatten(specs)
    return facts.Facts(
        discrete=[np.array(not facts.is_quantity(x)) for x in flat],
        padding=_padding(layers, flat),
        masks=[[] for _ in flat],
        uncentred=[True] * len(flat),
        in_float32=precision.narrow_layers(layers),
        output_dtypes={},
        is_provisional=True,
    )


def find_indices(function: Callable[[Tensors], Tensors], examples: Tensors) -> list[np.ndarray]:
    """An index gives itself away by rounding down: 1.9 acts as 1 does, and 0.999 as 0.1."""
    flat = keras.tree.flatten(examples)

    def run(index: int = 0, change: np.ndarray | None = None) -> list[Tensors]:
        inputs = list(flat)
        if change is not None:
            inputs[index] = with_mask(flat[index] + change, get_mask(flat[index]))
        return _outputs(function, keras.tree.pack_sequence_as(examples, inputs))

    def is_index(index: int, where: np.ndarray) -> bool:
        try:
            if np.any(flat[index] * where % 1) or not _are_equal(run(index, 0.9 * where), plain):
                return False
            below = run(index, -0.001 * where)
            return not _are_equal(below, plain) and _are_equal(below, run(index, -0.9 * where))
        except Exception:  # The user's code saw the fraction, so it did not round it away.
            return False

    def discrete(index: int, x: Tensors) -> np.ndarray:
        if not isinstance(x, tf.Tensor) or not x.dtype.is_floating:
            return np.array(not facts.is_quantity(x))
        columns = list(np.eye(x.shape[1] if len(x.shape) == 2 else 1))
        return some_columns(np.array([is_index(index, where) for where in columns]), False)

    plain = run()
    return list(map(discrete, range(len(flat)), flat))


def ones_like(specs: Specs) -> Tensors:
    flat = [like(spec, _ones) for spec in keras.tree.flatten(specs)]
    return keras.tree.pack_sequence_as(specs, flat)


def _outputs(function: Callable[[Tensors], Tensors], inputs: Tensors) -> list[Tensors]:
    with ThrowawayScope():
        return keras.tree.flatten(function(inputs))


def _are_equal(left: list[Tensors], right: list[Tensors]) -> bool:
    def contents(outputs: list[Tensors]) -> list[bytes]:
        dense = tf.nest.flatten(outputs, expand_composites=True)
        return [tf.io.serialize_tensor(y).numpy() for y in dense if y is not None]

    return contents(left) == contents(right)


def _padding(layers: Sequence[keras.Layer], inputs: list[Tensors]) -> list[Padding | None]:
    """Any sequence may reach any `Masking` layer. Without one, any flat input may."""
    masks = [layer for layer in layers if isinstance(layer, keras.layers.Masking)]
    values = [np.asarray(mask.mask_value, np.float32) for mask in masks]
    ranks = [
        len(x.shape) if masks and x is not None and facts.is_quantity(x) else 0 for x in inputs
    ]
    least = 3 if max(ranks) > 2 else 2
    marks = [tuple(Mark(value, int(rank > 2)) for value in values) for rank in ranks]
    return [Padding(own) if rank >= least else None for own, rank in zip(marks, ranks, strict=True)]


def _ones(dtype: str, shape: Sequence[int | None]) -> tf.Tensor:
    sizes = [shape[0] or 2, *(size or _ANY_SIZE for size in shape[1:])]
    return tf.fill(sizes, "a") if dtype == "string" else tf.ones(sizes, dtype)
