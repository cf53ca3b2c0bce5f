"""The route for many rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from matplotlib.figure import Figure
from sklearn.gaussian_process import kernels as peer

from keras_kcm.regression import Matern
from keras_kcm.regression._solvers.cells import Cells
from keras_kcm.regression._solvers.spectrum import Descent
from tests.regression.reference import fitted, rmse, wave

LOCAL = {"kernel": Matern(0.3, 2.5), "noise": None, "solver": "local", "num_centers": 30}


def ripples(num_rows, seed=0):
    x = np.random.default_rng(seed).uniform(-2, 2, (num_rows, 2))
    return x, np.sin(6 * x[:, 0]) * np.cos(5 * x[:, 1])


@pytest.fixture(autouse=True)
def small_cells(monkeypatch):
    monkeypatch.setattr("keras_kcm.regression._solvers.memory._CELL_SIZES", (200,))


def test_the_error_keeps_falling_where_low_rank_stalls():
    x, truth = ripples(500, seed=1)
    few, many = (rmse(fitted(*ripples(n), **LOCAL).predict(x), truth) for n in (500, 2000))
    exact = fitted(*ripples(500), **{**LOCAL, "solver": "eigen"})
    stalled = fitted(*ripples(2000), **{**LOCAL, "solver": "low_rank"})
    assert many < few / 4 and few < 1.3 * rmse(exact.predict(x), truth)
    assert rmse(stalled.predict(x), truth) > 20 * many


def test_cells_do_not_add_noise_to_what_low_rank_has_found():
    (x, y), (x_new, truth) = wave(3000, label_noise=1), wave(500, label_noise=0, seed=1)
    options = {**LOCAL, "kernel": Matern(2.0, 2.5)}
    local, plain = (fitted(x, y, **{**options, "solver": name}) for name in ("local", "low_rank"))
    assert rmse(local.predict(x_new), truth) < 1.05 * rmse(plain.predict(x_new), truth)


def test_a_cell_holds_the_iterate_of_what_low_rank_left_over():
    (x, y), weights = ripples(150), np.random.default_rng(0).uniform(0.5, 2, 150)
    options = {**LOCAL, "standardize": False, "num_steps": 3000, "tolerance": 1e-8}
    local, plain = (
        fitted(x, y, weights, **{**options, "solver": s}) for s in ("local", "low_rank")
    )
    matrix, roots = peer.Matern(0.3, nu=2.5)(x), np.sqrt(weights)
    values, vectors = np.linalg.eigh(roots[:, None] * matrix * roots)
    gains = Descent(local.step_size_, 0).filter(values, local.cell_path_.num_steps)
    components = vectors.T @ (roots * (y - plain.predict(x)))
    path = matrix @ (roots[:, None] * (vectors @ (gains * components[:, None])))
    added = local.predict(x) - plain.predict(x)
    assert local.converged_ and local.cell_path_.num_steps.max() <= 3000 and added.std() > 0.1
    assert np.abs(path - added[:, None]).max(0).min() < 1e-7


def test_shares_are_continuous_and_only_where_a_cell_has_rows():
    x, form = ripples(4000)[0], Matern().form(2)
    cells = Cells.around(form, x, 200, 1)
    line = np.linspace([-3, -2], [3, 2.5], 20_000)
    shares = cells.shares(form, line).numpy()
    assert np.allclose(shares.sum(1), 1) and np.abs(np.diff(shares, axis=0)).max() < 0.02
    for members, share in zip(cells.members, cells.shares(form, x).numpy().T, strict=True):
        assert set(np.flatnonzero(share > 1e-12)) <= set(members)
    assert cells.members.size == 3 * len(x)


def test_rows_on_a_few_points_are_fitted():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(1500, 2))
    model = fitted(x, x[:, 0] * x[:, 1] + 0.1 * rng.normal(size=1500), **LOCAL)
    np.testing.assert_allclose(model.predict([[0, 1], [1, 1]]), [0, 1], atol=0.03)


def test_the_keras_model_saves_and_exports(tmp_path):
    (x, y), (x_new, _) = ripples(600), ripples(50, seed=1)
    regressor = fitted(x, np.c_[y, 10 - 3 * y], **LOCAL)
    expected = regressor.predict(x_new, return_std=True)
    np.testing.assert_allclose(expected[0][:, 1], 10 - 3 * expected[0][:, 0], atol=1e-6)
    regressor.to_keras(return_std=True).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.export(tmp_path / "serving", verbose=False)
    served = tf.saved_model.load(tmp_path / "serving")
    for answer in (model.predict(x_new, 7, verbose=0), served.serve(x_new)):
        np.testing.assert_allclose(answer, expected, atol=1e-8)
    cells = regressor.plot_validation_path(Figure().subplots()).lines[-1]
    np.testing.assert_array_equal(cells.get_ydata(), regressor.cell_path_.rmse)
