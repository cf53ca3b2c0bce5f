"""The scikit-learn contract, and data as it really comes."""

import itertools

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import keras_kcm
from keras_kcm.regression import RBF, Matern, MetricBlend, SmoothedKernelRegressor
from tests.helpers import ROOT
from tests.regression.reference import rmse, wave

X, Y = wave(50)
X, X_NEW = np.round(20 * X), np.round(20 * wave(20, seed=1)[0])


def predictions(x=X, y=Y, x_new=X_NEW, **options):
    return SmoothedKernelRegressor(**options).fit(x, y).predict(x_new)


@pytest.fixture(scope="module")
def clean():
    return predictions()


def frame(x):
    pd = pytest.importorskip("pandas")
    return pd.DataFrame(x, columns=["a", "b"], index=-np.arange(len(x))).convert_dtypes()


@parametrize_with_checks([SmoothedKernelRegressor()])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(MinMaxScaler(), SmoothedKernelRegressor(noise=0.05))
    grid = {"smoothedkernelregressor__kernel": [RBF(0.001), Matern(1.0)]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(X, Y)
    assert search.best_estimator_[-1].kernel_ == Matern(1.0) and search.best_score_ > 0.5


def test_grid_search_over_a_kernels_arguments():
    model = SmoothedKernelRegressor(Matern(0.5, 2.5), None)
    search = GridSearchCV(model, {"kernel__length_scale": [0.001, 1]}, cv=2).fit(X, Y)
    assert search.best_estimator_.kernel_ == Matern(1, 2.5) and model.kernel == Matern(0.5, 2.5)


def test_setting_a_kernels_arguments_leaves_what_holds_it_alone():
    inner = RBF(1.0)
    blend = MetricBlend(inner, np.eye(2))
    model = SmoothedKernelRegressor(blend, None, 100).fit(X, Y)
    before, _ = model.predict(X_NEW), blend(X)
    model.set_params(kernel__kernel__length_scale=20.0)
    np.testing.assert_allclose(blend(X), rbf_kernel(X, gamma=1 / 800), atol=1e-12)
    np.testing.assert_array_equal(model.predict(X_NEW), before)
    assert inner == model.kernel_.kernel == RBF(1.0)
    for bad, message in (({"length_scale": -1}, "above 0"), ({"nu": 1}, "no .*nu")):
        with pytest.raises(ValueError, match=message):
            inner.set_params(**bad)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.int16),
        lambda x: x.astype(np.float32),
        np.asfortranarray,
        frame,
        lambda x: np.insert(x, 1, 0.1, axis=1),
        lambda x: x * [1e-200, 1e200],
        lambda x: x + 1.7e9,
    ],
    ids=["int16", "float32", "fortran", "frame", "constant", "units", "timestamps"],
)
def test_the_form_of_the_features_does_not_matter(convert, clean):
    np.testing.assert_allclose(predictions(convert(X), Y, convert(X_NEW)), clean, atol=1e-5)


def test_a_column_that_was_constant_is_ignored_later(clean):
    model = SmoothedKernelRegressor().fit(np.insert(X, 0, 3, axis=1), Y)
    np.testing.assert_allclose(model.predict(np.insert(X_NEW, 0, 50, axis=1)), clean, atol=1e-5)


def test_targets_keep_their_shape_and_units(clean):
    pd = pytest.importorskip("pandas")
    assert clean.shape == (20,)
    np.testing.assert_allclose(predictions(y=Y[:, None]), clean[:, None])
    both = predictions(y=pd.DataFrame({"a": Y, "b": 1000 * Y + 5}))
    np.testing.assert_allclose(both, np.stack([clean, 1000 * clean + 5], 1), rtol=1e-4)


def test_the_order_of_the_rows_does_not_matter(clean):
    np.testing.assert_allclose(predictions(X[::-1], Y[::-1]), clean, atol=1e-9)


def test_copies_of_rows_do_not_cause_overfitting():
    x, y = wave(80, label_noise=0.5)
    x_new, truth = wave(300, label_noise=0, seed=1)
    once, twice = (predictions(np.tile(x, (k, 1)), np.tile(y, k), x_new) for k in (1, 2))
    assert rmse(twice, truth) == pytest.approx(rmse(once, truth), rel=0.05)


def test_degenerate_data_gives_the_mean():
    np.testing.assert_allclose(predictions(y=np.full(50, 0.1)), 0.1)
    np.testing.assert_allclose(predictions(x=np.ones_like(X)), Y.mean(), atol=1e-6)
    np.testing.assert_allclose(predictions(np.ones((3, 2)), [2, 2, 2]), 2)


