"""`sample_weight`, `groups` and `cv`."""

import numpy as np
import pytest
import sklearn
from scipy.signal import lfilter
from sklearn.datasets import load_diabetes
from sklearn.gaussian_process import kernels as peer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut, TimeSeriesSplit, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

from keras_kcm.regression import RBF, Matern, SmoothedKernelRegressor
from keras_kcm.regression._tables.folds import few_folds, given_folds, random_folds
from keras_kcm.regression._tables.rows import Rows
from tests.regression.reference import fitted, literal_loop, rmse, slope, slope_error, wave

X, Y = wave(60)
COUNTS = np.random.default_rng(0).integers(0, 4, 60)
LITERAL = {"noise": None, "standardize": False}


@pytest.mark.parametrize("solver", ["eigen", "lanczos", "low_rank"])
def test_weights_give_the_iterate_of_repeated_rows(solver):
    x, y = X.repeat(COUNTS, 0), Y.repeat(COUNTS)
    w = literal_loop(peer.Matern()(x), y, 300, 1 / (2 * len(x)), 1e-3)
    options = {"kernel": Matern(), "num_steps": 300, "weight_decay": 1e-3, "solver": solver}
    weighted, repeated = (
        fitted(X, Y, COUNTS, **options, **LITERAL),
        fitted(x, y, **options, **LITERAL),
    )
    for model in (weighted, repeated):
        np.testing.assert_allclose(model.predict(X), peer.Matern()(X, x) @ w, atol=1e-6)
    if solver != "low_rank":
        np.testing.assert_allclose(repeated.dual_coef_, w, atol=1e-7)
        np.testing.assert_array_equal(weighted.centers_, X[COUNTS > 0])


def test_weights_in_the_limit_are_those_of_kernel_ridge():
    weights = np.random.default_rng(0).lognormal(size=60)
    options = {"kernel": RBF(), "num_steps": 1e12, "step_size": 1e-3, "weight_decay": 3e-4}
    ridge = KernelRidge(alpha=0.3, kernel="rbf", gamma=0.5).fit(X, Y, weights)
    model = fitted(X, Y, weights, **options, **LITERAL)
    np.testing.assert_allclose(model.predict(X), ridge.predict(X), atol=1e-8)


def test_every_automatic_choice_follows_the_weights():
    x, y = slope(300)
    junk = np.arange(300) % 2 == 0
    y[junk] = 3 * np.sin(3 * x[junk, 2])
    assert slope_error(fitted(x, y, np.where(junk, 1e-7, 1))) < 0.08


def test_the_unit_of_the_weights_does_not_matter():
    once, scaled = (fitted(X, Y, (k * COUNTS)[:, None]).predict(X, True) for k in (1, 1e-9))
    np.testing.assert_allclose(scaled, once, atol=1e-5)


def test_groups_keep_visits_of_one_patient_from_being_memorised():
    x, y = load_diabetes(return_X_y=True)
    patient = np.repeat(np.arange(100), 4)
    visits = x[patient] + 0.2 * x.std(0) * np.random.default_rng(0).normal(size=(400, 10))
    grouped = fitted(visits, y[patient], groups=[f"p{each}" for each in patient])
    assert rmse(grouped.predict(x[100:]), y[100:]) < 60  # Without the groups it is 67.
    assert grouped.validation_path_.rmse.min() * y[:100].std() > 45


@pytest.mark.parametrize("target_jitter", [0, 0.03])
def test_jittered_copies_in_groups_do_as_well_as_one_copy(target_jitter):
    """On a grid, where the copies are too near other rows to be found without their groups."""
    rng = np.random.default_rng(0)
    x = rng.integers(12, size=(1150, 2)) / 3.5
    y = np.sin(2 * x[:, 0]) + x[:, 1] + 0.3 * rng.normal(size=1150)
    row = np.repeat(np.arange(150), 3)
    jitter = rng.normal(size=(450, 3)) * [0.03, 0.03, target_jitter]
    grouped = fitted(x[row] + jitter[:, :2], y[row] + jitter[:, 2], groups=row)
    errors = [rmse(m.predict(x[150:]), y[150:]) for m in (grouped, fitted(x[:150], y[:150]))]
    assert errors[0] < 1.03 * errors[1]


