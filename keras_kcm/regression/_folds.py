"""Which rows are held out."""

import numpy as np

_MAX_HELD_OUT = 2000  # Rows in one fold.
_ENOUGH = 800  # Held-out rows beyond which no further fold is used.


def row_groups(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Numbers the rows in order of appearance, giving copies of a whole row the same number."""
    table = np.ascontiguousarray(np.hstack([x, y]) + 0.0)  # Adding zero turns -0.0 into 0.0.
    keys = table.view(np.dtype((np.void, table.strides[0]))).ravel()
    _, first, groups = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[groups]


def held_out_folds(groups: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Row indices of up to five disjoint folds, each a fifth of the rows or 2,000 of them.

    Copies stay together: one on each side of a split would reward interpolating the noise.
    """
    distinct, groups = np.unique(groups, return_inverse=True)
    if len(distinct) == 1:
        distinct = groups = np.arange(len(groups))
    rank = rng.permutation(len(distinct))[groups]
    share = min(1 / 5, _MAX_HELD_OUT / len(groups))
    fold_of = rank // max(1, int(share * len(distinct)))
    folds: list[np.ndarray] = []
    while len(folds) < min(5, len(distinct)) and sum(map(len, folds)) < _ENOUGH:
        folds.append(np.flatnonzero(fold_of == len(folds)))
    return folds
