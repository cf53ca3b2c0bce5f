import numpy as np
import pytest
import tensorflow_probability as tfp
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import gammaln
from sklearn.gaussian_process import kernels as peer

from keras_kcm import noise
from keras_kcm.regression import RBF, Matern, NeuralTangent, TensorMatern, smoothed
from tests.regression.reference import VALUES, kernel_of, noise_of

RNG = np.random.default_rng(1)


@pytest.mark.parametrize("case", VALUES["kernel_cases"], ids=lambda case: case["id"])
def test_reference_values(case):
    kernel = smoothed(kernel_of(case), noise_of(case))
    origin = np.zeros(case["D"])
    values = kernel([case["difference"], origin], [origin])[:, 0]
    expected = [case["value"], case["value_at_zero"]]
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-11 * case["value_at_zero"])


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(st.floats(0.2, 5), st.floats(0.05, 10), st.floats(0.1, 10), st.integers(1, 60))
def test_matched_polynomial_noise_raises_the_matern_order(nu, degree, length, dimension):
    x = np.random.default_rng(0).normal(size=(5, dimension)) * length / np.sqrt(dimension)
    raised, half = nu + 2 * degree, dimension / 2
    peak = np.exp(gammaln(nu + half) + gammaln(raised) - gammaln(nu) - gammaln(raised + half))
    kernel = smoothed(Matern(length, nu), noise.Polynomial(length / np.sqrt(2 * nu), degree))
    expected = peer.Matern(length * np.sqrt(raised / nu), nu=raised)(x)
    np.testing.assert_allclose(kernel(x) / peak, expected, atol=1e-10)


@pytest.mark.parametrize("kind", [RBF, Matern, TensorMatern])
@pytest.mark.parametrize(
    "noisy",
    [
        noise.Gaussian([0.2, 0.7]),
        noise.Laplace([0.4, 0.1]),
        noise.Polynomial([0.1, 0.3], 3.0),
        noise.TensorPolynomial(0.3, 2.0),
    ],
    ids=repr,
)
def test_per_feature_limits_match_draws_of_the_noise(kind, noisy):
    kernel, difference = kind([0.7, 1.6]), np.array([[0.3, -0.8]])
    draws = np.asarray(noisy.sample((20_000, 2), seed=3, dtype="float64"))
    values = kernel(difference + draws[::2] - draws[1::2], np.zeros((1, 2)))
    limit = smoothed(kernel, noisy)(difference, np.zeros((1, 2)))[0, 0]
    assert abs(limit - values.mean()) < 5 * values.std() / np.sqrt(len(values))


@pytest.mark.parametrize("num_rows", [3, 300])  # One pass, and several ragged ones.
def test_finite_sum_is_the_literal_double_sum(num_rows):
    x1, x2, offsets = (
        RNG.normal(size=(num_rows, 2)),
        RNG.normal(size=(260, 2)),
        RNG.normal(size=(5, 2)),
    )
    expected = np.mean([peer.Matern()(x1 + a, x2 + b) for a in offsets for b in offsets], 0)
    actual = smoothed(Matern(), noise.Empirical(offsets))(x1, x2)
    np.testing.assert_allclose(actual, expected, atol=1e-13)


def test_finite_sum_has_the_known_bias():
    origin, count = np.zeros((1, 3)), 4
    peaks = [smoothed(RBF(), 1.0, count, seed=seed)(origin)[0, 0] for seed in range(40)]
    expected = (1 - 1 / count) * 3**-1.5 + 1 / count
    assert abs(np.mean(peaks) - expected) < 4 * np.std(peaks) / np.sqrt(len(peaks))


def test_any_tfp_distribution_serves_with_finitely_many_draws():
    shift = tfp.distributions.Deterministic(0.5)
    x = RNG.normal(size=(3, 2))
    np.testing.assert_allclose(smoothed(NeuralTangent(), shift, 2)(x), NeuralTangent()(x + 0.5))


@pytest.mark.parametrize("nothing", [None, 0])
def test_no_noise_is_the_kernel_itself(nothing):
    assert smoothed(Matern(), nothing) == Matern()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: smoothed(NeuralTangent(), 0.1), ValueError, "Pass `num_samples`"),
        (lambda: smoothed(RBF(), noise.Uniform(0.1)), ValueError, "Pass `num_samples`"),
        (lambda: smoothed(RBF(), 0.1, 0), ValueError, "from 1 to 10,000"),
        (lambda: smoothed(RBF(), 0.1, 10**9), ValueError, "from 1 to 10,000"),
        (lambda: smoothed("rbf", 0.1), TypeError, "must be a kernel"),
        (lambda: smoothed(RBF(), [0.1, 0.2]), TypeError, "scale per feature"),
        (lambda: smoothed(RBF(), noise.Gaussian([1, 2]))([[0.0] * 3]), ValueError, "3 features"),
    ],
)
def test_bad_input_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
