"""The sizes within a traced function that was made for any size, as a loaded SavedModel may be."""

import contextlib
from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from keras_kcm.layers._network.trace import run_operation

# The value of a tensor that holds sizes, indices or the like; of any other, its shape and dtype.
Known: TypeAlias = tf.Tensor | tf.TensorSpec
_SMALL = 2**14  # Enough for the indices of an axis.


def inferred(op: tf.Operation, inputs: Sequence[Known]) -> list[Known]:
    """What follows for its outputs."""
    specs = [spec_of(y) for y in op.outputs]
    if not specs or op.op_def.is_stateful or op.type == "Placeholder":
        return specs
    if op.type == "Shape" and inputs[0].shape.is_fully_defined():
        return [tf.constant(inputs[0].shape, specs[0].dtype)]
    # Not every operation can be run apart from its graph, and then its own shapes stand.
    with contextlib.suppress(Exception):
        if not all(y.shape.is_fully_defined() for y in specs):
            with tf.Graph().as_default():
                again = run_operation(op, [_stand_in(x) for x in inputs])
            pairs = zip(specs, again, strict=True)
            specs = [tf.TensorSpec(y.shape.merge_with(z.shape), y.dtype) for y, z in pairs]
        is_small = all(y.shape.num_elements() in range(_SMALL) for y in specs)
        if is_small and all(isinstance(x, tf.Tensor) for x in inputs):
            return run_operation(op, inputs)
    return specs


def spec_of(x: Known) -> tf.TensorSpec:
    return tf.TensorSpec(x.shape, x.dtype)


def _stand_in(x: Known) -> object:
    return x.numpy() if isinstance(x, tf.Tensor) else tf.compat.v1.placeholder(x.dtype, x.shape)