def test_a_fit_does_not_depend_on_later_changes_to_its_data():
    x = X.copy()
    model = SmoothedKernelRegressor(RBF(20.0), None, 100, standardize=False).fit(x, Y)
    before = model.predict(X_NEW)
    x[:] = 0
    np.testing.assert_array_equal(model.predict(X_NEW), before)


def test_a_failed_refit_leaves_no_model():
    model = SmoothedKernelRegressor(RBF(), None, 10).fit(X, Y)
    with pytest.raises(ValueError, match="stability"):
        model.set_params(step_size=9.0).fit(2 * X, Y)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_progress_follows_verbose(capsys, monkeypatch):
    monkeypatch.setattr("keras_kcm._core.progress._SECONDS_BEFORE_PROGRESS", 0)
    predictions(kernel=RBF(), noise=None, verbose=False)
    assert "pass" not in capsys.readouterr().err
    predictions(kernel=RBF(), noise=None, verbose=True)
    assert " passes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": X * np.nan}, "NaN.*Pipeline"),
        ({"x": np.full((50, 2), "red")}, "red.*Pipeline"),
        ({"cv": 1}, "cv"),
        ({"cv": []}, "no split"),
        ({"keep_outliers": "no"}, "True or False"),
        ({"y": np.full(50, np.inf)}, "infinity"),
        ({"x_new": X[:, :1], "kernel": RBF()}, "expecting 2 features"),
        ({"x": X[:1], "y": Y[:1]}, "1 sample"),
        ({"kernel": "rbf"}, "must be a kernel"),
        ({"kernel": RBF([1, 2, 3])}, "2 features"),
        ({"noise": -1.0}, "scale"),
        ({"num_steps": -1}, "num_steps"),
        ({"num_steps": 1e16}, "num_steps"),
        ({"step_size": 0}, "step_size"),
        ({"weight_decay": 2}, "ridge penalty"),
        ({"solver": "cg"}, "one of"),
        ({"standardize": "no"}, "True or False"),
        ({"memory_budget": "4GB"}, "memory_budget"),
    ],
)
def test_bad_input_is_explained(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        predictions(**options)


def test_dates_and_time_spans_are_refused_in_every_form():
    pd = pytest.importorskip("pandas")
    spans = np.arange(50).astype("timedelta64[D]")
    dates = pd.Series(np.datetime64("2020-01-01", "s") + spans)
    columns = [dates, dates.dt.tz_localize("UTC"), dates.astype("category"), dates.dt.date, spans]
    forms = [pd.DataFrame({"when": column}) for column in (*columns, dates.shift())]
    forms += [dates.to_numpy()[:, None], [[span, 1.0] for span in spans], forms[0].assign(a=1.0)]
    model = SmoothedKernelRegressor(RBF(), None, 10).fit(X[:, :1], Y)
    calls = model.predict, lambda x: predictions(x=x)
    for form, call in itertools.product(forms, calls):
        with pytest.raises(ValueError, match="dates or time spans"):
            call(form)
    with pytest.raises(ValueError, match="dates or time spans"):
        model.to_keras().predict(spans[:, None])
    with pytest.raises(ValueError, match="`y` holds dates"):
        predictions(y=spans)


def test_the_documented_pipeline_takes_categories_missing_cells_and_dates():
    pd, _ = pytest.importorskip("pandas"), pytest.importorskip("skrub")
    manual = (ROOT / "docs/regression.md").read_text("utf-8")
    code = manual.split("## Categories")[1].split("```python")[1].split("```")[0]
    scope = {"kcm": keras_kcm}
    exec(code, scope)
    rng = np.random.default_rng(0)
    size, kind, days = rng.normal(size=300), rng.integers(3, size=300), rng.integers(900, size=300)
    table = pd.DataFrame({"size": size, "kind": np.array(["a", "b", None])[kind]})
    table["day"] = np.datetime64("2020-01-01", "s") + days.astype("timedelta64[D]")
    y = np.where(size > 1, 5, np.sin(size)) + kind + days / 300
    table.loc[size > 1, "size"] = np.nan  # That a cell is missing tells something.
    pipeline = scope["pipeline"].fit(table[:200], y[:200])
    assert pipeline.score(table[200:], y[200:]) > 0.99
    in_nanoseconds = table.astype({"day": "datetime64[ns]"})
    np.testing.assert_allclose(pipeline.predict(in_nanoseconds), pipeline.predict(table))
    assert np.isfinite(pipeline.predict(table.assign(kind="new"), return_std=True)).all()
