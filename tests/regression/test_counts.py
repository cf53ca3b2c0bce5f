"""Aggregated tables, whose weights count observations."""

import numpy as np
import pytest
from sklearn.gaussian_process import kernels as peer
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut, ShuffleSplit, TimeSeriesSplit

from keras_kcm.regression import Matern
from tests.regression import tables
from tests.regression.reference import fitted, literal_loop, rmse

# Those who died and survived on the Titanic: women of the three classes, and then men.
TITANIC = np.array([[3, 91], [6, 70], [72, 72], [77, 45], [91, 17], [300, 47]])
CELLS = np.c_[np.repeat([0, 1], 3), np.tile(np.eye(3), (2, 1))]
SIZES, RATES = TITANIC.sum(1), TITANIC[:, 1] / TITANIC.sum(1)
X, Y = CELLS.repeat(2, 0), np.tile([0, 1], 6)
GIVEN = {"kernel": Matern(), "noise": None}
BY_SEX = TITANIC.reshape(2, 3, 2).sum(1)
SEX_RATES = BY_SEX[:, 1] / BY_SEX.sum(1)


@pytest.mark.parametrize(
    ("unit", "options"), [(1, {}), (1 / 891, GIVEN), (1e9, GIVEN)], ids=["counts", "shares", "many"]
)
def test_counts_give_each_cell_its_rate_and_deviation(unit, options):
    mean, std = fitted(X, Y, unit * TITANIC.ravel(), **options).predict(CELLS, return_std=True)
    np.testing.assert_allclose(mean, RATES, atol=0.06)
    assert SIZES @ std**2 == pytest.approx(SIZES @ (RATES * (1 - RATES)), rel=0.3)


def test_counts_may_come_in_parts():
    parts = np.random.default_rng(0).multinomial(TITANIC.ravel(), [0.6, 0.3, 0.1])
    model = fitted(X.repeat(3, 0), Y.repeat(3), parts.ravel(), **GIVEN)
    np.testing.assert_allclose(model.predict(CELLS), RATES, atol=0.06)


@pytest.mark.parametrize(
    ("x", "y", "sizes"),
    [
        (CELLS, RATES, SIZES),
        (np.eye(3), [10, 20, 30], [50, 50, 50]),
        (np.eye(25), np.sin(np.arange(25)), 10 + np.arange(25)),
        (CELLS, RATES, SIZES / 891),
        (np.eye(2)[:, 1:], SEX_RATES, [313.62, 577.41]),
        (np.eye(25), np.sin(np.arange(25)), (10 + np.arange(25)) / 550),
    ],
)
def test_cell_means_with_their_sizes_are_kept(x, y, sizes):
    np.testing.assert_allclose(fitted(x, y, sizes, **GIVEN).predict(x), y, atol=0.01)


def test_counts_of_ratings_do_as_well_as_their_rows_in_any_unit():
    x, y, x_new, y_new = tables.split(tables.repeated, 0)
    pairs, counts = np.unique(np.c_[x, y], axis=0, return_counts=True)
    models = [fitted(pairs[:, :-1], pairs[:, -1], unit * counts, **GIVEN) for unit in (1, 0.3, 70)]
    first, *others = (model.predict(x_new) for model in models)
    assert rmse(first, y_new) < 1.01 * rmse(fitted(x, y, **GIVEN).predict(x_new), y_new)
    np.testing.assert_allclose(others, [first, first], atol=1e-4)


def test_noisy_means_of_many_cells_are_still_smoothed():
    rng = np.random.default_rng(0)
    x, sizes = np.indices((8, 8)).reshape(2, -1).T, rng.integers(1, 10, 64)
    truth = np.sin(x[:, 0] / 2) + x[:, 1] / 4
    means = truth + rng.normal(size=64) / np.sqrt(sizes)
    assert rmse(fitted(x, means, sizes).predict(x), truth) < 0.6 * rmse(means, truth)


def test_whole_weights_on_a_few_measurements_are_like_any_others():
    x, y, x_new, _ = tables.split(tables.tiny, 0, 15)
    whole, real = (fitted(x, y, unit * (1 + np.arange(15) % 3), **GIVEN) for unit in (1, 0.3))
    np.testing.assert_allclose(whole.predict(x_new), real.predict(x_new), atol=1e-6)


