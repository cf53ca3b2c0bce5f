"""The bounds against hand arithmetic, closed forms and NumPy."""

import itertools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_kcm as kcm
from keras_kcm.bounds import rademacher_complexity, risk_bounds, smoothness
from tests.robustness.models import linear

X = np.random.default_rng(0).uniform(-1, 1, (100, 2)).astype(np.float32)
X[0] = 3, 4


def mlp(*stack):
    return keras.Sequential([keras.Input((2,)), *stack])


@pytest.fixture
def network():
    model = mlp(layers.Dense(2), layers.ReLU(), layers.Dropout(0.1), layers.Dense(1))
    model.set_weights([np.diag([3.0, 1.0]), np.zeros(2), np.array([[1.2], [1.6]]), np.zeros(1)])
    return model


def test_every_quantity_by_hand(network):
    result = risk_bounds(kcm.KCM(network, noise=0.1, mixup=1.0), X, failure_probability=0.1)
    c_k = math.sqrt(math.pi / 2)
    g = 5 * 6 / 10 * math.sqrt(6 * math.log(2 * 10 * 3 * math.sqrt(2) / (math.sqrt(6) * 2)))
    b_star, b = 5 + 0.3 * c_k, 1 + 6 * (5 + 0.1 * c_k)
    assert result.spectral_norms == pytest.approx((3, 2))
    assert (result.ranks, result.num_weights, result.num_examples) == ((2, 1), 6, 100)
    assert (result.input_norm, result.bandwidth) == pytest.approx((5, 0.1))
    assert result.noise_moment == pytest.approx((c_k, 0))
    assert result.smoothed_input_norm == pytest.approx(b_star)
    assert result.complexity == pytest.approx(g)
    assert result.smoothed_complexity == pytest.approx(b_star / 5 * g)
    assert result.complexity_term == pytest.approx(4 * b_star / 5 * g)
    assert result.confidence_term == pytest.approx(6 * b * math.sqrt(math.log(40) / 200))
    assert result.mixup_weight == pytest.approx(0.25)
    assert not result.biases_folded


def test_without_noise_theorem_2_is_the_plain_bound(network):
    result = risk_bounds(network, X)
    assert result.smoothed_complexity == result.complexity
    assert result.bandwidth == result.mixup_weight == 0


def test_the_moment_of_other_noise_is_estimated(network):
    moment = risk_bounds(network, X, noise=kcm.noise.Uniform(0.3)).noise_moment
    mean_distance_from_the_centre_of_a_square = (math.sqrt(2) + math.asinh(1)) / 3
    error = moment.value - mean_distance_from_the_centre_of_a_square
    assert abs(error) < 4 * moment.standard_error < 0.01


def test_biases_are_folded_in():
    inputs = keras.Input((2,))
    model = keras.Model(inputs, layers.Dense(1)(layers.Dense(1, "relu")(inputs)))
    model.set_weights(
        [np.array([[1.0], [2.0]]), np.array([3.0]), np.array([[3.0]]), np.array([4.0])]
    )
    result = risk_bounds(model, X)
    first = np.linalg.norm([[1, 0], [2, 0], [3, 1]], 2)
    assert result.biases_folded
    assert result.spectral_norms == pytest.approx((first, 5))
    assert result.input_norm == pytest.approx(math.sqrt(26))


def test_too_few_examples_leave_the_complexity_undefined():
    with pytest.warns(UserWarning, match="needs more than 2 examples"):
        assert math.isnan(risk_bounds(linear([[1], [1]]), X[:1]).complexity)


def residual():
    inputs = keras.Input((2,))
    return keras.Model(inputs, layers.Dense(1)(inputs + layers.Dense(2, "relu")(inputs)))


def shared():
    inputs, twice = keras.Input((2,)), layers.Dense(2, "relu")
    return keras.Model(inputs, layers.Dense(1)(twice(twice(inputs))))


