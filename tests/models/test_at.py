"""Smoothing and mixing after a layer, and mixing beside discrete inputs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_kcm as kcm
from keras_kcm.layers import Mixup
from tests.helpers import assert_mean

TOKENS = np.array([[1, 2, 3, 4], [5, 1, 0, 0], [2, 0, 0, 0], [3, 3, 5, 0]])
TARGETS = np.float32([[1], [-2], [3], [0]])


def text_model():
    embedding = layers.Embedding(6, 3, "normal", mask_zero=True, name="embedding")
    steps = [layers.Activation("tanh"), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    return keras.Sequential([keras.Input((None,), dtype="int32"), embedding, *steps])


def after_embedding(base, vectors):
    kernel, bias = base.layers[-1].get_weights()
    real = (TOKENS > 0)[..., None]
    return (np.tanh(vectors) * real).sum(1) / real.sum(1) @ kernel + bias


def first_loss(model, x, y):
    model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
    return model.train_on_batch(x, y)


def test_the_noise_is_on_that_layers_output_and_the_mask_holds(tmp_path):
    base, offset = text_model(), np.float32([0.5, -1, 2])
    vectors = base.layers[0].get_weights()[0][TOKENS]
    expected = (
        after_embedding(base, vectors - offset) + after_embedding(base, vectors + offset)
    ) / 2
    model = kcm.KCM(base, kcm.noise.Empirical([offset, -offset]), at="embedding", mixup=0.2)
    np.testing.assert_allclose(model(TOKENS), expected, atol=1e-6)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(TOKENS), expected, atol=1e-6)
    assert len(loaded.trainable_weights) == 3


def test_vectors_are_mixed_where_neither_row_is_padding():
    base = text_model()
    vectors = base.layers[0].get_weights()[0][TOKENS]
    pairing = Mixup(seed=3).pair([vectors])
    share, partner = pairing.share.numpy()[:, None], pairing.partner.numpy()
    both = share * ((TOKENS > 0) & (TOKENS[partner] > 0))
    outputs = after_embedding(base, vectors + both[..., None] * (vectors[partner] - vectors))
    expected = np.mean((outputs - TARGETS - share * (TARGETS[partner] - TARGETS)) ** 2)
    model = kcm.KCM(base, mixup=Mixup(seed=3), at="embedding")
    assert first_loss(model, TOKENS, TARGETS) == pytest.approx(expected, rel=1e-5)


def test_what_bypasses_the_layer_is_mixed_too_and_gets_no_noise():
    a, b = keras.Input((1,)), keras.Input((1,))
    cut = layers.Dense(1, kernel_initializer="ones", name="cut")(a)
    base, x = (
        keras.Model([a, b], layers.Concatenate()([cut, b, a])),
        np.float32(range(2000))[:, None],
    )
    change = kcm.KCM(base, 0.5, at="cut")([x, -x], training=True) - base([x, -x])
    assert not np.any(change[:, 1:])
    assert_mean(change[:, 0] ** 2, 0.25)
    # A linear model fits blended labels exactly only if every path is mixed alike.
    assert first_loss(kcm.KCM(base, mixup=1.0, at="cut"), [x, -x], np.hstack([x, -x, x])) < 1e-6


@pytest.mark.parametrize("form", ["pooling", "attention", "input"])
def test_a_mask_given_as_an_argument_keeps_padding_out_of_the_mix(form):
    """Every real step is 1 and padding is 10, so any mean over real steps is 1."""
    tokens, table = keras.Input((None,), dtype="int32"), np.float32([[10]] + [[1]] * 5)
    inputs, x, at = tokens, TOKENS, "embedding"
    vectors, mask = layers.Embedding(6, 1, weights=[table], name=at)(tokens), tokens != 0
    if form == "input":
        inputs = vectors, mask = [keras.Input((4, 1)), keras.Input((4,), dtype="bool")]
        x, at = [table[TOKENS], TOKENS > 0], None
    if form == "attention":
        attention = layers.MultiHeadAttention(1, 1, kernel_initializer="ones")
        mean = attention(vectors, vectors, attention_mask=mask[:, None])[:, 0]
    else:
        mean = layers.GlobalAveragePooling1D()(vectors, mask=mask)
    model = kcm.KCM(keras.Model(inputs, mean), mixup=Mixup(seed=3), at=at)
    assert first_loss(model, x, np.ones((4, 1))) < 1e-10


def test_a_mask_leaves_the_mixing_of_another_sequence_alone():
    inputs = a, b, mask = [keras.Input((4, 1)), keras.Input((4, 1)), keras.Input((4,), dtype=bool)]
    pool = layers.GlobalAveragePooling1D
    base = keras.Model(inputs, pool()(b) + 0 * pool()(a, mask=mask))
    x = np.float32(TOKENS[..., None])
    assert first_loss(kcm.KCM(base, mixup=Mixup(seed=3)), [x, x, TOKENS > 0], x.mean(1)) < 1e-10


def coder(activation=None):
    inputs = keras.Input((1,))
    code = layers.Dense(1, activation, activity_regularizer="l2")(inputs)
    return keras.Model(inputs, [code, layers.Dense(1)(layers.Dense(2, name="cut")(code))])


def test_an_output_that_also_feeds_the_layer_is_regularised_once():
    base, y = coder(), [TARGETS, TARGETS]
    expected = first_loss(base, TARGETS, y)
    np.testing.assert_allclose(first_loss(kcm.KCM(base, at="cut"), TARGETS, y), expected, 1e-6)
    with pytest.raises(ValueError, match="can run only once"):
        kcm.KCM(coder("sigmoid"), at="cut")


def test_a_head_with_state_beside_the_layer_keeps_its_logits():
    inputs = keras.Input((1,))
    saturated = layers.Dense(1, "sigmoid", kernel_initializer=keras.initializers.Constant(50))
    side = keras.Sequential([layers.BatchNormalization(beta_initializer="ones"), saturated])(inputs)
    base = keras.Model(inputs, [side, layers.Dense(1)(layers.Dense(2, name="cut")(inputs))])
    model = kcm.KCM(base, mixup=1.0, at="cut")
    model.compile("sgd", ["binary_crossentropy", None])
    loss = model.train_on_batch(np.ones((2, 1)), [np.zeros((2, 1))] * 2)
    np.testing.assert_allclose(loss, 50, 1e-5)


class Counter(layers.Layer):
    rows = 0

    def call(self, x):
        self.rows += len(x) if tf.executing_eagerly() else 0
        return x


def test_what_comes_before_runs_once():
    before, after = Counter(name="cut"), Counter()
    kcm.KCM(keras.Sequential([keras.Input((1,)), before, after]), 0.1, 6, at="cut")(TARGETS)
    assert (before.rows, after.rows) == (4, 24)


def test_offsets_of_the_input_are_not_loaded_for_a_layer(tmp_path):
    steps = [layers.Identity(name="cut"), layers.Activation("relu")]
    base = keras.Sequential([keras.Input((1,)), *steps])
    kcm.KCM(base, 5.0, seed=1).save_weights(tmp_path / "input.weights.h5")
    model = kcm.KCM(base, 5.0, seed=2, at="cut")
    expected = model(0 * TARGETS)
    model.load_weights(tmp_path / "input.weights.h5")
    np.testing.assert_array_equal(model(0 * TARGETS), expected)


class Recorder(layers.Layer):
    def call(self, x):
        vars(self)["seen"] = x
        return x


@pytest.mark.parametrize("one_table", [False, True])
def test_a_discrete_input_is_its_partners_with_probability_lambda(one_table):
    rows, recorder = np.arange(3000, dtype="float32")[:, None], Recorder()
    if one_table:
        inputs = keras.Input((2,))
        x, number, index = np.hstack([rows, rows]), inputs[:, :1], inputs[:, 1:]
    else:
        inputs = number, index = [keras.Input((1,)), keras.Input((1,), dtype="int32")]
        x = [rows, rows.astype("int32")]
    lookup = layers.Embedding(3000, 1, weights=[rows])
    base = keras.Model(inputs, recorder(layers.Concatenate()([number, lookup(index)[:, 0]])))
    first_loss(kcm.KCM(base, mixup=Mixup(seed=3)), x, np.hstack([rows, rows]))
    pairing, (numbers, indices) = Mixup(seed=3).pair([rows]), recorder.seen.numpy().T
    share, partner, own = pairing.share.numpy(), pairing.partner.numpy(), rows[:, 0]
    np.testing.assert_allclose(numbers, own + share * (partner - own), atol=1e-3)
    assert ((indices == own) | (indices == partner)).all()
    for half in (share < 0.25, share >= 0.25):
        assert_mean((indices == partner)[half] - share[half], 0)


class Custom(keras.Model):
    def call(self, x):
        return x


def awkward():
    inputs, twice = keras.Input((3, 2), name="in"), layers.Dense(2, name="twice")
    inner = keras.Sequential([layers.Dense(2, name="hidden")], name="inner")
    states = layers.GRU(2, return_state=True, name="gru")(inner(twice(twice(inputs))))
    bins = layers.Discretization([0.0], name="bins")(states[0])
    return keras.Model(inputs, layers.Dense(1, name="head")(bins))


@pytest.mark.parametrize(
    ("at", "reason"),
    [
        ("twice", "called 2 times"),
        ("gru", "returns 2 tensors"),
        ("bins", "not dense floats"),
        ("head", "No layer reads"),
        ("in", "is an input"),
        ("haed", r"nearest are \['head'"),
    ],
)
def test_a_layer_that_cannot_be_cut_at(at, reason):
    with pytest.raises(ValueError, match=reason):
        kcm.KCM(awkward(), 0.1, at=at)


def test_other_refusals():
    with pytest.raises(ValueError, match="`call` of its own"):
        kcm.KCM(Custom(), 0.1, at="dense")
    with pytest.raises(ValueError, match="as `at`"):
        kcm.KCM(text_model(), mixup=0.2)
    with pytest.raises(ValueError, match="says nothing of its input"):
        kcm.robustness.certify(kcm.KCM(text_model(), 0.1, at="embedding"), TOKENS)
