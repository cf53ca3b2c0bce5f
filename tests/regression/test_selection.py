"""What "auto" chooses."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as peer
from sklearn.linear_model import RidgeCV

from keras_kcm.regression import RBF, Matern, MetricBlend, NeuralTangent, SmoothedKernelRegressor
from keras_kcm.regression._selection.likelihood import Parameters, negative_log_likelihood
from keras_kcm.regression._solvers.path import earliest_best
from keras_kcm.regression._tables.rows import Rows
from tests.regression.reference import fitted, literal_loop, rmse, slope, slope_error, wave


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
def test_the_path_is_the_held_out_error_of_the_literal_loop(solver):
    x, y = wave(60, label_noise=0.5)
    y = np.stack([y, y[::-1]], 1)
    folds = [np.arange(10), np.arange(30, 45)]
    cv = [(np.delete(np.arange(60), fold), fold) for fold in folds]
    model = SmoothedKernelRegressor(
        Matern(), None, standardize=False, cv=cv, solver=solver, tolerance=1e-9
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


def test_a_dip_after_the_error_has_soared_is_not_chosen():
    assert earliest_best(np.array([1, 0.2, 0.3, 25, 0.1])) == 1
    assert earliest_best(np.array([1, 0.2, 0.5, 0.1, 25])) == 3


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
    x, y = wave(70, 4)
    scales, noise = np.array([0.7, 1.0, 2.0, 3.0]), 0.1
    kernel = peer.Matern(scales, nu=nu) + peer.WhiteKernel(noise)
    y = y / np.sqrt(y @ np.linalg.solve(kernel(x), y) / len(y))  # The best signal variance is 1.
    process = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(x, y)
    expected, rise = process.log_marginal_likelihood(kernel.theta, eval_gradient=True)
    blocks = [Rows(x, y[:, None], np.ones(70), np.arange(70), np.zeros(0))]
    at = Parameters(kernel.theta[:-1], kernel.theta[-1], 0.0, 0.0, np.zeros((0, 0)))
    value, by = negative_log_likelihood(at, blocks, nu)
    gradient = np.append(by.log_scales, by.noise)
    assert value + (1 + np.log(2 * np.pi)) / 2 == pytest.approx(-expected / len(y))
    np.testing.assert_allclose(gradient, -rise / len(y), atol=1e-9)


def test_the_likelihood_with_a_metric_weights_and_groups_matches_numpy():
    rng = np.random.default_rng(0)
    (x, y), weights, groups = wave(30, 3), rng.uniform(0.5, 2, 30), np.arange(30) // 3

    def unpack(v):
        return Parameters(v[:3], *v[3:6], v[6:].reshape(3, 2))

    def truth(at):
        matrix = peer.Matern(np.exp(at.log_scales))(x) + np.diag(np.exp(at.noise) / weights)
        matrix += np.exp(at.balance) * peer.Matern()(x @ at.metric)
        matrix += np.exp(at.shared) * np.equal.outer(groups, groups)
        return (np.log(y @ np.linalg.solve(matrix, y) / 30) + np.linalg.slogdet(matrix)[1] / 30) / 2

    v = rng.normal(size=12) / 2
    blocks = [Rows(x, y[:, None], weights, np.arange(30), groups)]
    value, by = negative_log_likelihood(unpack(v), blocks, 1.5)
    differences = [truth(unpack(v + h)) - truth(unpack(v - h)) for h in 1e-5 * np.eye(12)]
    assert value == pytest.approx(truth(unpack(v)))
    gradient = np.concatenate([np.ravel(part) for part in by])
    np.testing.assert_allclose(gradient, np.array(differences) / 2e-5, atol=1e-7)


def test_a_metric_is_learned_where_the_function_is_oblique():
    rng = np.random.default_rng(0)
    x, direction = rng.normal(size=(900, 6)) * [1, 10, 1, 1, 1, 1], np.array([1, 0.1, -1, 1, -1, 1])
    x, y = np.insert(x, 0, 7, axis=1), np.sin(x @ direction) + 0.05 * rng.normal(size=900)
    model = fitted(x[:300], y[:300])
    assert isinstance(model.kernel_, MetricBlend) and model.kernel_.length_scale[0] == np.inf
    assert rmse(model.predict(x[300:]), y[300:]) < 0.15  # Per-feature scales leave about 0.5.
    again = fitted(x[:300], y[:300], kernel=model.kernel_, noise=model.noise_)
    np.testing.assert_allclose(again.predict(x), model.predict(x), atol=1e-9)


def test_a_metric_is_not_kept_for_fitting_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(620, 25))
    model = fitted(x[:120], x[:120, 0] + rng.normal(size=120))
    assert rmse(model.predict(x[120:]), x[120:, 0]) < 0.5
    assert model.validation_path_.rmse.min() > 0.55  # The noise is 0.71 deviations of the target.


def test_far_more_features_than_rows_do_as_well_as_ridge():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(400, 5))
    x = factors @ rng.normal(size=(5, 600)) + rng.normal(size=(400, 600))
    y = factors.sum(1) / 2 + 0.1 * rng.normal(size=400)
    ridge = RidgeCV(np.logspace(-2, 5, 15)).fit(x[:100], y[:100])
    ours, peers = (rmse(m.predict(x[100:]), y[100:]) for m in (fitted(x[:100], y[:100]), ridge))
    assert ours < 1.15 * peers


def test_no_seed_is_unlucky():
    errors = [slope_error(fitted(*slope(300), random_state=seed)) for seed in range(6)]
    assert max(errors) < min(0.035, 1.15 * np.median(errors))


@pytest.mark.parametrize("seed", [0, 2])
def test_fine_detail_is_not_taken_for_noise(seed):
    x = np.random.default_rng(0).uniform(-1, 1, (1200, 3))
    y = np.sin(12 * x[:, 0]) * np.sin(12 * x[:, 1]) + x[:, 2]
    model = fitted(x[:800], y[:800], noise=None, random_state=seed)
    assert rmse(model.predict(x[800:]), y[800:]) < 0.15  # Without the ripples it is 0.5.


def test_a_fold_that_lacks_a_rare_feature_is_learned_afresh_from_many_blocks(monkeypatch):
    monkeypatch.setattr("keras_kcm.regression._selection.learning._ORDER_BLOCKS", 1)
    x = np.random.default_rng(0).normal(size=(700, 4))
    y = np.sin(x.sum(1))
    x = np.c_[x, np.arange(700) == 0]
    assert rmse(fitted(x[:500], y[:500], noise=None).predict(x[500:]), y[500:]) < 0.1
