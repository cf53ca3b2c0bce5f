"""Attacks and votes leave alone what `KCM` leaves alone, and refuse a vote among rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from scipy import stats

import keras_kcm as kcm
from keras_kcm import robustness
from keras_kcm.robustness.voting import Voter
from tests.robustness.models import linear


def pooling(padding):
    """Class 1 if the mean of the real steps is above 1/2."""
    steps = [layers.Masking(padding), layers.GlobalAveragePooling1D(), layers.Dense(2)]
    base = keras.Sequential([keras.Input((30, 1)), *steps])
    base.set_weights([np.float32([[0, 1]]), np.float32([0.5, 0])])
    x = np.full((2, 30, 1), padding, np.float32)
    x[0, :3], x[1, :4] = 0.6, 0.1
    return base, x


@pytest.mark.parametrize(("padding", "is_saved"), [(0.0, False), (-999.0, False), (0.0, True)])
def test_a_vote_leaves_padding_alone(padding, is_saved, tmp_path):
    base, x = pooling(padding)
    model = kcm.KCM(base, 0.1)
    if is_saved:
        kcm.export_model(base, tmp_path / "base", verbose=False)
        model = kcm.KCM(tf.saved_model.load(tmp_path / "base"), 0.1)
    found = robustness.certify(model, x, num_samples=20_000, seed=0)
    share = stats.norm.cdf(0.1, scale=0.1 / np.sqrt(3))  # Only three steps get noise.
    assert found.labels.tolist() == [1, 0] and "padding" in found.classifier
    assert abs(found.votes[0] / 20_000 - share) < 5 * np.sqrt(share * (1 - share) / 20_000)
    assert robustness.predict(model, x, seed=0).tolist() == [1, 0]
    robustness.export_vote(model, tmp_path / "vote", verbose=False)
    vote = tf.saved_model.load(tmp_path / "vote")
    assert vote.serve(x)["label"].numpy().tolist() == [1, 0]


@pytest.mark.parametrize("options", [{}, {"norm": 2}, {"vote": True}, {"clip": (0, 1), "norm": 2}])
@pytest.mark.parametrize("padding", [0.0, -999.0])
def test_an_attack_moves_the_real_steps_alone(padding, options):
    base, x = pooling(padding)
    moved = robustness.pgd(kcm.KCM(base, 0.01), x, [1, 0], 0.05, seed=0, **options)
    np.testing.assert_array_equal(moved[x == padding], padding)
    step = 0.05 / np.sqrt(3) if options.get("norm") else 0.05
    np.testing.assert_allclose(moved[0, :3].mean(), 0.6 - step, atol=2e-3)


def test_an_attack_leaves_a_column_of_indices_alone():
    inputs = keras.Input((2,))
    base = keras.Model(inputs, inputs[:, :1] + layers.Embedding(3, 1)(inputs[:, 1]))
    x = np.tile(np.float32([1, 2]), (20, 1))
    moved = robustness.pgd(base, x, np.ones(20), 0.1, from_logits=True, seed=0)
    np.testing.assert_allclose(moved, np.tile([0.9, 2], (20, 1)), 1e-6)


def test_named_inputs_in_another_order_keep_their_own_padding():
    z, a = keras.Input((2, 1), name="z"), keras.Input((2, 1), name="a")
    pool = layers.GlobalAveragePooling1D
    base = keras.Model([z, a], pool()(layers.Masking()(z)) + pool()(a))
    x = np.float32([[[1], [0]]])
    moved = robustness.pgd(base, {"a": x, "z": x}, [1], 0.1, from_logits=True)
    np.testing.assert_allclose(
        [moved["a"].ravel(), moved["z"].ravel()], [[0.9, -0.1], [0.9, 0]], 1e-6
    )


def scaled_by_the_batch(x):
    return (x - ops.min(x)) / (ops.max(x) - ops.min(x) + 1e-6) - 0.5


@pytest.mark.parametrize("hidden", [False, True])
def test_a_base_that_reads_its_whole_batch_votes_one_row_at_a_time(hidden, tmp_path):
    def in_python(x):
        return tf.ensure_shape(tf.py_function(scaled_by_the_batch, [x], x.dtype), x.shape)

    scale = layers.Lambda(in_python if hidden else scaled_by_the_batch, (1,))
    model = kcm.KCM(keras.Sequential([keras.Input((1,)), scale, linear([[1]])]), 0.1)
    for vote in (robustness.certify, robustness.predict):
        with pytest.raises(ValueError, match="batch_size=1"):
            vote(model, [[1.0], [9.0]])
    with pytest.raises(ValueError, match="batch_size=1"):
        robustness.export_vote(model, tmp_path)
    options = {"num_samples": 20, "selection_samples": 2, "batch_size": 1}
    assert robustness.certify(model, [[1.0], [9.0]], **options).labels.tolist() == [0, 0]


def test_so_does_one_that_counts_its_rows():
    with pytest.raises(ValueError, match="batch_size=1"):
        robustness.certify(
            lambda x: x / ops.cast(ops.shape(x)[0], "float32") - 0.5, [[1.0]], noise=0.1
        )


def test_an_attack_leaves_alone_the_steps_that_another_input_masks():
    x, mask = keras.Input((2, 1)), keras.Input((2,), dtype="bool")
    base = keras.Model([x, mask], layers.GlobalAveragePooling1D()(x, mask=mask))
    given = [np.float32([[[1], [5]]]), np.array([[True, False]])]
    moved, _ = robustness.pgd(base, given, [1], 0.1, from_logits=True)
    np.testing.assert_allclose(moved.ravel(), [0.9, 5], 1e-6)


def test_a_statistic_of_the_batch_that_cancels_is_no_obstacle():
    base = linear([[0, 1]])
    found = robustness.certify(lambda x: ops.softmax(base(x) - ops.max(x)), [[1.0]], noise=0.1)
    assert found.labels.tolist() == [1]


def test_a_pass_of_a_vote_is_bounded_by_the_widest_tensor():
    x = keras.Input((1000, 2))
    pooled = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(4, 2)(x, x))
    options = {"batch_size": None, "from_logits": True, "output": None}
    voter = Voter(keras.Model(x, pooled), np.ones((2, 1000, 2), "float32"), 0.1, 2, **options)
    assert 1 <= voter.batch_size * 4 * 1000**2 * 4 <= 2**27  # The bytes of the attention scores.
