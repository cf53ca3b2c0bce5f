"""What "auto" chooses."""

import numpy as np
import pytest
import tensorflow as tf
from matplotlib.figure import Figure
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as peer

from keras_kcm.regression import RBF, Matern, NeuralTangent, SmoothedKernelRegressor
from keras_kcm.regression._folds import held_out_folds, row_groups
from keras_kcm.regression._likelihood import negative_log_likelihood
from tests.regression.reference import literal_loop, rmse, wave


@pytest.fixture(scope="module")
def default_fit():
    return SmoothedKernelRegressor().fit(*wave(600, 4))


def test_the_default_finds_the_signal_and_the_idle_features(default_fit):
    x, truth = wave(500, 4, label_noise=0, seed=1)
    assert rmse(default_fit.predict(x), truth) < 0.04
    scales = default_fit.kernel_.length_scale
    assert scales[2:].min() > 10 * scales[0]
    assert default_fit.converged_ and default_fit.solver_ == "lanczos"


def test_the_exposed_choices_reproduce_the_fit(default_fit):
    chosen = [
        getattr(default_fit, f"{name}_") for name in ("kernel", "noise", "num_steps", "step_size")
    ]
    x, y = wave(600, 4)
    again = SmoothedKernelRegressor(*chosen).fit(x, y)
    assert rmse(again.predict(x), default_fit.predict(x)) / y.std() < default_fit.residual_ + 1e-9


def test_the_plot_shows_the_path_and_the_choice(default_fit):
    ax = default_fit.plot_validation_path(Figure().subplots())
    curve, marker = ax.lines
    np.testing.assert_array_equal(curve.get_ydata(), default_fit.validation_path_.rmse)
    assert marker.get_xdata()[0] == default_fit.num_steps_ and ax.get_xscale() == "log"
    with pytest.raises(ValueError, match="num_steps='auto'"):
        SmoothedKernelRegressor(RBF(), None, 5).fit(*wave(9)).plot_validation_path()


@pytest.mark.parametrize("solver", ["eigen", "lanczos", "low_rank"])
def test_the_path_is_the_held_out_error_of_the_literal_loop(solver, monkeypatch):
    x, y = wave(60, label_noise=0.5)
    y = np.stack([y, y[::-1]], 1)
    folds = [np.arange(10), np.arange(30, 45)]
    monkeypatch.setattr("keras_kcm.regression._estimator.held_out_folds", lambda *_: folds)
    model = SmoothedKernelRegressor(
        Matern(), None, standardize=False, solver=solver, tolerance=1e-9
    )
    path = model.fit(x, y).validation_path_
    errors = []
    for fold in folds:
        rest_x, rest_y = np.delete(x, fold, 0), np.delete(y, fold, 0)
        w = literal_loop(peer.Matern()(rest_x), rest_y, 10, model.step_size_)
        errors.append(peer.Matern()(x[fold], rest_x) @ w - y[fold])
    assert path.rmse[path.num_steps == 10] == pytest.approx(rmse(np.vstack(errors), 0), rel=1e-7)
    assert path.rmse[path.num_steps == model.num_steps_] <= 1.0025 * path.rmse.min()


def test_noisier_labels_stop_earlier():
    steps = [
        SmoothedKernelRegressor(Matern(), None).fit(*wave(150, 2, s)).num_steps_ for s in (1, 0.01)
    ]
    assert 10 * steps[0] < steps[1]


def test_smoothing_is_chosen_when_the_kernel_is_too_rough():
    x, y = wave(200, label_noise=0.01)
    x_new, truth = wave(500, label_noise=0, seed=1)
    kernel = Matern([1.0, 2.0], nu=0.5)
    auto, plain = (SmoothedKernelRegressor(kernel, noisy).fit(x, y) for noisy in ("auto", None))
    assert auto.noise_.scale[1] == pytest.approx(2 * auto.noise_.scale[0])
    assert rmse(auto.predict(x_new), truth) < 0.8 * rmse(plain.predict(x_new), truth)


def test_the_neural_tangent_kernel_needs_no_further_settings():
    x, y = wave(150)
    model = SmoothedKernelRegressor(NeuralTangent()).fit(x, y)
    assert model.noise_ is None and model.score(*wave(200, seed=1)) > 0.9


@pytest.mark.parametrize("nu", [0.5, np.inf])
def test_the_order_of_a_gaussian_process_is_recovered(nu):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 4, (200, 1))
    y = np.linalg.cholesky(peer.Matern(0.5, nu=nu)(x) + 1e-4 * np.eye(200)) @ rng.normal(size=200)
    kernel = SmoothedKernelRegressor(noise=None, num_steps=1).fit(x, y).kernel_
    assert getattr(kernel, "nu", np.inf) == nu


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, np.inf])
def test_the_likelihood_and_its_gradient_match_scikit_learn(nu):
    x, y = wave(30, 4)
    scales, noise = np.array([0.7, 1.0, 2.0, 3.0]), 0.1
    kernel = peer.Matern(scales, nu=nu) + peer.WhiteKernel(noise)
    y = y / np.sqrt(y @ np.linalg.solve(kernel(x), y) / len(y))  # The best signal variance is 1.
    process = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(x, y)
    expected, slope = process.log_marginal_likelihood(kernel.theta, eval_gradient=True)
    blocks = tf.constant(x[None]), tf.constant(y[None, :, None])
    value, gradient = negative_log_likelihood(kernel.theta, *blocks, nu)
    assert value + (1 + np.log(2 * np.pi)) / 2 == pytest.approx(-expected / len(y))
    np.testing.assert_allclose(gradient, -slope / len(y), atol=1e-9)


@pytest.mark.parametrize("num_rows", [2, 7, 500, 4000, 50_000])
def test_folds_are_disjoint_and_keep_copies_together(num_rows):
    x, y = wave(num_rows)
    groups = row_groups(np.vstack([x, x]), np.tile(y, 2)[:, None])
    folds = held_out_folds(groups, np.random.default_rng(0))
    held = np.concatenate(folds)
    assert len(np.unique(held)) == len(held)
    for fold in folds:
        assert 0 < len(fold) <= min(2000, num_rows)
        assert len(np.unique(fold % num_rows)) == len(fold) / 2
