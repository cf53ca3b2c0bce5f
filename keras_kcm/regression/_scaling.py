"""Standard deviations that one wild cell cannot ruin."""

from typing import NamedTuple

import numpy as np

# Standardised features are clipped here. That is far enough to set a row apart from all others,
# and near enough that distances between those others keep their digits.
LIMIT = 1e4
_RARE = 0.05
_RARE_GAP, _COMMON_GAP = 10, 100


def wild_cells(column: np.ndarray) -> np.ndarray:
    """Marks values beyond a gap: many times as far from the median as any that is not marked.

    Up to a twentieth of the values are wild behind a gap of 10. More, such as a common code for
    "missing", need one of 100. They must be fewer than the other values that differ from the
    median, so that the ones of a sparse column are not wild.
    """
    distances = np.abs(column / 2 - np.quantile(column, 0.5, method="lower") / 2)
    ordered = np.sort(distances[distances > 0])
    beyond = np.arange(len(ordered) - 1, 0, -1)
    gaps = np.where(beyond <= max(1, _RARE * len(column)), _RARE_GAP, _COMMON_GAP)
    found = (ordered[1:] / gaps > ordered[:-1]) & (2 * beyond < len(ordered) - 1)
    return distances > (ordered[found.argmax()] if found.any() else np.inf)


class Scaling(NamedTuple):
    """The map `clip((table - offset) / scale, -limit, limit)`."""

    offset: np.ndarray
    scale: np.ndarray
    limit: float = np.inf

    @classmethod
    def identity(cls, num_columns: int) -> "Scaling":
        return cls(np.zeros(num_columns), np.ones(num_columns))

    @classmethod
    def standard(cls, table: np.ndarray, weights: np.ndarray) -> "Scaling":
        """Each column's weighted mean and standard deviation."""
        return cls(*np.transpose([_moments(column, weights) for column in table.T]))

    @classmethod
    def robust(cls, table: np.ndarray, weights: np.ndarray) -> "Scaling":
        """The same without the wild cells, so no different where there are none."""
        moments = []
        for column in table.T:
            tame = ~wild_cells(column)
            moments.append(_moments(column[tame], weights[tame]))
        offset, scale = np.transpose(moments)
        return cls(offset, scale, LIMIT)

    def __call__(self, table: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            scaled = (table - self.offset) / self.scale
        return np.clip(scaled, -self.limit, self.limit, out=scaled)


def constant_columns(table: np.ndarray) -> np.ndarray:
    """Marks those that vary by no more than rounding."""
    high, low = table.max(0) / 2, table.min(0) / 2
    return high - low <= 4 * np.finfo(np.float64).eps * np.maximum(np.abs(high), np.abs(low))


def _moments(column: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    if constant_columns(column):
        return column[0], 1.0
    size = np.abs(column).max()
    unit = column / size  # Its squares can neither overflow nor vanish.
    mean = np.average(unit, weights=weights)
    return size * mean, size * np.sqrt(np.average(np.square(unit - mean), weights=weights))
