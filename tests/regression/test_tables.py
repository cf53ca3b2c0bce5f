"""Ordinary tables: categories, counts, many zeros, long tails, repeats and few rows."""

import numpy as np
import pytest

from keras_kcm.regression import RBF, Matern
from tests.regression import tables
from tests.regression.reference import fitted, rmse, slope

pytestmark = pytest.mark.filterwarnings("ignore:Found .* whose target")


@pytest.mark.parametrize("kind", tables.KINDS, ids=lambda kind: kind.__name__)
def test_the_default_keeps_the_mean_and_up_with_ridge_and_group_means(kind):
    errors, coverages = [], []
    for seed in range(10 if kind is tables.tiny else 3):
        x, y, x_new, y_new = tables.split(kind, seed)
        model = fitted(x, y, random_state=seed)
        assert model.predict(x).mean() == pytest.approx(y.mean())
        mean, std = model.predict(x_new, return_std=True)
        errors.append([rmse(each, y_new) for each in (mean, *tables.baselines(x, y, x_new))])
        coverages.append(np.mean(np.abs(mean - y_new) < 1.645 * std))
    ours, *others = np.mean(errors, 0)
    assert ours < 1.05 * min(others)
    assert np.mean(coverages) > 0.9 - 3 * np.sqrt(0.9 * 0.1 / (len(x) * len(coverages)))


@pytest.mark.parametrize("kind", [tables.categorical, tables.heavy_tailed])
def test_neither_a_seed_nor_true_groups_make_a_fit_much_worse(kind):
    x, y, x_new, y_new = tables.split(kind, 3, 120)
    row = np.repeat(np.arange(120), 2)
    models = [fitted(x, y, random_state=seed) for seed in range(3)]
    models += [fitted(x, y, groups=np.arange(120) % 10), fitted(x[row], y[row], groups=row)]
    errors = [rmse(model.predict(x_new), y_new) for model in models]
    assert max(errors) < 1.05 * min(errors)


@pytest.mark.parametrize("count", [3, 25])
def test_categories_without_noise_get_their_own_values(count):
    values = 10 * np.random.default_rng(0).permutation(count) + 10
    model = fitted(np.tile(np.eye(count), (150 // count, 1)), np.tile(values, 150 // count))
    np.testing.assert_allclose(model.predict(np.eye(count)), values, atol=0.05)


def test_survival_by_sex_is_what_the_table_says():
    counts = [81, 233, 468, 109]  # Women who died and survived on the Titanic, and men.
    x, y = np.eye(2)[np.repeat([0, 0, 1, 1], counts)], np.repeat([0, 1, 0, 1], counts)
    np.testing.assert_allclose(fitted(x, y).predict(np.eye(2)), [233 / 314, 109 / 577], atol=0.02)


def test_tolls_that_are_mostly_zero_get_a_deviation_near_the_error():
    rng = np.random.default_rng(0)
    borough = rng.choice(3, 500, p=[0.6, 0.2, 0.2])
    x, y = np.eye(3)[borough], 5.76 * (rng.random(500) < np.array([0.01, 0.3, 0.6])[borough])
    mean, std = fitted(x, y).predict(x, return_std=True)
    assert rmse(std, 0) == pytest.approx(rmse(mean, y), rel=0.35)


@pytest.mark.parametrize("num_features", [8, 30])
def test_copies_in_many_binary_features_do_not_leak(num_features):
    rng = np.random.default_rng(0)
    x, noise = rng.integers(2, size=(80, num_features)), rng.normal(size=80)
    model = fitted(np.tile(x, (3, 1)), np.tile(noise, 3), kernel=RBF(3.0), noise=None)
    assert model.validation_path_.rmse.min() > 0.9


@pytest.mark.parametrize("solver", ["lanczos", "low_rank", "local"])
def test_claims_at_a_policy_limit_count_in_the_weighted_mean(solver):
    rng = np.random.default_rng(0)
    x, y, weights = slope(500)[0], rng.lognormal(5, 0.7, 500), rng.uniform(0.5, 2, 500)
    y[:14] = 50_000
    with pytest.warns(UserWarning, match="14 row"):
        model = fitted(x, y, weights, kernel=Matern(), noise=None, solver=solver, num_centers=20)
    assert weights @ model.predict(x) == pytest.approx(weights @ y)
    mean, std = model.predict(x, return_std=True)
    assert np.mean(np.abs(mean - y) < 1.645 * std) == pytest.approx(0.9, abs=0.04)


def test_a_weight_equals_copies_for_given_settings_where_rows_repeat_by_chance():
    x, y, x_new, _ = tables.split(tables.counts, 0, 60)
    weights, given = np.arange(60) % 3, {"kernel": Matern(), "noise": None, "num_steps": 50}
    weighted = fitted(x, y, weights, **given)
    copied = fitted(x.repeat(weights, 0), y.repeat(weights), **given)
    np.testing.assert_allclose(weighted.predict(x_new), copied.predict(x_new), atol=1e-9)


def test_the_order_of_repeated_rows_does_not_matter():
    x, y, x_new, _ = tables.split(tables.counts, 0, 60)
    weights = 1 + np.arange(60) % 3
    forth, back = (fitted(x[::s], y[::s], weights[::s]).predict(x_new, True) for s in (1, -1))
    np.testing.assert_allclose(forth, back, atol=1e-6)


def test_many_trips_between_a_few_boroughs_repeat_by_chance():
    rng = np.random.default_rng(0)
    start, end = rng.choice(6, (2, 700), p=[0.6, 0.2, 0.05, 0.05, 0.05, 0.05])
    x, y = np.c_[np.eye(6)[start], np.eye(6)[end]], rng.normal(size=(6, 6))[start, end]
    assert rmse(fitted(x, y).predict(x), y) < 0.1 * y.std()


@pytest.mark.parametrize("seed", range(3))
def test_rare_tolls_by_two_boroughs_get_a_deviation_near_the_error(seed):
    rng = np.random.default_rng(seed)
    start, end = rng.choice(4, (2, 5000), p=[0.8, 0.1, 0.08, 0.02])
    chance = np.where(start == end, 0.002 + 0.05 * (start == 1), 0.1 + 0.5 * (start + end == 1))
    x, y = np.hstack([np.eye(4)[start], np.eye(4)[end]]), 5.76 * (rng.random(5000) < chance)
    mean, std = fitted(x[:700], y[:700]).predict(x, return_std=True)
    assert rmse(std, 0) == pytest.approx(rmse(mean, y), rel=0.25) and std.max() < 6
    assert np.mean(np.abs(mean - y) < 1.645 * std) > 0.88


def test_a_price_for_each_of_many_codes_is_learned():
    rng = np.random.default_rng(0)
    codes, prices = rng.integers(30, size=(400, 1)), rng.normal(size=30)
    model = fitted(codes, prices[codes[:, 0]])
    assert rmse(model.predict(np.arange(30)[:, None]), prices) < 0.05
