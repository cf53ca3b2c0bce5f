import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops

import keras_kcm as kcm
from keras_kcm.layers._draws.pairing import Pairing
from tests.helpers import dense_net, sparse_loss, table


class KnownMixup(kcm.layers.Mixup):
    """Lambda is 0.3, and each row's partner is the next."""

    def pair(self, quantities):
        rows = tf.shape(quantities[0])[0]
        return Pairing(
            (tf.range(rows) + 1) % rows,
            tf.fill([rows], 0.3),
            tf.random.stateless_uniform([rows], (0, 0)) < 0.3,
        )


def blend(x):
    return 0.7 * x + 0.3 * np.roll(x, -1, 0)


def first_loss(base, loss, x, y, mix="losses", **options):
    model = kcm.KCM(base, mixup=KnownMixup(mix=mix))
    model.compile(keras.optimizers.SGD(0.0), loss)
    return model.fit(x, y, shuffle=False, verbose=0, **options).history["loss"][0]


def constant(value):
    bias = keras.initializers.Constant(value)
    head = layers.Dense(len(value), kernel_initializer="zeros", bias_initializer=bias)
    return keras.Sequential([keras.Input((1,)), head])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_one_step_of_algorithm_1_in_numpy(jit_compile):
    drawn = []

    class Recorded(kcm.noise.Gaussian):
        def _sample(self, shape, seed, dtype):
            drawn.append(np.random.default_rng(len(drawn)).normal(size=shape).astype(dtype))
            return tf.constant(drawn[-1])

    x, y = table(6, 2)[0], np.array([1.0, -1, -1, 1, 1, -1])
    base = keras.Sequential(
        [
            keras.Input((2,)),
            layers.Dense(5, "relu", use_bias=False),
            layers.Dense(1, use_bias=False),
        ]
    )
    w1, w2 = base.get_weights()
    model = kcm.KCM(base, Recorded(1.0), 3, KnownMixup(mix="labels"), share_noise=True)
    model.compile(keras.optimizers.SGD(0.1), kcm.losses.Hinge(), jit_compile=jit_compile)
    loss = model.train_on_batch(x, y)

    copies = blend(x) - np.concatenate(drawn[-2:])[:, None]
    hidden = np.maximum(copies @ w1, 0)
    margin = blend(y) * (hidden @ w2).mean(0)[:, 0]
    slope = -blend(y) * (margin < 1) / (6 * 3)
    step2 = np.einsum("nbh,b->h", hidden, slope)[:, None]
    step1 = np.einsum("nbd,nbh,b,h->dh", copies, hidden > 0, slope, w2[:, 0])
    assert loss == pytest.approx(np.maximum(1 - margin, 0).mean(), abs=1e-6)
    for actual, expected in zip(
        base.get_weights(), [w1 - 0.1 * step1, w2 - 0.1 * step2], strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("y", [np.array([0, 2]), np.array([[0], [2]]), np.array([0, 2], "uint8")])
def test_class_indices_in_any_form(y):
    base, x = dense_net(), table(2)[0]
    expected = -(np.array([[0.7, 0, 0.3], [0.3, 0, 0.7]]) * ops.log_softmax(base(blend(x)))).numpy()
    assert first_loss(base, sparse_loss(), x, y) == pytest.approx(expected.sum() / 2, abs=1e-6)


@pytest.mark.parametrize("mix", ["losses", "labels"])
def test_class_weights_follow_their_labels(mix):
    options = {"mix": mix, "class_weight": {0: 1, 1: 10}}
    loss = first_loss(
        constant([0.8, 0.2]), "categorical_crossentropy", np.eye(2, 1), np.eye(2), **options
    )
    second_row = -7 * np.log(0.2) - 0.3 * np.log(0.8)
    assert 2 * loss - second_row == pytest.approx(4.9845, abs=1e-4)


@pytest.mark.parametrize(("mix", "rows"), [("labels", (0.2, 1.8)), ("losses", (0.9, 2.1))])
@pytest.mark.parametrize(("loss", "y"), [(kcm.losses.Hinge(), [1, -1]), ("hinge", [1, 0])])
def test_hinge(mix, rows, loss, y):
    actual = first_loss(constant([2.0]), loss, np.eye(2, 1), np.array(y), mix)
    assert actual == pytest.approx(np.mean(rows), abs=1e-6)


RNG = np.random.default_rng(0)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("loss", "y", "outputs"),
    [
        (losses.BinaryCrossentropy(True), RNG.integers(0, 2, 5), (1,)),
        (losses.BinaryCrossentropy(True), RNG.integers(0, 2, (5, 3)), (3,)),
        (losses.MeanSquaredError(reduction="sum"), RNG.normal(size=5), (1,)),
        (losses.Huber(reduction="mean_with_sample_weight"), RNG.normal(size=(5, 2)), (2,)),
        (sparse_loss(), RNG.integers(0, 3, (5, 4)), (4, 3)),
        (sparse_loss(ignore_class=2), RNG.integers(0, 3, 5), (3,)),
        (sparse_loss(), RNG.integers(0, 3, (5, 2, 4)), (2, 4, 3)),
    ],
    ids=["binary", "multi-label", "sum", "weighted-mean", "timesteps", "ignored", "pixels"],
)
def test_mixed_loss_is_the_blend_of_two_stock_losses(loss, y, outputs, weighted):
    base = keras.Sequential([dense_net(4, int(np.prod(outputs))), layers.Reshape(outputs)])
    x, shape = table(5)[0], (5, *outputs[:-1])
    weight = np.linspace(1, 2, np.prod(shape)).reshape(shape) if weighted else np.ones(shape)
    y_pred = base(blend(x))
    expected = 0.7 * loss(y, y_pred, weight)
    expected += 0.3 * loss(np.roll(y, -1, 0), y_pred, np.roll(weight, -1, 0))
    actual = first_loss(base, loss, x, y, sample_weight=weight if weighted else None)
    assert actual == pytest.approx(float(expected), rel=1e-5)


