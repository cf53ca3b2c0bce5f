"""Where an input is padding, and must be left alone."""

import functools
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from keras_kcm.layers._network.indices import preprocesses
from keras_kcm.layers._network.jumps import Jumps
from keras_kcm.layers._network.trace import FAILURES, Trace

_SAME = {"Cast", "Identity"}
_REARRANGING = {"ExpandDims", "GatherV2", "Reshape", "Squeeze", "StridedSlice", "Transpose"}
_EQUALITIES = {"Equal", "NotEqual"}
_THRESHOLDS = {"Greater", "GreaterEqual", "Less", "LessEqual", "Sign"}
_LOOKUPS = {"GatherV2": 1, "OneHot": 0, "ResourceGather": 1}  # The position of the indices.


@dataclass(frozen=True)
class Mark:
    """One value that padding may have, in the dtype in which it is looked for.

    Attributes:
        axes: How many of the last axes padding fills: 1 for a timestep, and 0 for single entries.
    """

    value: np.ndarray
    axes: int

    def of(self, x: tf.Tensor) -> tf.Tensor:
        found = tf.cast(x, self.value.dtype) == self.value
        return tf.reduce_all(found, range(-self.axes, 0), keepdims=True) if self.axes else found


@dataclass(frozen=True)
class Padding:
    """What marks padding in one input."""

    marks: tuple[Mark, ...]

    def of(self, x: tf.Tensor) -> tf.Tensor:
        """True at padding, in a shape that broadcasts against `x`."""
        return functools.reduce(tf.logical_or, (mark.of(x) for mark in self.marks))


def find(trace: Trace, x: tf.Tensor) -> Padding | None:
    """The values that the network looks for in `x`, and that noise would hide from it."""
    reached, marks, others = trace.reached([x]), [], []
    # A threshold on an image binarises it, and its black pixels are pixels like any other.
    kinds = _EQUALITIES | (_THRESHOLDS if len(x.shape) < 4 else set())
    for op in trace.operations:
        if op.type in kinds and reached.keys() & map(id, op.inputs) and not preprocesses(trace, op):
            found = _as_masking_does(trace, x, op, reached)
            marks += found
            others += [op] * (not found and not trace.is_weighed(op))
    if others and len(x.shape) > 2:  # A table has no steps, and its comparisons are features.
        jumps = Jumps(trace, x, others)
        for value in {0.0}.union(*map(jumps.values_behind, others)):
            if axes := jumps.step_axes(value):
                marks.append(Mark(np.asarray(value, x.dtype.as_numpy_dtype), axes))
    unique = {(mark.value.tobytes(), mark.axes): mark for mark in marks}
    return Padding(tuple(unique.values())) if marks else None


def _as_masking_does(
    trace: Trace, x: tf.Tensor, test: tf.Operation, reached: dict[int, tf.Tensor]
) -> list[Mark]:
    """If `test` asks whether a whole timestep has one value, wherever in the network that is."""
    if test.type not in _EQUALITIES or not _spans_last_axis(trace, test):
        return []
    seen, other = sorted(test.inputs, key=lambda given: id(given) not in reached)
    if (value := _constant(trace, other)) is None:
        return []
    history, values = list(trace.history(seen, _SAME | _REARRANGING)), [value]
    if history[-1] is not x:  # The layers before may turn another value into the masked one.
        behind = Jumps(trace, x, []).values_behind(test)
        values += [
            np.zeros((), value.dtype),
            *(np.asarray(own, x.dtype.as_numpy_dtype) for own in behind),
        ]
    same_steps = seen.shape[:-1].is_compatible_with(x.shape[:-1])
    width, own_width = seen.shape[-1] or 0, x.shape[-1] or 0
    by_timestep = len(x.shape) > 1 and (width == own_width or (same_steps and width > own_width))
    by_timestep &= not any(_moves_last_axis(trace, tensor.op) for tensor in history)
    return [Mark(own, int(by_timestep)) for own in values]


def _constant(trace: Trace, tensor: tf.Tensor) -> np.ndarray | None:
    *_, source = trace.history(tensor, _SAME)
    if tensor.shape.rank not in (0, 1) or trace.is_weighed(source.op):
        return None
    try:
        return np.asarray(trace.evaluate(tensor, {}))
    except FAILURES:
        return None


def _spans_last_axis(trace: Trace, comparison: tf.Operation) -> bool:
    result = comparison.outputs[0]
    if not result.shape.rank:
        return False
    axes = (
        _constant(trace, op.inputs[1]) for op in result.consumers() if op.type in ("Any", "All")
    )
    return any(np.isin(own, (-1, result.shape.rank - 1)).all() for own in axes if own is not None)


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
