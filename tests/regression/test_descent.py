"""The estimator with its settings given: it must return the paper's iterate."""

import re

import numpy as np
import pytest
import tensorflow as tf
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import kernels as peer
from sklearn.kernel_ridge import KernelRidge

from keras_kcm import noise
from keras_kcm.regression import (
    RBF,
    Matern,
    NeuralTangent,
    SmoothedKernelRegressor,
    smoothed,
)
from keras_kcm.regression._solvers import operators
from keras_kcm.regression._solvers.memory import Limits, plan
from keras_kcm.regression._solvers.operators import KernelMatrix
from tests.regression.reference import VALUES, kernel_of, literal_loop, noise_of, rmse, wave

X, Y = wave(100)
X_NEW, _ = wave(30, seed=1)
SOLVERS = ["eigen", "lanczos", "low_rank"]


def exact(*arguments, **options):
    return SmoothedKernelRegressor(*arguments, standardize=False, **options)


@pytest.mark.parametrize("solver", ["eigen", "lanczos"])
@pytest.mark.parametrize("case", VALUES["gradient_descent_cases"], ids=lambda case: case["id"])
def test_reference_iterates(case, solver):
    settings = [case[name] for name in ("t", "step_size", "weight_decay")]
    model = exact(kernel_of(case), noise_of(case), *settings, solver=solver).fit(
        case["X"], case["y"]
    )
    close = {"rtol": 1e-9, "atol": 1e-9}
    np.testing.assert_allclose(model.dual_coef_, case["coefficients"], **close)
    np.testing.assert_allclose(model.predict(case["X"]), case["train_predictions"], **close)
    np.testing.assert_allclose(model.predict(case["X_test"]), case["predictions"], **close)
    assert model.converged_ and model.solver_ == solver and model.validation_path_ is None


@pytest.mark.parametrize("solver", SOLVERS)
def test_converged_weight_decay_is_kernel_ridge(solver):
    model = exact(RBF(0.8), None, 1e12, 0.005, 0.005 * 0.3, solver=solver).fit(X, Y)
    ridge = KernelRidge(alpha=0.3, kernel="rbf", gamma=1 / (2 * 0.8**2)).fit(X, Y)
    np.testing.assert_allclose(model.predict(X_NEW), ridge.predict(X_NEW), atol=1e-6)


def test_low_rank_is_descent_with_the_nystrom_kernel():
    model = exact(Matern(), None, 400, 0.005, solver="low_rank", num_centers=20).fit(X, Y)
    kernel, centers = peer.Matern(), model.centers_
    projection = np.linalg.solve(kernel(centers), kernel(centers, X))
    w = literal_loop(kernel(X, centers) @ projection, Y, 400, 0.005)
    assert centers.shape == (20, 2)
    np.testing.assert_allclose(
        model.predict(X_NEW), kernel(X_NEW, centers) @ projection @ w, atol=1e-7
    )


def test_low_rank_over_several_blocks_and_bands_matches_its_normal_equations():
    x, y = wave(1100)
    model = exact(Matern(nu=0.5), None, 1e12, 1e-4, 1e-4, solver="low_rank", num_centers=520)
    cross = peer.Matern(nu=0.5)(x, model.fit(x, y).centers_)
    w = np.linalg.solve(cross.T @ cross + peer.Matern(nu=0.5)(model.centers_), cross.T @ y)
    np.testing.assert_allclose(model.predict(x), cross @ w, atol=1e-6)


@pytest.mark.parametrize(
    ("kernel", "noisy"),
    [(RBF(), 0.5), (NeuralTangent(), noise.Empirical([[0.0, 0.1], [0.3, 0.0]]))],
)
def test_the_automatic_step_is_the_papers(kernel, noisy):
    matrix = smoothed(kernel, noisy)(X)
    step = 1 / (2 * len(X) * matrix.diagonal().max())
    model = exact(kernel, noisy, 200).fit(X, Y)
    assert model.step_size_ == pytest.approx(step)
    np.testing.assert_allclose(model.dual_coef_, literal_loop(matrix, Y, 200, step), atol=1e-10)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_trillion_steps_on_a_singular_matrix_stay_accurate(solver):
    x = np.linspace(0, 4 * np.pi, 100)[:, None]
    model = exact(RBF(1.47), None, 1e12, solver=solver).fit(x, np.sin(x[:, 0]))
    np.testing.assert_allclose(model.predict(x + 0.01), np.sin(x[:, 0] + 0.01), atol=1e-4)


