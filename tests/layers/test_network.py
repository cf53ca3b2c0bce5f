"""What is found out about a base that hides it, and that finding it out leaves the base alone."""

import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_kcm as kcm
from keras_kcm._core.keras_internals import all_layers
from keras_kcm.layers._network import tf32
from tests.helpers import assert_mean, dense_net, graph, table


class Branching(layers.Layer):
    """A Python `if` on a tensor, which no graph can hold."""

    def __init__(self, then=lambda x: x):
        super().__init__()
        self.then = then

    def call(self, x):
        return self.then(x) if ops.max(x) > -1e9 else x

    def compute_output_shape(self, shape):
        return shape


def looked_up(x):
    return ops.take(np.float32([3, 1, 4, 1, 5]), ops.cast(x, "int32"))


@pytest.mark.parametrize(
    "steps",
    [
        lambda: [layers.Embedding(5, 2), Branching()],
        lambda: [Branching(), layers.Embedding(5, 2)],
        lambda: [Branching(looked_up)],
    ],
)
def test_indices_are_found_where_the_trace_fails(steps):
    with pytest.raises(ValueError, match="reads as integers"):
        kcm.KCM(keras.Sequential([keras.Input((3,)), *steps()]), 0.01)


def test_so_are_a_column_of_them_and_padding():
    mixed = Branching(lambda x: ops.stack([x[:, 0], looked_up(x[:, 1])], 1))
    base, x = keras.Sequential([keras.Input((2,)), mixed]), np.float32([[0.5, 2]])
    with pytest.raises(ValueError, match=r"exclude=\[1\]"):
        kcm.KCM(base, 0.01)
    np.testing.assert_allclose(kcm.KCM(base, kcm.noise.Gaussian([0.1, 0]))(x), [[0.5, 4]], 1e-6)
    base = keras.Sequential([keras.Input((2, 1)), Branching(), layers.Masking(-1.0)])
    assert kcm.KCM(base, 0.1)(np.float32([[[2], [-1]]]), training=True)[0, 1] == 0


def test_code_that_can_neither_be_traced_nor_tried_is_refused():
    def picky(x):
        raise KeyError("no ones here")

    with pytest.raises(ValueError, match=r"(?s)neither be traced nor run.*no ones here"):
        kcm.KCM(keras.Sequential([keras.Input((3,)), Branching(picky)]), 0.01)


def test_a_stored_model_opens_although_a_new_one_would_be_refused():
    base = keras.Sequential([keras.Input((3,)), layers.Embedding(5, 2)])
    config = kcm.KCM(base).get_config() | {"noise": kcm.KCM(dense_net(), 0.1).get_config()["noise"]}
    assert kcm.KCM.from_config(config).noise == kcm.noise.Gaussian(0.1)


@pytest.mark.parametrize(
    "real",
    [
        lambda x: ops.any(x != 0, -1),
        lambda x: ~ops.all(x == 0, -1),
        lambda x: ops.sum(ops.abs(x), -1) > 0,
        lambda x: x[..., 0] != 0,
    ],
)
@pytest.mark.parametrize("is_saved", [False, True])
def test_padding_that_custom_code_looks_for_is_left_alone(real, is_saved, tmp_path):
    count = layers.Lambda(lambda x: ops.sum(ops.cast(real(x), "float32"), 1) + x[:, 0, 0])
    base = keras.Sequential([keras.Input((3, 2)), count])
    if is_saved:
        kcm.export_reusable(base, tmp_path)
        base = kcm.layers.Reusable(tmp_path)
    x = np.tile(np.float32([[[1, 2], [3, 0], [0, 0]]]), (2000, 1, 1))
    assert_mean((kcm.KCM(base, 0.01)(x, training=True) - 3) ** 2, 0.01**2, slack=0)


def test_indices_are_found_within_a_saved_model(tmp_path):
    inputs = keras.Input((2,))
    outputs = layers.Embedding(5, 1)(inputs[:, 1]) + inputs[:, :1]
    kcm.export_reusable(keras.Model(inputs, outputs), tmp_path)
    with pytest.raises(ValueError, match=r"exclude=\[1\]"):
        kcm.KCM(kcm.layers.Reusable(tmp_path), 0.1)(np.ones((1, 2)))


