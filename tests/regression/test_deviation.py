"""`return_std`."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_kcm.regression import Matern
from tests.regression.reference import fitted, wave

X, Y = wave(1000, label_noise=0.3)
X_NEW, Y_NEW = wave(4000, label_noise=0.3, seed=1)


def uneven(num_rows, seed):
    """The third feature moves only the noise, from 0.1 to 0.8."""
    x, truth = wave(num_rows, 3, label_noise=0, seed=seed)
    size = 0.1 * 8 ** (x[:, 2] / 4 + 0.5)
    return x, truth + size * np.random.default_rng(seed + 9).normal(size=num_rows), size


def assert_covers(model, x=X_NEW, y=Y_NEW, held_out=800):
    mean, std = model.predict(x, return_std=True)
    error = np.sqrt(0.9 * 0.1 * (1 / held_out + 1 / len(y)))
    np.testing.assert_allclose(np.mean(np.abs(y - mean) < 1.645 * std, 0), 0.9, atol=3.5 * error)
    np.testing.assert_array_equal(mean, model.predict(x))
    return std


def assert_covers_each_quarter(model, x, y, order, held_out=800):
    for part in np.array_split(np.argsort(order), 4):
        assert_covers(model, x[part], y[part], held_out / 4)


@pytest.mark.parametrize(
    ("solver", "num_steps"),
    [("lanczos", "auto"), ("lanczos", 10**4), ("low_rank", 10**4), ("local", "auto")],
)
def test_the_deviation_follows_the_label_noise_on_every_route(solver, num_steps):
    (x, y, _), (x_new, y_new, size) = uneven(1000, 0), uneven(4000, 1)
    options = {"kernel": Matern([1, 2, np.inf]), "noise": None, "num_centers": 100}
    model = pickle.loads(pickle.dumps(fitted(x, y, solver=solver, num_steps=num_steps, **options)))
    assert_covers_each_quarter(model, x_new, y_new, size)
    std = model.predict(x_new, return_std=True)[1]
    assert np.median(std / size) == pytest.approx(1, rel=0.15)
    np.testing.assert_allclose(model.to_keras(return_std=True)(x_new)[1], std, rtol=1e-9)


def test_noise_that_grows_with_the_prediction_is_covered_and_saved(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4500, 4))
    price = np.exp(x.sum(1) / 3)
    y = 1000 * price * rng.lognormal(0, 0.25, 4500)
    model = fitted(x[:500], y[:500], kernel=Matern(8.0), noise=None)
    assert_covers_each_quarter(model, x[500:], y[500:], price[500:], held_out=500)
    model.to_keras(return_std=True).save(tmp_path / "model.keras")
    stored = keras.saving.load_model(tmp_path / "model.keras")
    stored.export(tmp_path / "serving", verbose=False)
    served = tf.saved_model.load(tmp_path / "serving")
    for answer in (stored(x[:9]), served.serve(x[:9])):
        np.testing.assert_allclose(answer, model.predict(x[:9], return_std=True), rtol=1e-9)


def test_even_noise_gives_an_even_deviation():
    std = assert_covers(fitted(X, Y, kernel=Matern(), noise=None))
    np.testing.assert_allclose(np.quantile(std, [0.05, 0.95]), 0.3, rtol=0.15)


def test_one_heavy_row_does_not_inflate_it():
    weights = np.where(np.arange(300) == 0, 300, 1)
    model = fitted(X[:300], Y[:300], weights, kernel=Matern(), noise=None)
    assert_covers(model, held_out=300)


def test_each_target_has_its_own_scale_and_shape_of_errors():
    def both(x, y):
        return np.c_[y, 100 * x[:, 0] + 5 * np.random.default_rng(len(y)).standard_t(3, len(y))]

    model = fitted(X[:400], both(X, Y)[:400], kernel=Matern(3.0), noise=None, solver="eigen")
    assert assert_covers(model, y=both(X_NEW, Y_NEW), held_out=400).shape == (4000, 2)


def test_a_kernel_that_was_learned_from_its_rows_is_not_overconfident():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3200, 20))
    y = np.sin(x[:, :4].sum(1) / 2) + 0.2 * rng.normal(size=3200)
    assert_covers(fitted(x[:200], y[:200]), x[200:], y[200:], held_out=200)


def test_far_from_the_data_it_reaches_the_spread_of_the_targets():
    _, std = fitted(X[:200], Y[:200]).predict([[0, 0], [4, 0], [1e3, 1e3]], return_std=True)
    assert std[0] < 0.4 < std[1] and std[2] >= Y[:200].std()
