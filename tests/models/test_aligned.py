"""Maps come back aligned, at inference and in training. The truth is plain NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import special

import keras_kcm as kcm
from keras_kcm._core.keras_internals import get_logits
from keras_kcm.noise import Compose, Flip, Resize, Rotate90, Shift, stored_views
from tests.helpers import assert_mean, graph, sparse_loss
from tests.noise.test_views import in_numpy

RNG = np.random.default_rng(0)
X = RNG.random((4, 8, 8, 2), np.float32)
VIEWS = Compose(Flip(), Shift(1))


def segmenter(*last, shape=(8, 8, 2), stride=1, activation=None):
    keras.utils.set_random_seed(0)
    rank = len(shape) - 1
    convolution = [layers.Conv1D, layers.Conv2D, layers.Conv3D][rank - 1]
    first = convolution(3, 3, stride, "same", activation=activation)
    return keras.Sequential([keras.Input(shape), first, *last])


def undone(view, y, draw, stride):
    """NaN where the draw did not see."""
    if isinstance(view, Shift):
        for move, axis in zip(draw // stride, view.axes_in(y.shape), strict=True):
            source = np.arange(y.shape[axis - 1]) + move
            is_inside = (source >= 0) & (source < len(source))
            y = y.take(source, axis - 1, mode="clip")
            y = np.where(
                np.expand_dims(is_inside, [a for a in range(y.ndim) if a != axis - 1]), y, np.nan
            )
        return y
    return in_numpy(view, y, draw * [1, -1] if isinstance(view, Rotate90) else draw)


def each_in_numpy(base, x, draws, stride=1):
    def one(example, index):
        for view, own in draws.items():
            example = in_numpy(view, example, own[index])
        y = np.asarray(base(example[None].copy()))[0]
        for view, own in reversed(draws.items()):
            y = undone(view, y, own[index], stride)
        return y

    return np.array([[one(e, i) for e in x] for i in range(len(next(iter(draws.values()))))])


def in_plain_numpy(base, x, noise, count, stride=1):
    draws = stored_views.draws(noise, x.shape[1:], count)
    each = np.ma.masked_invalid(each_in_numpy(base, x, draws, stride))
    return each.mean(0).filled(np.asarray(base(x)))


@pytest.mark.parametrize(
    ("noise", "count", "shape"),
    [
        (VIEWS, 6, (8, 6, 2)),
        (Shift(1), 2, (8, 6, 2)),
        (Compose(Shift(2), Flip(axes=(1, 2))), 11, (8, 6, 2)),
        (Compose(Rotate90(), Shift(2, axes=1), Flip()), 12, (6, 6, 2)),
        (Shift(8, axes=1), 2, (7, 3)),
        (Compose(Flip(axes=(1, 3)), Shift(1, axes=(1, 2, 3))), 8, (3, 4, 5, 1)),
    ],
    ids=repr,
)
def test_a_place_is_the_mean_of_the_draws_that_saw_it(noise, count, shape):
    base, x = segmenter(shape=shape), RNG.random((2, *shape), np.float32)
    expected = in_plain_numpy(base, x, noise, count)
    model = kcm.KCM(base, noise, inference_samples=count, outputs="aligned")
    np.testing.assert_allclose(model(x), expected, atol=1e-5)
    np.testing.assert_allclose(np.mean(model.smoothed.each_draw(x), 0), expected, atol=1e-5)
    looped = kcm.KCM(base, noise, inference_samples=count, outputs="aligned", chunk_size=3)
    np.testing.assert_allclose(looped.predict_on_batch(x), expected, atol=1e-5)


def test_each_draw_is_moved_back():
    base = segmenter()
    expected = each_in_numpy(base, X, stored_views.draws(VIEWS, X.shape[1:], 6))
    found = kcm.KCM(base, VIEWS, inference_samples=6, outputs="aligned").smoothed.each_draw(X)
    np.testing.assert_allclose(np.where(np.isnan(expected), np.nan, found), expected, atol=1e-5)


@pytest.mark.parametrize(("count", "passes"), [(2, 3), (4, 4), (5, 5)])
def test_the_plain_view_runs_only_if_a_place_needs_it(count, passes):
    model = kcm.KCM(segmenter(), Shift(1), inference_samples=count, outputs="aligned")
    assert set(model.smoothed.passes(X).numpy()) == {passes}


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_probabilities_keep_their_logits(activation):
    base = segmenter(activation=activation)
    y = kcm.KCM(base, Shift(1), outputs="aligned")(X)
    np.testing.assert_allclose(y, in_plain_numpy(base, X, Shift(1), 2), atol=1e-6)
    activate = special.expit if activation == "sigmoid" else lambda z: special.softmax(z, -1)
    np.testing.assert_allclose(activate(get_logits(y)), y, atol=1e-6)


def test_at_a_stride_shifts_are_multiples_of_it(tmp_path):
    base = segmenter(shape=(None, None, 2), stride=2)
    draws = {Shift(2): 2 * stored_views.draws(Shift(1), X.shape[1:], 4)[Shift(1)]}
    expected = np.nanmean(each_in_numpy(base, X, draws, 2), 0)
    model = kcm.KCM(base, Shift(2), inference_samples=4, outputs="aligned")
    kcm.KCM(base, Shift(2), inference_samples=4, outputs="invariant").save_weights(
        tmp_path / "a.weights.h5"
    )
    model.load_weights(tmp_path / "a.weights.h5")
    np.testing.assert_allclose(model(X), expected, atol=1e-5)
    pooled = keras.Sequential([keras.Input((8, 8, 2)), layers.MaxPooling2D()])
    fresh = kcm.KCM(pooled, Compose(Flip(), Shift(4)), 2, outputs="aligned")(X, training=True)
    np.testing.assert_allclose(fresh, pooled(X), atol=1e-6)
    with pytest.raises(ValueError, match="multiple of 2"):
        kcm.KCM(base, Shift(3), outputs="aligned")
    with pytest.raises(ValueError, match="whole fraction"):
        model(X[:, :7])
    with pytest.raises(tf.errors.InvalidArgumentError, match="whole_fraction"):
        graph(model, input_signature=[tf.TensorSpec((None, None, None, 2))])(X[:, :7])


@pytest.mark.parametrize("shape", [(8, 2), (8, 8, 2), (None, None, 2), (4, 4, 4, 1)])
def test_a_map_may_end_in_repeated_pixels(shape):
    axes = range(1, len(shape))
    repeat = [layers.UpSampling1D, layers.UpSampling2D, layers.UpSampling3D][len(axes) - 1]
    base = segmenter(repeat(), layers.Softmax(), shape=shape, stride=2)
    noise = Compose(Flip(axes=1), Shift(1, axes=axes))
    x = RNG.random((2, *(size or 6 for size in shape)), np.float32)
    model = kcm.KCM(base, noise, inference_samples=6, outputs="aligned")
    np.testing.assert_allclose(model(x), in_plain_numpy(base, x, noise, 6), atol=1e-5)


@pytest.mark.parametrize(
    "last",
    [
        lambda: [layers.Reshape((-1, 3)), layers.Softmax()],
        lambda: [layers.Softmax(), layers.Flatten()],
        lambda: [layers.Softmax(), layers.Lambda(lambda y: y[..., 0])],
    ],
)
@pytest.mark.parametrize("noise", [VIEWS, Compose(Shift(1), Resize(1, 1.5))], ids=repr)
def test_a_map_may_be_flattened_or_lack_channels(last, noise):
    def wrapped(*steps):
        base = segmenter(*steps, shape=(None, None, 2))
        return kcm.KCM(base, inference_noise=noise, inference_samples=6, outputs="aligned")(X)

    found, expected = wrapped(*last()), wrapped(layers.Softmax()).numpy()
    expected = expected[..., 0] if found.shape == X.shape[:3] else expected.reshape(found.shape)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("squeezes", [False, True])
def test_channels_first(squeezes):
    inner = segmenter(shape=(None, None, 2), stride=2)
    steps = layers.Permute((2, 3, 1)), inner, layers.Permute((3, 1, 2))
    first = keras.Sequential([keras.Input((2, None, None)), *steps])
    if squeezes:
        first.add(layers.Lambda(lambda y: y[:, 0]))

    def wrapped(base, layout):
        views = Compose(Flip(layout), Shift(2, layout), Resize(1, 2, data_format=layout))
        return kcm.KCM(base, inference_noise=views, inference_samples=8, outputs="aligned")

    expected = np.transpose(wrapped(inner, "channels_last")(X), (0, 3, 1, 2))
    found = wrapped(first, "channels_first")(X.transpose(0, 3, 1, 2))
    np.testing.assert_allclose(found, expected[:, 0] if squeezes else expected, atol=1e-5)


def two_heads(as_dict=False):
    image = keras.Input((8, 8, 2))
    mask = layers.Conv2D(3, 3, padding="same", name="mask")(image)
    kind = layers.Dense(2, name="kind")(layers.Flatten()(mask))
    return keras.Model(image, {"mask": mask, "kind": kind} if as_dict else [mask, kind])


@pytest.mark.parametrize("as_dict", [False, True])
def test_beside_a_class_head(as_dict):
    base = two_heads(as_dict)
    model = kcm.KCM(base, Flip(), outputs={"mask": "aligned", "kind": "invariant"})
    mask, kind = ("mask", "kind") if as_dict else (0, 1)
    y, plain, mirrored = model(X), base(X), base(X[:, :, ::-1])
    np.testing.assert_allclose(y[mask], (plain[mask] + mirrored[mask][:, :, ::-1]) / 2, atol=1e-6)
    np.testing.assert_allclose(y[kind], (plain[kind] + mirrored[kind]) / 2, atol=1e-6)
    model = kcm.KCM(base, VIEWS, outputs=model.smoothed.outputs)
    model.compile(
        "sgd", {"mask": sparse_loss(), "kind": sparse_loss()}, metrics={"mask": ["accuracy"]}
    )
    logs = model.train_on_batch(
        X, {"mask": np.zeros((4, 8, 8)), "kind": np.zeros(4)}, return_dict=True
    )
    assert np.isfinite(list(logs.values())).all()


def one_pixel():
    steps = layers.Conv2D(1, 1, kernel_initializer="ones"), layers.Flatten(), layers.ReLU()
    return keras.Sequential([keras.Input((None, 4, 1)), *steps])


def keypoints(loss=None):
    base = keras.Sequential([keras.Input((8, 8, 2)), layers.Flatten(), layers.Dense(4)])
    if loss:
        base.compile("sgd", loss)
    return base


def test_a_flattened_map_is_refused_until_it_is_stated():
    x = np.float32([1, 0, 0, 0]).reshape(1, 1, 4, 1)
    with pytest.raises(ValueError, match=r"flattened map.*`outputs="):
        kcm.KCM(one_pixel(), Flip())
    np.testing.assert_array_equal(
        kcm.KCM(one_pixel(), Flip(), outputs="aligned")(x), [[1, 0, 0, 0]]
    )
    np.testing.assert_array_equal(
        kcm.KCM(one_pixel(), Flip(), outputs="invariant")(x), [[0.5, 0, 0, 0.5]]
    )


@pytest.mark.parametrize(
    "loss", ["mse", keras.losses.Huber(), ["poisson"], lambda y, z: abs(y - z)]
)
def test_a_regression_is_refused_until_it_is_stated(loss):
    for use in (
        lambda: kcm.KCM(keypoints(), Flip()).compile("sgd", loss),
        lambda: kcm.KCM(keypoints(loss), inference_noise=Flip()),
    ):
        with pytest.raises(ValueError, match=r"regression loss.*Coordinates"):
            use()
    kcm.KCM(keypoints(loss), Flip(), outputs="invariant").compile("sgd", loss)


def test_class_scores_need_no_statement():
    names = "BinaryCrossentropy BinaryFocalCrossentropy CategoricalCrossentropy CategoricalHinge"
    names += " CategoricalFocalCrossentropy Hinge KLDivergence SparseCategoricalCrossentropy"
    losses = [getattr(keras.losses, name)() for name in names.split()] + [sparse_loss()]
    losses += [keras.losses.BinaryCrossentropy(True), keras.losses.CategoricalCrossentropy(True)]
    model = kcm.KCM(keypoints(), Flip())
    for loss in (*losses, kcm.losses.Hinge(), kcm.losses.Logistic()):
        model.compile("sgd", loss)
        assert model.loss is loss


def two_images():
    inputs = [keras.Input((8, 8, 2)), keras.Input((8, 8, 2))]
    return keras.Model(inputs, layers.Add()(inputs))


@pytest.mark.parametrize(
    ("base", "noise", "outputs", "message"),
    [
        (segmenter, VIEWS, None, 'outputs="aligned"'),
        (lambda: segmenter(layers.Flatten(), layers.Dense(64)), Flip(), None, "flattened map"),
        (segmenter, VIEWS, "mask", "must be one of"),
        (keypoints, Flip(), "aligned", "Coordinates"),
        (two_heads, Flip(), "aligned", "'kind' cannot be aligned"),
        (two_heads, Flip(), {"mask": "aligned"}, "Give each one an entry"),
        (lambda: segmenter(layers.Cropping2D(1)), Flip(), "aligned", "whole fraction"),
        (lambda: segmenter(layers.Dense(4), layers.Permute((3, 1, 2))), Flip(), "aligned", "order"),
        (two_images, [Flip(), Shift(1)], "aligned", "same views"),
        (two_images, [Flip(), None], "aligned", "same views"),
        (
            lambda: segmenter(layers.Reshape((64, 3)), layers.Permute((2, 1)), layers.ReLU()),
            Flip(),
            "aligned",
            "order",
        ),
        (
            lambda: segmenter(layers.GlobalAveragePooling1D(), layers.Dense(4), shape=(16, 2)),
            Flip(axes=1),
            "aligned",
            "cannot be aligned",
        ),
        (
            lambda: segmenter(layers.Lambda(lambda y: y[:, 0, ..., :2]), shape=(8, 8, 8, 1)),
            Flip(axes=3),
            "aligned",
            "cannot be aligned",
        ),
    ],
)
def test_refusals(base, noise, outputs, message):
    with pytest.raises(ValueError, match=message):
        kcm.KCM(base(), noise, outputs=outputs)


@pytest.mark.parametrize(
    ("first", "second", "is_a_map"),
    [
        ((8, 6, 2), (8, 6), True),
        ((8, 6, 2), (4, 3, 1), True),
        ((None, None, 2), (None, None), True),
        ((8, 2), (8,), True),
        ((8, 2), (4,), False),
        ((8, 6, 2), (5, 6, 2), False),
    ],
)
def test_a_second_input_that_may_be_a_map_cannot_stay_still(first, second, is_a_map):
    inputs = [keras.Input(first), keras.Input(second)]
    total = keras.ops.sum(inputs[1], [*range(1, len(second) + 1)])
    base = keras.Model(inputs, inputs[0] + keras.ops.reshape(total, [-1] + [1] * len(first)))
    views = [Flip() if len(first) == 3 else Flip(axes=1), None]
    if is_a_map:
        with pytest.raises(ValueError, match="same views"):
            kcm.KCM(base, views, outputs="aligned")
    else:
        x = [RNG.random((2, *shape), np.float32) for shape in (first, second)]
        np.testing.assert_allclose(kcm.KCM(base, views, outputs="aligned")(x), base(x), rtol=1e-6)


@pytest.mark.parametrize(("units", "activation"), [(64, "softmax"), (8, None)])
def test_a_class_count_may_match_a_size(units, activation):
    base = segmenter(layers.Flatten(), layers.Dense(units, activation))
    expected = (base(X) + base(X[:, :, ::-1])) / 2
    np.testing.assert_allclose(kcm.KCM(base, Flip(axes=2))(X), expected, atol=1e-6)


# Training


def perfect(*last):
    """It reads each pixel's class from the pixel, and its images show their masks."""
    masks = np.random.default_rng(1).integers(0, 3, (16, 8, 8))
    read = layers.Conv2D(3, 1, kernel_initializer=keras.initializers.Constant(40 * np.eye(3)))
    return (
        keras.Sequential([keras.Input((8, 8, 3)), read, *last]),
        np.eye(3, dtype="float32")[masks],
        masks,
    )


