"""Tells a stride from a crop, which shapes cannot: half the size may be either.

The network is tried on noise and on that noise shifted. A crop moves further than a stride would.
"""

import math

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.types import Specs
from keras_kcm.layers._draws.alignment import Alignment
from keras_kcm.layers._network import probe
from keras_kcm.layers._network.network import Network
from keras_kcm.layers._network.trace import in_a_thread

_ANY_SIZE, _VALUES = 128, 4096


def refuse_crops(network: Network, specs: Specs, moved: int, alignment: Alignment) -> None:
    """Raises if a map of the input `moved` follows a shift at another stride than its size says."""
    flat = keras.tree.flatten(specs)
    shapes = [[size or math.lcm(_ANY_SIZE, alignment.step) for size in x.shape[1:]] for x in flat]
    rows = flat[moved].shape[0] or -(-_VALUES // math.prod(shapes[moved]))
    inputs = probe.ones_like(
        [keras.KerasTensor([rows, *shape], x.dtype) for x, shape in zip(flat, shapes, strict=True)]
    )
    pair = np.random.default_rng(0).random((2, *inputs[moved].shape), np.float32)

    def maps(x: np.ndarray) -> list[np.ndarray]:
        inputs[moved] = tf.constant(x)
        given = keras.tree.pack_sequence_as(specs, inputs)
        y = keras.tree.flatten(in_a_thread(lambda: network(given), network.layers))
        return [np.asarray(own.unfolded(y[i], x), float) for i, own in alignment.maps.items()]

    def signs(both: np.ndarray) -> list[np.ndarray]:
        """Of a difference, in which whatever depends on the place alone cancels."""
        return [np.sign(a - b) for a, b in zip(*map(maps, both), strict=True)]

    still = signs(pair)
    for axis in alignment.shifted:
        length = min(y.shape[axis] for y in still)
        distance = alignment.step * max(length // (2 * alignment.step), 1)
        after = signs(np.roll(pair, distance, 1 + axis))
        for own, *two in zip(alignment.maps.values(), still, after, strict=True):
            stride, (before, shifted) = own.strides[axis], (y.swapaxes(0, axis) for y in two)
            moves = {distance // s for s in range(1, stride + 1) if not stride % s}
            agreement = {k: np.mean(before[:-k] * shifted[k:]) for k in moves if k < len(before)}
            if agreement and max(agreement.values()) > agreement[distance // stride] + 0.5:
                raise ValueError(
                    f"The output '{own.form.name}' is a crop of the input, and not all of it at a "
                    f"stride of {stride}, so `Shift` cannot move it back. Pad the output to the "
                    "input's size, or leave `Shift` out."
                )
