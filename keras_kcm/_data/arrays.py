"""Checks arrays as people keep them, and brings them into one form."""

import numpy as np
from numpy.typing import ArrayLike

from keras_kcm._adapters import labels
from keras_kcm._core.errors import UsageError
from keras_kcm._data.dataset import Dataset, Split, check_size

CHANNELS = ("first", "last")


def from_saved(
    x_train: np.ndarray,
    y_train: np.ndarray,
    x_test: np.ndarray,
    y_test: np.ndarray,
    class_names: np.ndarray | None = None,
    channels: str | None = None,
) -> Dataset:
    """Images become channels last, as bytes or in [0, 1]. A table becomes float32."""
    train, test = _examples("x_train", x_train, channels), _examples("x_test", x_test, channels)
    if train.ndim == test.ndim == 4:
        if (train.max() > 2) != (test.max() > 2):
            raise UsageError(
                f"Pixels reach {train.max():g} in x_train but {test.max():g} in x_test. "
                "Save both in [0, 255] or both in [0, 1]."
            )
        train, test = _pixels("x_train", train), _pixels("x_test", test)
    else:
        for low, high in (train, test), (test, train):
            if len(low) > 10 and low.min() >= 0 and low.max() <= 1 < high.mean() / 4:
                raise UsageError(
                    f"One split lies in [0, 1], and the other has a mean of {high.mean():g}. Save "
                    "x_train and x_test on one scale."
                )
        train, test = as_float32("x_train", train), as_float32("x_test", test)
    return _join(train, y_train, test, y_test, class_names)


def _join(
    train: np.ndarray,
    y_train: ArrayLike,
    test: np.ndarray,
    y_test: ArrayLike,
    class_names: ArrayLike | None = None,
) -> Dataset:
    given = labels.read("y_train", y_train), labels.read("y_test", y_test)
    for part, x, y in zip(("train", "test"), (train, test), given, strict=True):
        if len(x) != len(y.values):
            raise UsageError(
                f"x_{part} has {len(x)} rows but y_{part} has {len(y.values)}. Give one label per "
                "example."
            )
    if train.shape[1:] != test.shape[1:]:
        raise UsageError(
            f"x_train has examples of shape {train.shape[1:]} but x_test of {test.shape[1:]}. "
            "Give both one shape."
        )
    train_labels, test_labels, names = labels.encode(*given, class_names)
    return Dataset(Split(train, train_labels), Split(test, test_labels), names)


def _require_numbers(name: str, x: np.ndarray) -> None:
    if x.dtype.kind not in "biuf" or not 1 <= x.ndim <= 4 or not x.size:
        raise UsageError(
            f"{name} is {x.dtype} of shape {x.shape}. It must be numbers, of shape (n, features), "
            "(n, height, width) or (n, height, width, channels), with n at least 1."
        )
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        row = np.argwhere(~np.isfinite(x))[0, 0]
        raise UsageError(
            f"{name} holds NaN or infinity, first in row {row}. Fill or drop such rows."
        )


def _examples(name: str, x: np.ndarray, channels: str | None) -> np.ndarray:
    _require_numbers(name, x)
    if x.ndim != 4:
        if channels:
            raise UsageError(f"{name} has shape {x.shape}, with no channels. Leave `channels` out.")
        return x[..., None] if x.ndim in (1, 3) else x
    return np.moveaxis(x, 1, -1) if (channels or _channels(name, x.shape)) == "first" else x


def _channels(name: str, shape: tuple[int, ...]) -> str:
    _, first, middle, last = shape
    if last <= 4 or last < min(first, middle):
        return "last"
    if first <= 4 < middle:
        return "first"
    raise UsageError(
        f"{name} has shape {shape}, which does not show where the channels are. Say so with "
        "`channels=first` or `channels=last`."
    )


def _pixels(name: str, x: np.ndarray) -> np.ndarray:
    low, high = float(x.min()), float(x.max())
    if low < -1e-3 or high > 255 or 1.001 < high <= 2:
        raise UsageError(
            f"{name} has pixels from {low:g} to {high:g}. Save them in [0, 255] or [0, 1], "
            "without normalising: the model does that itself."
        )
    if high <= 2:
        check_size(name, 4 * x.size)
        return x.astype(np.float32).clip(0, 1)
    whole = x.astype(np.uint8, copy=False)
    return whole if whole is x or (whole == x).all() else x.astype(np.float32) / np.float32(255)


def as_float32(name: str, x: np.ndarray) -> np.ndarray:
    """Refuses a feature whose values float32 cannot tell apart, such as timestamps."""
    check_size(name, 4 * x.size)
    if max(float(x.max()), -float(x.min())) > float(np.finfo(np.float32).max):
        raise UsageError(f"{name} has values beyond the range of float32. Scale them down.")
    rounded = np.asarray(x, np.float32)
    if np.can_cast(x.dtype, np.float32):
        return rounded
    for index in range(x.shape[-1]):
        exact, kept = x[..., index], rounded[..., index]
        is_coarse = np.abs(exact - kept).max() > 1e-3 * exact.std()
        if is_coarse and len(np.unique(kept)) < 0.9 * len(np.unique(exact)) and _varies(exact):
            raise UsageError(
                f"Feature {index} of {name} runs from {exact.min():.15g} to {exact.max():.15g}, "
                "and float32 would merge its values. Subtract its least value from both splits."
            )
    return rounded


def _varies(values: np.ndarray) -> bool:
    """False for a constant that arithmetic has left with rounding errors."""
    return values.dtype.kind != "f" or bool(np.ptp(values) > 1e-14 * np.abs(values).max())