@pytest.mark.parametrize(
    ("noise", "options", "jit_compile"),
    [
        (None, {"mixup": "cut"}, False),
        (Compose(Rotate90(), Shift(3)), {}, False),
        (
            Compose(Flip(), Shift(3)),
            {"mixup": "cut", "num_samples": 3, "gradient_samples": 1},
            False,
        ),
        pytest.param(Compose(Flip(), Shift(3)), {"num_samples": 2}, True, marks=pytest.mark.slow),
    ],
)
def test_image_and_mask_move_together(noise, options, jit_compile):
    base, x, masks = perfect()
    if "mixup" in options:
        options = options | {"mixup": kcm.layers.CutMix(5.0, seed=0)}
    model = kcm.KCM(base, noise, outputs="aligned", seed=0, **options)
    iou = keras.metrics.MeanIoU(3, "iou", sparse_y_pred=False)
    model.compile("sgd", sparse_loss(), metrics=["accuracy", iou], jit_compile=jit_compile)
    logs = model.train_on_batch(x, masks, return_dict=True)
    assert logs == pytest.approx({"loss": 0, "accuracy": 1, "iou": 1}, abs=1e-6)


@pytest.mark.parametrize("last", [layers.Reshape((64, 3)), layers.Flatten()])
def test_cutmix_refuses_flattened_masks(last):
    base, x, masks = perfect(last)
    model = kcm.KCM(base, mixup=kcm.layers.CutMix())
    model.compile("sgd", sparse_loss() if len(base.output_shape) == 3 else "mse", run_eagerly=True)
    with pytest.raises(ValueError, match="height and width"):
        model.train_on_batch(x, (masks if len(base.output_shape) == 3 else x).reshape(16, -1))


