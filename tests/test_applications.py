import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_kcm as kcm
from keras_kcm import applications
from keras_kcm._core.graphs import operation_types
from keras_kcm.applications.normalization import BatchNormalization
from tests.helpers import assert_same_weights, graph


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("resnet34", 21_282_122), ("resnet18", 11_173_962), ("resnet10", 4_903_242), ("mlp", 337)],
)
def test_parameter_counts(name, parameters):
    weights = getattr(applications, name)().trainable_weights
    assert sum(np.prod(weight.shape) for weight in weights) == parameters


@pytest.mark.parametrize(("name", "outputs"), [("small", 10), ("cat_dog", 1)])
def test_normalisation_is_part_of_the_model(name, outputs):
    def build(**options):
        keras.utils.set_random_seed(0)
        return getattr(applications, name)(**options)

    x, mean, std = np.random.default_rng(0).random((2, 32, 32, 3)), [0.1, 0.2, 0.3], [1, 2, 0.5]
    logits = build(mean=mean, std=std)(x)
    assert logits.shape == (2, outputs)
    np.testing.assert_allclose(logits, build()((x - mean) / std), atol=1e-6)


def norm_outcome(cls, x, **options):
    """The outputs, gradients and state after a training pass, and then the outputs at inference."""
    ramp = keras.initializers.Constant([0.5, 1, 2])
    norm = cls(momentum=0.7, gamma_initializer=ramp, beta_initializer=ramp, **options)
    norm.build(x.shape)
    x, results = tf.constant(x), []
    for training in (True, False):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = norm(x, training=training)
            loss = tf.reduce_sum(tf.sin(y))
        results += [y, *tape.gradient(loss, [x, *norm.trainable_weights]), *norm.get_weights()]
    return [np.float64(value) for value in results]


@pytest.mark.parametrize(
    ("shape", "options", "tolerance"),
    [
        ((2, 3, 2, 3), {}, 2e-5),
        ((1, 1, 1, 3), {}, 1e-4),
        ((2, 3, 2, 3), {"center": False, "scale": False}, 2e-5),
        ((2, 3, 2, 3), {"trainable": False}, 2e-5),
        ((2, 3, 2, 3), {"axis": 1}, 0),
        ((2, 3, 2, 3), {"dtype": "float64"}, 0),
        ((2, 3, 2, 3), {"dtype": "mixed_bfloat16"}, 0.05),
        ((2, 3, 2, 3), {"dtype": "mixed_float16"}, 0.01),
        ((5, 3), {}, 0),
    ],
)
def test_the_fused_norm_is_keras_own(shape, options, tolerance):
    x = np.random.default_rng(0).normal(1, 2, shape).astype("float32")
    stock = norm_outcome(keras.layers.BatchNormalization, x, **options)
    for ours, theirs in zip(norm_outcome(BatchNormalization, x, **options), stock, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=tolerance)


@pytest.fixture
def imitated_gpu(monkeypatch):
    """The two ways in which the fused operation differs there, under `enable_op_determinism`.

    `FusedBatchNormFreezeGrad<GPUDevice>` raises, and cuDNN divides the variance by count - 1.
    Returns a list that grows with each use of the operation.
    """
    fused, uses = tf.raw_ops.FusedBatchNormV3, []

    @tf.custom_gradient
    def without_gradient(y):
        def refuse(_):
            raise tf.errors.UnimplementedError(None, None, "No deterministic GPU implementation.")

        return y, refuse

    def on_a_gpu(**arguments):
        uses.append(arguments["is_training"])
        y, mean, variance, *rest = fused(**arguments)
        if not arguments["is_training"]:
            y = without_gradient(y)
        elif arguments["x"].shape[:3].num_elements() == 1:
            variance *= np.nan
        return y, mean, variance, *rest

    monkeypatch.setattr(tf.raw_ops, "FusedBatchNormV3", on_a_gpu)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [kind])
    return uses


@pytest.mark.parametrize(
    ("shape", "options", "fused"),
    [((2, 3, 2, 3), {}, [True]), ((2, 3, 2, 3), {"trainable": False}, []), ((1, 1, 1, 3), {}, [])],
)
def test_the_norm_is_keras_own_on_a_gpu(shape, options, fused, imitated_gpu):
    x = np.random.default_rng(0).normal(1, 2, shape).astype("float32")
    stock = norm_outcome(keras.layers.BatchNormalization, x, **options)
    for ours, theirs in zip(norm_outcome(BatchNormalization, x, **options), stock, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=2e-5, equal_nan=False)
    assert imitated_gpu == fused


def test_on_a_gpu_an_image_of_unknown_size_may_be_one_pixel(imitated_gpu):
    norm = BatchNormalization()
    norm.build((None, None, None, 3))
    graph(lambda x: norm(x, training=True)).get_concrete_function(
        tf.TensorSpec((None, None, None, 3))
    )
    assert not imitated_gpu


def test_the_networks_use_the_fused_norm():
    network = applications.cat_dog((12, 12, 3))
    trace = graph(lambda x: network(x, training=True)).get_concrete_function(
        tf.zeros((2, 12, 12, 3))
    )
    assert "FusedBatchNormV3" in operation_types(trace.graph)


@pytest.mark.parametrize(("synchronized", "rows"), [(True, 5), (False, 1)])
def test_the_fused_norm_on_replicas_of_unequal_size(synchronized, rows, mirrored):
    """Either the replicas pool their statistics, or the second is empty."""
    x = np.random.default_rng(0).normal(size=(rows, 3, 3, 2)).astype("float32")

    def trained(cls, scope):
        keras.utils.set_random_seed(0)
        with scope:
            steps = [keras.layers.Conv2D(2, 1), cls(momentum=0.5, synchronized=synchronized)]
            model = kcm.KCM(keras.Sequential([keras.Input((3, 3, 2)), *steps]))
            model.compile("sgd", "mse")
        model.fit(x, x, verbose=0)
        return model

    alone = trained(keras.layers.BatchNormalization, contextlib.nullcontext())
    assert_same_weights(trained(BatchNormalization, mirrored.scope()), alone, atol=1e-5)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_stem_of_quick_is_a_frozen_orthonormal_basis_with_its_negative(channels):
    stem = applications.quick((7, 8, channels)).layers[1]
    kernel = stem.get_weights()[0].reshape(4 * channels, -1)
    basis, negative, rest = np.split(kernel, [4 * channels, 8 * channels], axis=1)
    np.testing.assert_allclose(basis.T @ -negative, np.eye(4 * channels), atol=1e-6)
    np.testing.assert_allclose(basis[:, 0], (4 * channels) ** -0.5, atol=1e-6)
    assert not stem.trainable_weights and not rest.any()


def test_quick_large_starts_its_convolutions_as_the_identity():
    model = applications.quick_large((9, 12, 1), 3)
    _, *convolutions = (layer for layer in model.layers if isinstance(layer, keras.layers.Conv2D))
    assert [layer.filters for layer in convolutions] == [64, 64, 128, 128, 128, 128]
    for layer in convolutions:
        x = np.random.default_rng(0).random((1, 3, 3, width := layer.input.shape[-1]), np.float32)
        y = layer(x).numpy()
        np.testing.assert_allclose(y[..., :width], x, atol=1e-6)
        assert y.std((0, 1, 2)).all()
    assert model(np.zeros((2, 9, 12, 1))).shape == (2, 3)
    with pytest.raises(ValueError, match="9 x 9"):
        applications.quick_large((8, 8, 1))