def test_a_counted_row_has_one_coefficient():
    options = {"num_steps": 50, "standardize": False} | GIVEN
    counts = TITANIC.ravel()
    rows = fitted(X.repeat(counts, 0), Y.repeat(counts), **options)
    sums = np.bincount(np.arange(12).repeat(counts), rows.dual_coef_)
    np.testing.assert_allclose(fitted(X, Y, counts, **options).dual_coef_, sums, atol=1e-7)


@pytest.mark.parametrize("kind", ["rounded", "equal", "continuous"])
def test_other_weights_do_not_reward_memorising(kind):
    rng = np.random.default_rng(0)
    x, weights = rng.integers(8, size=(80, 2)), rng.uniform(0.5, 2, 80).round(1)
    if kind == "equal":
        weights = np.full(80, 9)
    if kind == "continuous":
        x, weights = rng.normal(size=(80, 2)), rng.integers(1, 9, 80)
    assert fitted(x, rng.normal(size=80), weights, **GIVEN).validation_path_.rmse.min() > 0.9


AGGREGATED = {
    "counts": ([[0], [0], [1], [1]], [0, 1, 0, 1], BY_SEX.ravel()),
    "shares": (X, Y, TITANIC.ravel() / 891),
    "a count of 0": ([[0], [0], [1], [1]], [0, 1, 0, 1], [0, 233, 468, 109]),
    "means": (CELLS, RATES, SIZES),
    "means with shares": (np.eye(3), [10, 30, 20], [0.2, 0.3, 0.5]),
}


@pytest.mark.parametrize("name", AGGREGATED)
@pytest.mark.parametrize(
    "cv", [KFold(3), ShuffleSplit(random_state=0), LeaveOneOut(), [([0, 2], [1])]], ids=type
)
def test_a_splitter_cannot_divide_counted_rows(name, cv):
    with pytest.raises(ValueError, match=r"Leave out `cv`, or pass a number.*`groups`"):
        fitted(*AGGREGATED[name], cv=cv)


def test_a_number_of_folds_divides_counted_rows():
    model = fitted(*AGGREGATED["counts"], cv=3, **GIVEN)
    np.testing.assert_allclose(model.predict([[0], [1]]), SEX_RATES, atol=0.04)


def assert_held_out_whole(x, y, weights, cv, groups=None):
    """The held-out error after ten steps is the literal loop's, on the splitter's own rows."""
    model = fitted(x, y, weights, groups, cv=cv, standardize=False, **GIVEN)
    errors, kernel = [], peer.Matern()
    splits = list((cv or LeaveOneOut()).split(x, y, groups))
    for rest, held in splits:
        own = weights[rest]
        w = literal_loop(own[:, None] * kernel(x[rest]), own * y[rest], 10, model.step_size_)
        errors.extend(np.square(kernel(x[held], x[rest]) @ w - y[held]))
    mean = np.average(errors, weights=np.concatenate([weights[held] for _, held in splits]))
    path = model.validation_path_
    assert path.rmse[path.num_steps == 10] == pytest.approx(np.sqrt(mean))


def test_groups_hold_counted_cells_out_whole():
    assert_held_out_whole(X, Y, TITANIC.ravel(), GroupKFold(3), np.arange(12) // 2)


@pytest.mark.parametrize("cv", [None, KFold(3)], ids=type)
@pytest.mark.parametrize("kind", ["curve", "replicates", "wide", "equal"])
def test_a_few_rows_with_other_weights_are_held_out_whole(kind, cv):
    rng = np.random.default_rng(0)
    x = {
        "curve": np.arange(12.0)[:, None],
        "replicates": X,
        "wide": rng.integers(2, size=(12, 20)),
        "equal": np.eye(12),
    }[kind]
    weights = np.full(12, 1 / 12) if kind == "equal" else rng.uniform(0.5, 9, 12)
    assert_held_out_whole(x, rng.normal(size=12), weights, cv)


def test_a_splitter_is_followed_on_other_rows_with_whole_weights():
    rng, years = np.random.default_rng(0), np.arange(12)
    assert_held_out_whole(years[:, None], rng.normal(size=12), 1 + years, TimeSeriesSplit(3))
    x, y = rng.integers(2, size=(2, 60))
    assert_held_out_whole(x[:, None], y, 1 + 2 * y, KFold(3))
