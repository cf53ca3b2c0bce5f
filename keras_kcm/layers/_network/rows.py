"""Whether a network treats each row of a batch alone, read from its traced operations.

Each tensor that is computed from the inputs holds the rows along one axis, and `axes.py` says
where an operation leaves them. Code also computes with the batch size, to reshape say. So sizes are
worked out for two batch sizes side by side, and one that differs between them counts rows.
"""

import enum
import graphlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.keras_internals import function_graph, get_mask, with_mask
from keras_kcm._core.types import Specs, Tensors
from keras_kcm.layers._network import axes
from keras_kcm.layers._network.trace import Trace, kind, run_operation

_BATCH_SIZES = np.array([1, 1009])
_UNKNOWN_SIZE = 101  # Of any other axis.
_ON_SIZES = {"AddV2", "Cast", "ConcatV2", "ExpandDims", "FloorDiv", "GatherV2", "Identity"}
_ON_SIZES |= {"Maximum", "Minimum", "Mul", "Pack", "Prod", "Reshape", "SelectV2", "Slice"}
_ON_SIZES |= {"BroadcastArgs", "Squeeze", "StridedSlice", "Sub", "Unpack"}


class Rows(enum.Enum):
    """What a row's output depends on."""

    ALONE = "that row alone"
    UNKNOWN = "an operation that may read other rows"
    MIXED = "other rows"


@dataclass(frozen=True)
class _Axis:
    """Row i is entries `i * each` to `(i + 1) * each` along this axis."""

    position: int
    each: int = 1


# Of a tensor: where its rows are; its two values, if it holds sizes; None if it is a constant.
_State = _Axis | np.ndarray | None


def read(trace: Trace) -> Rows:
    sources = [x for given in trace.inputs for x in (given, get_mask(given)) if x is not None]
    outputs = [y for y in trace.outputs if y is not None]
    if not all(isinstance(y, tf.Tensor) for y in outputs):
        return Rows.UNKNOWN
    reader = _Reader(trace)
    try:
        states = reader.run(sources, [_Axis(0)] * len(sources), outputs)
    except axes.MixesRows:
        return Rows.MIXED
    is_known = reader.is_sure and all(isinstance(s, _Axis) and s == _Axis(0) for s in states)
    return Rows.ALONE if is_known else Rows.UNKNOWN


def counts_in_python(function: Callable[[Tensors], Tensors], specs: Specs, trace: Trace) -> bool:
    """Whether a float in the graph follows the batch size, once that is a Python number.

    `trace` is of any batch size, where `x.shape[0] or 1` is a constant like any other.
    """

    def floats(of: Trace) -> set[bytes]:
        made = (op.outputs[0] for op in of.operations if op.type in ("Cast", "Const"))
        values = (tf.get_static_value(x) for x in made if x.dtype.is_floating)
        return {np.unique(value).tobytes() for value in values if value is not None}

    def floats_at(size: int) -> set[bytes]:
        def sized(spec: Specs) -> Specs:
            if not isinstance(spec, keras.KerasTensor):
                return spec
            own = keras.KerasTensor((size, *spec.shape[1:]), spec.dtype)
            return with_mask(own, sized(get_mask(spec)))

        return floats(Trace(function, keras.tree.map_structure(sized, specs)))

    try:
        found = floats_at(int(_BATCH_SIZES[1]))
        return not found <= floats(trace) and found != floats_at(2)
    except Exception:  # The user's code refuses that many rows.
        return True


