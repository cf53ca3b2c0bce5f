"""Which rows are held out."""

from collections.abc import Iterable

import numpy as np

from keras_kcm.regression._tables.rows import Fold, Rows

MAX_HELD_OUT = 2000  # Rows scored in one fold.
_ENOUGH = 700  # Held-out sets of rows beyond which no further fold is used.
_FOLDS = 5
_EACH_ALONE = (
    40  # Rows so few that a fifth is too much to spare, and the draw would decide the fit.
)


def random_folds(rows: Rows, count: int | None, rng: np.random.Generator) -> list[Fold]:
    """Disjoint folds that keep groups and near-copies together.

    Without a `count` there are up to five, each of a fifth of the rows or 2,000 of them, or
    one for each of a few rows.
    """
    units = rows.units()
    num_units = units.max() + 1
    if num_units == 1:  # A single row, perhaps repeated.
        return [_fold(rows.weights, rows.weights)]
    rank = rng.permutation(num_units)[units]
    if len(units) <= _EACH_ALONE:
        count = count or num_units
    parts = min(num_units, count or max(_FOLDS, num_units // MAX_HELD_OUT))
    fold_of = rank * parts // num_units
    count = count or min(_FOLDS, -(-_ENOUGH * parts // num_units))
    return [
        _fold(rows.weights * (fold_of != index), rows.weights * (fold_of == index))
        for index in range(min(count, num_units))
    ]


def _fold(train: np.ndarray, held: np.ndarray) -> Fold:
    index = np.flatnonzero(held)[:MAX_HELD_OUT]
    return Fold(train, index, held[index])


def given_folds(
    splits: Iterable[tuple[np.ndarray, np.ndarray]],
    rows: Rows,
    position: np.ndarray,
    weights: np.ndarray,
    memory_budget: float,
) -> list[Fold]:
    """A splitter's folds. Its row i has `weights[i]`, and is `position[i]` in `rows`, or -1."""

    def spread(index: np.ndarray) -> np.ndarray:
        used = position[index] >= 0
        return np.bincount(position[index][used], weights[index][used], len(rows.x))

    folds = []
    for train, held in splits:
        fold = _fold(spread(train), spread(held))
        if fold.train.any() and len(fold.held):
            folds.append(fold)
        if 64 * len(folds) * len(rows.x) > memory_budget:
            raise ValueError(
                f"`cv` has too many splits of {len(rows.x):,} rows for `memory_budget`. Use fewer."
            )
    if not folds:
        raise ValueError(
            "`cv` gave no split with weighted rows on both sides. Pass a scikit-learn splitter or "
            "a list of (train, test) indices; a generator is used up by the first fit."
        )
    return folds


def few_folds(folds: list[Fold]) -> list[Fold]:
    """At most five, for work that is repeated on each. Small ones are pooled where they can be."""
    if len(folds) <= _FOLDS:
        return folds
    pooled = []
    for part in np.array_split(np.arange(len(folds)), _FOLDS):
        last = folds[part[-1]]
        train, held = last.train, np.zeros(len(last.train))
        for fold in (folds[index] for index in part[::-1]):
            common = np.minimum(train, fold.train)
            if np.count_nonzero(common) < 0.75 * np.count_nonzero(last.train):
                break
            train, held[fold.held] = common, fold.held_weights
        pooled.append(_fold(train, held))
    return pooled
