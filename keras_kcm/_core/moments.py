"""The mean, spread and range of each column, over rows that come in blocks."""

import numpy as np


class Moments:
    """NaN is passed over, so that it can stand for a missing value or for padding.

    Attributes:
        count, low, high: For each column.
    """

    def __init__(self, columns: int) -> None:
        self.count, self._sum, self._squares = np.zeros((3, columns))
        self._origin, self.low, self.high = np.full((3, columns), np.nan)

    def add(self, rows: np.ndarray) -> None:
        columns = np.array(rows.T, np.float64, order="C")
        self.low = np.fmin(self.low, np.fmin.reduce(columns, 1, initial=np.nan))
        self.high = np.fmax(self.high, np.fmax.reduce(columns, 1, initial=np.nan))
        # Sums are about a value of each column, so that a large mean loses no digits.
        self._origin = np.where(np.isnan(self._origin), self.high, self._origin)
        columns -= self._origin[:, None]
        missing = np.isnan(columns)
        columns[missing] = 0
        self.count += len(rows) - np.count_nonzero(missing, 1)
        self._sum += columns.sum(1)
        self._squares += np.einsum("ij,ij->i", columns, columns)

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._sum / np.maximum(self.count, 1)

    @property
    def std(self) -> np.ndarray:
        count = np.maximum(self.count, 1)
        return np.sqrt(np.maximum(self._squares / count - (self._sum / count) ** 2, 0))