@pytest.mark.parametrize("mixup", [None, 1e-9])
def test_an_unseen_place_has_no_weight(mixup):
    """The draw is read from what the base was given, and the loss is worked out by hand."""
    given = []

    class Recording(layers.Layer):
        def call(self, x):
            given.append(x)
            return x

    base = keras.Sequential([keras.Input((9, 1)), Recording(), layers.Conv1D(1, 3, padding="same")])
    x, y = RNG.random((2, 6, 9, 1), np.float32)
    weights = RNG.random(6, np.float32)
    model = kcm.KCM(base, Shift(3, axes=1), mixup=mixup, outputs="aligned", seed=0)
    model.compile(
        keras.optimizers.SGD(0.0),
        "mse",
        metrics=["mae"],
        weighted_metrics=["mse"],
        run_eagerly=True,
    )
    logs = model.train_on_batch(x, y[..., 0], weights, return_dict=True)
    viewed, errors = given[-1].numpy(), []
    for own, moved, target in zip(x, viewed, y, strict=True):
        (draw,) = (
            d
            for d in np.arange(-3, 4)[:, None]
            if np.allclose(in_numpy(model.noise, own, d), moved)
        )
        errors.append(undone(model.noise, base(moved[None]).numpy()[0], draw, 1) - target)
    errors = np.ma.masked_invalid(errors)[..., 0]
    weighted = weights[:, None] * errors**2
    assert errors.mask.any()
    expected = {"loss": weighted.mean(), "mae": abs(errors).mean()}
    expected["mse"] = weighted.sum() / (weights[:, None] * ~errors.mask).sum()
    assert logs == pytest.approx(expected, rel=1e-4)


