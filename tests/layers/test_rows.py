"""Draws share a pass wherever rows are independent, and nowhere else."""

import functools
import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_kcm as kcm
from keras_kcm.layers._network.network import Network
from keras_kcm.layers._network.rows import Rows
from tests.helpers import dense_net, graph
from tests.models.zoo import STATELESS

W = np.float32(np.random.default_rng(0).normal(size=(6, 6)))
X = np.float32(np.random.default_rng(1).normal(size=(6, 6, 6)))  # Any axis could pass for another.


def size(x):
    return ops.shape(x)[0]


ALONE = {
    "cos": ops.cos,
    "gelu": lambda x: ops.gelu(x, approximate=False) + ops.silu(x),
    "centred": lambda x: x - ops.mean(x, (1, 2), keepdims=True),
    "product": lambda x: ops.softmax(x @ ops.swapaxes(x, 1, 2)) @ x @ W,
    "einsum": lambda x: ops.einsum("bij,jk->bki", x, W),
    "rows last": lambda x: ops.transpose(W @ ops.transpose(x[:, 0])),
    "heads": lambda x: ops.max(ops.reshape(x, (size(x), -1, 2, 3)), 2),
    "merged": lambda x: ops.reshape(ops.tanh(ops.reshape(x, (-1, 6)) @ W), (-1, 36)),
    "class token": lambda x: ops.concatenate([ops.tile(W[None, :1], (size(x), 1, 1)), x], 1),
    "positions": lambda x: x + ops.broadcast_to(W, ops.shape(x)) + ops.ones((size(x), 1, 1)),
    "slices": lambda x: x[..., None, ::2][:, 1, :, 0][..., None] + x[:, ::-1, 1:4],
    "pieces": lambda x: (
        ops.stack(ops.split(x, 2, 2), 1) + ops.unstack(x, axis=1)[0][:, None, None, :3]
    ),
    "lookup": lambda x: ops.take(W, ops.argmax(x, -1), 0) + ops.one_hot(ops.argmin(x, 1), 6),
    "running sum": lambda x: ops.pad(ops.cumsum(ops.flip(x, 2), 1), [(0, 0), (1, 0), (0, 0)]),
    "branch": lambda x: tf.cond(tf.shape(x)[1] > 2, lambda: x, lambda: -x),
    "function": graph(
        lambda x: tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y @ W), (0, x))[1]
    ),
}
NOT_ALONE = {
    "range": lambda x: (x - ops.min(x)) / (ops.max(x) - ops.min(x)),
    "mean": lambda x: x - ops.mean(x, 0),
    "softmax": lambda x: ops.softmax(x, 0),
    "turned softmax": lambda x: ops.transpose(ops.softmax(ops.transpose(x))),
    "gram": lambda x: ops.sum(x[:, 0] @ ops.transpose(x[:, 0]), 1),
    "covariance": lambda x: x[:, 0] @ (ops.transpose(x[:, 0]) @ x[:, 0]),
    "einsum": lambda x: ops.einsum("aij,bij->ai", x, x),
    "outer": lambda x: ops.mean(x[:, None] * x[None], 1),
    "rolled": lambda x: ops.roll(x, 1, 0),
    "reversed": lambda x: x[::-1],
    "first": lambda x: x - x[:1],
    "running sum": lambda x: ops.cumsum(x, 0),
    "count": lambda x: x / ops.cast(size(x), "float32"),
    "count in Python": lambda x: x / (x.shape[0] or 1),
    "cast count": lambda x: x / ops.cast(x.shape[0] or 1, "float32"),
    "capped count": lambda x: x * ops.cast(ops.minimum(size(x), 4), "float32"),
    "position": lambda x: x + ops.cast(ops.arange(size(x)), "float32")[:, None, None],
    "shuffled": lambda x: ops.reshape(ops.transpose(x, (1, 0, 2)), (-1, 6, 6)),
    "folded": lambda x: ops.transpose(ops.reshape(x, (6, -1, 6)), (1, 0, 2)),
    "pairs": lambda x: ops.reshape(ops.softmax(ops.reshape(x, (-1, 24))), (-1, 6, 6)),
    "gathered": lambda x: ops.take(x, ops.argmax(x[:, 0, :1], -1), 0),
    "doubled": lambda x: ops.concatenate([x, x], 0)[1:][: size(x)],
    "as an image": lambda x: ops.average_pool(x[None], 3, 1, "same")[0],
    "branch": lambda x: tf.cond(tf.reduce_max(x) >= X.max(), lambda: x, lambda: -x),
    "loop": lambda x: tf.while_loop(lambda y: tf.reduce_max(y) < 9, lambda y: [y + 0.1], [x])[0],
    "second round": lambda x: tf.while_loop(
        lambda i, *_: i < 2,
        lambda i, a, b: (i + 1, x, b + tf.reduce_sum(a, 0)),
        (0, tf.zeros((0, 6, 6)), x),
        (tf.TensorShape(()), tf.TensorShape((None, 6, 6)), tf.TensorShape((None, 6, 6))),
    )[2],
    "scan": lambda x: tf.scan(tf.add, x),
}


def rows_of(function, shape=X.shape[1:], training=False):
    specs = keras.tree.map_shape_structure(lambda own: keras.KerasTensor((None, *own)), shape)
    return Network(function).facts(specs, training).rows


def is_truly_alone(function, x):
    halves = [
        keras.tree.map_structure(lambda p, i=i: tf.constant(p[i : i + 2]), x) for i in (0, 2, 4)
    ]
    whole = function(keras.tree.map_structure(tf.constant, x))
    swapped = function(keras.tree.map_structure(lambda p: tf.constant(p[[1, 0, 2, 3, 4, 5]]), x))
    apart = np.concatenate(list(map(function, halves)))
    return np.allclose(whole, apart, atol=1e-4) and np.allclose(whole[0], swapped[1], atol=1e-4)


