"""Finds the padding that custom code looks for, by trying that code on made-up inputs.

A mask can be written in many ways, and a guard against dividing by zero looks like some of them.
They differ in that the network jumps when the least noise moves a whole step off its padding.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from keras_kcm._core.keras_internals import get_mask
from keras_kcm.layers._network.trace import FAILURES, Trace, kind

_ANY_SIZE, _STEP = 32, 1e-3
_OF_LOOPS = "If", "TensorList", "While"


class Jumps:
    """The part of a network that comes after `tests` of the input `x`, and before any weight."""

    def __init__(self, trace: Trace, x: tf.Tensor, tests: Sequence[tf.Operation]) -> None:
        self._trace, self._x = trace, x
        shapes = [op.outputs[0].shape for op in tests]
        self._tests_each_step = x.shape[:-1] in shapes or x.shape[:-1].concatenate(1) in shapes
        given = [part for own in trace.inputs for part in (own, get_mask(own)) if part is not None]
        reads = (op.outputs[0] for op in trace.operations if op.type == "ReadVariableOp")
        given += [seed for seed in reads if seed.dtype.is_integer and seed.shape.rank]
        self._ones = {
            id(y): tf.cast(np.ones(_shape(y)), y.dtype) for y in given if y.dtype != tf.string
        }
        known, ends = dict(self._ones), {}

        def runs(op: tf.Operation) -> bool:
            try:
                is_free = not (kind(op).startswith(_OF_LOOPS) or trace.is_weighed(op))
                return is_free and bool(
                    trace.bodies(op) or [trace.evaluate(y, known) for y in op.outputs]
                )
            except FAILURES:
                return False

        def stops(tensor: tf.Tensor, op: tf.Operation) -> bool:
            if runs(op):
                return False
            ends[id(tensor)] = tensor
            return True

        reached = trace.reached([op.outputs[0] for op in tests if runs(op)], stops, any_dtype=True)
        results = (id(part) for y in trace.outputs for part in (y, get_mask(y)))
        ends |= {key: reached[key] for key in results if key in reached}
        self._ends = [y for y in ends.values() if y.dtype.is_numeric or y.dtype.is_bool]

    def values_behind(self, test: tf.Operation) -> Iterator[float]:
        """Those of the input at which it may turn, if what it compares is linear in the input."""
        with contextlib.suppress(*FAILURES):
            sides = [
                np.float64(y).flat[0]
                for value in (0.0, 1.0)
                for y in self._run(np.full(_shape(self._x), value), test.inputs)
            ]
            if len(sides) == 4 and (slope := (sides[2] - sides[0]) - (sides[3] - sides[1])):
                yield float(tf.cast((sides[1] - sides[0]) / slope, self._x.dtype))

    def step_axes(self, value: float) -> int:
        """How many of the last axes that value fills in a step that is masked; 0 if none is."""
        shape, step = _shape(self._x), max(_STEP, 1e-5 * abs(value))
        real = value + max(abs(value), 1) * np.random.default_rng(0).uniform(0.3, 0.9, shape)
        early = np.indices(shape, sparse=True)[1] < shape[1] // 2
        trials = np.where(early, real, value), np.where(early, value, real)

        def jumps(is_real: np.ndarray | bool) -> bool:
            inputs = [np.where(is_real, real, x) for x in trials]
            return any(self._jumps(x, s * step * (x == value)) for x in inputs for s in (1, -1))

        if not jumps(False):
            return 0
        # If one real entry ends the jump for those beside it, the test is of steps, not entries.
        for axes, column in itertools.product(range(len(shape) - 2, 0, -1), (0, -1)):
            one_entry = np.zeros(shape[-axes:], bool)
            one_entry.flat[column] = True
            if not jumps(one_entry):
                return axes
        return int(self._tests_each_step)

    def _jumps(self, x: np.ndarray, change: np.ndarray) -> bool:
        """Whether a result moves far, and then hardly further. A cube root would move 26% more."""
        try:
            answers = [self._run(x + size * change, self._ends) for size in range(3)]
        except FAILURES:  # The network does not take such an input.
            return False
        for results in zip(*answers, strict=True):
            if len({y.shape for y in results}) > 1:
                return True
            still, *moved = (np.nan_to_num(np.float64(y), True, 1e30, 1e30, 1e30) for y in results)
            near, far = (abs(y - still) for y in moved)
            if np.any((near > 10 * _STEP) & (far < 1.2 * near)):
                return True
        return False

    def _run(self, x: np.ndarray, targets: Sequence[tf.Tensor]) -> list[np.ndarray]:
        known = self._ones | {id(self._x): tf.cast(x, self._x.dtype)}
        return [np.asarray(self._trace.evaluate(y, known)) for y in targets]


def _shape(x: tf.Tensor) -> list[int]:
    return [x.shape[0] or 1, *(size or _ANY_SIZE for size in x.shape[1:])]
