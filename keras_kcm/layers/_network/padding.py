"""Where an input is padding, and must be left alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from keras_kcm.layers._network.indices import preprocesses
from keras_kcm.layers._network.trace import Trace

_SAME = {"Cast", "Identity"}
_REARRANGING = {"ExpandDims", "GatherV2", "Reshape", "Squeeze", "StridedSlice", "Transpose"}
_MAGNITUDES, _POOLING = {"Abs", "Square"}, {"Max", "Sum"}
_LOOKUPS = {"GatherV2": 1, "OneHot": 0, "ResourceGather": 1}  # The position of the indices.


@dataclass(frozen=True)
class Padding:
    """What marks padding in one input.

    Attributes:
        values: The values that padding may have, in the dtype in which they are looked for.
        by_timestep: Padding fills the last axis. Otherwise any entry with one of the values may
            be padding.
    """

    values: tuple[np.ndarray, ...]
    by_timestep: bool

    def of(self, x: tf.Tensor) -> tf.Tensor:
        """True at padding, in a shape that broadcasts against `x`."""
        found = [tf.cast(x, value.dtype) == value for value in self.values]
        if self.by_timestep:
            found = [tf.reduce_all(equal, -1, keepdims=True) for equal in found]
        return tf.reduce_any(found, 0)


def find(trace: Trace, x: tf.Tensor) -> Padding | None:
    """The values that the network looks for in `x`, as a `Masking` layer does. Noise hides them."""
    values, by_timestep, reached = {}, len(x.shape) > 1, trace.reached([x])
    for op, seen, value in _comparisons(trace, reached):
        history = list(trace.history(seen, _SAME | _REARRANGING | _MAGNITUDES | _POOLING))
        kinds = {tensor.op.type for tensor in history}
        is_direct, is_of_steps = history[-1] is x, _spans_last_axis(trace, op)
        if op.type == "Greater" and (np.any(value) or not kinds & _MAGNITUDES):
            continue
        if not is_direct and (not is_of_steps or op.type == "Greater"):
            continue
        # The layers before may turn zeros into the value that is masked.
        for own in [value] if is_direct else [value, np.zeros((), value.dtype)]:
            values[own.tobytes()] = own
        if is_of_steps:
            same_steps = seen.shape[:-1].is_compatible_with(x.shape[:-1])
            width, own_width = seen.shape[-1] or 0, x.shape[-1] or 0
            by_timestep &= width == own_width or (same_steps and width > own_width)
            by_timestep &= not any(_moves_last_axis(trace, tensor.op) for tensor in history)
        else:
            by_timestep &= bool(kinds & _POOLING) and not kinds & _REARRANGING
    return Padding(tuple(values.values()), by_timestep) if values else None


def _comparisons(
    trace: Trace, reached: dict[int, tf.Tensor]
) -> Iterator[tuple[tf.Operation, tf.Tensor, np.ndarray]]:
    """Those of a tensor that was reached with a constant."""
    for op in trace.operations:
        if op.type in ("Equal", "NotEqual", "Greater") and not preprocesses(trace, op):
            seen, other = sorted(op.inputs, key=lambda given: id(given) not in reached)
            if id(seen) in reached and (value := _constant(trace, other)) is not None:
                yield op, seen, value


def _constant(trace: Trace, tensor: tf.Tensor) -> np.ndarray | None:
    *_, source = trace.history(tensor, _SAME)
    if tensor.shape.rank not in (0, 1) or trace.is_weighed(source.op):
        return None
    try:
        return np.asarray(trace.evaluate(tensor, {}))
    except ValueError:
        return None


def _spans_last_axis(trace: Trace, comparison: tf.Operation) -> bool:
    result = comparison.outputs[0]
    if not result.shape.rank:
        return False
    axes = (
        _constant(trace, op.inputs[1]) for op in result.consumers() if op.type in ("Any", "All")
    )
    return any(np.isin(own, (-1, result.shape.rank - 1)).any() for own in axes if own is not None)


def _moves_last_axis(trace: Trace, op: tf.Operation) -> bool:
    order = _constant(trace, op.inputs[1]) if op.type == "Transpose" else [0]
    return order is None or order[-1] != len(order) - 1


def given_masks(trace: Trace, discrete: list[np.ndarray]) -> list[list[int]]:
    """For each input that holds quantities, the inputs that say where it is padding.

    Such an input is not looked up, and becomes a layer's mask or chooses between the quantities.
    """
    masked: dict[int, set[int]] = {}
    for index, given in enumerate(trace.inputs):
        if given is None or not np.all(discrete[index]):
            continue
        flags = trace.reached([given], lambda _, op: trace.is_weighed(op), any_dtype=True)
        users = [(x, op) for x in flags.values() for op in x.consumers()]
        if not any(op.type in _LOOKUPS and x is op.inputs[_LOOKUPS[op.type]] for x, op in users):
            chosen = [op.inputs[1:] for x, op in users if "Select" in op.type and x is op.inputs[0]]
            chosen += [c.arguments for c in trace.calls if any(id(m) in flags for m in c.masks)]
            masked[index] = {id(x) for tensors in chosen for x in tensors}

    def masks_of(x: tf.Tensor | None, is_discrete: np.ndarray) -> list[int]:
        reached = trace.reached([x]) if masked and not np.all(is_discrete) else {}
        return [index for index, tensors in masked.items() if tensors & reached.keys()]

    return list(map(masks_of, trace.inputs, discrete))


def marked_by(mask: tf.Tensor, x: tf.Tensor) -> tf.Tensor | None:
    """True at the positions of `x` that a mask argument hides; None if it is not of `x`'s steps."""
    hidden = ~tf.cast(mask, tf.bool)
    if len(x.shape) == 3 and len(mask.shape) > 2:  # Of attention: the steps that no query sees.
        hidden = tf.reduce_all(hidden, range(1, len(mask.shape) - 1))
    if len(hidden.shape) < 2 or not hidden.shape.is_compatible_with(x.shape[: len(hidden.shape)]):
        return None
    return on_steps(hidden, tf.shape(x)[1]) if len(hidden.shape) == 2 else hidden


def on_steps(padded: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    """`(rows, steps)`: `padded` if it turns out to have that length, and otherwise all False."""
    return tf.pad(padded, [[0, 0], [0, steps]])[:, :steps] & (tf.shape(padded)[1] == steps)
