"""Regressors written by released versions, which are never regenerated, and today's pickles."""

import io
import pickle

import keras
import numpy as np
import pytest
from sklearn.base import clone

from keras_kcm.regression import SmoothedKernelRegressor
from tests.stored import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle")
V1, V2, ROUTES = (
    dict(np.load(FIXTURES / f"{name}.npz"))
    for name in ("expected-weights-v1", "expected-regressors-v2", "regressor-routes-v2")
)
TABLE = V1["table"]
WITH_DEVIATIONS = [
    *(("regressors-v2", name, TABLE, V2[name]) for name in ("local", "deferred")),
    *(("regressor-routes-v2", name, ROUTES["x"], ROUTES[name]) for name in ROUTES if name != "x"),
]


def stored(name):
    return pickle.loads((FIXTURES / f"{name}.pkl").read_bytes())


class PublicNamesOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("keras_kcm.regression."), (module, name)
        return super().find_class(module, name)


def stored_again(regressor):
    return PublicNamesOnly(io.BytesIO(pickle.dumps(regressor))).load()


def test_the_first_format():
    regressors = stored("regressors-v1")
    assert set(regressors) == {"gaussian", "polynomial", "uniform", "tfp"}
    for name, regressor in regressors.items():
        for each in (regressor, stored_again(regressor)):
            np.testing.assert_allclose(each.predict(TABLE), V1[f"regressor_{name}"], 1e-6)


def test_the_first_format_converts_and_clones_but_has_no_deviations():
    regressor = stored("regressors-v1")["gaussian"]
    np.testing.assert_allclose(regressor.to_keras()(TABLE), V1["regressor_gaussian"], 1e-6)
    assert clone(regressor).cv is None
    with pytest.raises(ValueError, match="Fit it again"):
        regressor.predict(TABLE, return_std=True)


@pytest.mark.parametrize(
    ("file", "name", "x", "expected"), WITH_DEVIATIONS, ids=[case[1] for case in WITH_DEVIATIONS]
)
def test_every_route_of_the_second_format(file, name, x, expected):
    regressor = stored(file)[name]
    for each in (stored_again(regressor), regressor):
        np.testing.assert_allclose(each.predict(x, True), expected, 1e-5)


def test_the_second_format_keeps_its_attributes_and_converts():
    regressor = stored("regressor-routes-v2")["eigen"]
    assert list(regressor.outliers_) == [0] and clone(regressor).keep_outliers is False
    assert regressor.num_steps_ in regressor.validation_path_.num_steps
    model = regressor.to_keras(return_std=True)
    np.testing.assert_allclose(model(ROUTES["x"]), ROUTES["eigen"], 1e-6)


@pytest.mark.parametrize(
    ("file", "x", "expected"),
    [("regressor-v2", TABLE, V2["local"]), ("regressor-routes-v2", ROUTES["x"], ROUTES["lanczos"])],
    ids=["local", "lanczos"],
)
def test_keras_models(file, x, expected):
    model = keras.saving.load_model(FIXTURES / f"{file}.keras")
    np.testing.assert_allclose(model.predict(x, verbose=0), expected, 1e-6)


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("keras_kcm.regression._fitted.stored.VERSION", 4)
        data = pickle.dumps(SmoothedKernelRegressor())
    with pytest.raises(ValueError, match=r"format 4.*Upgrade"):
        pickle.loads(data)
