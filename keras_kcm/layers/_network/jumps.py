"""Finds the padding that custom code looks for, by trying that code on made-up inputs.

A mask can be written in many ways, and a guard against dividing by zero looks like some of them.
They differ in that the network jumps when the least noise moves an input off its padding.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from keras_kcm._core.keras_internals import get_mask
from keras_kcm.layers._network.indices import matching_columns
from keras_kcm.layers._network.trace import FAILURES, Trace, kind

_ANY_SIZE, _STEP = 4, 1e-3


class Jumps:
    """The part of a network that comes after `tests` of the input `x`, and before any weight."""

    def __init__(self, trace: Trace, x: tf.Tensor, tests: Sequence[tf.Operation]) -> None:
        self._trace, self._x = trace, x
        given = [part for own in trace.inputs for part in (own, get_mask(own)) if part is not None]
        reads = (op.outputs[0] for op in trace.operations if op.type == "ReadVariableOp")
        given += [seed for seed in reads if seed.dtype.is_integer and seed.shape.rank]
        self._ones = {
            id(y): tf.cast(np.ones(_shape(y)), y.dtype) for y in given if y.dtype != tf.string
        }
        known, ends = dict(self._ones), {}

        def runs(op: tf.Operation) -> bool:
            try:
                is_free = kind(op) not in ("If", "While") and not trace.is_weighed(op)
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
            if len(sides) == 4 and (slope := sides[2] - sides[3] - sides[0] + sides[1]):
                yield float(np.float32((sides[1] - sides[0]) / slope))

    def mark(self, value: float) -> tuple[int, np.ndarray] | None:
        """Where that value makes the network jump, if anywhere.

        Returns how many of the last axes it has to fill, and in which columns.
        """
        full = np.full(_shape(self._x), value)
        step = _STEP * max(abs(value), 1)
        other = value + step * np.random.default_rng(0).uniform(300, 900, full.shape)
        early = (
            np.indices(full.shape)[min(full.ndim - 1, 1)] < full.shape[min(full.ndim - 1, 1)] // 2
        )
        # A masked mean jumps only beside real steps.
        trials = [full, np.where(early, other, full), np.where(early, full, other)]
        width = full.shape[-1]

        def jumps(columns: np.ndarray, spoiled: np.ndarray | bool = False) -> bool:
            inputs = (np.where(spoiled, other, x) for x in trials)
            moved = np.isin(np.arange(width), columns)
            return any(
                self._jumps(x, s * step * moved * (x == value)) for x in inputs for s in (1, -1)
            )

        if not jumps(np.arange(width)):
            return None
        is_all = all(jumps(np.array([column])) for column in {0, width // 2, width - 1})
        columns = np.arange(width) if is_all else matching_columns(jumps, width) or range(width)
        for axes in range(full.ndim - 1, 0, -1):  # Does one other value among them end the jump?
            spoiled = np.zeros(full.shape, bool)
            spoiled[(..., *[0] * (axes - 1), columns[0])] = True
            if not jumps(np.arange(width), spoiled):
                return axes, np.isin(np.arange(width), columns)
        return 0, np.isin(np.arange(width), columns)

    def _jumps(self, x: np.ndarray, change: np.ndarray) -> bool:
        """Whether a result moves far, and hardly further for twice the change."""
        answers = (self._run(x + size * change, self._ends) for size in range(3))
        for results in zip(*answers, strict=True):
            if len({y.shape for y in results}) > 1:
                return True
            still, near, far = (
                np.nan_to_num(np.float64(y), nan=1e30, posinf=1e30, neginf=1e30) for y in results
            )
            if np.any(
                (abs(near - still) > 10 * abs(change).max())
                & (abs(far - still) < 1.5 * abs(near - still))
            ):
                return True
        return False

    def _run(self, x: np.ndarray, targets: Sequence[tf.Tensor]) -> list[np.ndarray]:
        known = self._ones | {id(self._x): tf.cast(x, self._x.dtype)}
        return [np.asarray(self._trace.evaluate(y, known)) for y in targets]


def _shape(x: tf.Tensor) -> list[int]:
    return [x.shape[0] or 1, *(size or _ANY_SIZE for size in x.shape[1:])]