def test_padded_timesteps_are_neither_mixed_nor_scored():
    base = keras.Sequential(
        [keras.Input((2, 1)), layers.Masking(), layers.Dense(1, kernel_initializer="ones")]
    )
    x, y = np.array([[[1.0], [2]], [[3], [0]]]), np.array([[[1.0], [5]], [[2], [99]]])
    steps = [0.7 * 0.6**2 + 0.3 * 0.4**2, 3**2, 0.7 * 0.4**2 + 0.3 * 1.4**2]
    assert first_loss(base, "mse", x, y) == pytest.approx(np.mean(steps), rel=1e-5)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("mix", ["losses", "labels"])
def test_two_heads_share_lambda_and_partner(as_dict, mix):
    inputs = {"p": keras.Input((4,), name="p"), "q": keras.Input((4,), name="q")}
    heads = {
        "z": layers.Dense(3, name="z")(inputs["p"]),
        "a": layers.Dense(1, name="a")(inputs["q"]),
    }
    base = (
        keras.Model(inputs, heads)
        if as_dict
        else keras.Model([*inputs.values()], [*heads.values()])
    )
    p, labels = table(6)
    y = {"z": np.eye(3)[labels], "a": labels[:, None] % 2}
    weight = {"z": np.linspace(1, 2, 6), "a": np.linspace(3, 0, 6)}
    loss = {"z": losses.CategoricalCrossentropy(True), "a": losses.BinaryCrossentropy(True)}
    model = kcm.KCM(base, mixup=KnownMixup(mix=mix))
    model.compile(
        keras.optimizers.SGD(0.0), loss, {"z": 1.0, "a": 0.5}, metrics={"z": ["accuracy"]}
    )
    logs = model.fit({"p": p, "q": -p}, y, sample_weight=weight, shuffle=False, verbose=0).history
    expected = {}
    for name, x in ("z", p), ("a", -p):
        y_pred = base.get_layer(name)(blend(x))
        other = loss[name](np.roll(y[name], -1, 0), y_pred, np.roll(weight[name], -1))
        expected[name] = float(0.7 * loss[name](y[name], y_pred, weight[name]) + 0.3 * other)
        assert logs[f"{name}_loss"][0] == pytest.approx(expected[name], rel=1e-5)
    assert logs["loss"][0] == pytest.approx(expected["z"] + 0.5 * expected["a"], rel=1e-5)
    assert logs["z_accuracy"][0] == pytest.approx(
        np.mean(np.argmax(base.get_layer("z")(blend(p)), 1) == labels)
    )


