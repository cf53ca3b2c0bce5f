import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.gaussian_process import kernels as peer

from keras_kcm import noise
from keras_kcm.regression import RBF, Matern, MetricBlend, NeuralTangent, TensorMatern, smoothed

RNG = np.random.default_rng(0)
X1, X2 = RNG.normal(size=(7, 5)), RNG.normal(size=(4, 5))
SCALES = np.array([0.5, 1.0, 2.0, 3.0, 0.8])
KERNELS = [
    RBF(SCALES),
    Matern(2.0, 0.5),
    Matern(SCALES, 0.8),
    TensorMatern(SCALES, 2.5),
    NeuralTangent(2.0),
    smoothed(Matern(), noise.Gaussian(0.2)),
    smoothed(NeuralTangent(), noise.Uniform(0.2), 3),
]


@pytest.mark.parametrize("nu", [0.05, 0.5, 0.8, 1.5, 2.5, 4.0, 30.0, np.inf])
def test_matern_matches_scikit_learn(nu):
    expected = peer.Matern(SCALES, nu=nu)(X1, X2)
    np.testing.assert_allclose(Matern(SCALES, nu)(X1, X2), expected, atol=1e-11)


@pytest.mark.parametrize("nu", [0.5, 1.2])
def test_tensor_matern_is_a_product(nu):
    factors = [peer.Matern(s, nu=nu)(X1[:, [j]], X2[:, [j]]) for j, s in enumerate(SCALES)]
    np.testing.assert_allclose(TensorMatern(SCALES, nu)(X1, X2), np.prod(factors, 0), atol=1e-11)


def test_a_huge_order_approaches_the_rbf():
    np.testing.assert_allclose(Matern(2.0, 1e6)(X1, X2), peer.RBF(2.0)(X1, X2), atol=1e-6)


def test_neural_tangent_is_the_mean_product_of_network_gradients():
    first, second = RNG.normal(size=(6, 100_000)), RNG.normal(size=100_000)
    z1, z2 = (np.append(x / 2, 0.5) for x in (X1[0], X2[0]))
    for a, b in [(z1, z2), (z1, z1)]:
        pre_a, pre_b = a @ first, b @ first
        terms = 2 * (pre_a > 0) * (pre_b > 0) * (pre_a * pre_b + second**2 * (a @ b))
        value = NeuralTangent(2.0, bias=0.5)([2 * a[:-1]], [2 * b[:-1]])[0, 0]
        assert abs(value - terms.mean()) < 5 * terms.std() / np.sqrt(len(terms))


def test_neural_tangent_without_bias_vanishes_at_zero_and_for_opposite_rows():
    values = NeuralTangent(bias=0)([[0.0, 0.0], [-1.0, -2.0], [1.0, 2.0]], [[1.0, 2.0]])
    np.testing.assert_allclose(values[:, 0], [0, 0, 10], atol=1e-12)


def test_equal_rows_far_from_the_origin_give_exactly_one():
    np.testing.assert_array_equal(np.diag(Matern(1.0, 0.5)(X1 + 1e6)), 1.0)


@pytest.mark.parametrize("kernel", [Matern(SCALES), smoothed(Matern(SCALES), 0.1), NeuralTangent()])
def test_compiled_ragged_blocks_match_eager_ones(kernel):
    x1, x2 = RNG.normal(size=(1030, 5)), RNG.normal(size=(200, 5))
    compiled = kernel.form(5).matrix(x1, x2, compiled=True) * np.exp(kernel.form(5).log_scale)
    np.testing.assert_allclose(compiled[::103], kernel(x1[::103], x2), atol=1e-12)


def test_an_infinite_length_scale_ignores_its_feature():
    for noisy in (None, noise.Gaussian(0.3), noise.Laplace(0.3)):
        both = smoothed(Matern([1.0, np.inf, 1.0]), noisy)(X1[:, :3], X2[:, :3])
        alone = smoothed(Matern(1.0), noisy)(X1[:, [0, 2]], X2[:, [0, 2]])
        np.testing.assert_allclose(both, alone, atol=1e-12)


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
class TestEveryKernel:
    def test_is_symmetric_and_positive(self, kernel):
        matrix = kernel(X1)
        np.testing.assert_allclose(matrix, matrix.T, atol=1e-13)
        assert np.linalg.eigvalsh(matrix).min() > 0

    def test_survives_json_and_pickle(self, kernel):
        config = json.loads(json.dumps(keras.saving.serialize_keras_object(kernel)))
        for copy in (
            keras.saving.deserialize_keras_object(config),
            pickle.loads(pickle.dumps(kernel)),
        ):
            assert copy == kernel and hash(copy) == hash(kernel) and copy != RBF(9.0)
            np.testing.assert_array_equal(copy(X1, X2), kernel(X1, X2))

    def test_runs_in_a_graph_of_unknown_batch_size(self, kernel):
        spec = tf.TensorSpec((None, 5), tf.float64)
        traced = tf.function(lambda a, b: kernel(a, b), input_signature=[spec] * 2, autograph=False)
        np.testing.assert_allclose(traced(X1, X2), kernel(X1, X2), atol=1e-13)

    def test_no_rows_give_an_empty_matrix(self, kernel):
        assert kernel(X1[:0], X2).shape == (0, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RBF(0), "above 0"),
        (lambda: RBF([[1.0]]), "one for each feature"),
        (lambda: RBF("wide"), "length_scale"),
        (lambda: Matern(1.0, -1), "`nu` must be above 0"),
        (lambda: Matern(1.0, np.nan), "`nu`"),
        (lambda: NeuralTangent(bias=-1), "bias"),
        (lambda: RBF([1.0, 2.0])(X1), "5 features"),
        (lambda: RBF()(X1, X2[:, :2]), "must match"),
        (lambda: RBF()([1.0, 2.0]), "reshape"),
        (lambda: RBF()([[np.nan]]), "NaN"),
        (lambda: RBF()(np.zeros((100_000, 1))), "75 GiB"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_blend_is_the_sum_of_its_smoothed_terms():
    rng = np.random.default_rng(0)
    x, metric = rng.normal(size=(6, 2)), rng.normal(size=(2, 2))
    blend = MetricBlend(RBF(1.0), metric, 0.3)
    wider = peer.RBF(np.sqrt(1.5))  # Under a noise of 0.5, in two dimensions.
    expected = (0.7 * wider(x) + 0.3 * wider(x @ metric)) / 1.5
    np.testing.assert_allclose(smoothed(blend, 0.5)(x), expected, atol=1e-12)
    assert MetricBlend.from_config(blend.get_config()) == blend != MetricBlend(RBF(), -metric, 0.3)
    np.testing.assert_allclose(blend.length_scale, (0.7 + 0.3 * np.sum(metric**2, 1)) ** -0.5)
    for arguments in ((metric[:1],), (metric, 2), (np.eye(3),)):
        with pytest.raises(ValueError, match=r"metric|share"):
            MetricBlend(RBF(), *arguments)(x)
