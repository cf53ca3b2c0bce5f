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


def test_code_that_rejects_made_up_inputs_is_tried_on_the_first_real_ones():
    def picky(then):
        def call(x):
            assert np.ptp(x) > 0 and np.abs(x).max() <= 4
            return then(x)

        return kcm.KCM(keras.Sequential([keras.Input((2,)), Branching(call)]), 1e-7)

    np.testing.assert_allclose(picky(ops.square)(np.float32([[1, 3.5]])), [[1, 12.25]], 1e-5)
    with pytest.raises(ValueError, match="reads as integers"):
        picky(looked_up)(np.float32([[1, 3]]))


def test_a_base_that_runs_only_in_the_users_graph_is_refused():
    def particular(x):
        assert tf.compat.v1.get_default_graph().name == "step" and not tf.executing_eagerly()
        return x

    def step(x):
        return model(x)

    model = kcm.KCM(keras.Sequential([keras.Input((2,)), layers.Lambda(particular, (2,))]), 0.1)
    with pytest.raises(ValueError, match="neither be traced nor run"):
        graph(step)(tf.ones((1, 2)))


def test_a_subclassed_model_that_runs_only_eagerly():
    class Eager(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1)

        def call(self, x):
            return self.dense(x.numpy() ** 2)

    model, x = kcm.KCM(Eager(), 1e-7), table()[0]
    np.testing.assert_allclose(model(x), model.base(x), atol=1e-5)


def in_python(x):
    return tf.ensure_shape(
        tf.numpy_function(lambda y: np.float32(np.int32(y)), [x], x.dtype), x.shape
    )


@pytest.mark.parametrize(
    "read",
    [
        lambda x, j: layers.GlobalAveragePooling1D()(x, mask=j > 0),
        lambda x, j: (
            x[..., 0] * ops.cast(ops.less(np.arange(4, dtype="float32"), j[:, :1]), "float32")
        ),
        lambda x, j: (
            x * ops.cast(ops.equal(j[..., None], np.arange(3, dtype="float32")), "float32")
        ),
        lambda x, j: x + layers.Embedding(9, 3)(j * 0.5),
        lambda x, j: x[..., 0] + layers.Lambda(in_python, (4,))(j),
    ],
)
def test_float_masks_lengths_and_ids_are_found_behind_other_code(read):
    x, j = keras.Input((4, 3)), keras.Input((4,))
    base = keras.Model([x, j], read(x, j))
    assert kcm.KCM(base, [0.1, None]).built
    with pytest.raises(ValueError, match="input 1"):
        kcm.KCM(base, 0.1)


def test_a_stored_model_opens_although_a_new_one_would_be_refused():
    base = keras.Sequential([keras.Input((3,)), layers.Embedding(5, 2)])
    allowed = kcm.KCM(dense_net(), 0.1, mixup=0.2).get_config()
    config = allowed | {"base": kcm.KCM(base).get_config()["base"]}
    assert kcm.KCM.from_config(config).noise == kcm.noise.Gaussian(0.1)


@pytest.mark.parametrize(
    "real",
    [
        lambda x: ops.any(x != 0, -1),
        lambda x: ~ops.all(x == 0, -1),
        lambda x: ops.sum(ops.abs(x), -1) > 0,
        lambda x: x[..., 0] != 0,
        lambda x: x[..., 0] > 0,
        lambda x: ops.norm(x, axis=-1) > 0,
        lambda x: tf.norm(x, axis=-1) > 0,
        lambda x: ops.sum(x * x, -1) > 1e-8,
        lambda x: ops.mean(x, -1) != 0,
        lambda x: ops.any(x != ops.zeros_like(x), -1),
        lambda x: tf.sign(tf.reduce_max(tf.abs(x), 2)),
    ],
)
def test_padding_that_custom_code_looks_for_is_left_alone(real):
    def mean(x):
        weights = ops.cast(real(x), "float32")
        return ops.sum(x[..., 0] * weights, 1) / ops.maximum(ops.sum(weights, 1), 1)

    base = keras.Sequential([keras.Input((None, 2)), layers.Lambda(mean)])
    x = np.tile(np.float32([[[1, 2], [3, 0], [0, 0], [0, 0]]]), (2000, 1, 1))
    assert_mean((kcm.KCM(base, 0.01)(x, training=True) - 2) ** 2, 0.01**2 / 2, slack=0)


