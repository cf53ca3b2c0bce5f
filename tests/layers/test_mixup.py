import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from keras_kcm.layers import CutMix, Mixup
from keras_kcm.noise import beta
from tests.helpers import assert_mean, graph


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(rows=st.integers(2, 9), alpha=st.floats(0.001, 20), per_example=st.booleans())
def test_inputs_and_labels_share_one_blend(rows, alpha, per_example):
    eye = np.eye(rows, dtype="uint8")
    x, y = Mixup(alpha, per_example=per_example, seed=0)(
        {"a": eye, "b": 3.0 * eye}, 1.0 * eye, training=True
    )
    np.testing.assert_allclose(x["a"], y)
    np.testing.assert_allclose(x["b"], 3 * y, atol=1e-6)
    np.testing.assert_allclose(np.sum(y, 1), 1, atol=1e-6)
    assert np.diag(y).min() >= 0.5 and np.count_nonzero(y, axis=1).max() <= 2
    assert per_example or np.ptp(np.diag(y)) == 0


def test_share_is_a_folded_beta_applied_with_the_given_probability():
    share = 1 - np.diag(Mixup(1.0, probability=0.4)(tf.eye(2000), training=True))
    assert_mean(share > 0, 0.4)
    assert_mean(share[share > 0], 0.25)


def test_nothing_changes_at_inference_or_alpha_0():
    np.testing.assert_array_equal(Mixup()(tf.eye(3)), np.eye(3))
    np.testing.assert_array_equal(Mixup(0)(tf.eye(3), training=True), np.eye(3))


@pytest.mark.parametrize("alpha", [0.001, 0.2, 1, 30])
def test_both_samplers_give_a_folded_beta(alpha):
    levels = np.linspace(0, 0.9999, 2000, dtype="float32")
    shares = np.float64(beta.quantile(alpha, tf.constant(levels)))
    visible = shares > 1e-20
    reached = 2 * stats.beta.cdf(shares[visible], alpha, alpha)
    np.testing.assert_allclose(reached, levels[visible], atol=1e-4)
    assert np.all(levels[~visible] <= 2 * stats.beta.cdf(1e-20, alpha, alpha) + 1e-4)

    seed = tf.constant([1, 2])
    peer = tfp.distributions.Beta(float(alpha), float(alpha)).sample(500, seed=seed)
    np.testing.assert_allclose(beta.sample(alpha, 500, seed), np.minimum(peer, 1 - peer), atol=1e-3)


def test_under_xla_one_random_operation_gives_the_same_distribution():
    mixup = Mixup(1.0, probability=0.4)
    mix = graph(lambda x: mixup(x, training=True), jit_compile=True)
    mixed = mix(tf.eye(2000))
    share = 1 - np.diag(mixed)
    assert_mean(share > 0, 0.4)
    assert_mean(share[share > 0], 0.25)
    np.testing.assert_allclose(np.sum(mixed, 1), 1, atol=1e-6)
    nodes = mix.get_concrete_function(tf.eye(2000)).graph.as_graph_def().node
    assert sum(node.op.startswith("StatelessRandomU") for node in nodes) == 1


def test_given_labels_it_mixes_in_tf_data():
    data = tf.data.Dataset.from_tensor_slices((tf.eye(4), tf.eye(4))).batch(4).repeat(2)
    (x1, y1), (x2, _) = data.map(Mixup())
    np.testing.assert_array_equal(x1, y1)
    assert not np.array_equal(x1, x2) and np.diag(x1).max() < 1
    np.testing.assert_array_equal(Mixup()(tf.eye(3), tf.eye(3), training=False), [np.eye(3)] * 2)
    (batch,) = data.take(1).map(lambda x, y: {"images": x, "labels": y}).map(Mixup())
    np.testing.assert_array_equal(batch["images"], batch["labels"])
    assert np.diag(batch["labels"]).max() < 1


def test_weights_follow_their_labels_in_tf_data():
    weight = np.float32([1, 2, 0, 4])
    ((x, y, mixed),) = tf.data.Dataset.from_tensors((tf.eye(4), tf.eye(4), weight)).map(Mixup())
    np.testing.assert_allclose(mixed[:, None] * y, x * weight, atol=1e-6)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(
    "y",
    [np.array([0, 1]), np.array([[0], [1]], "uint8"), np.float32([0, 9]), np.array([0, 1], bool)],
)
def test_an_index_is_never_blended(y, jit_compile):
    mixup, declared = Mixup(), Mixup(num_classes=10)
    with pytest.raises(ValueError, match="num_classes="):
        graph(lambda x, y: mixup(x, y), jit_compile=jit_compile)(tf.eye(2), y)
    x, mixed = graph(lambda x, y: declared(x, y), jit_compile=jit_compile)(tf.eye(2), y)
    np.testing.assert_allclose(mixed, x @ np.eye(10)[np.int32(y).ravel()], atol=1e-6)
    assert 0 < x[0, 1] <= 0.5


def test_declared_targets_are_blended():
    x, y = Mixup(mix="labels")(tf.eye(2), np.float32([0, 9]))
    np.testing.assert_allclose(y, 9 * x[:, 1], atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Mixup(-1), r"`alpha`.*-1"),
        (lambda: Mixup(mix="inputs"), r"`mix`.*inputs"),
        (lambda: Mixup(probability=2), r"`probability`.*2"),
        (lambda: Mixup()(tf.eye(2), np.array([0, 2]), training=True), "one-hot"),
        (lambda: Mixup()(tf.eye(2), np.eye(2, dtype=int)), "rows as floats"),
        (lambda: Mixup(mix="labels")(tf.eye(2), np.array([0, 1])), "could be class"),
        (lambda: Mixup()(np.eye(2, dtype=int), tf.eye(2)), r"`x` holds int64"),
        (lambda: Mixup()({"x": tf.eye(2), "labels": tf.range(2)}), "could be class"),
        (lambda: Mixup(num_classes=2)(tf.eye(2), np.array([0, 2])), "from 0 to 1"),
        (lambda: Mixup(num_classes=2)(tf.eye(2), np.float32([0, 0.5])), "from 0 to 1"),
        (lambda: Mixup(num_classes=2)(tf.eye(2), tf.eye(2)), "also that of one-hot"),
        (lambda: Mixup()(tf.ones(2), tf.constant(1.0)), "call `batch` first"),
        (lambda: Mixup()(tf.eye(2), tf.eye(3), training=True), r"lengths \[2, 3\]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("layer", [Mixup, CutMix])
def test_alone_it_cannot_mix_losses(layer):
    with pytest.raises(ValueError, match="needs the loss"):
        layer(mix="losses")(np.zeros((2, 4, 4, 1), "float32"), np.eye(2, dtype="float32"))