class _Reader:
    def __init__(self, trace: Trace) -> None:
        self._trace, self.is_sure = trace, True
        self._states: dict[int, _State] = {}

    def run(
        self, inputs: Sequence[tf.Tensor], states: Sequence[_State], outputs: Sequence[tf.Tensor]
    ) -> list[_State]:
        """The states of `outputs`. Operations that they do not need, such as checks, are idle."""
        needs: dict[tf.Operation, list[tf.Operation]] = {}
        pending = [y.op for y in outputs if tf.is_symbolic_tensor(y)]
        while pending:
            if (op := pending.pop()) not in needs:
                needs[op] = [x.op for x in op.inputs]
                pending += needs[op]
        self._states |= dict(zip(map(id, inputs), states, strict=True))
        for op in graphlib.TopologicalSorter(needs).static_order():
            if op.inputs:
                self._states |= dict(zip(map(id, op.outputs), self._step(op), strict=True))
        return [self._states.get(id(y)) for y in outputs]

    def _step(self, op: tf.Operation) -> Sequence[_State]:
        states = [self._states.get(id(x)) for x in op.inputs]
        if all(state is None for state in states):
            return [None] * len(op.outputs)
        try:
            return self._enter(op, states) if self._trace.bodies(op) else self._follow(op, states)
        except (LookupError, TypeError, ValueError, tf.errors.OpError):  # No rule settles it.
            self.is_sure = False
            return [_Axis(0) if y.shape.rank and y.shape[0] is None else None for y in op.outputs]

    def _follow(self, op: tf.Operation, states: list[_State]) -> Sequence[_State]:
        rows = [state if isinstance(state, _Axis) else None for state in states]
        if op.type == "Shape":
            return [self._shape(op.inputs[0])]
        if op.type == "IdentityN":
            return states
        if not any(rows) and op.type in _ON_SIZES and all(map(_is_small, op.outputs)):
            values = list(map(self._value, op.inputs))
            both = (run_operation(op, [value[i] for value in values]) for i in range(2))
            return [np.stack(pair) for pair in zip(*both, strict=True)]
        counts = any(isinstance(s, np.ndarray) and np.any(s[0] != s[1]) for s in states)
        if not (any(rows) or counts) or op.type in ("TensorListReserve", "EmptyTensorList"):
            return [None] * len(op.outputs)
        if op.type in ("BroadcastTo", "Fill", "Reshape", "Tile") or "Random" in op.type:
            return [self._reshaped(op, rows[0])]
        if len({axis.each for axis in rows if axis}) != 1 or (counts and op.type not in axes.SIZED):
            raise LookupError(op.type)
        positions = [axis.position if axis else None for axis in rows]
        position = axes.after(op, positions, lambda index: self._value(op.inputs[index])[1])
        return [_Axis(position, next(filter(None, rows)).each)] * len(op.outputs)

    def _reshaped(self, op: tf.Operation, axis: _Axis | None) -> _Axis:
        """For an operation that is told the shape of its result."""
        is_new = op.type == "Fill" or "Random" in op.type
        shape = self._value(op.inputs[0 if is_new else 1])
        before = np.ones((2, 0), int) if is_new else self._shape(op.inputs[0])
        if op.type == "Tile":
            shape = shape * before
        elif (shape == -1).any():
            missing, rest = np.divmod(before.prod(1), -shape.prod(1))
            shape = np.where(shape == -1, np.where(rest, -1, missing)[:, None], shape)
        (position,) = np.flatnonzero(shape[0] != shape[1])
        (each,) = set(shape[:, position] / _BATCH_SIZES)
        if op.type == "Reshape":  # What comes before the rows must stay before them.
            fits = axis and shape[0, :position].prod() == before[0, : axis.position].prod()
        else:  # The rows stay as they are, or one value is repeated for all of them.
            source = position - shape.shape[1] + before.shape[1]
            fits = axis == _Axis(source, each) if axis else source < 0 or before[0, source] == 1
        if not fits or each % 1 or each < 1:
            raise LookupError(op.type)
        return _Axis(int(position), int(each))

    def _enter(self, op: tf.Operation, states: list[_State]) -> Sequence[_State]:
        """Follows the rows through a call, both sides of a branch, or a loop until they settle."""
        bodies = self._trace.bodies(op)
        states = [
            self._value(x) if state is None and _is_small(x) and x.dtype.is_integer else state
            for x, state in zip(op.inputs, states, strict=True)
        ]
        if kind(op) == "If" and _depends_on_batch(states.pop(0)):
            raise LookupError(op.type)
        results = [self.run(body.inputs, states, body.outputs) for body in bodies]
        if kind(op) != "While":
            return list(map(_joined, results[0], results[-1]))
        for _ in states:
            before, states = states, list(map(_joined, states, results[0]))
            if all(map(_is_same, before, states)):
                break
            results = [self.run(bodies[0].inputs, states, bodies[0].outputs)]
        condition = function_graph(op, "cond")
        if _depends_on_batch(*self.run(condition.inputs, states, condition.outputs)):
            raise LookupError(op.type)
        return states

    def _shape(self, x: tf.Tensor) -> np.ndarray:
        shape = np.array([[_UNKNOWN_SIZE if n is None else n for n in x.shape]] * 2, np.int64)
        if isinstance(axis := self._states.get(id(x)), _Axis):
            shape[:, axis.position] = _BATCH_SIZES * axis.each
        return shape

    def _value(self, x: tf.Tensor) -> np.ndarray:
        """For each batch size, that of a tensor of sizes or axes."""
        state = self._states.get(id(x))
        if isinstance(state, _Axis):
            raise LookupError(x.name)
        if state is not None:
            return state
        if x.op.type == "Shape":
            return self._shape(x.op.inputs[0])
        if (value := tf.get_static_value(x)) is not None:
            return np.stack([value] * 2)
        if x.op.type not in _ON_SIZES | {"Range", "FloorMod", "GreaterEqual", "Less"}:
            return np.full((2, *x.shape), _UNKNOWN_SIZE).astype(x.dtype.as_numpy_dtype)
        values = run_operation(x.op, [self._value(given)[1] for given in x.op.inputs])
        return np.stack([values[x.value_index]] * 2)


def _is_small(x: tf.Tensor) -> bool:
    return x.shape.rank in (0, 1) and x.shape.is_fully_defined() and x.dtype.is_numeric


def _depends_on_batch(state: _State) -> bool:
    return isinstance(state, _Axis) or (state is not None and bool(np.any(state[0] != state[1])))


def _is_same(a: _State, b: _State) -> bool:
    return type(a) is type(b) and np.array_equal(np.asarray(a), np.asarray(b))


def _joined(a: _State, b: _State) -> _State:
    """The state of a tensor that is one or the other."""
    if _is_same(a, b):
        return a
    varying = [state for state in (a, b) if _depends_on_batch(state)]
    if len(varying) > 1:
        raise LookupError("The two differ.")
    return varying[0] if varying else None
