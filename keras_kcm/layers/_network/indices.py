"""Tells the inputs that are quantities from those that noise or Mixup would turn into nonsense."""

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.keras_internals import all_layers, is_preprocessing
from keras_kcm.layers._network.trace import FAILURES, Trace

# An Embedding shows itself by its cast, and reads quantities where it is tied to the head.
_INDEX_LAYERS = (
    keras.layers.CategoryEncoding,
    keras.layers.HashedCrossing,
    keras.layers.Hashing,
    keras.layers.IntegerLookup,
)
_COMPARISONS = ("Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual")


def read_as_indices(trace: Trace, x: tf.Tensor) -> np.ndarray:
    """One bool for a float input, or for a table that is only partly so, one for each column.

    Keras declares token inputs as float32 by default. Their values reach a layer that takes
    indices, a mask argument, or a cast to integers or flags, before anything has treated them as
    quantities: a weight, one of Keras's preprocessing layers, or a fractional factor.
    Or nothing reads them but comparisons that make masks or positions of them.
    """
    read: list[tf.Tensor] = []

    def ends(tensor: tf.Tensor, op: tf.Operation) -> bool:
        calls = trace.owners(op)
        if not any(tensor is mask for call in calls for mask in call.masks):
            looks_up = any(isinstance(call.layer, _INDEX_LAYERS) for call in calls)
            if not looks_up and (
                trace.is_weighed(op) or preprocesses(trace, op) or _scales(trace, op)
            ):
                return True
            result = op.outputs[0].dtype if op.type == "Cast" else tf.float32
            if not looks_up and (result.is_floating or result.is_complex):
                return False
        read.append(tensor)
        return True

    trace.reached([x], ends)
    if not read and _is_only_compared(trace, x):
        return np.array(True)
    width = x.shape[-1] if len(x.shape) > 1 else None
    if not read or not width or any(tensor is x for tensor in read):
        return np.array(bool(read))
    try:
        return _columns(trace, x, read)
    except FAILURES:  # They depend on another input too, so all count.
        return np.array(True)


def _is_only_compared(trace: Trace, x: tf.Tensor) -> bool:
    """As in `mask=x > 0`, `arange(steps) < x` and `x == arange(classes)`."""
    floats = trace.reached([x])
    if floats.keys() & map(id, trace.outputs):
        return False
    tests = [op for y in floats.values() for op in y.consumers() if op.type in _COMPARISONS]
    flags = trace.reached([op.outputs[0] for op in tests], any_dtype=True)

    def counts(other: tf.Tensor) -> bool:
        *_, source = trace.history(other, {"Cast", "ExpandDims", "Reshape", "StridedSlice"})
        value = np.ravel(tf.get_static_value(source))
        return source.op.type == "Range" or (
            value.size > 1 and np.array_equal(value, range(value.size))
        )

    is_mask = any(id(mask) in flags for call in trace.calls for mask in call.masks)
    is_raw = not any(map(trace.is_weighed, tests))
    return is_raw and (is_mask or any(counts(other) for op in tests for other in op.inputs))


def preprocesses(trace: Trace, op: tf.Operation) -> bool:
    """Whether `op` is part of a preprocessing layer of Keras's that takes quantities."""
    lookups = (*_INDEX_LAYERS, keras.layers.Embedding)
    return any(
        is_preprocessing(call.layer)
        and not any(isinstance(part, lookups) for part in all_layers(call.layer))
        for call in trace.owners(op)
    )


def _scales(trace: Trace, op: tf.Operation) -> bool:
    """A loaded SavedModel no longer shows its layers, but this still shows its `Rescaling`."""
    is_loaded = op.type == "Mul" and op.graph is not trace.graph
    factors = (tf.get_static_value(x) for x in op.inputs) if is_loaded else ()
    return any(factor is not None and np.all(np.float64(factor) % 1) for factor in factors)


def _columns(trace: Trace, x: tf.Tensor, read: list[tf.Tensor]) -> np.ndarray:
    """The columns in which a NaN reaches the indices. If none does, all count."""

    def search(columns: np.ndarray) -> list[int]:
        trial = np.ones([size or 1 for size in x.shape])
        trial[..., columns] = np.nan
        known = {id(x): tf.cast(trial, x.dtype)}
        if not any(np.isnan(trace.evaluate(y, known)).any() for y in read):
            return []
        halves = np.array_split(columns, 2)
        return list(columns) if len(columns) == 1 else search(halves[0]) + search(halves[1])

    return some_columns(np.isin(np.arange(x.shape[-1]), search(np.arange(x.shape[-1]))), True)


def some_columns(found: np.ndarray, otherwise: bool) -> np.ndarray:
    """One flag for each column if they differ, and otherwise one for the input."""
    return found if found.any() and not found.all() else np.array(found.any() or otherwise)
