import numpy as np
import pytest
import tensorflow as tf
from sklearn.gaussian_process import kernels as peer

from keras_kcm.regression import RBF, Matern, gradient_descent
from keras_kcm.regression._solvers.lanczos import eigen_spectra
from keras_kcm.regression._solvers.operators import TILE_BYTES, KernelMatrix
from keras_kcm.regression._solvers.spectrum import Descent
from keras_kcm.regression._tables.scaling import Scaling
from tests.regression.reference import VALUES, literal_loop, wave

X, Y = wave(120)
MATRIX = peer.Matern(1.0, nu=1.5)(X)


def product(vectors):
    return tf.matmul(MATRIX, vectors)


@pytest.mark.parametrize("case", VALUES["filter_cases"], ids=lambda case: case["id"])
def test_filter_reference_values(case):
    descent = Descent(case["step_size"], case["weight_decay"])
    value = descent.filter(np.array([case["eigenvalue"]]), np.array([case["t"]]))
    np.testing.assert_allclose(value, [[case["value"]]], rtol=1e-13)


@pytest.mark.parametrize("weight_decay", [0.0, 0.01])
def test_one_solve_gives_the_whole_literal_path(weight_decay):
    times, y = [300, 0, 1, 7, 2000], np.stack([Y, X[:, 0], 0 * Y], 1)
    step = 1.8 / np.linalg.eigvalsh(MATRIX)[-1]
    solution = gradient_descent(product, y, times, step, weight_decay, tolerance=1e-11)
    assert solution.converged and solution.num_products < len(X)
    expected = [literal_loop(MATRIX, y, t, step, weight_decay) for t in times]
    np.testing.assert_allclose(solution.coefficients, expected, atol=1e-8)


def test_a_trillion_steps_interpolate():
    solution = gradient_descent(product, Y, 1e12, 0.004)
    assert solution.converged
    np.testing.assert_allclose(MATRIX @ solution.coefficients, Y, atol=1e-6)


def test_stopping_short_is_reported_and_the_residual_covers_the_error():
    solution = gradient_descent(product, Y, 20_000, 0.004, max_products=20)
    assert not solution.converged and solution.num_products == 20
    error = MATRIX @ (solution.coefficients - literal_loop(MATRIX, Y, 20_000, 0.004))
    assert solution.residual / 10 < np.linalg.norm(error) / np.linalg.norm(Y) < solution.residual


@pytest.mark.parametrize("matrix", [np.ones((40, 40)), np.eye(40), np.zeros((40, 40))])
def test_an_exhausted_krylov_space_is_exact(matrix):
    for y in (np.ones(40), np.arange(40.0)):
        solution = gradient_descent(lambda v: tf.matmul(matrix, v), y, 50, 0.01)
        assert solution.converged
        np.testing.assert_allclose(
            solution.coefficients, literal_loop(matrix, y, 50, 0.01), atol=1e-11
        )


def test_stored_and_recomputed_tiles_multiply_like_the_dense_matrix():
    x, _ = wave(2100)
    dense = peer.Matern(1.0, nu=1.5)(x)
    for max_tiles, count in [(6, 2), (2, 5)]:
        vectors = np.random.default_rng(0).normal(size=(count, len(x)))
        matrix = KernelMatrix(Matern().form(2), x, max_tiles * TILE_BYTES)
        assert len(matrix._stored) == max_tiles
        np.testing.assert_allclose(matrix(vectors), vectors @ dense, atol=1e-10)

    single = KernelMatrix(Matern().form(2), x, 2 * TILE_BYTES, "float32")
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    errors = np.linalg.norm(single(unit) - unit @ dense, axis=1)
    rounding = single.rounding(len(unit))
    assert len(single._stored) == 4 and rounding / 20 < errors.mean() < rounding


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((product, Y, 5, 1.0), "stability limit"),
        ((product, Y, 1.5, 0.01), "whole number"),
        ((product, Y, [], 0.01), "empty"),
        ((product, Y, 5, 0.01, 1.0), "weight_decay"),
        ((product, Y * np.nan, 5, 0.01), "NaN"),
        ((lambda v: v[:3], Y, 5, 0.01), "keep the shape"),
        ((lambda v: v * np.nan, Y, 5, 0.01), "not finite"),
    ],
)
def test_bad_input_is_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        gradient_descent(*arguments)


def test_an_rbf_matrix_of_a_field_of_plots_has_a_spectrum():
    """TensorFlow's `eigh` does not converge on this one, with its rows in this order."""
    plots = (
        "dd55e6677332b112e131fade9f1d76bab2a6d92e5a1ef619a9591bef56e39e53b3d2f9a2e913fb95f57f9266"
        "72266a5ff7715eeba5fef396b529be6b6f2b352afdd16e16252f757d9a21f16d79b93e27913a3b525bdf3765"
        "22e57ea3f2d6a139d57ab69757af771fabed51ff99d3ae639bda1a7b5d1711ee93bdbfe2623daaeabb3fd79d"
        "6933db2d1536adb72361a7e7"
    )
    x = np.reshape([int(digit, 16) for digit in plots], (-1, 2)).astype(float)
    matrix = RBF()(Scaling.standard(x, np.ones(len(x)))(x))
    (spectrum,) = eigen_spectra(tf.constant(matrix), x[:, :1], tf.constant(matrix))
    product = spectrum.expand((spectrum.eigenvalues * spectrum.components)[:, None])
    np.testing.assert_allclose(product, matrix @ x[:, :1], atol=1e-9)
