"""The rows of a fit, and the folds that divide them."""

from typing import NamedTuple

import numpy as np

from keras_kcm.regression._tables.copies import linked


class Rows(NamedTuple):
    """Observations in a random order, so that the first few are a fair sample."""

    x: np.ndarray  # (n, D)
    y: np.ndarray  # (n, T)
    weights: np.ndarray  # (n,), above 0. A weight of k counts as k copies.
    copies: np.ndarray  # (n,): near-copies share a number.
    groups: np.ndarray  # (n,): the caller's groups, numbered; without any, a number for each row.

    def take(self, index: np.ndarray | slice) -> "Rows":
        return Rows(*(column[index] for column in self))

    def without_copies(self) -> "Rows":
        """The mean of each set of near-copies, with the weight of them all."""
        _, first, inverse = np.unique(self.copies, return_index=True, return_inverse=True)
        if len(first) == len(self.x):
            return self
        sets = self.take(first)._replace(weights=np.bincount(inverse, self.weights))
        shares = (self.weights / sets.weights[inverse])[:, None]
        for means, values in ((sets.x, self.x), (sets.y, self.y)):
            np.add.at(means, inverse, shares * (values - means[inverse]))
        return sets.take(np.argsort(first))

    def units(self) -> np.ndarray:
        """Numbers the groups, joined where they share a near-copy unless that joins most rows."""
        groups = np.unique(self.groups, return_inverse=True)[1]
        copies = np.unique(self.copies, return_inverse=True)[1] + groups.max() + 1
        joined = np.unique(linked(groups, copies, copies.max() + 1)[groups], return_inverse=True)[1]
        return joined if np.bincount(joined).max() <= len(joined) / 2 else groups

    def trained_on(self, fold: "Fold") -> "Rows":
        return self._replace(weights=fold.train).take(fold.train > 0)


class Fold(NamedTuple):
    """Weights to fit with, and rows to score that fit on."""

    train: np.ndarray  # (n,), 0 for a row that is left out
    held: np.ndarray  # (h,) indices, ascending
    held_weights: np.ndarray  # (h,)

    @classmethod
    def whole(cls, rows: Rows) -> "Fold":
        """The fit on all rows, which scores none."""
        return cls(rows.weights, np.zeros(0, np.int64), np.zeros(0))

    def take(self, index: np.ndarray) -> "Fold":
        """The same fold among the rows `index`, which ascend."""
        kept = np.isin(self.held, index)
        held = np.searchsorted(index, self.held[kept])
        return Fold(self.train[index], held, self.held_weights[kept])


def usual_weight(weights: np.ndarray) -> float:
    """The largest weight that thirty rows reach, or all rows if they are fewer."""
    return np.sort(weights)[-30:][0]


def held_weights(folds: list[Fold]) -> np.ndarray:
    """The weights of the held-out rows of all folds, in order and summing to 1."""
    weights = np.concatenate([fold.held_weights for fold in folds])
    return weights / (weights.sum() or 1)
