"""Finds rows that repeat one observation. On both sides of a split they reward memorising."""

from collections.abc import Iterable

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from keras_kcm.regression._tables.neighbors import leaves, nearest

_MOST_COPIES = 32
_GAP = 5
_MOST_JITTER = 0.25  # In standard deviations of any one feature.
_LEAST_SETS = 20  # Fewer tight clusters are a design with replicates, to be learned as they are.


def ranks(columns: Iterable[np.ndarray], num_rows: int) -> np.ndarray:
    """Numbers rows by their sorted order, so equal rows alike and whatever order they came in."""
    numbers = np.zeros(num_rows, np.int64)
    for column in columns:
        within = np.unique(column, return_inverse=True)[1]
        distinct, numbers = np.unique(numbers * num_rows + within, return_inverse=True)
        if len(distinct) == num_rows:
            break
    return numbers


def linked(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    """Numbers `count` items alike where a chain of pairs `first[i]`, `second[i]` joins them."""
    graph = coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(graph, directed=False)[1]


def near_copies(z: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Numbers standardised rows, near-copies alike.

    A row's near-copies are five times nearer to it than any other row, and differ little in every
    feature but a row number. Their targets differ about as little: replicates with noise of their
    own are no copies.
    """
    if len(z) <= _LEAST_SETS or not z.size:
        return np.arange(len(z))
    z = z[:, ~_row_numbers(z, y)]
    pairs = [leaf[_pairs(z[leaf], y[leaf])] for leaf in leaves(z)]
    first, second = np.concatenate(pairs).T
    numbers = linked(first, second, len(z))
    return numbers if numbers.max() + 1 >= _LEAST_SETS else np.arange(len(z))


def _row_numbers(z: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Marks one or two columns that alone tell apart rows whose other measurements are equal."""
    counts = np.array([len(np.unique(column)) for column in z.T])
    is_unique = counts == len(z)
    if not 0 < is_unique.sum() <= min(2, z.shape[1] - 1):
        return np.zeros(z.shape[1], bool)
    num_sets = ranks((*y.T, *z.T[~is_unique]), len(z)).max() + 1
    # Where both a feature and the target nearly identify a set, its rows are not equal by chance.
    identified = min(len(np.unique(y[:, 0])), counts[~is_unique].max())
    return is_unique & (num_sets < len(z) and identified >= 0.8 * num_sets)


def _pairs(z: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Indices `(pairs, 2)`."""
    distances, others = nearest(
        np.hstack([z / np.sqrt(z.shape[1]), y / np.sqrt(y.shape[1])]), _MOST_COPIES
    )
    ends = _GAP * distances[:, :-1] < distances[:, 1:]
    alike = np.zeros_like(ends)
    rows = np.arange(len(z))
    # On a grid or among categories, equal features are no coincidence and need no explanation.
    is_continuous = np.count_nonzero(np.diff(np.sort(z, 0), axis=0), 0).max() >= len(z) / 5 > 8
    for rank in range(ends.shape[1]):
        rounding = 0.1 if is_continuous and rank < 3 else 5e-3
        rows = rows[ends[rows, rank:].any(1)]
        dz, dy = (np.abs(part[rows] - part[others[rows, rank]]) for part in (z, y))
        jitter = np.sqrt(np.mean(np.square(dz), 1))
        rows = rows[(dz.max(1) <= _MOST_JITTER) & (dy.max(1) <= rounding + 3 * jitter)]
        alike[rows, rank] = True
    within = np.logical_or.accumulate((ends & alike)[:, ::-1], 1)[:, ::-1]
    return np.stack([np.nonzero(within)[0], others[:, :-1][within]], 1)