def test_a_vanishing_peak_does_not_harm_predictions():
    x, y = wave(40, 400)
    model = exact(RBF(1.0), 10.0, 1e6).fit(x, y)  # K_S(0) = 201^-200 underflows.
    same_shape = exact(RBF(np.sqrt(201)), None, 1e6).fit(x, y)
    np.testing.assert_allclose(model.predict(x / 2), same_shape.predict(x / 2), atol=1e-9)


@pytest.mark.parametrize(("solver", "noisy"), [("eigen", 0.3), ("lanczos", 0.3), ("auto", "auto")])
def test_an_unstable_step_is_refused_with_the_limit(solver, noisy):
    with pytest.raises(ValueError, match="stability limit") as caught:
        exact(RBF(), noisy, 10, 1.0, 0.1, solver=solver).fit(X, Y)
    limit = float(re.search(r"is ([\d.e-]+)\. Use", str(caught.value))[1])
    matrix = smoothed(RBF(), None if noisy == "auto" else noisy)(X)
    assert limit == pytest.approx(1.9 / np.linalg.eigvalsh(matrix)[-1], rel=1e-5)


@pytest.mark.parametrize(
    ("penalty", "dtypes"), [(1.0, ["float32"]), (1e-7, ["float32", "float64"])]
)
def test_float32_storage_is_kept_only_within_the_tolerance(penalty, dtypes, monkeypatch):
    used = []

    def spy(*arguments):
        used.append(arguments[-1])
        return KernelMatrix(*arguments)

    monkeypatch.setattr("keras_kcm.regression._solvers.systems.KernelMatrix", spy)
    x, y = wave(2100)
    model = exact(RBF(3.0), None, 1e14, 1e-4, 1e-4 * penalty, tolerance=1e-3).fit(x, y)
    ridge = KernelRidge(alpha=penalty, kernel="rbf", gamma=1 / 18).fit(x, y)
    assert used == dtypes and model.converged_
    assert rmse(model.predict(x[:200]), ridge.predict(x[:200])) < 1e-3 * rmse(y, 0)


def test_running_out_of_products_warns():
    with pytest.warns(ConvergenceWarning, match="max_products"):
        model = exact(Matern(), None, 1e9, solver="lanczos", max_products=10).fit(X, Y)
    assert not model.converged_ and model.residual_ > 1e-8 and model.num_products_ == 10


def test_an_unfinished_search_settles_for_a_resolved_iterate():
    with pytest.warns(ConvergenceWarning):
        model = exact(Matern(), None, solver="lanczos", max_products=6).fit(X, Y)
    truth = exact(Matern(), None, model.num_steps_).fit(X, Y)
    assert rmse(model.predict(X), truth.predict(X)) < 5e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [({"solver": "eigen"}, r"needs about 4\d\d GiB"), ({"memory_budget": 1e6}, "needs about 0.")],
)
def test_what_exceeds_the_budget_is_refused_with_an_estimate(options, message):
    with pytest.raises(ValueError, match=message):
        SmoothedKernelRegressor(**options).fit(*wave(100_000))


@pytest.mark.parametrize(("steps_are_given", "last_exact"), [(False, 12_288), (True, 40_000)])
def test_more_rows_never_bring_an_earlier_route_back(steps_are_given, last_exact):
    limits, order = Limits("auto", 4 * 2**30, 2000, None, steps_are_given), []
    for num_rows in (500, last_exact, *range(last_exact + 50, 50_000, 50), 10**6):
        route = plan(limits, (num_rows, 8), 1, [min(num_rows // 5, 2000)])
        order.append(["eigen", "lanczos", "local"].index(route.solver))
        if route.solver == "lanczos":
            assert route.matrix_bytes + 8 * route.max_products * num_rows < 4 * 2**30
    assert order == sorted(order) and order[:2] == [0, 1] and order[-1] == 2


def test_products_that_round_like_tf32_are_noticed(monkeypatch):
    """A GPU rounds float32 products of matrices to 10 bits, but not those with a vector."""
    product = operators._apply

    def ten_bits(values):
        return tf.bitcast(tf.bitcast(values, tf.int32) + 2**12 & -(2**13), tf.float32)

    def on_a_gpu(group, left, right):
        if left.dtype == tf.float32 and left.shape[1] > 4:
            group, left, right = list(map(ten_bits, group)), ten_bits(left), ten_bits(right)
        return product(group, left, right)

    monkeypatch.setattr(operators, "_apply", on_a_gpu)
    x, y = wave(2100)
    y = np.stack([y + k * x[:, 0] for k in range(5)], 1)
    model = exact(RBF(1.0), None, 1e14, 1e-4, 1e-5, tolerance=1e-3).fit(x, y)
    ridge = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5).fit(x, y)
    assert model.converged_ and rmse(model.predict(x), ridge.predict(x)) < 1e-3 * rmse(y, 0)