@pytest.mark.parametrize("name", ALONE)
def test_operations_on_each_row_are_known(name):
    assert is_truly_alone(ALONE[name], X)
    assert rows_of(ALONE[name]) is Rows.ALONE


@pytest.mark.parametrize("name", NOT_ALONE)
def test_operations_across_rows_are_never_taken_for_those(name):
    assert not is_truly_alone(NOT_ALONE[name], X)
    assert rows_of(NOT_ALONE[name]) is not Rows.ALONE


def made(name):
    cls = getattr(layers, name)
    values = {"dims": (2, 1), "activation": "tanh", "axes": 1}
    needed = [
        p for p in inspect.signature(cls.__init__).parameters.values() if p.default is p.empty
    ]
    options = {p.name: values.get(p.name, 2) for p in needed[1:] if p.kind is not p.VAR_KEYWORD}
    options |= {
        "Discretization": {"bin_boundaries": [9.0]},
        "MelSpectrogram": {
            "fft_length": 16,
            "sequence_stride": 8,
            "num_mel_bins": 4,
            "top_db": 9.0,
        },
        "STFTSpectrogram": {"frame_length": 16},
    }.get(name, {})
    return cls(**options)


@pytest.mark.parametrize("name", [name for name in STATELESS if hasattr(layers, name)])
def test_keras_layers_that_the_zoo_leaves_out(name):
    rng, layer = np.random.default_rng(0), made(name)
    x = keras.tree.map_shape_structure(
        lambda shape: np.float32(rng.random((6, *shape)).T * np.arange(1, 255, 50)).T,
        STATELESS[name],
    )
    for training in (False, True):
        call = functools.partial(layer, training=training)
        np.testing.assert_array_equal(call(x), call(x))
        found = rows_of(layer, STATELESS[name], training) is Rows.ALONE
        assert is_truly_alone(call, x) if found else name.endswith(("Equalization", "Spectrogram"))
    assert not layer.non_trainable_variables


@pytest.mark.parametrize("name", ["Equalization", "MelSpectrogram"])
def test_two_of_them_read_the_whole_batch(name):
    x = np.float32(
        np.random.default_rng(0).random((6, *STATELESS[name])).T * np.arange(1, 255, 50)
    ).T
    base = made(name)
    assert not is_truly_alone(functools.partial(base, training=True), x)
    assert rows_of(base, STATELESS[name], training=True) is not Rows.ALONE


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
        lambda: keras.Sequential([layers.Masking(), layers.GRU(2)]),
        lambda: layers.Conv1D(2, 2, dilation_rate=2, padding="causal"),
        lambda: layers.Conv1D(2, 2, groups=2),
        lambda: layers.GroupNormalization(2),
        lambda: keras.Sequential([layers.LayerNormalization(), layers.BatchNormalization()]),
    ],
)
@pytest.mark.parametrize("steps", [6, None])
def test_common_layers_share_a_pass(make, steps):
    layer = make()
    assert is_truly_alone(layer, X)
    assert rows_of(layer, (steps, 6)) is Rows.ALONE


def test_masked_attention_shares_a_pass():
    x = inputs = keras.Input((None, 6))
    x = layers.Masking()(x)
    x = layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)
    model = keras.Model(inputs, layers.GlobalAveragePooling1D()(layers.Attention()([x, x])))
    assert rows_of(model, (None, 6)) is Rows.ALONE


def test_a_saved_model_is_read_too(tmp_path):
    for name, function, found in ("a", ops.cos, Rows.ALONE), ("b", NOT_ALONE["mean"], Rows.MIXED):
        kcm.export_reusable(dense_net(4, 3, layers.Lambda(function)), tmp_path / name)
        assert rows_of(kcm.layers.Reusable(tmp_path / name), (4,)) is found


class Sizes(layers.Layer):
    """Notes the size of each real batch."""

    def __init__(self, function=ops.cos):
        super().__init__()
        self.function, vars(self)["seen"] = function, []

    def call(self, x):
        if tf.executing_eagerly():
            self.seen.append(len(x))
        return self.function(x)


def passes(layer, x, count=40, **options):
    answer = kcm.KCM(layer, 0.1, inference_samples=count, seed=0, **options)(x)
    return sorted(layer.seen), answer


def test_a_custom_layer_takes_all_draws_in_one_pass():
    sizes, answer = passes(Sizes(), np.zeros((1, 1)), 40_000)
    assert sizes == [1, 39_999]
    # The pairs' cosines are equal, and have a standard deviation near 0.1 ** 2 / sqrt(2).
    assert abs(answer[0, 0] - np.exp(-(0.1**2) / 2)) < 5 * 0.1**2 / np.sqrt(2 * 20_000)


def test_the_user_vouches_for_an_unknown_operation_but_not_against_a_known_one():
    def unknown(x):
        return tf.linalg.det(x)

    sizes, answer = passes(Sizes(unknown), X[:2])
    assert sizes == [2] * 40
    sizes, shared = passes(Sizes(unknown), X[:2], independent_rows=True)
    assert sizes == [2, 78]
    np.testing.assert_allclose(shared, answer, 1e-5)
    mixing = Sizes(lambda x: ops.softmax(unknown(x), 0))
    assert passes(mixing, X[:2], independent_rows=True)[0] == [2] * 40


def test_a_shared_pass_is_bounded_by_its_widest_tensor():
    wide = Sizes(lambda x: ops.max(x[:, None] * x[:, :, None], 1))
    assert max(passes(wide, np.ones((8, 1024)), 10)[0]) * 1024**2 <= 2**25
