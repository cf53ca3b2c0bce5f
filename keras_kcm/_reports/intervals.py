"""Means over seeds with their uncertainty."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import stats


@dataclasses.dataclass(frozen=True)
class Interval:
    """A mean, and the half-width of its 95% t interval; None for a single value."""

    mean: float
    margin: float | None

    @classmethod
    def of(cls, values: Sequence[float] | np.ndarray) -> "Interval":
        count, mean = len(values), float(np.mean(values))
        if count < 2:
            return cls(mean, None)
        error = np.std(values, ddof=1) / np.sqrt(count)
        return cls(mean, float(stats.t.ppf(0.975, count - 1) * error))

    @classmethod
    def paired(cls, values: Sequence[float], baseline: Sequence[float]) -> "Interval":
        return cls.of(np.subtract(values, baseline))

    def text(self, factor: float = 100, spec: str = ".2f") -> str:
        """By default in percentage points. A "+" in `spec` signs the mean."""
        mean = f"{factor * self.mean:{spec}}"
        if self.margin is None:
            return mean
        return f"{mean} +/- {factor * self.margin:{spec.lstrip('+')}}"

    def reading(self, above: str = "better", below: str = "worse") -> str:
        """What a difference with this interval shows."""
        if self.margin is None:
            return "one seed: unknown"
        if abs(self.mean) <= self.margin:
            return "within noise"
        return above if self.mean > 0 else below
