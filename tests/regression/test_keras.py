import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_kcm import noise
from keras_kcm.regression import (
    RBF,
    Matern,
    MetricBlend,
    NeuralTangent,
    SmoothedKernelRegressor,
    TensorMatern,
)
from tests.regression.reference import literal_loop, wave

X, Y = wave(40, 4)
X_NEW = wave(7, 4, seed=1)[0]
SETTINGS = {
    "metric": {"kernel": MetricBlend(Matern(2.0), np.triu(np.ones((4, 4))), 0.3), "noise": 0.1},
    "default": {},
    "table": {"kernel": Matern(2.0, 0.8), "noise": 0.1},
    "mixture": {"kernel": Matern([1, 2, 3, np.inf], 2.5), "noise": 0.1},
    "product": {"kernel": TensorMatern(2.0), "noise": noise.Laplace(0.1)},
    "finite": {"kernel": NeuralTangent(), "noise": noise.Uniform(0.1), "num_samples": 3},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_model_predicts_saves_and_exports(name, tmp_path):
    y = Y if name == "default" else np.stack([Y, 100 - Y], 1)
    regressor = SmoothedKernelRegressor(**SETTINGS[name]).fit(X, y)
    expected = regressor.predict(X_NEW)
    regressor.to_keras().save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(model(X_NEW), expected, rtol=0, atol=1e-9)
    model.export(tmp_path / "serving", verbose=False)
    served = tf.saved_model.load(tmp_path / "serving")
    for size in (1, 7):
        np.testing.assert_allclose(served.serve(X_NEW[:size]), expected[:size], rtol=0, atol=1e-9)


@pytest.mark.slow
def test_a_fresh_process_serves_without_the_package_and_reloads_with_it(tmp_path):
    regressor = SmoothedKernelRegressor(Matern(), 0.1).fit(X, Y)
    model = regressor.to_keras()
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "serving", verbose=False)
    np.save(tmp_path / "x.npy", X_NEW)
    script = """
import os, sys, numpy as np, tensorflow as tf
sys.path.insert(0, os.getcwd())
os.chdir(sys.argv[1])
x = np.load("x.npy")
served = tf.saved_model.load("serving")
answer = served.serve(x)
import keras, keras_kcm.regression
np.save("y.npy", [answer, keras.saving.load_model("model.keras")(x)])
"""
    subprocess.run(
        [sys.executable, "-c", script, tmp_path], check=True, cwd=Path(__file__).parents[2]
    )
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npy"), [regressor.predict(X_NEW)] * 2, atol=1e-9
    )


@pytest.mark.parametrize("noisy", [None, 0.1])
def test_an_onnx_export_runs(noisy, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    regressor = SmoothedKernelRegressor(Matern(), noisy).fit(X, Y)
    regressor.to_keras("float32").export(str(tmp_path / "model.onnx"), "onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(None, {session.get_inputs()[0].name: X_NEW.astype("float32")})
    np.testing.assert_allclose(actual, regressor.predict(X_NEW), atol=1e-5)


def test_a_stored_file_still_opens():
    """The file holds `SmoothedKernelRegressor(RBF(1.0), 0.5, 50, 0.1, standardize=False)`."""
    x, y, x_new = np.arange(4.0)[:, None], np.array([1.0, -1.0, 2.0, 0.0]), np.array([[0.5], [2.5]])

    def kernel(a, b):
        return np.exp(-np.square(a - b.T) / 3) / np.sqrt(1.5)

    model = keras.saving.load_model(Path(__file__).with_name("stored_regressor.keras"))
    expected = kernel(x_new, x) @ literal_loop(kernel(x, x), y, 50, 0.1)
    np.testing.assert_allclose(model(x_new), expected, atol=1e-12)


def test_many_centres_are_summed_in_chunks(monkeypatch):
    monkeypatch.setattr("keras_kcm.regression._fitted.layer._CHUNK", 16)
    regressor = SmoothedKernelRegressor(Matern(), None).fit(X, Y)
    actual = regressor.to_keras().predict(X_NEW, batch_size=4, verbose=0)
    np.testing.assert_allclose(actual, regressor.predict(X_NEW), atol=1e-5)


def test_a_float32_model_is_differentiable_at_its_training_rows():
    regressor = SmoothedKernelRegressor(Matern(2.0, 2.5), None).fit(X, Y)
    model, x = regressor.to_keras("float32"), tf.constant(X, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs = model(x)
    shift = np.array([1e-5, 0, 0, 0])
    slopes = (regressor.predict(X + shift) - regressor.predict(X - shift)) / 2e-5
    assert outputs.dtype == tf.float32 and not model.trainable_weights
    np.testing.assert_allclose(tape.gradient(outputs, x)[:, 0], slopes, atol=1e-4)


def test_half_precision_is_refused():
    with pytest.raises(ValueError, match="'float32', 'float64'"):
        SmoothedKernelRegressor(RBF(), None, 1).fit(X, Y).to_keras("float16")


def test_predict_and_evaluate_keep_the_digits_of_timestamps(tmp_path):
    x = 1.7e9 + 100 * X
    regressor = SmoothedKernelRegressor(Matern(), None).fit(x, Y)
    regressor.to_keras().save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(model.predict(x, 7, verbose=0), regressor.predict(x), atol=1e-9)
    model.compile(loss="mse")
    assert model.evaluate(x, regressor.predict(x), verbose=0) < 1e-10
    with pytest.raises(ValueError, match="subtract an offset"):
        regressor.to_keras("float32")


@pytest.mark.parametrize("name", ["metric", "finite"])
def test_the_model_returns_deviations_on_request(name, tmp_path):
    regressor = SmoothedKernelRegressor(**SETTINGS[name]).fit(X, Y)
    x = np.vstack([X_NEW, 5 * X_NEW, 1e30 * X_NEW])
    regressor.to_keras(return_std=True).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.export(tmp_path / "serving", verbose=False)
    served = tf.saved_model.load(tmp_path / "serving")
    for answer in (model.predict(x, verbose=0), served.serve(x)):
        np.testing.assert_allclose(answer, regressor.predict(x, return_std=True), rtol=1e-6)