def with_dice(y, p):
    return keras.losses.categorical_crossentropy(y, p) + keras.losses.dice(y, p)


def with_slopes(y, p):
    return tf.reduce_sum(abs(y - p) + abs(tf.image.image_gradients(y - p)[1]), -1)


@pytest.mark.parametrize("loss", [keras.losses.Dice(), with_dice, with_slopes])
def test_a_loss_without_a_value_for_each_place_is_refused_under_shifts(loss):
    base, x, _ = perfect(layers.Softmax())
    for noise in Flip(), Shift(1):
        model = kcm.KCM(base, noise, outputs="aligned")
        model.compile("sgd", loss, run_eagerly=True)
        if noise == Flip():
            assert model.train_on_batch(x, x) < 1e-5
    with pytest.raises(ValueError, match="no value for each place"):
        model.train_on_batch(x, x)


def test_a_metric_of_whole_images_gets_whole_images():
    def worst_pixel(y, p):
        return tf.reduce_max(abs(y - p), (1, 2, 3))

    base, x, _ = perfect(layers.Softmax())
    y = x * np.linspace(0, 1, 16, dtype="float32")[:, None, None, None]
    model = kcm.KCM(base, Shift(3), outputs="aligned", seed=0)
    model.compile("sgd", lambda y, p: tf.reduce_sum(abs(y - p), -1), metrics=[worst_pixel])
    plain = kcm.KCM(base, Shift(3), outputs="aligned", seed=0)
    plain.compile(keras.optimizers.SGD(0.0), model.loss)
    loss = plain.train_on_batch(x, y)
    np.testing.assert_allclose(model.train_on_batch(x, y), [loss, 0.5], rtol=1e-6)


