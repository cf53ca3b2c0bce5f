"""An easy example is answered by its plain view, and a hard one by all views."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import special

import keras_kcm as kcm
from keras_kcm._core.keras_internals import get_logits
from keras_kcm.noise import Compose, Flip, Shift
from tests.helpers import graph

X = np.random.default_rng(0).normal(size=(24, 6, 6, 3)).astype("float32")
VIEWS = Compose(Flip(), Shift(1))


def classifier(*last, units=3, activation=None, first=()):
    keras.utils.set_random_seed(0)
    steps = layers.Conv2D(2, 3, name="inner"), layers.Flatten(), layers.Dense(units, activation)
    return keras.Sequential([keras.Input((6, 6, 3), name="pixels"), *first, *steps, *last])


def softmax(y):
    return special.softmax(y, 1)


def both_sides(p):
    return np.hstack([p, 1 - p])


@pytest.mark.parametrize(
    ("make", "probabilities", "options"),
    [
        (classifier, softmax, {"noise": VIEWS, "inference_samples": 6}),
        (classifier, softmax, {"noise": Shift(1), "inference_samples": 12, "chunk_size": 4}),
        (classifier, softmax, {"noise": 0.5, "at": "inner"}),
        (classifier, softmax, {"inference_noise": Compose(Flip(), 0.5), "at": "inner"}),
        (lambda: classifier(activation="softmax"), np.asarray, {"noise": Flip()}),
        (lambda: classifier(layers.Rescaling(0.8)), softmax, {"noise": Flip()}),
        (
            lambda: classifier(layers.Softmax(), layers.Rescaling(1.0)),
            np.asarray,
            {"noise": Flip()},
        ),
        (lambda: classifier(units=1, activation="sigmoid"), both_sides, {"noise": Flip()}),
        (lambda: classifier(units=1), lambda y: both_sides(special.expit(y)), {"noise": Flip()}),
    ],
)
def test_each_example_gets_its_plain_view_or_all(make, probabilities, options):
    base = make()
    plain, every = base(X).numpy(), kcm.KCM(base, seed=0, **options)(X).numpy()
    is_easy = probabilities(plain).max(1) >= 0.7
    assert 3 < is_easy.sum() < 21
    model = kcm.KCM(base, seed=0, early_exit=0.7, **options)
    expected = np.where(is_easy[:, None], plain, every)
    np.testing.assert_allclose(model(X), expected, atol=1e-5)
    np.testing.assert_allclose(model.predict(X, batch_size=1, verbose=0), expected, atol=1e-5)
    np.testing.assert_array_equal(model.smoothed.passes(X) == 1, is_easy)


@pytest.mark.parametrize(("noise", "passes"), [(VIEWS, 6), (Compose(VIEWS, 0.1), 7), (Shift(1), 7)])
def test_the_later_draws_are_skipped(noise, passes):
    rows = tf.Variable(0)

    def count(x):
        return rows.assign_add(len(x))

    def counted(x):
        with tf.control_dependencies([tf.py_function(count, [x], tf.int32)]):
            return tf.identity(x)

    base = classifier(first=[layers.Lambda(counted, (6, 6, 3))])
    hard = np.sum(softmax(base(X)).max(1) < 0.7)
    model = kcm.KCM(base, noise, inference_samples=6, early_exit=0.7)
    assert model.smoothed.passes(X).numpy().sum() == (expected := len(X) + hard * (passes - 1))
    for call in model, model.predict_on_batch:
        call(X)
        rows.assign(0)
        call(X)
        assert rows.numpy() == expected


def test_the_gradient_is_that_of_the_answer_that_is_given():
    base, x = classifier(activation="softmax"), tf.constant(X)
    is_easy = base(X).numpy().max(1) >= 0.7

    def gradient(model):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = tf.nn.log_softmax(get_logits(model(x)))[:, 0]
        return tape.gradient(value, x)

    every = gradient(kcm.KCM(base, VIEWS, inference_samples=6))
    expected = np.where(is_easy[:, None, None, None], gradient(base), every)
    model = kcm.KCM(base, VIEWS, inference_samples=6, early_exit=0.7)
    np.testing.assert_allclose(gradient(model), expected, atol=1e-5)
    np.testing.assert_allclose(graph(lambda: gradient(model))(), expected, atol=1e-5)
    attacked = kcm.robustness.fgsm(model, X, np.zeros(24, int), 0.01)
    np.testing.assert_allclose(attacked, X - 0.01 * np.sign(expected), atol=1e-6)


def test_training_takes_every_draw():
    base = classifier()
    with_it, without = (kcm.KCM(base, VIEWS, 2, seed=0, early_exit=p) for p in (0.0, None))
    np.testing.assert_array_equal(with_it(X, training=True), without(X, training=True))
    np.testing.assert_array_equal(with_it.smoothed.each_draw(X), without.smoothed.each_draw(X))


def compiled(model, loss):
    model.compile("sgd", loss)
    return model


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (classifier, {"early_exit": 70}, "from 0 to 1"),
        (classifier, {"noise": None}, "no draws to skip"),
        (lambda: classifier(activation="sigmoid"), {}, "sigmoid for each label"),
        (lambda: compiled(classifier(), keras.losses.BinaryCrossentropy(True)), {}, "its loss"),
        (lambda: compiled(classifier(units=1), "mse"), {"outputs": "invariant"}, "its loss"),
        (lambda: classifier(units=1, activation="relu"), {}, "probability or a logit"),
        (lambda: classifier(layers.Reshape((3, 1))), {"noise": 0.1}, "have the shapes"),
        (lambda: classifier(layers.Softmax(0)), {}, "depends on the others"),
    ],
)
def test_refusals(make, options, message):
    with pytest.raises(ValueError, match=message):
        kcm.KCM(make(), **{"noise": Flip(), "early_exit": 0.7} | options)
