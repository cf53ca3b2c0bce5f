"""Checks of plain arguments, with messages that name the remedy."""

import math
import numbers
from collections.abc import Collection
from typing import Any

from keras_kcm._core.errors import UsageError


def is_real(value: object) -> bool:
    """Whether `value` is one real number. True and False are not."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def count(
    name: str, value: Any, remedy: str = "", *, minimum: int = 1, maximum: float = math.inf
) -> int:
    """Returns `value` as an int, if it is a whole number from `minimum` to `maximum`."""
    is_whole = is_real(value) and isinstance(value, numbers.Integral)
    if not (is_whole and minimum <= int(value) <= maximum):
        bounds = (
            f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum:,}"
        )
        raise UsageError(
            f"`{name}` must be a whole number {bounds}, got {value!r}. {remedy}".strip()
        )
    return int(value)


def number(name: str, value: Any, remedy: str = "", *, maximum: float = math.inf) -> float:
    """Returns `value` as a float, if it is finite and between 0 and `maximum`."""
    if not (is_real(value) and math.isfinite(value) and 0 <= value <= maximum):
        bounds = "of at least 0" if maximum == math.inf else f"from 0 to {maximum:g}"
        raise UsageError(
            f"`{name}` must be a finite number {bounds}, got {value!r}. {remedy}".strip()
        )
    return float(value)


def positive(name: str, value: Any) -> float:
    """Returns `value` as a float, if it is finite and above 0."""
    if not (is_real(value) and 0 < value < math.inf):
        raise UsageError(f"`{name}` must be a finite number above 0, got {value!r}.")
    return float(value)


def boolean(name: str, value: Any) -> bool:
    """Returns `value` as a bool, if it is true or false and nothing else."""
    if value not in (True, False):
        raise UsageError(f"`{name}` must be True or False, got {value!r}.")
    return bool(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """Returns `value`, if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise UsageError(f"`{name}` must be one of {list(options)}, got {value!r}.")
    return value


def counts(**values: Any) -> None:
    """Raises unless every keyword's value is a whole number of at least 1."""
    for name, value in values.items():
        count(name, value)


def failure_probability(value: Any) -> None:
    """Raises unless `value` lies strictly between 0 and 1."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise UsageError(
            f"`failure_probability` must lie strictly between 0 and 1, got {value!r}. "
            "For 99.9% confidence, pass 0.001."
        )
