"""A model's inputs, one array or several, packed as the rows of one matrix."""

import math
from typing import Any

import numpy as np
import tensorflow as tf


class Examples:
    """Checks `x` and packs it, so that norms and projections need not know its layout.

    Args:
        x: An array of shape `(n, ...)`, or a dict, list or tuple of them.
        several: Whether a list or tuple holds several inputs rather than several examples.

    Attributes:
        rows: Shape `(n, width)`; float64 if `x` is, otherwise float32.
        shapes: The shape of one example of each input.
    """

    def __init__(self, x: Any, several: bool = False) -> None:
        if isinstance(x, tf.data.Dataset):
            raise TypeError("`x` must be an array, got a `tf.data.Dataset`. Pass its batches.")
        self._container: type | None = None
        self._keys: list[Any] = []
        if isinstance(x, dict):
            self._container, self._keys = dict, sorted(x)
        elif several and isinstance(x, (list, tuple)):
            self._container, self._keys = list, list(range(len(x)))
        arrays = [_checked(x[key]) for key in self._keys] if self._container else [_checked(x)]
        lengths = [len(array) for array in arrays]
        if len(set(lengths)) != 1:
            raise ValueError(f"Every input needs the same number of examples, got {lengths}.")
        self.shapes = [array.shape[1:] for array in arrays]
        self._widths = [math.prod(shape) for shape in self.shapes]
        dtype = np.float64 if any(array.dtype == np.float64 for array in arrays) else np.float32
        parts = [array.reshape(len(array), -1).astype(dtype, copy=False) for array in arrays]
        self.rows = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def __len__(self) -> int:
        return len(self.rows)

    def split(self, rows: Any) -> list[Any]:
        """Cuts packed rows, an array or a tensor, into a flat list of inputs."""
        reshape = np.reshape if isinstance(rows, np.ndarray) else tf.reshape
        ends = np.cumsum(self._widths).tolist()
        parts = [rows]
        if len(ends) > 1:
            parts = [rows[:, start:end] for start, end in zip([0, *ends], ends, strict=False)]
        return [reshape(part, (-1, *shape)) for part, shape in zip(parts, self.shapes, strict=True)]

    def nest(self, parts: list[Any]) -> Any:
        """Arranges a flat list of inputs as `x` was."""
        if self._container is dict:
            return dict(zip(self._keys, parts, strict=True))
        return parts if self._container else parts[0]

    def per_input(self, value: Any, name: str) -> list[Any]:
        """One entry for each input, from one value for all or from values nested like `x`."""
        nested = self._container is not None and isinstance(value, self._container)
        if not nested:
            return [value] * len(self.shapes)
        keys = sorted(value) if isinstance(value, dict) else list(range(len(value)))
        if keys != self._keys:
            raise ValueError(f"`{name}` needs an entry for each input {self._keys}, got {keys}.")
        return [value[key] for key in keys]

    def per_feature(self, values: list[Any], name: str) -> np.ndarray:
        """Broadcasts each input's value against one example: float64, shape `(width,)`."""
        parts = []
        for value, shape in zip(values, self.shapes, strict=True):
            try:
                parts.append(np.broadcast_to(np.asarray(value, np.float64), (1, *shape)).ravel())
            except (TypeError, ValueError):
                raise ValueError(
                    f"`{name}` must be a number or broadcast against one example, of shape "
                    f"{shape}; got {value!r}."
                ) from None
        return np.concatenate(parts)


def _checked(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise TypeError(
            f"`x` must hold real numbers, got dtype {array.dtype}. Pass the quantities alone, and "
            "hold any other input constant inside the model."
        )
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"`x` must be a batch of at least one example, got shape {array.shape}.")
    finite = np.isfinite(array).reshape(len(array), -1).all(axis=1)
    if not finite.all():
        raise ValueError(
            f"`x` contains NaN or infinity, first in example {finite.argmin()}. "
            "Drop or impute those values."
        )
    return array
