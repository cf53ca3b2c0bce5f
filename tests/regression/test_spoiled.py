"""Wild cells, wild targets and near-copies, and that clean data pay nothing for the defence."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import StandardScaler

from keras_kcm.regression import RBF, SmoothedKernelRegressor
from keras_kcm.regression._tables.copies import near_copies
from keras_kcm.regression._tables.scaling import wild_cells
from tests.regression.reference import fitted, rmse, slope, slope_error

X, Y = slope(300)
screened = functools.partial(fitted, keep_outliers=False)
seeded = settings(max_examples=4, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def clean():
    return slope_error(fitted(X, Y))


@pytest.mark.parametrize(("column", "value"), [(0, 999999), (1, 999999), (1, -1e300)])
def test_one_wild_cell_changes_little(column, value, clean):
    x = X.copy()
    x[5, column] = value
    assert slope_error(fitted(x, Y)) < 1.15 * clean


def test_rows_with_a_code_for_missing_are_predicted_from_their_other_features():
    x, y = slope(700)
    x[::5, 0] = -999999
    model = fitted(x[:400], y[:400])
    assert slope_error(model) < 0.05
    assert rmse(model.predict(x[400::5]), x[400::5, 1]) < 0.5  # Ignoring them would leave 1.


def test_one_wild_target_costs_what_it_moves_the_mean_unless_dropped(capsys):
    x, y = load_diabetes(return_X_y=True)
    spoiled, move = y[:300] + 100 * y.std() * (np.arange(300) == 7), 100 * y.std() / 300
    means = f"from {np.delete(spoiled, 7).mean():.4g} to {spoiled.mean():.4g}"
    with pytest.warns(UserWarning, match=f"1 row.*{means}.*keep_outliers=False"):
        model = fitted(x[:300], spoiled)
    dropped = SmoothedKernelRegressor(keep_outliers=False).fit(x[:300], spoiled)
    allowed = 1.05 * rmse(fitted(x[:300], y[:300]).predict(x[300:]), y[300:])
    assert rmse(model.predict(x[300:]) - move, y[300:]) < allowed
    assert rmse(dropped.predict(x[300:]), y[300:]) < allowed
    assert list(model.outliers_) == list(dropped.outliers_) == [7]
    assert "Left out 1 row" in capsys.readouterr().out


def test_outliers_are_fitted_on_request_and_in_the_papers_iterate():
    y = np.append(1e3, Y[1:])
    given = {"kernel": RBF(0.1), "noise": None, "num_steps": 10**9}
    assert list(screened(X, y, **given).outliers_) == [0]
    for option in ({"keep_outliers": True}, {"standardize": False}):
        assert fitted(X, y, **given, **option).predict(X[:1]) == pytest.approx(1e3, rel=1e-3)


def test_many_wild_targets_do_not_vouch_for_each_other():
    x, y = slope(6000)
    y[:200] = 999999
    model = screened(x, y, kernel=RBF(), noise=None, num_steps=1, solver="low_rank", num_centers=9)
    np.testing.assert_array_equal(model.outliers_, np.arange(200))


@seeded
@given(st.integers(0, 999), st.sampled_from(["x", "y", "both"]), st.floats(2, 12))
def test_spoiling_one_row_in_a_hundred_changes_little(clean, seed, part, digits):
    rng = np.random.default_rng(seed)
    x, y, rows = X.copy(), Y.copy(), rng.choice(300, 3, replace=False)
    if part != "y":
        x[rows, rng.integers(3, size=3)] = 10**digits * rng.choice([-1, 1], 3)
    if part != "x":
        y[rows] = 10**digits * rng.choice([-1, 1], 3)
    assert slope_error(screened(x, y)) < 1.3 * clean


@seeded
@given(st.integers(0, 999), st.sampled_from([0, 1e-7, 1e-3]))
def test_repeating_rows_changes_little(clean, seed, jitter):
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(300), rng.integers(1, 3, 300))
    x = X[rows] + jitter * rng.normal(size=(len(rows), 3))
    assert slope_error(fitted(x, Y[rows])) < 1.4 * clean


@pytest.mark.parametrize("kind", ["rounded", "jittered", "rounded target", "numbered"])
def test_near_copies_do_not_cause_memorising(kind):
    x, y = slope(100, label_noise=1)
    table = np.tile(np.c_[x, y], (3, 1))
    if kind == "rounded":
        table[200:] = table[200:].astype(np.float32)
    elif kind == "jittered":
        table += 1e-3 * np.random.default_rng(0).normal(size=table.shape)
    elif kind == "rounded target":
        table[200:, 3] = table[200:, 3].round(1)
    else:
        table[:, 2] = np.random.default_rng(0).permutation(300) / 100 - 1.5
    model = fitted(table[:, :3], table[:, 3])
    assert slope_error(model) < 1.2 * slope_error(fitted(x, y))
    assert model.validation_path_.rmse.min() * y.std() > 0.8  # No better than the label noise.


def test_near_copies_are_found_among_many_rows():
    rng = np.random.default_rng(0)
    table = np.tile(rng.normal(size=(2000, 6)), (2, 1)) + 1e-3 * rng.normal(size=(4000, 6))
    numbers = near_copies(table[:, :5], table[:, 5:])
    assert np.mean(numbers[:2000] == numbers[2000:]) > 0.99 and numbers.max() >= 1990


def test_replicates_with_their_own_noise_are_not_copies():
    rng = np.random.default_rng(0)
    levels, x = rng.normal(size=25), np.tile(np.eye(25), (6, 1))
    model = fitted(x, x @ levels + 0.1 * rng.normal(size=150))
    assert rmse(model.predict(np.eye(25)), levels) < 0.1


def long_tailed(rng):
    x = rng.normal(size=(600, 4))
    return {
        "skewed": (x, np.exp(1.5 * x[:, 0] + x[:, 1] / 2)),
        "skewed noise": (x, np.exp(x[:, 0] + rng.normal(size=600))),
        "skewed features": (np.exp(x), np.exp(x[:, :2]).sum(1) + 0.1 * rng.normal(size=600)),
        "mostly zero": (x, (rng.random(600) < 0.03) * rng.gamma(2, size=600)),
        "a rare class": (np.c_[x, np.arange(600) < 6], x[:, 0] + 1000.0 * (np.arange(600) < 6)),
        "on the line": (np.r_[x[1:], [[400, 0, 0, 0]]], np.r_[x[1:, 0], 400]),
        "a peak": (x[:, :2], 5 * np.exp(-np.sum(x[:, :2] ** 2, 1) / 0.02) + 0.05 * x[:, 3]),
        "friedman": make_friedman1(600, noise=1, random_state=0),
    }


LONG_TAILED = long_tailed(np.random.default_rng(0))


@pytest.mark.parametrize("kind", LONG_TAILED)
def test_clean_targets_are_all_kept(kind):
    x, y = LONG_TAILED[kind]
    assert not len(fitted(x, y, kernel=RBF(), noise=None, num_steps=1).outliers_)


def test_given_length_scales_are_in_standard_deviations():
    rng = np.random.default_rng(0)
    x = np.c_[rng.lognormal(0, 1.5, 200), np.arange(200) < 2, rng.standard_t(2, 200)]
    y, z = np.log(x[:, 0]), StandardScaler().fit_transform(x)
    model = fitted(
        x, y, kernel=RBF(), noise=None, num_steps=1e12, step_size=1e-3, weight_decay=1e-4
    )
    ridge = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5).fit(z, y - y.mean())
    np.testing.assert_allclose(
        model.predict(x), ridge.predict(z) - ridge.predict(z).mean() + y.mean(), atol=1e-7
    )


@pytest.mark.parametrize(
    ("column", "count"),
    [
        ([0] * 99 + [1], 0),
        ([0] * 95 + [1] * 4 + [999], 1),
        ([0] * 90 + [1] + [100] * 9, 0),
        ([*range(60), *range(2000, 2040)], 0),
        ([*range(80), *[-99999] * 20], 20),
        ([5] * 9, 0),
        ([*range(75), *range(10**5, 35 * 10**4, 10**4)], 0),
        ([*np.linspace(-3, 3, 200), 20, 150, 1e3, 8e3, 6e4], 3),
    ],
)
def test_which_cells_are_wild(column, count):
    assert wild_cells(np.array(column, float)).sum() == count


@pytest.mark.parametrize("count", [15, 75])
def test_a_far_cluster_that_the_target_follows_is_fitted(count):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 20, (600, 2))
    x[: 2 * count, 0] = rng.uniform(1e6, 5e6, 2 * count)
    y = x[:, 0] / 1e6 + x[:, 1] / 20
    model = fitted(x[::2], y[::2] + 0.02 * rng.normal(size=300))
    assert rmse(model.predict(x[1::2]), y[1::2]) < 0.02


def test_a_far_level_with_its_own_response_counts_in_the_choices():
    rng = np.random.default_rng(0)
    x = np.c_[rng.choice([0, 1, 2, 5, 1000], 600), rng.uniform(-2, 2, 600)]
    y = np.where(x[:, 0] > 5, 2 * np.sin(3 * x[:, 1]), x[:, 1])
    model = fitted(x[:300], y[:300] + 0.1 * rng.normal(size=300))
    assert rmse(model.predict(x[300:]), y[300:]) < 0.12


@pytest.mark.parametrize(("count", "whole_row"), [(3, True), (40, False)])
def test_a_code_for_a_missing_target_is_left_out(count, whole_row):
    x, y = X.copy(), Y.copy()
    y[:count], x[: count * whole_row, 0] = -999, -999
    model = screened(x, y, kernel=RBF(), noise=None, num_steps=1)
    np.testing.assert_array_equal(model.outliers_, np.arange(count))
