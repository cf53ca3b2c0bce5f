"""Finds targets that nothing about their row explains."""

import numpy as np
from scipy import stats

from keras_kcm.regression._selection.learning import Learner
from keras_kcm.regression._solvers.training import Training
from keras_kcm.regression._tables.neighbors import leaves, nearest
from keras_kcm.regression._tables.rows import Rows
from keras_kcm.regression._tables.scaling import wild_cells

_LEAST_ROWS = 30
_NEIGHBORS = 10
_LINE_ROWS = 2000
_MOST_OUTLIERS = 0.05  # More are a part of the distribution.


def outliers(rows: Rows, is_far: np.ndarray, training: Training) -> np.ndarray:
    """Marks rows with a target far outside those of their neighbours. `rows.x` is standardised.

    It must be far in the target's own units, beside the spread of those neighbours, and also on
    a logarithmic scale, beside how far other rows stray. The first spares steep places and the
    second long tails. A value that is ordinary for the table has little pull, and is never marked.

    Neighbours are taken in length scales fitted to ranks, which no wild value can sway. `is_far`
    marks the lone rows with a wild feature.
    """
    distinct = rows.without_copies()
    if len(distinct.x) < _LEAST_ROWS or not any(
        _extreme(y).any() or wild_cells(y).any() for y in distinct.y.T
    ):
        return np.zeros(len(rows.x), bool)
    scores = stats.norm.ppf(stats.rankdata(distinct.y, axis=0) / (len(distinct.y) + 1))
    z = Learner(distinct._replace(y=scores), training).rough_coordinates(distinct.x)
    others, radii = np.zeros((len(z), _NEIGHBORS), np.int64), np.zeros(len(z))
    for leaf in leaves(z):
        distances, indices = nearest(z[leaf], _NEIGHBORS)
        others[leaf], radii[leaf] = leaf[indices], distances[:, -1]
    # A row at the edge of the data may differ more, as its neighbours are further away.
    reach = np.clip(radii / (np.median(radii[others], 1) + 1e-300), 1, 5)
    is_far = np.isin(distinct.copies, rows.copies[is_far])
    reach[is_far] = 1
    marked = np.zeros(len(z), bool)
    for target in distinct.y.T:
        y, wild = _in_typical_distances(target), wild_cells(target)
        strays = _strays(y, others, reach) | _codes(y, wild, others) | (wild & is_far)
        marked |= strays & ~_on_the_line(distinct.x, y, strays)
    return np.isin(rows.copies, distinct.copies[marked])


def _in_typical_distances(y: np.ndarray) -> np.ndarray:
    """From the median."""
    y = y / 2 - np.quantile(y, 0.5, method="lower") / 2
    with np.errstate(over="ignore"):
        return np.clip(y / np.median(np.abs(y[y != 0])), -1e150, 1e150) if y.any() else y


def _extreme(y: np.ndarray) -> np.ndarray:
    bottom, top = np.quantile(y, [_MOST_OUTLIERS, 1 - _MOST_OUTLIERS], method="nearest")
    return np.abs(y - np.clip(y, bottom, top)) > (top - bottom) / 4


def _strays(y: np.ndarray, others: np.ndarray, reach: np.ndarray) -> np.ndarray:
    around, is_extreme = np.sort(y[others], 1), _extreme(y)

    def unsupported(support: int) -> np.ndarray:
        low, high = around[:, support - 1], around[:, -support]
        inside = np.clip(y, low, high)
        stray = np.abs(np.arcsinh(y) - np.arcsinh(inside))
        usual = np.quantile(stray[stray > 0], 0.75, method="lower") if stray.any() else 0
        return is_extreme & (np.abs(y - inside) > 3 * reach * (high - low)) & (stray > 5 * usual)

    # Two neighbours vouch for a value, or as many as wild rows are unlikely to muster by chance.
    marked = unsupported(2)
    for support in range(2, _NEIGHBORS // 2):
        if marked.sum() * stats.binom.sf(support - 1, _NEIGHBORS, marked.mean()) < 0.02:
            break
        marked = unsupported(support + 1)
    # The top of a peak or a tail has a flank: a sound neighbour, extreme too, a tenth as far out.
    rows = np.flatnonzero(marked)
    flanks = (y * (is_extreme & ~marked))[others[rows]] * np.sign(y[rows, None])
    marked[rows] = 10 * flanks.max(1) < np.abs(y[rows])
    return marked & (marked.sum() <= max(2, _MOST_OUTLIERS * len(y)))


def _codes(y: np.ndarray, wild: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Many rows with one wild value, scattered rather than together, hold a code for "missing"."""
    is_code = wild.sum() > 2 and 2 * len(np.unique(y[wild])) <= wild.sum()
    return wild & (is_code and wild[others[wild]].mean() < min(0.5, 2 * wild.mean() + 0.02))


def _on_the_line(x: np.ndarray, y: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """Marks those of `marked` that a linear fit on the others predicts to within a quarter."""
    if not marked.any():
        return marked
    others = np.flatnonzero(~marked)[:_LINE_ROWS]
    design = np.c_[x[others], np.ones(len(others))]
    line = np.linalg.lstsq(design, y[others])[0]
    return marked & (np.abs(x @ line[:-1] + line[-1] - y) < np.abs(y) / 4)
