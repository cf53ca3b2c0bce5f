"""Another noise at inference than in training."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_kcm as kcm
from keras_kcm.noise import Compose, Empirical, Flip, Shift
from tests.helpers import assert_mean, dense_net, six_views, table

IMAGES = np.random.default_rng(0).random((3, 5, 5, 2), np.float32)


def convnet():
    steps = [layers.Conv2D(3, 2, name="cut"), layers.Activation("tanh"), layers.Flatten()]
    return keras.Sequential([keras.Input((5, 5, 2)), *steps, layers.Dense(2)])


@pytest.mark.parametrize("at", [None, "cut"])
def test_noise_in_training_alone(at):
    steps = [layers.Identity(name="cut"), layers.Lambda(lambda x: x**2)]
    model = kcm.KCM(keras.Sequential([keras.Input((1,)), *steps]), 0.5, at=at, inference_noise=None)
    x = np.ones((4000, 1))
    np.testing.assert_array_equal(model(x), 1)
    assert_mean(model(x, training=True), 1 + 0.5**2)
    assert model.inference_noise is None and not model.weights


@pytest.mark.parametrize("at", [None, "cut"])
def test_views_act_on_the_input_and_at_inference_alone(at):
    base = convnet()
    model = kcm.KCM(base, inference_noise=Compose(Flip(), Shift(1)), inference_samples=6, at=at)
    np.testing.assert_allclose(model(IMAGES), six_views(base, IMAGES), atol=1e-5)
    np.testing.assert_allclose(model(IMAGES, training=True), base(IMAGES), atol=1e-6)


def test_a_shift_that_is_for_inference_is_used_by_default():
    base = convnet()
    model = kcm.KCM(base, inference_noise=Compose(Flip(), Shift(1)))
    np.testing.assert_allclose(model(IMAGES), six_views(base, IMAGES), atol=1e-5)


@pytest.mark.parametrize("inference", ["fixed", "random"])
def test_its_additive_part_stays_at_the_cut(inference, tmp_path):
    base, offset = convnet(), np.float32([0.5, -1, 2])
    tail = keras.Sequential(base.layers[1:])
    views = Compose(Flip(), Empirical([offset]))
    options = {"inference_samples": 2, "inference": inference, "at": "cut"}
    model = kcm.KCM(base, 0.1, inference_noise=views, **options)
    images = IMAGES if inference == "fixed" else IMAGES + IMAGES[:, :, ::-1]
    expected = np.mean([tail(base.layers[0](x) - offset) for x in (images, images[:, :, ::-1])], 0)
    np.testing.assert_allclose(model.predict(images, verbose=0), expected, atol=1e-5)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(images), expected, atol=1e-5)
    assert (loaded.noise, loaded.inference_noise) == (kcm.noise.Gaussian(0.1), views)


def test_weights_carry_the_offsets_of_the_noise_that_is_served(tmp_path):
    base, x = dense_net(), table()[0]
    saved = kcm.KCM(base, 0.1, inference_noise=2.0, seed=1)
    saved.save_weights(tmp_path / "model.weights.h5")
    same, other = kcm.KCM(base, 2.0, seed=2), kcm.KCM(base, 0.1, seed=2)
    own = other(x)
    for model, expected in (same, saved(x)), (other, own):
        model.load_weights(tmp_path / "model.weights.h5")
        np.testing.assert_array_equal(model(x), expected)


def test_attacks_see_it_and_certificates_use_the_noise():
    base = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")])
    model, x = kcm.KCM(base, 0.25, inference_noise=Empirical([[5.0]])), np.float32([[3]])
    assert kcm.robustness.accuracy(model, x, [0]) == 1
    found = kcm.robustness.certify(model, x, num_samples=100)
    assert (found.labels[0], found.scale) == (1, 0.25)


def test_refusals():
    with pytest.raises(ValueError, match="nothing to average"):
        kcm.KCM(dense_net(), 0.1, inference_noise=None, inference_samples=4)
    with pytest.raises(TypeError, match="must be a number"):
        kcm.KCM(dense_net(), 0.1, inference_noise="none")
    with pytest.raises(ValueError, match="reads as integers"):
        kcm.KCM(keras.Sequential([keras.Input((3,)), layers.Embedding(9, 2)]), inference_noise=0.1)
    with pytest.raises(AttributeError, match="cannot change"):
        kcm.KCM(dense_net(), 0.1).inference_noise = None
