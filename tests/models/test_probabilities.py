"""Softmax and sigmoid heads under several draws, against NumPy in float64."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses
from scipy import special

import keras_kcm as kcm
from tests.helpers import assert_mean, dense_net, graph, table

MODES = {"graph": {}, "eager": {"run_eagerly": True}, "xla": {"jit_compile": True}}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("bias", "activation", "loss", "label", "gradient"),
    [
        ([100.0, 0.0], "softmax", "sparse_categorical", 1, [1, -1]),
        ([100.0], "sigmoid", "binary", 0, [1]),
    ],
)
def test_a_confident_error_keeps_its_gradient(mode, bias, activation, loss, label, gradient):
    head = layers.Dense(len(bias), activation, True, "zeros", keras.initializers.Constant(bias))
    model = kcm.KCM(keras.Sequential([keras.Input((1,)), head]), 0.1, 2, mixup=1.0)
    model.compile(keras.optimizers.SGD(1.0), f"{loss}_crossentropy", **MODES[mode])
    assert model.train_on_batch(np.eye(2, 1), np.full(2, label)) == pytest.approx(100)
    np.testing.assert_allclose(bias - head.bias.numpy(), gradient, atol=1e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, graph], ids=["eager", "graph"])
@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize("axis", [None, -1, 1], ids=["sigmoid", "softmax", "channels-first"])
@pytest.mark.parametrize("gain", [1, 500])
def test_the_loss_is_that_of_the_mean_probability(gain, axis, chunk_size, wrap):
    activation = layers.Activation("sigmoid") if axis is None else layers.Softmax(axis)
    base = keras.Sequential([keras.Input((3, 2)), layers.Rescaling(gain), activation])
    layer = kcm.layers.KernelConvoluted(base, 0.3, 8, chunk_size=chunk_size)
    x = table(5, 6)[0].reshape(5, 3, 2)
    layer.build(x.shape)
    z = gain * (np.float64(x) - layer.get_weights()[0][:, None])

    def log_mean(logs):
        return special.logsumexp(logs, 0) - np.log(8)

    if axis is None:
        y, loss = np.float32(x > 0.5), losses.binary_crossentropy
        expected = -log_mean(special.log_expit((2 * y - 1) * z)).mean(-1)
    else:
        y = np.float32(x == x.min(axis, keepdims=True))
        loss = losses.CategoricalCrossentropy(axis=axis, reduction=None)
        logs = special.log_softmax(z, axis + (axis > 0))
        expected = -(y * log_mean(logs)).sum(axis)
    np.testing.assert_allclose(wrap(lambda: loss(y, layer(x)))(), expected, 1e-4, 1e-3)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_a_subsampled_gradient_of_the_loss_is_unbiased(activation):
    base, x = dense_net(2, 2, activation=activation), tf.constant(table(4, 2)[0])
    base.layers[-1].kernel.assign(4 * base.layers[-1].kernel)
    loss = (
        losses.categorical_crossentropy if activation == "softmax" else losses.binary_crossentropy
    )

    def gradients(kept):
        layer = kcm.layers.KernelConvoluted(base, 1.0, 3, gradient_samples=kept)
        layer.build(x.shape)

        def one(_):
            with tf.GradientTape() as tape:
                value = loss(tf.eye(2)[:1] * tf.ones((4, 1)), layer(x, training=True))
            return tape.gradient(value, base.layers[-1].bias)

        return graph(lambda: tf.map_fn(one, tf.zeros(1500), parallel_iterations=1))().numpy()

    assert_mean(gradients(1) - gradients(None), 0)


def test_a_smoothed_model_can_be_smoothed_again():
    head = layers.Dense(2, "softmax", True, "zeros", keras.initializers.Constant([100.0, 0.0]))
    model = kcm.KCM(kcm.KCM(keras.Sequential([keras.Input((1,)), head]), 0.1, 2), 0.1, 2)
    model.compile("sgd", "sparse_categorical_crossentropy")
    assert model.train_on_batch(np.eye(2, 1), np.ones(2)) == pytest.approx(100)
