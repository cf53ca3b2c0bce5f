"""`Shift` moves back only a map of the whole input. A crop can have the shape of a stride."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_kcm as kcm
from keras_kcm.layers._network import sizes
from keras_kcm.layers._network.trace import run_operation
from keras_kcm.noise import Flip, Shift
from tests.models.test_aligned import RNG, in_plain_numpy, segmenter


def down_and_up():
    return [layers.Conv2D(4, 3, 2, "same", activation="relu"), layers.Conv2DTranspose(4, 2, 2)]


@pytest.mark.parametrize(
    ("shape", "last"),
    [
        ((8, 8, 2), lambda: [layers.Cropping2D(2)]),
        ((16, 16, 2), lambda: [layers.CenterCrop(8, 8), layers.Softmax()]),
        ((16, 16, 2), lambda: [layers.Conv2D(2, 5, activation="tanh") for _ in range(2)]),
        ((32, 32, 2), lambda: [*down_and_up(), layers.Cropping2D(8)]),
        ((32, 32, 2), lambda: [layers.AveragePooling2D(2), layers.Cropping2D(4)]),
        ((None, None, 2), lambda: [layers.Lambda(lambda y: tf.image.central_crop(y, 0.5))]),
        ((40, 2), lambda: [layers.Cropping1D((20, 0))]),
        ((40, 2), lambda: [layers.Conv1D(2, 3, dilation_rate=10, kernel_initializer="zeros")]),
        (
            (32, 32, 2),
            lambda: [layers.Conv2D(2, 3, 8), layers.Conv2D(2, 3), layers.UpSampling2D(8)],
        ),
        ((16, 16, 2), lambda: [layers.Cropping2D(4), layers.Resizing(16, 16)]),
        ((8, 8, 8, 1), lambda: [layers.Conv3D(2, 5), layers.Flatten()]),
        ((16, 2), lambda: [layers.Lambda(lambda y: keras.ops.take(y, np.arange(4, 12), 1))]),
        ((16, 2), lambda: [layers.Lambda(lambda y: tf.gather(y, tf.range(8), axis=-2))]),
        ((16, 2), lambda: [layers.Lambda(lambda y: keras.ops.split(y, 2, 1)[0])]),
        ((16, 2), lambda: [layers.Lambda(lambda y: tf.split(y, [4, 8, 4], 1)[1])]),
    ],
)
def test_a_crop_is_not_taken_for_a_stride(shape, last):
    base, axes = segmenter(*last(), shape=shape), range(1, len(shape))
    with pytest.raises(ValueError, match="is a crop"):
        kcm.KCM(base, Shift(4, axes=axes), outputs="aligned")


def resized_back(layer, size):
    x = keras.Input((size, size, 2))
    back = layers.Lambda(lambda pair: tf.image.resize(pair[0], tf.shape(pair[1])[1:3]), x.shape[1:])
    return keras.Model(x, back([layer(x), x]))


@pytest.mark.parametrize("layer", [layers.Cropping2D, layers.ZeroPadding2D])
def test_a_border_that_is_resized_away_matters_at_small_sizes_and_so_at_any(layer):
    assert kcm.KCM(resized_back(layer(4), 256), Shift(2), outputs="aligned").built
    with pytest.raises(ValueError, match="% of the input along an axis"):
        kcm.KCM(resized_back(layer(4), 16), Shift(2), outputs="aligned")
    with pytest.raises(ValueError, match="fixed size"):
        kcm.KCM(resized_back(layer(4), None), Shift(2), outputs="aligned")


def test_a_u_net_of_odd_size_follows_its_skip_connection():
    x = keras.Input((17, 17, 2))
    deep = layers.Resizing(17, 17)(layers.Conv2D(2, 3, 16, "same")(x))
    assert kcm.KCM(keras.Model(x, deep + x), Shift(4), outputs="aligned").built


@pytest.mark.parametrize("shape", [(16, 16), (1, 16, 16)])
def test_padding_and_crops_are_told_apart_without_channels_last(shape):
    def wrapped(padding):
        first = {"data_format": "channels_first"} if len(shape) == 3 else {}
        steps = [layers.ZeroPadding2D(padding, **first), layers.Conv2D(1, 9, **first)]
        steps = steps if first else [layers.Reshape((16, 16, 1)), *steps]
        base = keras.Sequential([keras.Input(shape), *steps])
        return kcm.KCM(base, Shift(4, axes=(-2, -1)), outputs="aligned")

    assert wrapped(4).built
    with pytest.raises(ValueError, match="a crop, of 50%"):
        wrapped(0)


ZOOM = np.float32([[0.5, 0, 2, 0, 0.5, 2, 0, 0]])


def zoomed(y):
    return y[:, 2:6, 2:6].repeat(2, 1).repeat(2, 2)


def box(y):
    rows = tf.range(tf.shape(y)[0])
    boxes = tf.tile([[0.25, 0.25, 0.75, 0.75]], [tf.size(rows), 1])
    return tf.image.crop_and_resize(y, boxes, rows, (8, 8))


@pytest.mark.parametrize(
    ("size", "zoom"),
    [
        (4, lambda y: tf.constant(y.numpy()[:, 2:6, 2:6])),
        (8, lambda y: tf.constant(zoomed(y.numpy()))),
        (8, lambda y: tf.ensure_shape(tf.numpy_function(zoomed, [y], y.dtype), y.shape)),
        (8, box),
        (8, lambda y: keras.ops.image.affine_transform(y, ZOOM)),
    ],
)
def test_a_map_whose_extent_the_graph_does_not_show_may_be_a_crop(size, zoom):
    base = segmenter(layers.Lambda(zoom, (size, size, 3)))
    with pytest.raises(ValueError, match="may be a crop"):
        kcm.KCM(base, Shift(2), outputs="aligned")
    assert kcm.KCM(base, Flip(), outputs="aligned").built


@pytest.mark.parametrize("step", [lambda y: y + box(y), layers.RandomZoom(0.5)])
def test_a_zoom_beside_a_whole_map_or_in_training_alone_is_no_crop(step):
    x = keras.Input((8, 8, 2))
    base = keras.Model(x, (step if isinstance(step, keras.Layer) else layers.Lambda(step))(x))
    assert kcm.KCM(base, inference_noise=Shift(2), outputs="aligned").built


@pytest.mark.parametrize(
    "last",
    [
        lambda n: [*down_and_up(), layers.MaxPooling2D()],
        lambda n: [layers.Resizing(n // 2, n // 2), layers.Rescaling(1e3), layers.Softmax()],
        lambda n: [layers.Flatten(), layers.Dense(n * n // 4), layers.Reshape((n // 2, -1, 1))],
        lambda n: [layers.ZeroPadding2D(3), layers.Conv2D(1, 7, 2)],
        lambda n: [layers.MaxPooling2D(), layers.Conv2D(1, 3, padding="same", dilation_rate=3)],
        lambda n: [layers.Lambda(lambda y: y[..., 1::2, ::2, :1])],
        lambda n: [
            layers.AveragePooling2D(4),
            layers.Conv2DTranspose(1, 4, 2),
            layers.Cropping2D(1),
        ],
        lambda n: [layers.AveragePooling2D(4), layers.UpSampling2D()],
        lambda n: [layers.Lambda(lambda y: tf.gather(y, tf.range(0, n, 2), axis=1)[:, :, ::2])],
    ],
)
def test_a_stride_is_not_taken_for_a_crop(last, size=16):
    base = segmenter(*last(size), shape=(size, size, 2))
    model = kcm.KCM(base, Shift(2), outputs="aligned")
    assert model(np.ones((1, size, size, 2))).shape[1:3] == (size // 2, size // 2)


def of(function):
    return layers.Lambda(function)


def in_a_branch(then, other):
    return of(lambda y: tf.cond(tf.reduce_sum(y) > 0, lambda: then(y), lambda: other(y)))


def middle(y):
    return tf.image.resize(y[:, 4:12, 4:12], (16, 16))


def doubled(y):
    return tf.raw_ops.ScaleAndTranslate(images=y, size=(16, 16), scale=(2, 2), translation=(0, 0))


def twice(step):
    shared = tf.function(tf.tanh, input_signature=[tf.TensorSpec([None] * 4)])
    return of(lambda y: tf.ensure_shape(shared(shared(step(y))), (None, 8, 8, 3)))


CROP, SWAP = layers.Cropping2D(4), layers.Permute((3, 1, 2))


@pytest.mark.parametrize(
    ("shape", "last"),
    [
        ((16, 2), lambda: [layers.Conv1D(2, 9), layers.GRU(2, return_sequences=True)]),
        ((16, 2), lambda: [layers.LSTM(2, return_sequences=True), layers.Cropping1D(4)]),
        ((16, 2), lambda: [layers.Conv1D(2, 9), layers.GRU(2, return_sequences=True, unroll=True)]),
        ((16, 16, 2), lambda: [of(lambda y: tf.map_fn(lambda one: one[4:12, 4:12], y))]),
        ((16, 16, 2), lambda: [CROP, of(lambda y: tf.map_fn(tf.tanh, y))]),
        ((16, 16, 2), lambda: [CROP, of(lambda y: y > 0)]),
        ((16, 16, 2), lambda: [CROP, of(lambda y: tf.cast(tf.argmax(y, -1), "float32"))]),
        ((16, 16, 2), lambda: [of(lambda y: y[:, 4:12, 4:12, 0])]),
        ((16, 16, 2), lambda: [of(lambda y: y[..., 4:12, 4:12, -1, None])]),
        ((16, 16, 2), lambda: [in_a_branch(middle, tf.identity)]),
        ((16, 16, 2), lambda: [in_a_branch(tf.identity, middle)]),
        ((16, 16, 2), lambda: [twice(CROP)]),
        ((16, 16, 2), lambda: [of(doubled)]),
        ((16, 2), lambda: [layers.Conv1D(1, 2, 1, "causal", None, 16), layers.Cropping1D(4)]),
        ((16, 16, 2), lambda: [CROP, layers.Conv2D(1, 3, padding="same", dilation_rate=8)]),
        ((16, 16, 2), lambda: [of(lambda y: CROP(y) * tf.reduce_max(y))]),
        ((16, 16, 2), lambda: [of(lambda y: tf.identity_n([CROP(y), y])[0])]),
        ((16, 16, 2), lambda: [of(lambda y: tf.nn.max_pool_with_argmax(y, 9, 1, "VALID")[0])]),
        (
            (16, 16, 2),
            lambda: [
                SWAP,
                of(lambda y: y[..., 4:12]),
                layers.Permute((2, 3, 1)),
                layers.Resizing(16, 16),
            ],
        ),
    ],
)
def test_no_later_step_hides_a_crop(shape, last):
    with pytest.raises(ValueError, match="is a crop"):
        kcm.KCM(
            segmenter(*last(), shape=shape), Shift(4, axes=range(1, len(shape))), outputs="aligned"
        )


@pytest.mark.parametrize(
    "read",
    [
        lambda part, x: layers.MultiHeadAttention(1, 4)(part, x),
        lambda part, x: layers.GRU(3, return_sequences=True)(part, layers.GRU(3)(x)),
    ],
)
def test_a_crop_that_reads_the_whole_input_is_a_crop(read):
    x = keras.Input((32, 2))
    with pytest.raises(ValueError, match="a crop, of 50%"):
        kcm.KCM(keras.Model(x, read(x[:, 16:], x)), Shift(4, axes=1), outputs="aligned")


def test_the_trial_size_computes_nothing_large(monkeypatch):
    def with_positions(y):
        places = tf.sin(tf.range(tf.size(y), dtype="float32"))
        return y + tf.reshape(places, tf.shape(y))

    def run(op, values):
        found = run_operation(op, values)
        counts.extend(y.shape.num_elements() for y in found if not tf.is_symbolic_tensor(y))
        return found

    counts = []
    monkeypatch.setattr(sizes, "run_operation", run)
    base = segmenter(layers.Lambda(with_positions, lambda shape: shape), shape=(None, None, 2))
    assert kcm.KCM(base, inference_noise=Shift(2), outputs="aligned").built
    assert 0 < max(counts) < 1e5


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_an_export_for_any_size_is_read_at_the_size_that_it_is_given(padding, tmp_path):
    steps = [layers.UpSampling2D(), layers.ZeroPadding2D(), layers.Conv2D(2, 3)]
    steps += [layers.MaxPooling2D(), layers.UpSampling2D(interpolation="bilinear")]
    last = layers.Conv2D(2, 9, padding=padding)
    segmenter(*steps, last, shape=(None, None, 2), stride=2).export(tmp_path, verbose=False)
    base = keras.Sequential([keras.Input((16, 16, 2)), layers.TFSMLayer(tmp_path)])
    if padding == "same":
        assert kcm.KCM(base, inference_noise=Shift(4), outputs="aligned").built
    else:
        with pytest.raises(ValueError, match="a crop, of 50%"):
            kcm.KCM(base, inference_noise=Shift(4), outputs="aligned")


@pytest.mark.parametrize(
    ("shape", "axes", "steps"),
    [
        ((3, 8, 8, 1), (2, 3), lambda: [layers.Conv3D(2, (3, 1, 1))]),
        ((2, 8, 8, 1), (2, 3), lambda: [layers.ConvLSTM2D(2, 1, return_sequences=True)]),
        ((8, 2), (1,), lambda: [of(lambda y: y @ tf.transpose(y[:, :3], (0, 2, 1)))]),
        ((8, 8, 2), (1, 2), lambda: [layers.Resizing(7, 7, antialias=True), layers.Resizing(8, 8)]),
        ((8, 8, 3), (1, 2), lambda: [layers.Conv2D(4, 1), layers.GroupNormalization(2)]),
        (
            (8, 8, 3),
            (1, 2),
            lambda: [
                layers.Conv2D(48, 4, 4),
                layers.Reshape((2, 2, 4, 4, 3)),
                layers.Permute((1, 3, 2, 4, 5)),
                layers.Reshape((8, 8, 3)),
            ],
        ),
        ((8, 32, 1), (2,), lambda: [layers.Conv2D(4, (8, 1))]),
        ((8, 2), (1,), lambda: [layers.Bidirectional(layers.LSTM(2, return_sequences=True))]),
        (
            (8, 8, 8),
            (1, 2),
            lambda: [
                layers.Reshape((8, 8, 8, 1)),
                layers.Conv3D(2, (1, 1, 5)),
                layers.Reshape((8, 8, 8)),
            ],
        ),
        (
            (8, 8, 2),
            (1, 2),
            lambda: [SWAP, of(lambda y: tf.concat([y, y], 1)), layers.Permute((2, 3, 1))],
        ),
        (
            (8, 16, 2),
            (1, 2),
            lambda: [layers.Resizing(16, 16, pad_to_aspect_ratio=True), layers.Cropping2D((4, 0))],
        ),
    ],
)
def test_only_the_shifted_axes_must_be_whole(shape, axes, steps):
    base, noise = keras.Sequential([keras.Input(shape), *steps()]), Shift(4, axes=axes)
    x = RNG.random((2, *shape), np.float32)
    model = kcm.KCM(base, inference_noise=noise, inference_samples=2, outputs="aligned")
    np.testing.assert_allclose(model(x), in_plain_numpy(base, x, noise, 2), atol=1e-5)
