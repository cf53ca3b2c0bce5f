"""Views along any axes, turns and sizes, against NumPy and against ttach."""

import itertools
import json
from collections import Counter
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats

import keras_kcm as kcm
from keras_kcm.noise import Compose, Flip, Resize, Rotate90, Shift, config, stored_views
from tests.helpers import graph

RNG = np.random.default_rng(0)
TTACH = dict(np.load(Path(__file__).with_name("ttach.npz")))


def shifted(x, moves, axes):
    """One example, whose axes count from 1."""
    for move, axis in zip(map(int, moves), axes, strict=True):
        pads = [(abs(move),) * 2 if a == axis - 1 else (0, 0) for a in range(x.ndim)]
        kept = np.arange(x.shape[axis - 1]) + abs(move) - move
        x = np.pad(x, pads, "reflect").take(kept, axis - 1)
    return x


def in_numpy(view, x, draw):
    axes = view.axes_in(x.shape)
    if isinstance(view, Shift):
        return shifted(x, draw, axes)
    if isinstance(view, Flip):
        return np.flip(x, [axis - 1 for axis, sign in zip(axes, draw, strict=True) if sign < 0])
    turns = round(np.arctan2(draw[1], draw[0]) / (np.pi / 2))
    return np.rot90(x, turns, [axis - 1 for axis in axes])


@pytest.mark.parametrize(
    ("view", "shape", "outcomes"),
    [
        (Flip(axes=1), (7,), 2),
        (Flip(axes=(1, 2, 3)), (3, 4, 5, 2), 8),
        (Flip(axes=-1), (2, 3, 4), 2),
        (Shift(3, axes=1), (9, 3), 7),
        (Shift(1, axes=(3, 1, 2)), (3, 4, 5, 2), 27),
        (Shift(2, axes=(2, 3)), (2, 5, 6, 3), 25),
        (Rotate90(), (4, 4, 2), 4),
        (Rotate90("channels_first"), (2, 5, 5), 4),
        (Rotate90(axes=(3, 1)), (4, 3, 4, 2), 4),
    ],
    ids=repr,
)
def test_draws_are_uniform_and_what_numpy_makes(view, shape, outcomes):
    counts = np.unique(view.sample((3000, *shape), seed=0).numpy() + 0, axis=0, return_counts=True)
    assert len(counts[1]) == outcomes and stats.chisquare(counts[1]).pvalue > 1e-4
    x = RNG.random((outcomes, *shape), np.float32)
    expected = list(map(in_numpy, [view] * outcomes, x, counts[0]))
    np.testing.assert_array_equal(view.apply(x, counts[0]), expected)
    any_size = [tf.TensorSpec([None] * x.ndim), tf.TensorSpec((None, None))]
    if view.axes:
        np.testing.assert_array_equal(
            graph(view.apply, input_signature=any_size)(x, counts[0]), expected
        )
    assert config.deserialize(json.loads(json.dumps(config.serialize(view)))) == view


def stored(noise, shape, count=None):
    """What fixed inference makes of one example."""
    x = RNG.random((1, *shape), np.float32)
    layer = kcm.layers.KernelConvoluted(
        layers.Identity(), noise, inference_samples=count, outputs="invariant"
    )
    return x[0], layer.each_draw(x).numpy()[:, 0]


@pytest.mark.parametrize("flip", [Flip(), Flip(axes=(1, 2)), Flip(axes=1)], ids=repr)
def test_flips_and_turns_are_the_eight_symmetries(flip):
    x, views = stored(Compose(flip, Rotate90()), (3, 3, 1))
    symmetries = [np.rot90(own, turns) for own in (x, x[::-1]) for turns in range(4)]
    assert sorted(view.tobytes() for view in views) == sorted(s.tobytes() for s in symmetries)
    np.testing.assert_array_equal(views[0], x)