def untouched(function, x):
    """Which entries get no noise, when the base also computes `function` of them."""
    inputs = keras.Input(x.shape[1:], dtype=x.dtype)
    base = keras.Model(inputs, [layers.Identity(dtype=x.dtype.name)(inputs), function(inputs)])
    return (kcm.KCM(base, 0.1)(tf.constant(x), training=True)[0].numpy() == x).tolist()


def test_so_is_it_in_a_saved_model_and_behind_a_rescaling(tmp_path):
    count = layers.Lambda(lambda x: ops.sum(ops.cast(ops.min(x, -1) != -2, "float32"), 1))
    kcm.export_reusable(keras.Sequential([keras.Input((2, 2)), count]), tmp_path)
    rescaled = keras.Sequential([layers.Rescaling(0.5), layers.Masking(-1.0)])
    for function in kcm.layers.Reusable(tmp_path), rescaled:
        found = untouched(function, np.float32([[[1, 2], [-2, -2]]]))
        assert found == [[[False, False], [True, True]]]


def test_and_behind_dropout():
    present = layers.Lambda(lambda x: ops.sum(ops.cast(ops.sum(x, -1) > 0, "float32"), 1))
    function = keras.Sequential([layers.Dropout(0.01), present])
    assert untouched(function, np.float32([[[1, 2], [0, 0]]])) == [[[False] * 2, [True] * 2]]


def test_a_column_of_indices_is_found_for_each_width():
    model = kcm.KCM(layers.Lambda(lambda x: x[:, 1:] + looked_up(x[:, :1])), mixup=1.0)
    model.compile("sgd", "mse", run_eagerly=True)
    for width in 5, 6:
        assert model.train_on_batch(np.ones((2, width)), np.full((2, width - 1), 2.0)) == 0


def last_real_step(x, real):
    return tf.gather(x, tf.reduce_sum(tf.cast(real, tf.int32), 1) - 1, batch_dims=1)


@pytest.mark.parametrize(
    ("padding", "dtype", "read"),
    [
        (0, "float32", lambda x: layers.GRU(2)(x, mask=ops.norm(x, axis=-1) > 0)),
        (-9999, "float32", lambda x: layers.SimpleRNN(2)(x, mask=ops.not_equal(x[..., 0], -9999))),
        (0, "float32", layers.Lambda(lambda x: last_real_step(x, tf.norm(x, axis=-1) > 0), (2,))),
        (-99.9, "float64", lambda x: ops.cast(x[..., 0] > np.array([-99.9]), "float64")),
    ],
)
def test_and_where_it_goes_to_an_rnn_or_a_lookup(padding, dtype, read):
    x = np.array([[[1, 2], [3, 1], [padding] * 2, [padding] * 2]], dtype)
    assert untouched(read, x) == [[[False] * 2] * 2 + [[True] * 2] * 2]


def by_its_maximum(x):
    top = ops.max(x, (1, 2, 3), keepdims=True)
    return x / ops.where(top == 0, 1.0, top)


@pytest.mark.parametrize(
    "function",
    [
        by_its_maximum,
        lambda x: ops.where(x == 0, 1e-6, x),
        lambda x: ops.cast(x > 0, "float32"),
        lambda x: ops.where(x[..., 0] > 0, x[..., 0], 0.1 * x[..., 0]),
    ],
)
def test_guards_and_thresholds_make_no_padding_of_black_pixels(function):
    image = np.zeros((1, 4, 4, 1), "float32")
    image[0, 1, 1] = 1
    assert not np.any(untouched(layers.Lambda(function), image))


@pytest.mark.parametrize("shape", [(2, 6), (2, 6, 1), (2, 3, 2)])
def test_nor_do_continuous_branches_or_comparisons_that_are_features(shape):
    x = np.float32([0, 0, 1, 0, 1, 1] * 2).reshape(shape)
    functions = [lambda x: ops.where(x > 0, x, 0.1 * x), lambda x: ops.sign(x) * ops.sqrt(abs(x))]
    functions += [lambda x: ops.cast(x > 0, "float32")] * (shape[-1] > 1)
    for function in functions:
        assert not np.any(untouched(function, x))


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
