"""Standard deviations that one wild cell cannot ruin."""

from typing import NamedTuple

import numpy as np
from scipy.stats import spearmanr

# Standardised features are clipped here. That is far enough to set a row apart from all others,
# and near enough that distances between those others keep their digits.
LIMIT = 1e4
_RARE = 0.05
_GAP, _FAR = 10, 100
FEW = 10  # Rows that are too few to predict each other.


def wild_cells(column: np.ndarray, y: np.ndarray | None = None) -> np.ndarray:
    """Marks values that are far further from the median than the others.

    Up to a twentieth of them are wild beyond a tenfold gap, or a hundred times as far out as the
    95th percentile. More must be one code, such as for "missing", beyond a hundredfold gap. Either
    must be fewer than the other values that differ from the median, so that the ones of a sparse
    column are not wild. Nor are values that the targets `y`, `(n, T)`, rise or fall with.
    """
    distances = np.abs(column / 2 - np.quantile(column, 0.5, method="lower") / 2)
    ordered = np.sort(distances[distances > 0])
    if not ordered.size:
        return distances > 0
    inner, outer, beyond = ordered[:-1], ordered[1:], np.arange(len(ordered) - 1, 0, -1)
    usual = np.quantile(ordered, 1 - _RARE, method="lower")
    is_rare = beyond <= max(1, _RARE * len(column))
    found = is_rare & ((outer / _GAP > inner) | (outer / _FAR > usual))
    for edge in np.flatnonzero(outer / _FAR > inner):
        _, counts = np.unique(column[distances > inner[edge]], return_counts=True)
        found[edge] |= beyond[edge] - counts.max() <= _RARE * len(column)
    found &= 2 * beyond < len(ordered) - 1
    wild = distances > (inner[found.argmax()] if found.any() else np.inf)
    if y is not None and len(np.unique(column[wild])) >= FEW:
        varying = [target for target in y[wild].T if target.min() < target.max()]
        wild &= all(spearmanr(column[wild], target).pvalue > 1e-4 for target in varying)
    return wild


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
    def robust(
        cls, table: np.ndarray, weights: np.ndarray, y: np.ndarray | None = None
    ) -> "Scaling":
        """The same without the wild cells, so no different where there are none."""
        moments = []
        for column in table.T:
            tame = ~wild_cells(column, y)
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
