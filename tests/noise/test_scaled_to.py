import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_kcm as kcm
from keras_kcm.noise import Compose, Empirical, Flip, Gaussian, Polynomial, Uniform
from tests.helpers import assert_mean

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(50, 3)) * [1e-4, 1, 500] + [0, 1.7e9, 0]
IMAGES = RNG.integers(0, [256, 100, 9], (7, 4, 5, 3), np.uint8)


def batches(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays if arrays[1:] else arrays[0]).batch(4)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (lambda: TABLE, TABLE.std(0)),
        (lambda: TABLE.tolist(), TABLE.std(0)),
        (lambda: TABLE[:, 2], TABLE.std(0)[2:]),
        (lambda: np.vstack([[np.nan] * 3, TABLE]), TABLE.std(0)),
        (lambda: np.c_[TABLE[:, 0], [0.1] * 50], [TABLE[:, 0].std(), 0]),
        (lambda: batches(TABLE, np.zeros(50)), TABLE.std(0)),
        (lambda: np.ma.masked_equal([[1], [-999], [5]], -999), [2]),
        (lambda: IMAGES, IMAGES.std((0, 1, 2))),
        (lambda: batches(IMAGES), IMAGES.std((0, 1, 2))),
    ],
)
def test_the_scale_is_in_standard_deviations(data, expected):
    noise = Uniform(0.1).scaled_to(data())
    assert type(noise) is Uniform
    np.testing.assert_allclose(noise.scale, 0.1 * np.array(expected), rtol=1e-6)


def test_every_family_keeps_its_other_parameters():
    std, x = np.array([1.0, 3.0]), [[0, 0], [2, 6]]
    assert Polynomial([1, 2], 3).scaled_to(x) == Polynomial([1, 6], 3)
    assert Empirical([1, -2]).scaled_to(x) == Empirical([std, -2 * std])
    assert Compose(Flip(), 2).scaled_to(x) == Compose(Flip(), 2 * std)
    first = Gaussian(1).scaled_to(IMAGES.transpose(0, 3, 1, 2), axis=1)
    np.testing.assert_allclose(first.scale, IMAGES.std((0, 1, 2))[:, None, None])


def test_a_dataframe_leaves_its_categories_alone():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"shop": [3, 9, 9], "town": list("aab"), "age": [1, None, 5], "id": 4})
    frame = frame.assign(kind=pd.Categorical([1, 2, 3]), paid=[True, False, True]).convert_dtypes()
    assert Gaussian(1).scaled_to(frame, exclude="shop") == Gaussian([0, 0, 2, 0, 0, 0])
    objects = pd.DataFrame(np.array([[1, 10.0, "a"], [3, 30.0, "b"]], object))
    assert Gaussian(1).scaled_to(objects) == Gaussian([1, 10, 0])


@pytest.mark.parametrize("exclude", [np.int64(2), [False, False, True], np.arange(3) == 2, [-1]])
def test_ways_to_exclude_a_column(exclude):
    assert Gaussian(1).scaled_to([[0, 0, 0], [2, 4, 6]], exclude=exclude) == Gaussian([1, 2, 0])


def test_the_channels_of_images_are_where_keras_has_them(monkeypatch):
    monkeypatch.setattr(keras.config, "image_data_format", lambda: "channels_first")
    noise = Gaussian(1).scaled_to(IMAGES.transpose(0, 3, 1, 2))
    np.testing.assert_allclose(noise.scale, IMAGES.std((0, 1, 2))[:, None, None])


def test_a_column_that_an_embedding_reads_can_be_left_at_zero():
    x = np.c_[RNG.normal(0, 2, 3000), RNG.integers(0, 5, 3000)].astype("float32")
    inputs, embedding = keras.Input((2,)), layers.Embedding(5, 1)
    base = keras.Model(inputs, layers.Concatenate()([inputs[:, :1], embedding(inputs[:, 1])]))
    with pytest.raises(ValueError, match=r"exclude=\[1\]"):
        kcm.KCM(base, Gaussian(0.5).scaled_to(x))
    change = kcm.KCM(base, Gaussian(0.5).scaled_to(x, exclude=[1]))(x, training=True) - base(x)
    assert not np.any(change[:, 1])
    assert_mean(change[:, 0] ** 2, 0.25 * x[:, 0].var())


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: Flip().scaled_to(IMAGES), "additive"),
        (lambda: Gaussian(1).scaled_to({"a": TABLE}), "one input"),
        (lambda: Gaussian(1).scaled_to([TABLE, TABLE]), "one input"),
        (lambda: Gaussian(1).scaled_to(np.ones((3, 2))), "no noise"),
        (lambda: Gaussian(1).scaled_to(TABLE, exclude=[True, False]), "2 flags"),
        (lambda: Gaussian(1).scaled_to(batches(TABLE).repeat()), "take"),
        (lambda: Gaussian(1).scaled_to(batches(TABLE).unbatch()), "Batch"),
        (lambda: Gaussian(1).scaled_to(TABLE[:1]), "fewer than two"),
        (lambda: Gaussian(1).scaled_to([[0], [np.inf]]), "infinity"),
        (lambda: Gaussian(1).scaled_to([["a"], ["b"]]), "numbers"),
        (lambda: Gaussian(1).scaled_to(TABLE, exclude=3), "0 to 2"),
        (lambda: Gaussian([1, 2]).scaled_to(TABLE), "3 features"),
    ],
)
def test_refusals(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()


@pytest.mark.parametrize("padding", [-999.0, 0, 0.1])
def test_padded_steps_are_left_out(padding):
    x = np.random.default_rng(0).normal(size=(50, 30, 2)).astype("float32")
    x[:, 3:], x[0, 0, 0] = padding, padding
    expected = 0.1 * x[:, :3].std((0, 1))
    for data in (x, tf.data.Dataset.from_tensor_slices(x).batch(7)):
        noise = kcm.noise.Compose(0.1).scaled_to(data, padding=padding)
        np.testing.assert_allclose(noise.parts[0].scale, expected, 1e-5)
    steps = Gaussian(0.1).scaled_to(x[..., 0], padding=padding).scale
    np.testing.assert_allclose(
        steps[:4], [0.1 * x[1:, 0, 0].std(), *0.1 * x[:, 1:3, 0].std(0), 0], 1e-5
    )
