"""The checks that are particular to regression."""

from datetime import date, timedelta
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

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


def no_times(name: str, value: Any) -> None:
    """Refuses dates and time spans, which as numbers would depend on the unit they are kept in."""
    dtypes = getattr(value, "dtypes", None)
    if dtypes is None or not np.iterable(dtypes):
        dtypes = [value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype]
    dtypes = [getattr(getattr(each, "categories", None), "dtype", each) for each in dtypes]
    kinds = {getattr(each, "kind", None) for each in dtypes}
    cells = set(map(type, np.asarray(value).flat)) if "O" in kinds else set()
    if (
        kinds & {"M", "m"}
        or any(each.is_temporal() for each in dtypes if hasattr(each, "is_temporal"))  # Polars.
        or any(issubclass(each, (date, timedelta, np.datetime64, np.timedelta64)) for each in cells)
    ):
        raise ValueError(
            f"`{name}` holds dates or time spans. Convert them to numbers in one unit, "
            "as in `(dates - np.datetime64('2000-01-01')) / np.timedelta64(1, 'D')`."
        )


def finite_array(name: str, value: ArrayLike) -> np.ndarray:
    """Returns `value` as a float64 array without NaN or infinities."""
    no_times(name, value)
    if np.iscomplexobj(np.asarray(value)):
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


def sample_weight(value: ArrayLike | None, num_rows: int) -> np.ndarray:
    """Returns one weight for each row."""
    weights = finite_array("sample_weight", 1 if value is None else value)
    weights = _per_row(
        "sample_weight", weights if weights.ndim else np.full(num_rows, weights), num_rows
    )
    if (weights < 0).any():
        raise ValueError("`sample_weight` has negative values. Use 0 to leave a row out.")
    if not weights.any():
        raise ValueError("Every `sample_weight` is zero. Give at least one row a weight above 0.")
    return weights


def groups(value: ArrayLike | None, num_rows: int) -> np.ndarray | None:
    """Returns one label for each row, or `None`."""
    if value is None:
        return None
    labels = check_array(value, dtype=None, ensure_2d=False, input_name="groups")
    if labels.dtype == object and len({isinstance(each, str) for each in labels.flat}) > 1:
        raise ValueError("`groups` mixes text with missing or other values. Label every row alike.")
    return _per_row("groups", labels, num_rows)


def _per_row(name: str, array: np.ndarray, num_rows: int) -> np.ndarray:
    if array.shape not in ((num_rows,), (num_rows, 1)):
        raise ValueError(
            f"`{name}` must have one value for each of the {num_rows:,} rows, got shape "
            f"{array.shape}."
        )
    return array.reshape(num_rows)
