"""`fit` on two logical CPU devices."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_kcm as kcm
from tests.helpers import assert_mean, assert_same_weights, dense_net, graph, sparse_loss, table


def test_replicas_draw_their_own_noise_lambdas_and_partners(mirrored):
    with mirrored.scope():
        smoothed, mixup = kcm.layers.KernelConvoluted(layers.Identity(), 0.5, 4), kcm.layers.Mixup()
        smoothed.build((None, 1))

    def draw():
        return smoothed(tf.zeros((4000, 1)), training=True), mixup(tf.eye(30), training=True)

    outputs = graph(lambda: mirrored.run(draw))()
    (noise0, mixed0), (noise1, mixed1) = mirrored.experimental_local_results(outputs)
    assert_mean(noise1.numpy() ** 2, 0.25**2)
    assert_mean(noise0.numpy() * noise1.numpy(), 0)
    assert not np.allclose(np.diag(mixed0), np.diag(mixed1))
    assert not np.array_equal(mixed0.numpy() > 0, mixed1.numpy() > 0)


def test_replicas_draw_their_own_views_and_boxes_and_follow_the_probability(mirrored):
    x = np.random.default_rng(0).random((30, 4, 4, 1), np.float32)
    with mirrored.scope():
        views = kcm.noise.Compose(kcm.noise.Flip(), kcm.noise.Shift(1))
        smoothed = kcm.layers.KernelConvoluted(layers.Flatten(), views, outputs="invariant")
        mixer = kcm.layers.CutMix()
        smoothed.build(x.shape)
    step = graph(lambda: mirrored.run(lambda: [f(x, training=True) for f in (smoothed, mixer)]))
    first, second = mirrored.experimental_local_results(step())
    assert not any(map(np.allclose, first, second))
    mixer.probability = 0
    for _, mixed in mirrored.experimental_local_results(step()):
        np.testing.assert_array_equal(mixed, x)


@pytest.mark.parametrize(
    ("rows", "synchronized", "reduction"),
    [
        (16, False, "mean"),
        (11, False, "sum"),
        (3, False, "mean"),
        (9, False, "mean"),
        pytest.param(9, True, "mean", marks=[pytest.mark.slow, pytest.mark.oldest]),
    ],
    ids=["even", "uneven-sum", "uneven-first", "empty-replica", "synchronised"],
)
def test_two_replicas_match_one_device(mirrored, rows, synchronized, reduction):
    x, y = table(rows)

    def run(strategy):
        with strategy.scope():
            middle = [layers.BatchNormalization(synchronized=True)] if synchronized else []
            model = kcm.KCM(dense_net(4, 3, *middle, kernel_regularizer="l2"))
            model.compile("sgd", sparse_loss(reduction=reduction), metrics=["accuracy"])
        history = model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0).history
        scores = model.evaluate(x, y, batch_size=8, verbose=0)
        return model, [*history.values()], scores, model.predict(x, batch_size=8, verbose=0)

    one, two = run(tf.distribute.get_strategy()), run(mirrored)
    assert_same_weights(one[0], two[0], atol=1e-5 if synchronized else 1e-6)
    if reduction == "mean":  # Keras logs a summed loss per batch, which depends on the split.
        np.testing.assert_allclose(one[1], two[1], atol=1e-5)
        np.testing.assert_allclose(one[2], two[2], atol=1e-5)
    np.testing.assert_allclose(one[3], two[3], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("synchronized", [pytest.param(False, marks=pytest.mark.oldest), True])
def test_subsampled_chunked_training_with_an_empty_replica(mirrored, synchronized, tmp_path):
    x, y = table(9)
    with mirrored.scope():
        base = dense_net(
            4, 3, layers.BatchNormalization(synchronized=synchronized), layers.Dropout(0.1)
        )
        model = kcm.KCM(base, 0.1, 6, mixup=1.0, gradient_samples=2, chunk_size=2)
        model.compile("adam", sparse_loss(), metrics=["accuracy"])
    before = base.get_weights()[0]
    history = model.fit(x, y, batch_size=8, epochs=2, verbose=0).history
    assert all(np.isfinite(value).all() for value in [history["loss"], *model.get_weights()])
    assert not np.array_equal(before, base.get_weights()[0])

    model.save(tmp_path / "model.keras")
    expected = keras.saving.load_model(tmp_path / "model.keras", compile=False)(x).numpy()
    np.testing.assert_allclose(model.predict(x, batch_size=8, verbose=0), expected, atol=1e-5)
    scores = [sparse_loss()(y, expected), np.mean(expected.argmax(1) == y)]
    np.testing.assert_allclose(model.evaluate(x, y, batch_size=8, verbose=0), scores, atol=1e-5)


def test_loss_is_scaled_as_keras_scales_it(mirrored):
    def run(wrap):
        with mirrored.scope():
            model = wrap(dense_net(kernel_regularizer="l2"))
            model.compile("sgd", sparse_loss())
        return model, model.fit(*table(16), batch_size=8, shuffle=False, verbose=0).history["loss"]

    plain, wrapped = run(lambda base: base), run(kcm.KCM)
    assert_same_weights(plain[0], wrapped[0])
    np.testing.assert_allclose(plain[1], wrapped[1], atol=1e-6)


def linear_model(strategy, optimizer, **options):
    with strategy.scope():
        dense = layers.Dense(1, kernel_initializer="ones", **options)
        model = kcm.KCM(keras.Sequential([keras.Input((1,)), dense]), **options)
        model.compile(optimizer(), "mse")
    return model


@pytest.mark.parametrize("clipping", [{}, {"clipvalue": 1.0}])
@pytest.mark.parametrize("replica", [0, 1])
def test_an_overflow_on_any_replica_skips_the_step(mirrored, replica, clipping):
    model = linear_model(mirrored, lambda: keras.optimizers.SGD(**clipping), dtype="mixed_float16")
    y = np.ones((2, 1))
    y[replica] = 1000
    model.fit(np.ones((2, 1)), y, shuffle=False, verbose=0)
    assert [w.item() for w in model.get_weights()] == [1, 0]
    assert model.optimizer.dynamic_scale == 2**14


@pytest.mark.parametrize("clipping", ["global_clipnorm", "clipnorm", "clipvalue"])
def test_gradients_are_clipped_as_on_one_device(mirrored, clipping):
    def step(strategy):
        model = linear_model(strategy, lambda: keras.optimizers.SGD(1.0, **{clipping: 0.5}))
        model.fit(np.array([[1.0], [2]]), np.array([9.0, 5]), shuffle=False, verbose=0)
        return model

    assert_same_weights(step(tf.distribute.get_strategy()), step(mirrored))


def test_gradient_accumulation_is_refused_with_its_cause(mirrored):
    model = linear_model(mirrored, lambda: keras.optimizers.SGD(gradient_accumulation_steps=2))
    with pytest.raises(ValueError, match="`gradient_accumulation_steps` on several replicas"):
        model.fit(np.ones((2, 1)), np.ones(2), verbose=0)
