import json

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from keras_kcm import noise
from keras_kcm.noise import config, sampling
from tests.helpers import assert_mean

tfd, tfb = tfp.distributions, tfp.bijectors
W = np.array([0.9, -1.7])
S = np.array([0.5, 1.2])
T = S * W
OFFSETS = np.array([[1.0, 0.0], [0.0, 2.0], [-0.5, 0.5]])

# Each noise with its characteristic function at W.
CASES = [
    (noise.Gaussian(S), np.exp(-T @ T / 2)),
    (noise.Laplace(S), np.prod(1 / (1 + T**2))),
    (noise.Uniform(S), np.prod(np.sin(T) / T)),
    (noise.Epanechnikov(S), np.prod(3 * (np.sin(T) - T * np.cos(T)) / T**3)),
    (noise.Polynomial(S, 0.7), (1 + T @ T) ** -0.7),
    (noise.TensorPolynomial(S, 0.7), np.prod((1 + T**2) ** -0.7)),
    (noise.Empirical(OFFSETS), np.exp(1j * OFFSETS @ W).mean()),
    (tfd.Normal(0.3, 0.5), np.exp(0.3j * W.sum() - W @ W / 8)),
    (tfd.Cauchy([0.0], [0.5]), np.exp(-0.5 * np.abs(W).sum())),
    (tfd.Independent(tfd.Normal(0.0, S.tolist()), 1), np.exp(-T @ T / 2)),
]


def check_characteristic_function(draws, expected):
    phases = np.asarray(draws) @ W
    assert_mean(np.cos(phases), np.real(expected))
    assert_mean(np.sin(phases), np.imag(expected))


@pytest.mark.parametrize(("given", "expected"), CASES, ids=lambda x: type(x).__name__)
class TestFamilies:
    def test_characteristic_function(self, given, expected):
        check_characteristic_function(config.as_noise(given).sample((50_000, 2), 1), expected)

    def test_one_sobol_point_has_the_same_distribution(self, given, expected):
        options = {"total": 3, "longest_run": 1, "seed": tf.constant([1, 2]), "dtype": "float32"}
        draws = sampling.make_draws("sobol", config.as_noise(given), [20_000, 2], **options)
        check_characteristic_function(draws(1, 1)[0], expected)

    def test_symmetry(self, given, expected):
        assert config.as_noise(given).symmetric == (abs(np.imag(expected)) < 1e-12)

    @pytest.mark.slow
    @pytest.mark.oldest
    def test_samples_under_xla_with_unknown_batch(self, given, expected):
        @tf.function(jit_compile=True, input_signature=[tf.TensorSpec((None, 2))])
        def sample(x):
            return config.as_noise(given).sample((tf.shape(x)[0], 2), tf.constant([0, 1]))

        check_characteristic_function(sample(tf.zeros((5000, 2))), expected)


@pytest.mark.parametrize(
    "given",
    [
        *(case[0] for case in CASES),
        tfd.MultivariateNormalTriL(scale_tril=np.array([[1.0, 0], [0.5, 2]])),
        tfd.MultivariateNormalDiag(scale_diag=[1.0, 2.0]),
        tfd.MixtureSameFamily(tfd.Categorical(probs=[0.3, 0.7]), tfd.Normal([-1.0, 1.0], 0.1)),
        tfd.Mixture(tfd.Categorical([0.0, 1.0]), [tfd.Normal(0.0, 1.0), tfd.Laplace(0.0, 1.0)]),
        tfd.TransformedDistribution(tfd.Beta(2.0, 3.0), tfb.Chain([tfb.Shift(-1.0), tfb.Exp()])),
        tfd.Sample(tfd.StudentT(3.0, 0.0, tf.constant(0.1)), 2),
        tfd.Poisson(2.0),
    ],
    ids=lambda x: type(x).__name__,
)
def test_config_survives_json(given):
    before = config.as_noise(given)
    after = config.deserialize(json.loads(json.dumps(config.serialize(before))))
    np.testing.assert_array_equal(before.sample((5, 2), 3), after.sample((5, 2), 3))


@pytest.mark.parametrize(
    "stored",
    [
        {"family": "os.system", "parameters": {}},
        {"family": "Gaussian"},
        "Gaussian",
        *(
            {"family": "FromDistribution", "parameters": {"distribution": inner}}
            for inner in (
                {"distribution": "kl_divergence", "parameters": {}},
                {"bijector": "Exp", "parameters": {}},
                {"module": "os", "class_name": "system"},
            )
        ),
    ],
)
def test_config_can_name_nothing_else(stored):
    with pytest.raises(ValueError, match="noise config"):
        config.deserialize(stored)


def test_callables_are_not_saved():
    bijector = tfb.Inline(forward_fn=tf.sin, forward_min_event_ndims=0)
    with pytest.raises(ValueError, match="cannot be saved"):
        config.serialize(config.as_noise(bijector(tfd.Normal(0.0, 1.0))))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: noise.Gaussian(-0.1), r"`scale` must not be negative, got -0.1"),
        (lambda: noise.Laplace(float("nan")), r"`scale` must be finite.*nan"),
        (lambda: noise.Uniform("0.1"), r"`scale` must be finite"),
        (lambda: noise.Polynomial(1, 0), r"`degree`.*got 0"),
        (lambda: noise.Empirical([]), r"`offsets`"),
        (lambda: noise.Gaussian([1, 2, 3]).sample((4, 2), 0), r"\(3,\).*broadcast.*\(2,\)"),
        (lambda: noise.Gaussian(1).sample((4, 2), 0, "float16"), r"`dtype`"),
        (lambda: config.as_noise(-1), r"`noise`.*got -1"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
