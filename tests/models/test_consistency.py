"""The consistency objective against NumPy, with noise whose draws are known."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import keras_kcm as kcm
from tests.helpers import assert_same_weights, dense_net, sparse_loss, table

X, Y = table(7)
WEIGHTS = np.arange(7, dtype="float32")
OFFSET = np.float32([0.5, -1, 0.3, 2])


def paired(base, consistency=10.0, **options):
    """Its two draws are `OFFSET` and its negative, in either order."""
    noise = kcm.noise.Empirical([OFFSET, -OFFSET])
    return kcm.KCM(base, noise, 2, sampling="antithetic", consistency=consistency, **options)


def objective(parameters, y, weight):
    """For each example, in float64."""
    a, b, c, d = (np.float64(p) for p in parameters)
    logits = np.stack([np.tanh((X + sign * OFFSET) @ a + b) @ c + d for sign in (1, -1)])
    logits = np.concatenate([0 * logits, logits], -1) if logits.shape[-1] == 1 else logits
    each = special.softmax(logits, -1)
    mean = each.mean(0)
    own = -np.log(each[:, np.arange(len(y)), y]).mean(0)
    return (
        own + weight * special.rel_entr(mean, each).sum(-1).mean(0) + special.entr(mean).sum(-1) / 2
    )


@pytest.mark.parametrize(
    ("outputs", "activation", "loss", "divisor"),
    [
        (3, None, sparse_loss(), 7),
        (3, "softmax", "sparse_categorical_crossentropy", 7),
        (3, None, sparse_loss(reduction="sum"), 1),
        (1, "sigmoid", "binary_crossentropy", 7),
        (1, None, keras.losses.BinaryCrossentropy(True, reduction="mean_with_sample_weight"), 21),
    ],
)
def test_the_loss_and_its_gradient_are_numpys(outputs, activation, loss, divisor):
    base, y = dense_net(4, outputs, activation=activation), Y % max(outputs, 2)
    before, model = base.get_weights(), paired(base)
    model.compile(keras.optimizers.SGD(1.0), loss)
    logged = model.train_on_batch(X, y, WEIGHTS)

    def total(parameters):
        return objective(parameters, y, 10) @ WEIGHTS / divisor

    assert logged == pytest.approx(total(before), rel=1e-5)
    step = [old - new for old, new in zip(before, base.get_weights(), strict=True)]
    way = [np.random.default_rng(0).normal(size=p.shape) for p in before]
    ends = [total([p + h * d for p, d in zip(before, way, strict=True)]) for h in (1e-6, -1e-6)]
    slope = sum(np.vdot(g, d) for g, d in zip(step, way, strict=True))
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-3)


@pytest.mark.parametrize("training", [False, True])
def test_each_draw_is_what_a_call_averages(training):
    base = dense_net(4, 3, keras.layers.Dropout(0.5), activation="softmax")
    layers = [kcm.layers.KernelConvoluted(base, 0.5, 5, chunk_size=2, seed=0) for _ in range(2)]
    state = [variable.numpy() for variable in base.variables]
    draws = layers[0].each_draw(X, training=training)
    for variable, value in zip(base.variables, state, strict=True):
        variable.assign(value)
    assert draws.shape == (5 if training else 6, 7, 3) and np.ptp(draws, axis=0).min() > 0
    np.testing.assert_allclose(np.mean(draws, 0), layers[1](X, training=training), atol=1e-6)


@pytest.mark.slow
def test_two_replicas_take_the_step_of_one(mirrored):
    def trained(strategy):
        with strategy.scope():
            model = paired(dense_net(4, 3, kernel_regularizer="l2"))
            model.compile("sgd", sparse_loss())
        model.fit(X, Y, sample_weight=WEIGHTS, batch_size=6, shuffle=False, verbose=0)
        return model.base

    assert_same_weights(trained(mirrored), trained(tf.distribute.get_strategy()), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "jit"), [("mixed_float16", False), ("mixed_bfloat16", True)])
def test_mixed_precision(policy, jit):
    keras.mixed_precision.set_global_policy(policy)
    model = paired(dense_net(4, 3))
    expected = objective(model.base.get_weights(), Y, 10).mean()
    model.compile("sgd", sparse_loss(), jit_compile=jit)
    assert model.train_on_batch(X, Y) == pytest.approx(expected, rel=0.02)


def test_mixup_mixes_each_draws_loss():
    """All rows are the same, so mixing changes only the labels."""
    model = paired(dense_net(4, 3), mixup=kcm.layers.Mixup(1e6, seed=0))
    own = [objective(model.base.get_weights(), np.full(7, label), 10)[0] for label in (0, 1)]
    model.compile("sgd", sparse_loss())
    logged = model.train_on_batch(X[[0, 0]], np.array([0, 1]), np.float32([1, 1]))
    assert logged == pytest.approx(np.mean(own), rel=1e-3)


def test_a_saved_model_goes_on_exactly(tmp_path):
    model = kcm.KCM(dense_net(4, 3), 0.25, 2, consistency=10.0)
    model.compile("adam", sparse_loss())
    model.train_on_batch(X, Y)
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    for each in (model, loaded):
        each.train_on_batch(X, Y)
    assert loaded.consistency == 10
    assert_same_weights(model, loaded, atol=0)


def test_masked_classes_and_ignored_rows_cost_nothing():
    base, inputs = dense_net(4, 3), keras.Input((4,))
    masked = keras.ops.pad(base(inputs), [[0, 0], [0, 1]], constant_values=-3.4e38)
    expected, model = objective(base.get_weights(), Y, 10), paired(keras.Model(inputs, masked))
    model.compile("sgd", sparse_loss(ignore_class=2))
    assert model.train_on_batch(X, Y) == pytest.approx(expected[Y != 2].mean(), rel=1e-5)
    assert all(np.isfinite(weight).all() for weight in base.get_weights())


def own_crossentropy(y, logits):
    return keras.losses.categorical_crossentropy(y, logits, from_logits=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_samples": 1}, "`num_samples=2` or more"),
        ({"noise": None}, "Give a `noise`"),
        ({"gradient_samples": 1}, "every draw's gradient"),
        ({"consistency": -1}, "at least 0"),
        ({"loss": own_crossentropy}, "have the loss"),
        ({"loss": "mse"}, "have the loss"),
        ({"loss": "binary_crossentropy"}, "have the loss"),
        ({"middle": keras.layers.RepeatVector(2)}, r"shapes \[\(2, 3\)\]"),
    ],
)
def test_what_has_no_meaning_is_refused(options, message):
    options = {"noise": 0.1, "num_samples": 2, "consistency": 1.0} | options
    loss, middle = options.pop("loss", None), options.pop("middle", keras.layers.Identity())
    with pytest.raises(ValueError, match=message):
        model = kcm.KCM(dense_net(4, 3, middle), **options)
        model.compile("sgd", loss)
        model.train_on_batch(X, np.eye(3)[Y])