@pytest.mark.parametrize(
    ("noise", "shape", "counts"),
    [
        (Flip(axes=(1, 2, 3)), (3, 4, 5, 1), (2, 4, 7, 8)),
        (Rotate90(), (4, 4, 1), (2, 3, 4)),
        (Shift(8, axes=1), (40, 2), (2, 4, 5, 16, 17)),
        (Shift(1, axes=(1, 2, 3)), (4, 4, 4, 1), (8, 26, 27)),
        (Compose(Flip(axes=(1, 2)), Shift(1)), (5, 5, 1), (4, 12, 35, 36)),
        (Compose(Rotate90(), Flip(), Shift(1)), (5, 5, 1), (8, 24, 72)),
    ],
    ids=repr,
)
def test_stored_draws_are_distinct_and_balanced(noise, shape, counts):
    for count in counts:
        assert len({view.tobytes() for view in stored(noise, shape, count)[1]}) == count
        for view, draws in stored_views.draws(noise, shape, count).items():
            np.testing.assert_array_equal(draws.sum(0), np.multiply(view.still, count % 2))


@pytest.mark.parametrize("other", [Flip(), Shift(1), Flip(axes=(1, 2))], ids=repr)
@pytest.mark.parametrize("factors", [(0.75, 1, 1.25), (1, 2)])
def test_each_size_meets_each_other_view(other, factors):
    resize, outcomes = Resize(*factors), {Flip(): 2, Shift(1): 8, Flip(axes=(1, 2)): 4}[other]
    draws = stored_views.draws(Compose(other, resize), (8, 8, 1), outcomes * len(factors))
    assert len(np.unique(np.hstack([draws[other], draws[resize]]), axis=0)) == len(draws[resize])
    assert Counter(draws[resize].ravel()) == dict.fromkeys(factors, outcomes)


def test_the_stored_draws_of_flips_and_shifts_keep_their_values():
    def flat(noise, count):
        return np.hstack(list(stored_views.draws(noise, (9, 9, 3), count).values())).tolist()

    assert flat(Flip(), 3) == [[1], [1], [-1]]
    assert flat(Shift(2), 6) == [[1, 1], [-1, -1], [1, -1], [-1, 1], [1, 2], [-1, -2]]
    assert flat(Shift(1), 12)[8:] == [[0, 0], [0, 0], [1, 1], [-1, -1]]
    views = [[1, 0, 0], [-1, 0, 0], [1, 1, 1], [-1, -1, -1], [1, 1, -1], [-1, -1, 1]]
    assert flat(Compose(Flip(), Shift(1)), 6) == views
    assert flat(Compose(Flip(), Shift(1)), 5) == views[:1] + views[2:]


@pytest.mark.parametrize(
    ("name", "views"),
    [
        ("mirror", Flip()),
        ("both flips", Flip(axes=(1, 2))),
        ("turns", Rotate90()),
        ("symmetries", Compose(Flip(), Rotate90())),
        ("scales", Compose(Flip(), Resize(0.5, 1, 2))),
    ],
)
def test_masks_are_those_of_ttach(name, views):
    """`write_ttach.py` recorded them, with ttach 0.0.3."""
    convolution = layers.Conv2D(3, 3, padding="same", activation="tanh", use_bias=False)
    base = keras.Sequential([keras.Input((None, None, 2)), convolution])
    base.set_weights([TTACH["kernel"]])
    model = kcm.KCM(base, inference_noise=views, outputs="aligned")
    np.testing.assert_allclose(model(TTACH["x"]), TTACH[name], atol=1e-5)
    assert np.abs(base(TTACH["x"]) - TTACH[name]).max() > 0.1


def test_a_classifier_at_several_sizes():
    steps = layers.Conv2D(3, 3), layers.GlobalAveragePooling2D(), layers.Softmax()
    base, x = keras.Sequential([keras.Input((None, None, 2)), *steps]), TTACH["x"][:, :, :7]
    model = kcm.KCM(base, inference_noise=Resize(0.7, 1, 1.5, multiple=2))
    expected = np.mean([base(tf.image.resize(x, s)) for s in ((6, 4), (8, 8), (12, 10))], 0)
    np.testing.assert_allclose(model(x), expected, atol=1e-6)
    served = graph(model, input_signature=[tf.TensorSpec((None, None, None, 2))])
    np.testing.assert_allclose(served(x), expected, atol=1e-6)


def classifier(shape, *first):
    return keras.Sequential([keras.Input(shape), *first, layers.Flatten(), layers.Dense(3)])


