"""Finds rows that repeat one observation. On both sides of a split they reward memorising."""

import math
from collections.abc import Iterable

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from keras_kcm.regression._tables.neighbors import leaves, nearest

_MOST_COPIES = 32
_MOST_OBSERVATIONS = 4000  # That a small table of counts is expanded to.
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


def are_discrete(z: np.ndarray, repeats: np.ndarray) -> bool:
    """Whether the features of distinct rows take so few values that rows repeat by chance.

    That is so if a row would more likely than not have a twin, were each column shuffled. It is
    also so for a few design points, unless they differ in more measurements than there are points.
    Copying repeats rows evenly and chance does not, so `repeats` count relative to their median.
    """
    counts = [np.unique(column, return_counts=True)[1] for column in z.T]
    if len(z) < _LEAST_SETS and sum(len(each) > 2 for each in counts) < len(z):
        return True
    if z.shape[1] == 1 and np.median(repeats) > 1 and np.ptp(repeats):
        return True  # A lone code differs in all distinct rows, so only its repeats can tell.
    agreements = [each @ (each - 1) / (len(z) * (len(z) - 1) or 1) for each in counts]
    num_rows = max(len(z), repeats.sum() / np.median(repeats))
    return bool(num_rows * np.prod(agreements) > math.log(2))


def have_replicates(z: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Marks rows whose features recur with a clearly other target, and so without being copied."""
    _, first, place = np.unique(ranks(z.T, len(z)), return_index=True, return_inverse=True)
    differs = np.abs(y - y[first][place]).max(1) > _MOST_JITTER
    return np.bincount(place, differs)[place] > 0


def observations(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, bool]:
    """How many observations each row stands for, and whether the table is aggregated.

    It is if no pair of features and target repeats, though chance would repeat one in eight, or
    if the rows are the cells of a few categories. Otherwise a row stands for 1, except that whole
    weights count in any rows too few to predict each other, with at most one continuous feature.
    """
    size, cells, values = len(x), ranks(x.T, len(x)), ranks(y.T, len(x))
    num_pairs, is_whole = ranks((cells, values), size).max() + 1, not (weights % 1).any()
    twins = [each @ (each - 1) / size for each in map(np.bincount, (cells, values))]

    def is_continuous(column: np.ndarray) -> bool:
        return len(np.unique(column)) > max(2, num_pairs / 2)

    is_few = num_pairs < max(_LEAST_SETS, x.shape[1] + 2) and sum(map(is_continuous, x.T)) < 2
    are_cells = (
        is_few
        and weights.max() > min(1, weights.min())  # Equal shares are no weights at all.
        and not any(map(is_continuous, [*x.T, values] if twins[0] else x.T))
        # Each has a neighbour in one category, which is two columns if it is one-hot.
        and all(np.sum((x != row).sum(1) <= 2) > 1 for row in x)
    )
    is_aggregated = num_pairs == size and (4 * np.prod(twins) > size - 1 or are_cells)
    if not is_aggregated and not (is_few and is_whole):
        return np.ones(size, int), False
    # The smallest step between weights is one observation, but a few rows may not show it.
    unit = np.diff(np.unique(weights), prepend=0).min() if size >= _LEAST_SETS else 1 * is_whole
    unit = max(unit, weights.sum() / max(_MOST_OBSERVATIONS, 4 * size))
    counts = np.maximum(1, np.round(weights / unit)).astype(int)
    return counts, bool(is_aggregated and counts.max() > 1)


def share_targets(groups: np.ndarray, y: np.ndarray) -> bool:
    """Whether standardised targets barely vary within groups, so that each is one observation.

    What differs between its rows is then jitter, from which a likelihood would read a slope of 0.
    """
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    squares = np.square(y - y[first][group]).sum(0).max() / 2
    return len(first) >= _LEAST_SETS and squares < _MOST_JITTER**2 * (len(y) - len(first))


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
    for rank in range(ends.shape[1]):
        rounding = 0.1 if rank < 3 else 5e-3
        rows = rows[ends[rows, rank:].any(1)]
        dz, dy = (np.abs(part[rows] - part[others[rows, rank]]) for part in (z, y))
        jitter = np.sqrt(np.mean(np.square(dz), 1))
        rows = rows[(dz.max(1) <= _MOST_JITTER) & (dy.max(1) <= rounding + 3 * jitter)]
        alike[rows, rank] = True
    within = np.logical_or.accumulate((ends & alike)[:, ::-1], 1)[:, ::-1]
    return np.stack([np.nonzero(within)[0], others[:, :-1][within]], 1)
