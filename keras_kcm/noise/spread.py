"""The standard deviation of each feature or channel of a user's data."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.moments import Moments

_VALUES_AT_ONCE = 2**22
Column = int | str


def deviations(
    data: Any, exclude: Sequence[Column] | Column, axis: int | None, padding: float | None
) -> np.ndarray:
    """In a shape that broadcasts against one example. Missing values are passed over."""
    names: list[object] = []
    excluded = [exclude] if isinstance(exclude, int | np.integer | str) else list(exclude)
    is_flags = bool(excluded) and all(isinstance(entry, bool | np.bool_) for entry in excluded)
    if hasattr(data, "select_dtypes"):  # A DataFrame. What is not a number there is a category.
        names, numeric = list(data.columns), data.infer_objects().select_dtypes("number")
        numeric = numeric.loc[:, ~numeric.columns.isin([] if is_flags else excluded)]
        values = np.zeros(data.shape)
        values[:, data.columns.isin(numeric.columns)] = numeric.to_numpy(float, na_value=np.nan)
        data = values
    has_arrays = isinstance(data, list) and any(getattr(part, "shape", ()) for part in data[:1])
    if has_arrays or isinstance(data, Mapping | tuple):
        raise TypeError(
            f"`data` is a {type(data).__name__}, but a noise is for one input. Pass that input as "
            "one array, and for several give each its own noise in a dict or list."
        )
    if np.ma.isMaskedArray(data):
        data = np.ma.filled(data.astype(float), np.nan)
    blocks = _elements(data) if isinstance(data, tf.data.Dataset) else _blocks(np.asarray(data))
    std = _deviations(blocks, axis, padding)
    flat = std.reshape(-1)
    if is_flags and len(excluded) != len(flat):
        raise ValueError(f"`exclude` has {len(excluded)} flags, but there are {len(flat)} columns.")
    flat[np.array(excluded) if is_flags else [_position(c, names, len(flat)) for c in excluded]] = 0
    if not flat.any():
        raise ValueError(
            "Every column of `data` is constant, excluded or not a number, so there would be no "
            "noise. Convert quantities to floats, or pass `noise=None`."
        )
    return std


def _position(column: Column, names: list[object], count: int) -> int:
    if column in names:
        return names.index(column)
    if not isinstance(column, int | np.integer) or not -count <= column < count:
        raise ValueError(
            f"`exclude` has {column!r}, but the columns are {names or f'0 to {count - 1}'}."
        )
    return int(column)


def _blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    if array.ndim == 0:
        raise TypeError(f"`data` must be an array, a DataFrame or a `tf.data` set, got {array!r}.")
    array = array[:, None] if array.ndim == 1 else array
    step = max(_VALUES_AT_ONCE // max(array[:1].size, 1), 1)
    return (array[start : start + step] for start in range(0, len(array), step))


def _elements(data: tf.data.Dataset) -> Iterator[np.ndarray]:
    if data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("`data` repeats for ever. Pass a part of it: `data.take(100)`.")
    if isinstance(data.element_spec, tuple):  # As `fit` takes it.
        data = data.map(lambda x, *_: x)
    if not isinstance(data.element_spec, tf.TensorSpec):
        raise TypeError(
            f"`data` yields the inputs {data.element_spec}, but a noise is for one dense input. "
            "Select it with `data.map(...)`."
        )
    shape = data.element_spec.shape
    if shape.rank == 0 or (shape.rank == 1 and shape[0] is None):  # One feature.
        return (np.reshape(x, (-1, 1)) for x in data.as_numpy_iterator())
    if shape.rank == 1:
        raise ValueError(
            f"`data` yields vectors of {shape[0]}, which could be examples or batches of one "
            "feature. Batch the examples, as for `fit`, or give the feature a last axis of 1."
        )
    return data.as_numpy_iterator()


def _deviations(
    blocks: Iterable[np.ndarray], axis: int | None, padding: float | None
) -> np.ndarray:
    moments = None
    for block in blocks:
        if axis is None:
            is_first = block.ndim > 3 and keras.config.image_data_format() == "channels_first"
            axis = 1 if is_first else -1
        if block.dtype.kind in "SUcM" or not 0 < (axis + block.ndim * (axis < 0)) < block.ndim:
            raise ValueError(
                f"`data` must hold numbers with features along axis {axis}, after the examples, "
                f"got {block.dtype} of shape {block.shape}."
            )
        trailing = block.ndim - 1 - axis % block.ndim
        rows = np.moveaxis(block, axis, -1).reshape(-1, block.shape[axis])
        if padding is not None:  # As a Python number, it is compared in the data's own precision.
            is_padding = rows == padding  # Without features, each entry is a step.
            is_padding = is_padding if block.ndim == 2 else is_padding.all(1, keepdims=True)
            rows = np.where(is_padding, np.nan, rows)
        rows = rows.astype(np.float64)
        if np.isinf(rows).any():
            raise ValueError("`data` holds an infinity, which has no spread. Replace it by NaN.")
        moments = moments or Moments(rows.shape[1])
        moments.add(rows)
    if moments is None or moments.count.max(initial=0) < 2:
        raise ValueError("`data` has fewer than two examples, and so no spread. Pass more.")
    return moments.std.reshape(-1, *[1] * trailing)