def image_and_sequence():
    inputs = keras.Input((6, 6, 1)), keras.Input((6, 3))
    return keras.Model(
        inputs, layers.Dense(2)(layers.Concatenate()([layers.Flatten()(x) for x in inputs]))
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: kcm.KCM(classifier((20, 3)), Shift(1)),
        lambda: kcm.KCM(classifier((20, 3), layers.LSTM(2)), Flip()),
        lambda: kcm.KCM(image_and_sequence(), Flip()),
        lambda: kcm.KCM(classifier((4, 4, 4, 1)), inference_noise=Rotate90()),
        lambda: Shift(1).apply(np.zeros((1, 20, 3)), [[1, 1]]),
    ],
)
def test_what_is_not_an_image_with_channels_must_name_its_axes(wrap):
    with pytest.raises(ValueError, match="Name its `axes`"):
        wrap()


def test_a_shift_in_time_keeps_the_sensors_apart():
    x = np.tile(np.float32([0, 10, 1000]), (4, 20, 1))
    base = keras.Sequential([keras.Input((20, 3)), layers.GlobalAveragePooling1D()])
    model = kcm.KCM(base, Shift(1, axes=1))
    for training in (False, True):
        np.testing.assert_allclose(model(x, training=training), x[:, 0], rtol=1e-6)


def masked_by_an_input():
    x, mask = keras.Input((6, 3)), keras.Input((6,), dtype="bool")
    return keras.Model([x, mask], layers.LSTM(2)(x, mask=mask))


def embedded():
    steps = layers.Embedding(5, 3, mask_zero=True, name="embedding"), layers.LSTM(2)
    return keras.Sequential([keras.Input((6,), dtype="int32"), *steps])


@pytest.mark.parametrize("view", [Flip(axes=1), Shift(2, axes=1)], ids=repr)
def test_padding_is_never_moved(view):
    for use in (
        lambda: kcm.KCM(classifier((6, 3), layers.Masking(), layers.LSTM(2)), view),
        lambda: kcm.KCM(masked_by_an_input(), [view, None]),
        lambda: kcm.KCM(embedded(), view, at="embedding")(np.int32([[1, 2, 3, 0, 0, 0]])),
    ):
        with pytest.raises(ValueError, match="padding"):
            use()


def any_size():
    return keras.Sequential([keras.Input((None, None, 1)), layers.GlobalMaxPooling2D()])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        *((lambda a=a: Flip(axes=a), "whole number") for a in (0, (), (1, 1), 1.0, "12", True)),
        (lambda: Flip("channels_first", axes=1), "Leave `data_format` out"),
        (lambda: kcm.KCM(classifier((4, 3)), Flip(axes=3)), "axes are 1 to 2"),
        (lambda: kcm.KCM(classifier((4, 3)), Flip(axes=(2, -1))), "named once"),
        (lambda: Shift(32, axes=(1, 2, 3)), "from 0 to 31"),
        (lambda: Rotate90(axes=1), "two `axes`"),
        (lambda: kcm.KCM(classifier((4, 5, 1)), Rotate90()), "needs a square"),
        (lambda: kcm.KCM(any_size(), Rotate90())(np.zeros((1, 4, 5, 1))), "needs a square"),
        *((lambda f=f: Resize(*f), "factors") for f in ((), (0, 1), (1, 1), (224,), ([1, 2],))),
        (lambda: Compose(Resize(1, 2), Shift(1)), "Put `Resize` after"),
        (lambda: kcm.KCM(any_size(), Resize(1, 2)), "inference_noise"),
        (lambda: kcm.KCM(classifier((4, 4, 1)), inference_noise=Resize(1, 2)), "any size"),
        (lambda: kcm.KCM(any_size(), inference_noise=Resize(1, 2), inference="random"), "stored"),
        (
            lambda: kcm.KCM(
                any_size(), inference_noise=Compose(Flip(), Resize(1, 2)), inference_samples=2
            ),
            "at least 4",
        ),
    ],
)
def test_refusals(use, message):
    with pytest.raises(ValueError, match=message):
        use()


def test_a_graph_for_any_size_turns_only_squares():
    served = graph(
        kcm.KCM(any_size(), Rotate90()), input_signature=[tf.TensorSpec((None,) * 3 + (1,))]
    )
    for shape in itertools.permutations((4, 5)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="needs_a_square"):
            served(np.zeros((1, *shape, 1), "float32"))