class Product(layers.Layer):
    def call(self, x, soft_mask=1.0, gate=1.0, mask=1.0):
        return x * soft_mask * gate * mask


@pytest.mark.parametrize("keyword", ["soft_mask", "gate", "mask"])
def test_only_a_name_that_keras_reads_makes_a_mask(keyword):
    a, b = keras.Input((1,)), keras.Input((1,))
    base = keras.Model([a, b], Product()(a, **{keyword: b}))
    if keyword == "mask":
        with pytest.raises(ValueError, match="input 1"):
            kcm.KCM(base, 0.1)
        return
    y = kcm.KCM(base, [None, 0.1])([np.ones((2000, 1))] * 2, training=True)
    assert_mean((y - 1) ** 2, 0.1**2)


@pytest.mark.parametrize("is_declared", [False, True])
def test_first_calls_from_several_threads(is_declared):
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    base = keras.Sequential([keras.Input((4,)), *(layers.Dense(8, "tanh") for _ in range(3))])
    base = base if is_declared else layers.Pipeline(base.layers)
    x = 9 + table()[0]
    alone, model = base(x), kcm.KCM(base, 0.02, seed=0)
    before = [(dict(vars(layer)).keys(), layer.dtype_policy) for layer in all_layers(base)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(5) as threads:
            bare = threads.submit(lambda: [base(x) for _ in range(40)])
            answers = list(threads.map(lambda _: model(x), range(24)))
    finally:
        sys.setswitchinterval(interval)
    for answer in answers:
        np.testing.assert_array_equal(answer, kcm.KCM(base, 0.02, seed=0)(x))
    for answer in bare.result():
        np.testing.assert_array_equal(answer, alone)
    for layer, (names, policy) in zip(all_layers(base), before, strict=True):
        assert "call" not in vars(layer).keys() - names and layer.dtype_policy is policy


def test_a_16_bit_layer_that_does_nothing_keeps_the_noise():
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    centre = layers.Rescaling(1.0, -200.0, dtype="float32")
    base = keras.Sequential([keras.Input((1,)), layers.Dropout(0.5), centre])
    y = kcm.KCM(base, 0.02, inference="random")(np.full((4000, 1), 200.0))
    assert_mean(y**2, 0.02**2, slack=0)


@pytest.fixture
def ampere(monkeypatch):
    monkeypatch.setattr(tf32, "_has_a_card_with_it", lambda: True)
    yield
    tf.config.experimental.enable_tensor_float_32_execution(True)


def test_noise_that_tf32_would_round_away_is_refused(ampere):
    x = np.float32(np.random.default_rng(0).uniform(128, 255, (8, 4)))
    model = kcm.KCM(dense_net(), 0.1)
    model.compile("sgd", "mse", jit_compile=False)
    assert not model.smoothed.supports_jit  # XLA would drop the check.
    with pytest.raises(ValueError, match="TF32"):
        model(x)
    with pytest.raises(tf.errors.InvalidArgumentError, match="TF32"):
        model.fit(x, x[:, :3], verbose=0)
    with pytest.raises(ValueError, match="TF32"):
        kcm.robustness.certify(model, x, num_samples=10)
    with pytest.raises(ValueError, match="TF32"):
        kcm.KCM(keras.Sequential([layers.Rescaling(1 / 255), dense_net()]), 0.1)(x)

    assert (
        np.isfinite(graph(model)(x / 255)).all() and np.isfinite(kcm.KCM(model.base, 2.0)(x)).all()
    )
    centre = layers.Normalization(mean=190.0, variance=1e3)
    centred = kcm.KCM(keras.Sequential([keras.Input((4,)), centre, dense_net()]), 0.1)
    assert centred.smoothed.supports_jit and np.isfinite(centred(x)).all()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    assert np.isfinite(model(x)).all()
