"""The checks that are particular to regression."""

import numpy as np
from numpy.typing import ArrayLike

from keras_kcm._core import arguments

# Beyond this, rounding in a kernel matrix outweighs the eigenvalues that the steps resolve.
MAX_STEPS = 10**15


def is_auto(value: object) -> bool:
    """Whether `value` is the string "auto"; safe for arrays."""
    return isinstance(value, str) and value == "auto"


def count(name: str, value: object, minimum: int = 1, maximum: int = MAX_STEPS) -> int:
    """As `arguments.count`, but a whole float such as `1e12` passes."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    return arguments.count(name, value, minimum=minimum, maximum=maximum)


def decay(value: float) -> float:
    """Returns a weight decay as a float."""
    if not arguments.is_real(value) or not 0 <= value < 1:
        raise ValueError(
            f"`weight_decay` must be at least 0 and below 1, got {value!r}. It is the share of "
            "the weights removed at each step; for a ridge penalty, pass penalty * step_size."
        )
    return float(value)


def finite_array(name: str, value: ArrayLike) -> np.ndarray:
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