@pytest.mark.parametrize(
    "build",
    [
        lambda: mlp(layers.Dense(2, "tanh"), layers.Dense(1)),
        lambda: mlp(layers.Dense(2), layers.Dense(1)),
        lambda: mlp(layers.Dense(2), layers.ReLU(6), layers.Dense(1)),
        lambda: mlp(layers.Dense(2, "relu"), layers.BatchNormalization(), layers.Dense(1)),
        lambda: mlp(layers.Dense(2, "relu"), layers.Dense(3)),
        lambda: mlp(layers.Dense(2, "relu"), layers.Dense(1, "sigmoid")),
        lambda: mlp(layers.Dense(1, "relu")),
        residual,
        shared,
    ],
)
def test_other_architectures_are_refused(build):
    with pytest.raises(ValueError, match="chain of Dense and ReLU layers"):
        risk_bounds(build(), X)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise": kcm.noise.Empirical([[1.0, 0.0]])}, "assumes symmetric noise"),
        ({"x": X[:, :1]}, "takes 2 features, got 1"),
        ({"x": X * np.nan}, "NaN"),
        ({"loss_bound": -1}, "`loss_bound` must be positive"),
        ({"mixup": -1}, "`mixup` must be"),
        ({"failure_probability": 0}, "strictly between"),
    ],
)
def test_bad_input_is_refused(network, change, message):
    with pytest.raises(ValueError, match=message):
        risk_bounds(**{"model": network, "x": X, **change})


def test_rademacher_complexity_of_linear_functions_is_unchanged_by_smoothing():
    x, model = X[1:9], linear([[1.2], [1.6]])
    signs = np.array(list(itertools.product([-1, 1], repeat=8)))
    exact = 2 * np.linalg.norm(signs @ x, axis=1).mean() / 8
    options = {"num_trials": 40, "steps": 20, "seed": 0}
    plain = rademacher_complexity(model, x, **options)
    smoothed = rademacher_complexity(kcm.KCM(model, 0.5, 4), x, batch_size=5, **options)
    assert abs(plain.value - exact) < 4 * plain.standard_error < 0.4 * exact
    assert smoothed.value == pytest.approx(plain.value, rel=1e-4)
    np.testing.assert_array_equal(model.get_weights()[0], np.float32([[1.2], [1.6]]))


def test_the_supremum_is_found_under_a_keras_constraint():
    # With one example, every sign gives radius * |x|.
    dense = layers.Dense(1, use_bias=False, kernel_constraint=keras.constraints.MaxNorm(7))
    estimate = rademacher_complexity(mlp(dense), X[:1], num_trials=4, steps=40, seed=0)
    assert estimate.value == pytest.approx(35, rel=1e-4)


def test_the_estimate_for_a_network_lies_below_the_bound(network):
    estimate = rademacher_complexity(network, X, num_trials=4, steps=20, seed=0)
    assert 0 < estimate.value < risk_bounds(network, X).complexity


def test_rademacher_complexity_needs_one_output():
    with pytest.raises(ValueError, match="one real output"):
        rademacher_complexity(linear(np.eye(2)), X)


def test_smoothness_of_an_affine_model():
    weights = np.float32([[1, 2, 0], [0, -2, 4]])
    result = smoothness(lambda x: x @ weights + 1, X, batch_size=32)
    assert result.gradient_norm.value == pytest.approx(5)
    assert result.nonlinearity.value < 1e-5


def test_nonlinearity_of_a_parabola():
    # The gap is t (1 - t) (a - b)^2, whose mean is 2 / 6 for standard normal a and b.
    x = np.random.default_rng(1).normal(size=(4000, 1))
    result = smoothness(tf.square, x, batch_size=4000)
    assert abs(result.nonlinearity.value - 1 / 3) < 5 * result.nonlinearity.standard_error
    assert result.gradient_norm.value == pytest.approx(2 * np.abs(x).mean())


def test_smoothing_damps_a_sine_by_the_characteristic_function():
    x = np.random.default_rng(2).uniform(0, 2 * np.pi, (200, 1))
    sine = keras.Sequential([layers.Lambda(tf.sin)])
    smoothed = kcm.KCM(sine, 1.0, inference_samples=2000, seed=0)
    ratios = np.divide(smoothness(smoothed, x), smoothness(sine, x))[:, 0]
    standard_error = math.sqrt(((1 + math.exp(-2)) / 2 - math.exp(-1)) / 1000)
    np.testing.assert_allclose(ratios, math.exp(-0.5), atol=4 * standard_error)
