"""Finds targets that nothing about their row explains."""

import numpy as np
from scipy import stats

from keras_kcm.regression._learning import Learner
from keras_kcm.regression._neighbors import leaves, nearest
from keras_kcm.regression._rows import Rows
from keras_kcm.regression._training import Training

_LEAST_ROWS = 30
_NEIGHBORS = 10
_MOST_OUTLIERS = 0.05  # More are a part of the distribution.


def outliers(rows: Rows, is_far: np.ndarray, training: Training) -> np.ndarray:
    """Marks rows with a target far outside those of their neighbours. `rows.x` is standardised.

    It must be far in the target's own units, beside the spread of those neighbours, and also on
    a logarithmic scale, beside how far other rows stray. The first spares steep places and the
    second long tails. A value that is ordinary for the table has little pull, and is never marked.

    Neighbours are taken in length scales fitted to ranks, which no wild value can sway. `is_far`
    marks rows with a wild feature.
    """
    distinct = rows.without_copies()
    if len(distinct.x) < _LEAST_ROWS:
        return np.zeros(len(rows.x), bool)
    scores = stats.norm.ppf(stats.rankdata(distinct.y, axis=0) / (len(distinct.y) + 1))
    z = Learner(distinct._replace(y=scores), training).rough_coordinates(distinct.x)
    others, radii = np.zeros((len(z), _NEIGHBORS), np.int64), np.zeros(len(z))
    for leaf in leaves(z):
        distances, indices = nearest(z[leaf], _NEIGHBORS)
        others[leaf], radii[leaf] = leaf[indices], distances[:, -1]
    # A row at the edge of the data may differ more, as its neighbours are further away.
    reach = np.clip(radii / (np.median(radii[others], 1) + 1e-300), 1, 5)
    reach[np.isin(distinct.copies, rows.copies[is_far])] = 1
    marked = np.any([_marked(column, others, reach) for column in distinct.y.T], 0)
    return np.isin(rows.copies, distinct.copies[marked])


def _marked(y: np.ndarray, others: np.ndarray, reach: np.ndarray) -> np.ndarray:
    y = y / 2 - np.quantile(y, 0.5, method="lower") / 2
    if not y.any():
        return np.zeros(len(y), bool)
    with np.errstate(over="ignore"):
        y = np.clip(y / np.median(np.abs(y[y != 0])), -1e150, 1e150)
    around = np.sort(y[others], 1)
    bottom, top = np.quantile(y, [_MOST_OUTLIERS, 1 - _MOST_OUTLIERS], method="nearest")
    is_extreme = np.abs(y - np.clip(y, bottom, top)) > (top - bottom) / 4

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
    return marked & (marked.sum() <= max(2, _MOST_OUTLIERS * len(y)))