def test_class_indices_are_refused_as_mixed_labels():
    with pytest.raises(ValueError, match=r"(?s)mix='labels'.*One-hot"):
        first_loss(dense_net(), sparse_loss(), *table(), mix="labels")


def test_a_loss_over_the_whole_batch_is_mixed_on_average():
    y = np.arange(4000) % 2 * np.arange(1, 4001) / 4000
    base = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")])
    actual = first_loss(base, lambda a, b: ops.mean((a - b) ** 2), y, y, batch_size=4000)
    own, other = (y - blend(y)) ** 2, (np.roll(y, -1) - blend(y)) ** 2
    error = np.sqrt(0.21 * np.sum((own - other) ** 2)) / len(y)
    assert abs(actual - np.mean(0.7 * own + 0.3 * other)) < 5 * error


def test_lists_serve_for_dict_outputs():
    inputs, (x, y) = keras.Input((4,)), table()
    base = keras.Model(inputs, {"a": layers.Dense(1)(inputs), "b": layers.Dense(1)(inputs)})
    by_key = first_loss(base, {"a": "mse", "b": "mae"}, x, {"a": y, "b": -y})
    assert first_loss(base, ["mse", "mae"], x, [y, -y]) == pytest.approx(by_key)


def pinball(y, f):
    return ops.maximum(0.9 * (y - f), 0.1 * (f - y))


def ranking(y, f):
    return ops.mean(
        ops.cast(y > ops.transpose(y), "float32") * ops.softplus(ops.transpose(f) - f), 1
    )


@pytest.mark.parametrize(
    ("loss", "y", "outputs", "expected"),
    [
        (pinball, RNG.normal(size=6), 1, "labels"),
        (lambda y, f: ops.mean(pinball(y, f)), RNG.normal(size=(6, 1)), 1, "labels"),
        ("mae", np.arange(12).reshape(6, 2) % 5 - 2, 2, "labels"),
        ("categorical_hinge", np.eye(3)[[0, 1, 2, 2, 1, 0]], 3, "labels"),
        (ranking, RNG.normal(size=(6, 1)), 1, "losses"),
        (losses.Circle(gamma=1), np.arange(6) // 2, 1, "losses"),
        (sparse_loss(), np.arange(6) % 3, 3, "losses"),
    ],
    ids=["pinball", "one-number", "counts", "one-hot", "ranking", "circle", "sparse"],
)
def test_what_auto_mixes(loss, y, outputs, expected):
    base, x = dense_net(4, outputs), table(6)[0]
    function = losses.get(loss)
    y_pred = base(blend(x))
    shaped = np.float32(y if isinstance(loss, keras.Loss) else y.reshape(6, -1))

    def stock(labels):
        return float(np.mean(function(tf.constant(labels), y_pred)))

    candidates = {"losses": 0.7 * stock(shaped) + 0.3 * stock(np.roll(shaped, -1, 0))}
    candidates["labels"] = stock(blend(shaped))
    assert abs(candidates["losses"] - candidates["labels"]) > 1e-3
    assert first_loss(base, loss, x, y, "auto") == pytest.approx(candidates[expected], rel=1e-5)


def test_a_quantile_is_not_inflated():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4096, 1))
    y = x + 0.1 * rng.normal(size=x.shape)
    base = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")])
    model = kcm.KCM(base, mixup=1.0)
    model.compile(keras.optimizers.SGD(0.05), pinball)
    model.fit(x, y, batch_size=512, epochs=25, verbose=0)
    # The blend of two errors has the deviation 0.1 * sqrt(lambda**2 + (1 - lambda)**2).
    assert base.get_weights()[1][0] == pytest.approx(0.103, abs=0.015)


def test_a_loss_sees_batches_of_the_given_size():
    sizes = set()

    def loss(y, f):
        sizes.update([y.shape[0], f.shape[0]])
        return losses.sparse_categorical_crossentropy(y, f, from_logits=True)

    first_loss(dense_net(), loss, *table(12), "auto", batch_size=6)
    assert sizes == {6}


