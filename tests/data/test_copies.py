"""Copies of a row stay on one side of a split. Rows that repeat by chance are separate."""

import numpy as np
import pytest
import tensorflow as tf

import keras_kcm as kcm
from keras_kcm._data import census
from keras_kcm._data.census import Census
from keras_kcm._data.dataset import Split
from tests.compare.problems import BRIEF, regressor

ROWS = 600


def tables(seed):
    """By kind, inputs whose rows are all drawn independently, and targets that follow from them."""
    rng = np.random.default_rng(seed)
    few, many = rng.integers(0, 8, ROWS), rng.integers(0, 150, ROWS)
    bits = rng.integers(0, 2, (ROWS, 9))
    return {
        "continuous": (rng.normal(size=(ROWS, 3)), rng.integers(0, 2, ROWS)),
        "pixels": (rng.integers(0, 3, (ROWS, 6, 6, 1), "uint8"), few),
        "sentences": (np.array([f"review {rng.integers(10**9)}" for _ in few], object), few % 2),
        "one-hot": (np.eye(8)[few], few % 2),
        "bits": (bits, bits.sum(1) % 2),
        "counts": (rng.poisson(1, (ROWS, 3)), rng.poisson(1, ROWS)),
        "columns of a category": (rng.normal(size=(8, 20))[few], few % 2),
        "fares": (np.c_[np.outer(many, [1, 2.5, 3, 4]), bits[:, :3]], 0.2 * many),
        "columns of a shop": (rng.normal(size=(150, 20))[many], rng.integers(0, 2, ROWS)),
    }


def shared(x, y, train, held_out):
    parts = (Census.of("x", Split(x, y, as_given=True).take(rows)) for rows in (train, held_out))
    return census.shared_rows("test", *parts)


@pytest.mark.parametrize("kind", tables(0))
def test_rows_that_repeat_by_chance_pass_and_are_split_as_any_others(kind):
    for x, y in (tables(seed)[kind] for seed in range(2)):
        assert shared(x, y, slice(450), slice(450, None)) is None
        split = Split(x, y, as_given=True)
        np.testing.assert_array_equal(
            census.hold_out(split, 0.2, True)[1].x, split.hold_out(0.2)[1].x
        )


@pytest.mark.parametrize("kind", ["continuous", "pixels", "sentences"])
def test_copies_stay_together_and_a_given_split_of_them_is_refused(kind):
    x, y = tables(0)[kind]
    rows = np.random.default_rng(0).permutation(np.tile(np.arange(200), 3))
    train, held = census.hold_out(Split(x[rows], y[rows], rows, as_given=True), 0.2, True)
    assert not set(train.weights) & set(held.weights) and 120 <= len(held) < 150
    for parts in (rows[:450], rows[450:]), (slice(450), slice(447, None)):
        with pytest.raises(ValueError, match="also training examples"):
            shared(x, y, *parts)


def test_a_public_sets_few_strays_are_named():
    x, y = tables(0)["continuous"]
    assert "1 of the 151 test" in shared(x, y, slice(450), slice(449, None))


def test_a_set_that_was_shuffled_before_its_split_is_refused():
    x = np.random.default_rng(0).normal(size=(400, 4))
    batches = tf.data.Dataset.from_tensor_slices((x, x[:, 0])).shuffle(400).batch(32)
    with pytest.raises(ValueError, match="reshuffle_each_iteration=False"):
        kcm.compare(
            regressor(), batches.skip(3).cache(), validation=batches.take(3).cache(), **BRIEF
        )


def test_another_dtype_or_shape_of_the_labels_hides_no_copy():
    x, y = tables(0)["continuous"]
    held = Split(np.float32(x[:50]), np.float32(y[:50, None]))
    with pytest.raises(ValueError, match="50 of the 50"):
        census.shared_rows("test", Census.of("x", Split(x, y)), Census.of("x", held))
