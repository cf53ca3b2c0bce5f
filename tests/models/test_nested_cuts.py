"""`at` and `output_layer` inside nested models, and at a tied embedding."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_kcm as kcm
from keras_kcm.layers._network.network import Network
from keras_kcm.noise import Empirical
from tests.helpers import table

X, OFFSET = table()[0], np.float32([0.5, -1, 2, 0])


def block(name):
    """`x + tanh(hidden(x))`, whose input passes `hidden` by."""
    x = keras.Input((4,))
    hidden = layers.Activation("tanh", name="tanh")(layers.Dense(4, name="hidden")(x))
    return keras.Model(x, layers.Add(name=f"{name}_sum")([x, hidden]), name=name)


def nested():
    backbone = keras.Sequential([keras.Input((4,)), block("a"), block("b")], name="backbone")
    return keras.Sequential([keras.Input((4,)), backbone, layers.Dense(2, name="head")])


def by_hand(base, offsets=(0, 0), after=0):
    x = X
    for part, offset in zip(base.layers[0].layers, offsets, strict=True):
        kernel, bias = part.get_weights()
        x = x + np.tanh(x @ kernel + bias - offset)
    return x - after


@pytest.mark.parametrize(
    ("at", "where"),
    [
        ("backbone/a/hidden", {"offsets": (OFFSET, 0)}),
        ("b/hidden", {"offsets": (0, OFFSET)}),
        ("b_sum", {"after": OFFSET}),
        ("backbone", {"after": OFFSET}),
    ],
)
def test_the_noise_is_on_the_output_of_that_inner_layer(at, where, tmp_path):
    base = nested()
    config, model = base.get_config(), kcm.KCM(base, Empirical([OFFSET]), mixup=0.2, at=at)
    expected = base.layers[1](by_hand(base, **where))
    np.testing.assert_allclose(model(X), expected, atol=1e-5)
    model.save(tmp_path / "model.keras")
    np.testing.assert_allclose(
        keras.saving.load_model(tmp_path / "model.keras")(X), expected, atol=1e-5
    )
    assert base.get_config() == config


@pytest.mark.parametrize("last", ["backbone", "b_sum"])
def test_a_backbone_keeps_the_noise_within_it(last, tmp_path):
    base = nested()
    for at, where in ("a/hidden", {"offsets": (OFFSET, 0)}), ("b_sum", {"after": OFFSET}):
        kcm.export_reusable(kcm.KCM(base, Empirical([OFFSET]), at=at), tmp_path, output_layer=last)
        loaded = tf.saved_model.load(tmp_path)
        np.testing.assert_allclose(loaded(X), by_hand(base, **where), atol=1e-5)
        assert len(loaded.trainable_variables) == 4


def test_the_features_are_a_layer_of_that_name_or_what_feeds_the_head():
    body = keras.Sequential([layers.Dense(3, name="features"), layers.Dense(5)], name="body")
    named = Network(keras.Sequential([keras.Input((4,)), body, layers.Dense(2)]))
    assert named.features() == "body/features"
    inputs = keras.Input((4,))
    pooled = Network(keras.Model(inputs, layers.Dense(2)(keras.ops.cos(inputs))))
    np.testing.assert_allclose(pooled.up_to(pooled.features())(X), np.cos(X), 1e-5)


def test_a_nested_model_that_is_called_with_a_mode_runs_as_in_the_base():
    inner = [layers.BatchNormalization(), layers.Dense(4, name="cut"), layers.BatchNormalization()]
    inputs = keras.Input((4,))
    base = keras.Model(
        inputs, keras.Sequential([keras.Input((4,)), *inner])(inputs, training=False)
    )
    y = kcm.KCM(base, 1e-7, at="cut")(X, training=True)
    np.testing.assert_allclose(y, base(X, training=True), atol=1e-5)


def test_names_that_do_not_settle_a_place():
    with pytest.raises(ValueError, match=r"'backbone/a/hidden', 'backbone/b/hidden'"):
        kcm.KCM(nested(), 0.1, at="hidden")
    inputs, twice = keras.Input((4,)), block("twice")
    with pytest.raises(ValueError, match="called 2 times"):
        kcm.KCM(keras.Model(inputs, twice(twice(inputs))), 0.1, at="hidden")
    x = keras.Input((4,))
    both = keras.Model(x, [layers.Dense(1)(x), layers.Dense(1)(layers.Dense(1, name="idle")(x))])
    with pytest.raises(ValueError, match="No layer reads"):
        kcm.KCM(keras.Model(inputs, layers.Dense(1)(both(inputs)[0])), 0.1, at="idle")
    wrapper = layers.Pipeline([layers.Dense(2, name="within")], name="outer")
    base = keras.Sequential([inputs, keras.Sequential([wrapper], name="m"), layers.Dense(1)])
    with pytest.raises(ValueError, match="Pass `at='m/outer'`"):
        kcm.KCM(base, 0.1, at="within")
    assert kcm.KCM(base, 0.1, at="m/outer").built


class Tied(layers.Embedding):
    def call(self, x, reverse=False):
        return x @ keras.ops.transpose(self.embeddings) if reverse else super().call(x)

    def compute_output_spec(self, x, reverse=False):
        return keras.KerasTensor((*x.shape[:-1], 5) if reverse else (*x.shape, 4))


def test_a_tied_embedding_is_cut_at_its_lookup():
    tied, tokens = Tied(5, 4, "normal", name="tied"), np.array([[1, 4, 0]])
    backbone = keras.Sequential([keras.Input((3,), dtype="int32"), tied, layers.Activation("tanh")])
    inputs = keras.Input((3,), dtype="int32")
    base = keras.Model(inputs, tied(backbone(inputs), reverse=True))
    (rows,) = tied.get_weights()
    y = kcm.KCM(base, Empirical([OFFSET]), at="tied")(tokens)
    np.testing.assert_allclose(y, np.tanh(rows[tokens] - OFFSET) @ rows.T, atol=1e-6)


def test_strings_come_as_lists_arrays_or_columns():
    import pandas as pd

    words = layers.TextVectorization(vocabulary=["good", "bad"], output_sequence_length=2)
    steps = [layers.Embedding(4, 2, name="cut"), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    base = keras.Sequential([keras.Input((), dtype="string"), words, *steps])
    model, text = kcm.KCM(base, 1e-7, mixup=0.2, at="cut"), ["good", "bad bad", "é"]
    model.compile("sgd", "mse")
    history = model.fit(text, [1, 0, 0], validation_data=(text, [1, 0, 0]), verbose=0).history
    expected = base(tf.constant(text))
    assert history["val_loss"][0] == pytest.approx(np.mean((expected[:, 0] - [1, 0, 0]) ** 2), 1e-4)
    for form in (text, np.array(text), np.array(text, object), pd.Series(text)):
        np.testing.assert_allclose(model.predict(form, verbose=0), expected, atol=1e-6)
