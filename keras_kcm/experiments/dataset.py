"""A labelled data set in memory, in the one form that training reads."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_kcm.experiments.errors import RunError

MAX_BYTES = 8 * 2**30
_MAX_CLASSES = 100_000


@dataclasses.dataclass(frozen=True)
class Split:
    """Images `(n, height, width, channels)` as uint8 or in [0, 1], or a float32 table."""

    x: np.ndarray
    y: np.ndarray

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Any) -> "Split":
        return Split(self.x[rows], self.y[rows])

    def inputs(self, rows: Any = slice(None)) -> np.ndarray:
        """What a model takes: float32, with pixels in [0, 1]."""
        x = self.x[rows]
        return x / np.float32(255) if x.dtype == np.uint8 else x

    def hold_out(self, fraction: float) -> tuple["Split", "Split"]:
        """Sets aside the same share of every class; always the same rows."""
        order = np.random.default_rng(0).permutation(len(self))
        held = np.zeros(len(self), bool)
        for label in np.unique(self.y):
            rows = order[self.y[order] == label]
            held[rows[: min(math.ceil(fraction * len(rows)), len(rows) - 1)]] = True
        if not held.any():
            raise RunError("No class has two examples, so none can be held out. Add more data.")
        return self.take(order[~held[order]]), self.take(order[held[order]])


@dataclasses.dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split
    class_names: list[str]

    @property
    def example_shape(self) -> tuple[int, ...]:
        return self.train.x.shape[1:]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells a resume whether the data is the same, wherever it is now kept."""
        digest = hashlib.sha256(repr(self.example_shape).encode())
        for array in (self.train.x, self.train.y, self.test.x, self.test.y):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]


def check_size(source: str, size: int) -> None:
    """Refuses data that would not fit, before it is read."""
    if size > MAX_BYTES:
        raise RunError(
            f"{source} would take {size / 2**30:.1f} GiB of memory, above the limit of "
            f"{MAX_BYTES // 2**30}. Use fewer or smaller examples, or `kcm.KCM` with `tf.data`."
        )


def from_arrays(
    x_train: Any, y_train: Any, x_test: Any, y_test: Any, class_names: Sequence[Any] | None = None
) -> Dataset:
    """Checks arrays as people save them, and brings them into one form."""
    train, test = _examples("x_train", x_train), _examples("x_test", x_test)
    labels = _paired_labels(train, y_train, test, y_test)
    if train.ndim == 4:
        if (train.max() > 2) != (test.max() > 2):
            raise RunError(
                f"Pixels reach {train.max():g} in x_train but {test.max():g} in x_test. "
                "Save both in [0, 255] or both in [0, 1]."
            )
        train, test = _pixels("x_train", train), _pixels("x_test", test)
    else:
        train, test = train.astype(np.float32), test.astype(np.float32)
    return _join(train, test, *_encode(labels, class_names))


def as_given(x_train: Any, y_train: Any, x_test: Any, y_test: Any) -> Dataset:
    """For a user's own model in Python: inputs keep their shape and their values."""
    train, test = np.asarray(x_train), np.asarray(x_test)
    for name, x in ("x_train", train), ("x_test", test):
        check_size(name, 4 * x.size)
        _require_numbers(name, x, max_rank=5)
    labels = _paired_labels(train, np.asarray(y_train), test, np.asarray(y_test))
    train, test = (np.asarray(x if x.ndim > 1 else x[:, None], np.float32) for x in (train, test))
    return _join(train, test, *_encode(labels, None))


def _join(train: np.ndarray, test: np.ndarray, labels: np.ndarray, names: list[str]) -> Dataset:
    return Dataset(Split(train, labels[: len(train)]), Split(test, labels[len(train) :]), names)


def _paired_labels(train: np.ndarray, y_train: Any, test: np.ndarray, y_test: Any) -> np.ndarray:
    """The training labels and then the test labels, once the four arrays fit together."""
    labels = [_labels("y_train", y_train), _labels("y_test", y_test)]
    for part, x, y in zip(("train", "test"), (train, test), labels, strict=True):
        if len(x) != len(y):
            raise RunError(
                f"x_{part} has {len(x)} rows but y_{part} has {len(y)}. Give one label per example."
            )
    if train.shape[1:] != test.shape[1:]:
        raise RunError(
            f"x_train has examples of shape {train.shape[1:]} but x_test of {test.shape[1:]}. "
            "Give both one shape."
        )
    return np.concatenate(labels)


def _require_numbers(name: str, x: np.ndarray, max_rank: int) -> None:
    if x.dtype.kind not in "biuf" or not 1 <= x.ndim <= max_rank or not x.size:
        raise RunError(
            f"{name} is {x.dtype} of shape {x.shape}. It must be numbers, of shape (n, features), "
            "(n, height, width) or (n, height, width, channels), with n at least 1."
        )
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        row = np.argwhere(~np.isfinite(x))[0, 0]
        raise RunError(f"{name} holds NaN or infinity, first in row {row}. Fill or drop such rows.")


def _examples(name: str, x: np.ndarray) -> np.ndarray:
    _require_numbers(name, x, max_rank=4)
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:  # Channels first.
        return np.moveaxis(x, 1, -1)
    return x[..., None] if x.ndim in (1, 3) else x


def _pixels(name: str, x: np.ndarray) -> np.ndarray:
    low, high = float(x.min()), float(x.max())
    if low < -1e-3 or high > 255 or 1.001 < high <= 2:
        raise RunError(
            f"{name} has pixels from {low:g} to {high:g}. Save them in [0, 255] or [0, 1], "
            "without normalising: the model does that itself."
        )
    if high <= 2:
        return x.astype(np.float32).clip(0, 1)
    whole = x.astype(np.uint8, copy=False)
    return whole if whole is x or (whole == x).all() else x.astype(np.float32) / np.float32(255)


def _labels(name: str, y: np.ndarray) -> np.ndarray:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim == 1 and y.dtype.kind in "SU":
        return _text(y)
    if y.dtype.kind in "biuf":
        if y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
            return y.argmax(1)
        if y.ndim == 1 and np.isfinite(y).all() and (y % 1 == 0).all():
            return y.astype(np.int64)
    raise RunError(
        f"{name} is {y.dtype} of shape {y.shape}, and does not give one class per example. "
        "Use whole numbers, names or one-hot rows."
    )


def _text(values: Any) -> np.ndarray:
    values = np.asarray(values).ravel()
    return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)


def _encode(y: np.ndarray, class_names: Sequence[Any] | None) -> tuple[np.ndarray, list[str]]:
    found, codes = np.unique(y, return_inverse=True)
    if not 2 <= len(found) <= _MAX_CLASSES:
        raise RunError(
            f"The labels name {len(found)} class(es); training needs 2 to {_MAX_CLASSES}."
        )
    if class_names is None:
        return codes, _text(found).tolist()
    names = _text(class_names).tolist()
    if y.dtype.kind == "U" and set(found) <= set(names):
        return np.array([names.index(name) for name in found])[codes], names
    if y.dtype.kind != "U" and found[0] >= 0 and found[-1] < len(names):
        return y, names
    raise RunError(
        f"The labels run from {found[0]} to {found[-1]}, which the {len(names)} class_names do not "
        "cover. Number the classes from 0, or leave class_names out."
    )