def test_a_size_that_only_the_resized_views_suit():
    inputs = keras.Input((None, None, 2))
    base = keras.Model(inputs, inputs + layers.UpSampling2D(4)(layers.MaxPooling2D(4)(inputs)))
    model = kcm.KCM(base, inference_noise=Resize(1, multiple=4), outputs="aligned")
    expected = tf.image.resize(base(tf.image.resize(X[:, :7], (8, 8))), (7, 8))
    np.testing.assert_allclose(model.predict_on_batch(X[:, :7]), expected, atol=1e-5)


def test_outside_fit_an_unseen_place_takes_the_plain_view():
    base, x, _ = perfect()
    layer = kcm.layers.KernelConvoluted(base, Shift(3), outputs="aligned")
    np.testing.assert_allclose(layer(x, training=True), base(x), atol=1e-5)


def test_the_gradient_from_some_draws_is_unbiased():
    base, x = segmenter(shape=(4, 2), activation="tanh"), tf.tile(X[:1, 0, :4], (4000, 1, 1))

    def gradient(**options):
        layer = kcm.KCM(base, Shift(2, axes=1), 3, outputs="aligned", seed=0, **options)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return tape.gradient(y, x).numpy()

    assert_mean(gradient(gradient_samples=1) - gradient(), 0)
    assert np.abs(gradient().mean(0)).min() > 1e-3
