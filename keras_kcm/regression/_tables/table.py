"""From the caller's table to the rows and folds of a fit."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import check_cv

from keras_kcm.regression._solvers.training import Training
from keras_kcm.regression._tables.copies import (
    are_discrete,
    have_replicates,
    near_copies,
    observations,
    ranks,
    share_targets,
)
from keras_kcm.regression._tables.folds import given_folds, random_folds
from keras_kcm.regression._tables.outliers import outliers
from keras_kcm.regression._tables.rows import Fold, Rows
from keras_kcm.regression._tables.scaling import FEW, Scaling, constant_columns, wild_cells


class Given(NamedTuple):
    """What `fit` received, validated."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None


class Table(NamedTuple):
    """Rows in fitted units, and how they came from the given ones."""

    rows: Rows
    folds: list[Fold]
    x_scaling: Scaling
    y_scaling: Scaling
    position: np.ndarray  # Of each given row in `rows`; -1 if it has no weight or is an outlier.
    outliers: np.ndarray  # Indices of given rows.


def prepare(
    given: Given, cv: Any, standardize: bool, keep_outliers: bool, training: Training
) -> Table:
    """Merges copies, sets outliers aside, scales and splits, whatever the order of the rows."""
    rng = np.random.default_rng(training.seed)
    raw, position = _merged(given, rng)
    x_scaling = Scaling.robust(raw.x, raw.weights, raw.y)
    z = x_scaling(raw.x)
    z[:, constant_columns(raw.x)] = 0
    scaled = Scaling.robust(raw.y, raw.weights)
    varying, is_separate = z[:, z.any(0)], np.ones(len(z), bool)
    numbers = ranks((*raw.y.T, *z.T), len(z))
    used = np.flatnonzero(position >= 0)
    repeats = np.bincount(numbers[position[used]])
    if not are_discrete(varying[np.unique(numbers, return_index=True)[1]], repeats):
        copies = near_copies(varying, scaled(raw.y))
        is_separate = have_replicates(varying, scaled(raw.y)) & (np.bincount(copies)[copies] == 1)
        raw = raw._replace(copies=copies)
    sizes, is_aggregated = observations(given.x[used], given.y[used], given.weights[used])
    is_random = cv is None or isinstance(cv, int)
    if is_aggregated and not is_random and given.groups is None:
        raise ValueError(
            "The rows are a table of counts or means, with `sample_weight` as their sizes. `cv` "
            "would hold out all the observations of a row at once, and leave none to predict them "
            "from. Leave out `cv`, or pass a number of folds, which divides the observations. To "
            "predict new cells instead, give each cell a label in `groups`, and use GroupKFold."
        )
    used = used.repeat(sizes)
    counts = np.where(is_separate, np.bincount(position[used]), 1)
    is_far = np.zeros(len(z), bool)
    for column in raw.x.T:
        wild = wild_cells(column, raw.y)
        is_far |= wild & (counts[wild].sum() < FEW)
    if counts.max() > 1:
        raw, position, source = _separated(given, raw, position, used, is_separate, rng)
        z, is_far = z[source], is_far[source]
    rows = raw._replace(x=z)
    if share_targets(rows.groups, scaled(rows.y)):
        rows = rows._replace(copies=rows.units())

    is_outlier = np.zeros(len(z), bool) if keep_outliers else outliers(rows, is_far, training)
    set_aside = np.flatnonzero((position >= 0) & is_outlier[position])
    if not standardize:
        rows, x_scaling = rows._replace(x=raw.x), Scaling.identity(z.shape[1])
    if len(set_aside):
        rows, is_far = rows.take(~is_outlier), is_far[~is_outlier]
        position = np.where(position >= 0, np.cumsum(~is_outlier)[position] - 1, -1)
        position[set_aside] = -1
    y_scaling = Scaling.identity(rows.y.shape[1])
    if standardize:
        y_scaling = Scaling.standard(rows.y, rows.weights)
        rows = rows._replace(y=np.where(constant_columns(rows.y), 0, y_scaling(rows.y)))

    if is_random:
        folds = random_folds(rows, cv, rng)
    else:
        budget = training.limits.memory_budget
        folds = given_folds(_splits(cv, given), rows, position, given.weights, budget)
    folds = [_scoring_only(fold, ~is_far) for fold in folds]
    return Table(rows, folds, x_scaling, y_scaling, position, set_aside)


def _merged(given: Given, rng: np.random.Generator) -> tuple[Rows, np.ndarray]:
    """One row for each set of equal ones in a group, and the position of each given row."""
    used = np.flatnonzero(given.weights)
    labels = [] if given.groups is None else [np.unique(given.groups, return_inverse=True)[1]]
    numbers = ranks((column[used] for column in (*given.y.T, *labels, *given.x.T)), len(used))
    position = np.full(len(given.x), -1)
    position[used] = rng.permutation(numbers.max() + 1)[numbers]
    first = used[np.unique(position[used], return_index=True)[1]]
    weights, own = np.bincount(position[used], given.weights[used]), np.arange(len(first))
    groups = labels[0][first] if labels else own
    if labels and not np.ptp(groups):
        raise ValueError("All rows are in one group, so none can be held out. Leave out `groups`.")
    return Rows(given.x[first], given.y[first], weights, own, groups), position


def _separated(
    given: Given,
    rows: Rows,
    position: np.ndarray,
    used: np.ndarray,
    marked: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Rows, np.ndarray, np.ndarray]:
    """Undoes the merging of the `marked` rows. Also returns where in `rows` each came from.

    `used` lists a given row once for each of its observations, which share its weight.
    """
    used = used[np.lexsort((given.weights[used], position[used]))]
    merged = position[used]
    starts = marked[merged] | (np.diff(merged, prepend=-1) > 0)
    order, position = rng.permutation(starts.sum()), position.copy()
    position[used] = places = order[np.cumsum(starts) - 1]
    source, own = merged[starts][np.argsort(order)], np.arange(len(order))
    x, y, _, copies, groups = rows.take(source)
    copies = np.where(marked[source], len(rows.x) + own, copies)
    weights = np.bincount(places, given.weights[used] / np.bincount(used)[used])
    return Rows(x, y, weights, copies, own if given.groups is None else groups), position, source


def _splits(cv: Any, given: Given) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    y = given.y[:, 0] if given.y.shape[1] == 1 else given.y
    for train, held in check_cv(cv).split(given.x, y, given.groups):
        try:
            train, held = (np.arange(len(y))[part] for part in (train, held))
        except IndexError as error:
            raise ValueError(
                f"A split of `cv` does not index the {len(y):,} rows that `fit` received: {error}. "
                "Inside a search or a cross-validation, pass a splitter rather than a list."
            ) from error
        if given.groups is not None and np.isin(given.groups[held], given.groups[train]).any():
            raise ValueError(
                "`cv` puts rows of one group on both sides of a split. Use a splitter that reads "
                "`groups`, such as GroupKFold, or leave out `cv`."
            )
        yield train, held


def _scoring_only(fold: Fold, is_scored: np.ndarray) -> Fold:
    """No setting predicts a lone wild row, and its error would drown the others'."""
    kept = is_scored[fold.held]
    return Fold(fold.train, fold.held[kept], fold.held_weights[kept]) if kept.any() else fold