def test_a_black_pixel_is_not_padding():
    image, sequence = keras.Input((1, 1, 1)), keras.Input((1, 1))
    outputs = [layers.Flatten()(image), layers.GlobalAveragePooling1D()(layers.Masking()(sequence))]
    x, y = [np.arange(2.0).reshape(2, 1, 1, 1), np.ones((2, 1, 1))], [np.zeros(2), np.ones(2)]
    loss = first_loss(keras.Model([image, sequence], outputs), ["mse"] * 2, x, y)
    assert loss == pytest.approx((0.3**2 + 0.7**2) / 2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("mix", ["losses", "labels"])
def test_a_partners_padding_is_no_label_where_the_mask_is_lost(mix):
    base = keras.Sequential(
        [keras.Input((None, 1)), layers.Masking(), layers.Lambda(lambda x: 0 * x)]
    )
    x, y = np.array([[[1.0], [2]], [[3], [0]]]), np.array([[[0.0], [1]], [[0], [99]]])
    weight = np.array([[1.0, 1], [1, 0]])
    assert first_loss(base, "mse", x, y, mix, sample_weight=weight) == pytest.approx(1 / 4)


def test_a_subclass_may_add_to_the_mixed_loss():
    class Penalised(kcm.KCM):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return super().compute_loss(x, y, y_pred, sample_weight) + 5

    base, (x, y) = dense_net(kernel_regularizer="l2"), table()
    model = Penalised(base, mixup=KnownMixup())
    model.compile(keras.optimizers.SGD(0.0), sparse_loss())
    expected = first_loss(base, sparse_loss(), x, y) + 5
    assert model.train_on_batch(x, y) == pytest.approx(expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_subclass_that_reads_the_labels_gets_mixed_ones(compiled):
    class Own(kcm.KCM):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            if compiled:
                return super().compute_loss(x, 1.0 * y, y_pred)
            return ops.mean(ops.abs(y - y_pred[:, 0]))

    y = np.float32(np.arange(4000) % 2)
    base = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")])
    model = Own(base, mixup=KnownMixup(mix="losses"))
    model.compile(keras.optimizers.SGD(0.0), "mae" if compiled else None)
    error = 0.4 * np.sqrt(0.21 / 4000)
    assert abs(model.train_on_batch(y, y) - (0.7 * 0.3 + 0.3 * 0.7)) < 5 * error


def one_eager_step(loss, y, mix, units=1):
    keras.utils.set_random_seed(0)
    base = keras.Sequential([keras.Input((1,)), layers.Dense(units, "sigmoid")])
    model = kcm.KCM(base, mixup=kcm.layers.Mixup(mix=mix, seed=1))
    model.compile(keras.optimizers.SGD(0.0), loss, run_eagerly=True)
    return model.train_on_batch(np.linspace(-2, 2, 8)[:, None], y), base


@pytest.mark.parametrize(
    ("loss", "right"),
    [
        (lambda y, p: -tf.math.log(tf.where(y == 1, p, 1 - p)), "losses"),
        (lambda y, p: tf.where(y > 0, (p - y) ** 2, p), "losses"),
        (lambda y, p: keras.losses.hinge(y, p), "losses"),
        (lambda y, p: tf.abs(y - p), "labels"),
        ("mape", "labels"),
    ],
)
def test_a_loss_that_needs_exact_labels_never_gets_blended_ones(loss, right):
    y = np.float32(np.arange(8) % 2)[:, None]
    found = {mix: one_eager_step(loss, y, mix)[0] for mix in ("auto", "losses", "labels")}
    assert found["auto"] == found[right] and found["losses"] != pytest.approx(found["labels"])


def test_labels_are_blended_for_a_wider_head_on_request():
    x, y = np.float32(np.linspace(-2, 2, 8)[:, None]), np.float32(np.arange(8) % 2)[:, None]
    found, base = one_eager_step(lambda y, p: tf.reduce_mean((p - y) ** 2, -1), y, "labels", 2)
    x, y = kcm.layers.Mixup(mix="labels", seed=1)(x, y)
    assert found == pytest.approx(np.mean((base(x) - y) ** 2), rel=1e-5)
