"""Models and weights written by released versions. They are never regenerated."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers

import keras_kcm as kcm
from tests.helpers import ROOT, reads_stored_keras_files

FIXTURES = ROOT / "tests/fixtures"
EXPECTED = {
    **np.load(FIXTURES / "expected-v1.npz"),
    **np.load(FIXTURES / "expected-weights-v1.npz"),
}
TABLE = EXPECTED["table"]


@reads_stored_keras_files
def test_keras_file():
    model = keras.saving.load_model(FIXTURES / "kcm-v1.keras")
    np.testing.assert_allclose(model(EXPECTED["x"]), EXPECTED["kcm"], atol=1e-5)
    assert (model.optimizer.iterations, model.mixup.alpha, model.mixup.mix) == (3, 0.4, "losses")
    np.testing.assert_allclose(model.noise.distribution.scale, [0.1, 0.2, 0.3, 0.4], rtol=1e-6)


@pytest.mark.parametrize(("name", "tolerance"), [("nested", 1e-6), ("bfloat16", 2**-8)])
@reads_stored_keras_files
def test_other_keras_files(name, tolerance):
    model = keras.saving.load_model(FIXTURES / f"{name}-v1.keras")
    np.testing.assert_allclose(np.float32(model(TABLE)), EXPECTED[name], atol=tolerance)


def test_reusable_export():
    layer = kcm.layers.Reusable(FIXTURES / "reusable-v1")
    np.testing.assert_allclose(layer(EXPECTED["x"]), EXPECTED["kcm"], atol=1e-5)


def test_weights_of_a_network():
    network = kcm.applications.cat_dog((12, 12, 3), 2, mean=0.5, std=0.25)
    network.load_weights(FIXTURES / "cat-dog-v1.weights.h5")
    np.testing.assert_allclose(network(EXPECTED["images"]), EXPECTED["cat_dog"], atol=1e-4)


def test_weights_of_a_wrapped_model():
    middle = [layers.Dense(4, "tanh"), layers.BatchNormalization(), layers.Dropout(0.2)]
    base = keras.Sequential([keras.Input((3,)), *middle, layers.Dense(2, "softmax")])
    model = kcm.KCM(base, 0.5, 3, mixup=0.4)
    model.load_weights(FIXTURES / "kcm-v1.weights.h5")
    np.testing.assert_allclose(model(TABLE), EXPECTED["kcm_weights"], atol=1e-6)


@pytest.mark.filterwarnings("ignore:Trying to unpickle")
def test_pickled_regressors():
    regressors = pickle.loads((FIXTURES / "regressors-v1.pkl").read_bytes())
    assert set(regressors) == {"gaussian", "polynomial", "uniform", "tfp"}
    for name, regressor in regressors.items():
        np.testing.assert_allclose(regressor.predict(TABLE), EXPECTED[f"regressor_{name}"], 1e-6)
