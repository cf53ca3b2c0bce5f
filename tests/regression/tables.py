"""Generated tables of the kinds that people have. Each gives features, targets and their means."""

import numpy as np
from sklearn.linear_model import RidgeCV


def _categories(rng, size, *counts):
    """One-hot columns, and a sum of one normal effect for each category."""
    x = np.hstack([np.eye(count)[rng.integers(count, size=size)] for count in counts])
    return x, x @ rng.normal(size=x.shape[1]) / np.sqrt(len(counts))


def categorical(rng, size):
    x, effect = _categories(rng, size, 2, 3, 4)
    chance = 1 / (1 + np.exp(-1.5 * effect))
    return x, 1.0 * (rng.random(size) < chance), chance


def counts(rng, size):
    x = rng.integers(4, size=(size, 2))
    rate = np.exp(x @ rng.normal(size=2) / 3)
    return x, rng.poisson(rate), rate


def zero_inflated(rng, size):
    x, effect = _categories(rng, size, 3, 3)
    chance = 1 / (1 + np.exp(1.5 - 1.5 * effect))
    return x, (rng.random(size) < chance) * rng.gamma(2, 50, size), 100 * chance


def heavy_tailed(rng, size):
    x = np.c_[rng.normal(size=(size, 2)), rng.integers(2, size=size)]
    median = np.exp(x[:, 0] / 2 + x[:, 2])
    return x, median * rng.lognormal(0, 1.2, size), median * np.exp(1.2**2 / 2)


def repeated(rng, size):
    """Twelve design points, each measured many times on a coarse scale."""
    points, levels, index = (
        rng.normal(size=(12, 3)),
        rng.normal(size=12),
        rng.integers(12, size=size),
    )
    return points[index], np.round(2 * levels[index] + rng.normal(size=size)), 2 * levels[index]


def tiny(rng, size):
    x = rng.normal(size=(size, 3))
    mean = x @ rng.normal(size=3)
    return x, mean + rng.normal(size=size), mean


KINDS = {kind: 200 for kind in (categorical, counts, zero_inflated, heavy_tailed, repeated)}
KINDS[tiny] = 20


def split(kind, seed, size=None):
    size = size or KINDS[kind]
    x, y, _ = kind(np.random.default_rng(seed), size + 2000)
    return x[:size], y[:size], x[size:], y[size:]


def baselines(x, y, x_new):
    """The predictions of `RidgeCV`, and the means of the rows with the same features."""
    same = (x_new[:, None] == x).all(2)
    means = np.where(same.any(1), same @ y / np.maximum(same.sum(1), 1), y.mean())
    return RidgeCV().fit(x, y).predict(x_new), means
