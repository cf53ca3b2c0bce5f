"""Checks of plain arguments, with messages that name the remedy."""

import math
import numbers
from collections.abc import Collection
from typing import Any


def count(name: str, value: Any, remedy: str = "", *, minimum: int = 1) -> int:
    """Returns `value` as an int, if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        problem = f"`{name}` must be a whole number of at least {minimum}, got {value!r}."
        raise ValueError(f"{problem} {remedy}".strip())
    return int(value)


def number(name: str, value: Any, remedy: str = "", *, maximum: float = math.inf) -> float:
    """Returns `value` as a float, if it is finite and between 0 and `maximum`."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and math.isfinite(value) and 0 <= value <= maximum):
        bounds = "of at least 0" if maximum == math.inf else f"from 0 to {maximum:g}"
        raise ValueError(
            f"`{name}` must be a finite number {bounds}, got {value!r}. {remedy}".strip()
        )
    return float(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """Returns `value`, if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"`{name}` must be one of {list(options)}, got {value!r}.")
    return value


def counts(**values: Any) -> None:
    """Raises unless every keyword's value is a whole number of at least 1."""
    for name, value in values.items():
        count(name, value)


def failure_probability(value: Any) -> None:
    """Raises unless `value` lies strictly between 0 and 1."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(
            f"`failure_probability` must lie strictly between 0 and 1, got {value!r}. "
            "For 99.9% confidence, pass 0.001."
        )