def test_a_time_series_split_does_as_well_as_ridge_on_the_future():
    ratios = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = lfilter([0.14], [1, -0.99], rng.normal(size=(500, 4)), axis=0)
        y = x @ [1, 0.5, 0, 0] + lfilter([0.1], [1, -0.95], rng.normal(size=500))
        models = fitted(x[:300], y[:300], cv=TimeSeriesSplit()), RidgeCV().fit(x[:300], y[:300])
        ratios.append(np.divide(*(rmse(model.predict(x[300:]), y[300:]) for model in models)))
    assert np.mean(ratios) < 1.1


def test_leave_one_out_matches_refitting():
    x, y = X[:20], Y[:20]
    path = fitted(x, y, kernel=Matern(), cv=LeaveOneOut(), **LITERAL).validation_path_
    misses = [
        peer.Matern()(x[held], x[rest]) @ literal_loop(peer.Matern()(x[rest]), y[rest], 10, 1 / 40)
        for rest, held in LeaveOneOut().split(x)
    ]
    assert path.rmse[path.num_steps == 10] == pytest.approx(rmse(np.ravel(misses), y))


def test_metadata_are_routed():
    groups = np.arange(60) // 4
    with sklearn.config_context(enable_metadata_routing=True):
        model = SmoothedKernelRegressor(Matern(), None, cv=GroupKFold(3))
        model.set_fit_request(sample_weight=True, groups=True).set_score_request(
            sample_weight=False
        )
        (train, _), _ = splits = list(GroupKFold(2).split(X, Y, groups))
        parameters = {"sample_weight": COUNTS, "groups": groups}
        pipeline = make_pipeline(MinMaxScaler(), model)
        results = cross_validate(
            pipeline, X, Y, cv=splits, params=parameters, return_estimator=True
        )
    options = {"kernel": Matern(), "noise": None, "cv": GroupKFold(3)}
    direct = fitted(X[train], Y[train], COUNTS[train], groups[train], **options)
    np.testing.assert_allclose(results["estimator"][0].predict(X), direct.predict(X), atol=1e-7)


def rows_of(copies, groups):
    zeros = np.zeros((len(copies), 1))
    return Rows(zeros, zeros, np.ones(len(copies)), copies, groups)


@pytest.mark.parametrize("num_sets", [2, 7, 500, 50_000])
@pytest.mark.parametrize("count", [None, 3])
def test_random_folds_keep_copies_and_groups_together(num_sets, count):
    index = np.arange(4 * num_sets)
    rows = rows_of(index // 2, 2 * (index // 4) + (index % 4 > 0) + (index % 4 > 2) * len(index))
    folds = random_folds(rows, count, np.random.default_rng(0))
    held = np.concatenate([fold.held for fold in folds])
    assert len(np.unique(held)) == len(held) and len(folds) <= (count or max(5, min(num_sets, 7)))
    for fold in folds:
        assert 0 < len(fold.held) <= 2000 and fold.train.any()
        assert not np.isin(fold.held // 4, np.flatnonzero(fold.train) // 4).any()


@pytest.mark.parametrize("splitter", [LeaveOneOut(), TimeSeriesSplit(12)])
def test_pooled_folds_do_not_train_on_what_they_score(splitter):
    index = np.arange(60)
    folds = given_folds(splitter.split(index), rows_of(index, index), index, np.ones(60), 1e9)
    pooled = few_folds(folds)
    assert len(pooled) == 5 and sum(len(fold.held) for fold in pooled) >= 30
    assert all(fold.train.any() and not fold.train[fold.held].any() for fold in pooled)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": -COUNTS}, "negative"),
        ({"sample_weight": COUNTS * np.nan}, "NaN"),
        ({"sample_weight": COUNTS[:9]}, "each of the 60 rows"),
        ({"groups": COUNTS[:9]}, "each of the 60 rows"),
        ({"groups": COUNTS * np.nan}, "NaN"),
        ({"groups": ["a", "b", None] * 20}, "missing"),
        ({"groups": ["a"] * 60}, "one group"),
        ({"groups": COUNTS, "cv": KFold()}, "both sides"),
        ({"cv": GroupKFold()}, "groups"),
        ({"cv": [(np.arange(50), np.arange(50, 61))]}, "does not index the 60 rows"),
    ],
)
@pytest.mark.filterwarnings("ignore:The groups parameter")
def test_bad_input_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        fitted(X, Y, **options)
