"""Validation of the arguments that several regression modules share."""

import math
import numbers
from typing import Any

import numpy as np

# Beyond this, rounding in a kernel matrix outweighs the eigenvalues that the steps resolve.
MAX_STEPS = 10**15


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_auto(value: Any) -> bool:
    """Whether `value` is the string "auto"; safe for arrays."""
    return isinstance(value, str) and value == "auto"


def positive(name: str, value: Any) -> float:
    """Returns `value` as a float, if it is finite and above zero."""
    if not _is_number(value) or not 0 < value < math.inf:
        raise ValueError(f"`{name}` must be a finite number above 0, got {value!r}.")
    return float(value)


def count(name: str, value: Any, minimum: int = 1, maximum: int = MAX_STEPS) -> int:
    """Returns `value` as an int. Whole floats such as `1e12` pass."""
    if not _is_number(value) or not minimum <= value <= maximum or value != int(value):
        raise ValueError(
            f"`{name}` must be a whole number from {minimum} to {maximum:,}, got {value!r}."
        )
    return int(value)


def decay(value: Any) -> float:
    """Returns a weight decay as a float."""
    if not _is_number(value) or not 0 <= value < 1:
        raise ValueError(
            f"`weight_decay` must be at least 0 and below 1, got {value!r}. It is the share of "
            "the weights removed at each step; for a ridge penalty, pass penalty * step_size."
        )
    return float(value)


def finite_array(name: str, value: Any) -> np.ndarray:
    """Returns `value` as a float64 array without NaN or infinities."""
    if np.iscomplexobj(value):
        raise ValueError(f"`{name}` must be real, got complex numbers.")
    array = np.asarray(value, np.float64)
    if not np.isfinite(array).all():
        raise ValueError(f"`{name}` contains NaN or infinity. Drop or impute those values.")
    return array


def per_feature(name: str, value: float | np.ndarray, num_features: int) -> np.ndarray:
    """Broadcasts a scale to shape `(num_features,)`."""
    if np.shape(value) not in ((), (1,), (num_features,)):
        raise ValueError(
            f"{name} has shape {np.shape(value)}, but the data has {num_features} features. "
            "Give one number, or one for each feature."
        )
    return np.broadcast_to(np.asarray(value, np.float64), (num_features,))
