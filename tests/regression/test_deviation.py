"""`return_std`."""

import pickle

import numpy as np
import pytest

from keras_kcm.regression import Matern
from tests.regression.reference import fitted, wave

X, Y = wave(1000, label_noise=0.3)
X_NEW, Y_NEW = wave(4000, label_noise=0.3, seed=1)


def assert_covers(model, x=X_NEW, y=Y_NEW, held_out=800):
    mean, std = model.predict(x, return_std=True)
    error = np.sqrt(0.9 * 0.1 * (1 / held_out + 1 / len(y)))
    np.testing.assert_allclose(np.mean(np.abs(y - mean) < 1.645 * std, 0), 0.9, atol=3.5 * error)
    np.testing.assert_array_equal(mean, model.predict(x))
    return std


@pytest.mark.parametrize("num_steps", ["auto", 1000])
@pytest.mark.parametrize("solver", ["lanczos", "low_rank", "local"])
def test_the_deviation_is_the_label_noise_on_every_route(solver, num_steps):
    options = {"kernel": Matern(), "noise": None, "num_centers": 100}
    model = pickle.loads(pickle.dumps(fitted(X, Y, solver=solver, num_steps=num_steps, **options)))
    assert np.median(assert_covers(model)) == pytest.approx(0.3, rel=0.12)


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
