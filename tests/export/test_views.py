"""Views, the fused BatchNormalization and `at` give Keras's answers in every format."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers

import keras_kcm as kcm
from keras_kcm.applications.normalization import BatchNormalization
from keras_kcm.noise import Compose, Flip, Resize, Rotate90, Shift
from tests.export.models import FILES, FORMATS, IMAGES, export, run_file

TOKENS = np.int32([[1, 2, 3], [3, 1, 0], [2, 0, 0]])


def viewed(size=(6, 6), **options):
    steps = [layers.Conv2D(4, 3), BatchNormalization(momentum=0.5), layers.GlobalMaxPooling2D()]
    base = keras.Sequential([keras.Input((*size, 3), name="pixels"), *steps, layers.Dense(3)])
    base(IMAGES, training=True)
    model = kcm.KCM(base, Compose(Flip(), Shift(1), 0.1), inference_samples=6, **options)
    return model, IMAGES


def embedded():
    embedding = layers.Embedding(4, 2, "normal", mask_zero=True, name="embedding")
    steps = [layers.Dense(2, "tanh"), layers.GlobalAveragePooling1D(), layers.Dense(3)]
    base = keras.Sequential([keras.Input((3,), dtype="int32", name="pixels"), embedding, *steps])
    return kcm.KCM(base, 0.5, mixup=0.2, at="embedding"), TOKENS


def segmenting(noise, size=(None, None), **options):
    steps = (
        layers.Conv2D(4, 3, 2, "same", activation="tanh"),
        layers.Conv2D(3, 1, activation="softmax"),
    )
    base = keras.Sequential([keras.Input((*size, 3), name="pixels"), *steps])
    return kcm.KCM(base, inference_noise=noise, outputs="aligned", **options), IMAGES


def u_net():
    image = keras.Input((None, None, 3), name="pixels")
    low = layers.UpSampling2D()(layers.Conv2D(2, 3, 2, "same")(image))
    base = keras.Model(
        image, layers.Conv2D(3, 3, padding="same")(layers.Concatenate()([low, image]))
    )
    views = Compose(Flip(), Resize(0.7, 1, multiple=2))
    return kcm.KCM(base, inference_noise=views, outputs="aligned"), IMAGES


def of_volumes():
    base = keras.Sequential(
        [keras.Input((6, 3, 3, 2), name="pixels"), layers.Dense(2), layers.Softmax(1)]
    )
    views = Compose(Flip(axes=1), Rotate90(axes=(2, 3)), Shift(1, axes=(1, 2, 3)))
    model = kcm.KCM(base, views, outputs="aligned", inference_samples=10)
    return model, IMAGES.reshape(7, 6, 3, 3, 2)


def exiting():
    keras.utils.set_random_seed(0)
    steps = layers.Conv2D(4, 3), layers.Flatten(), layers.Dense(3, "softmax")
    base = keras.Sequential([keras.Input((6, 6, 3), name="pixels"), *steps])
    threshold = float(np.sort(np.max(base(IMAGES), 1))[3:5].mean())
    model = kcm.KCM(base, Compose(Flip(), Shift(1)), inference_samples=6, early_exit=threshold)
    return model, IMAGES


MODELS = {
    "turns and shifts of a mask": lambda: segmenting(Compose(Rotate90(), Shift(2)), (6, 6)),
    "sizes of a mask": lambda: segmenting(Compose(Flip(), Resize(1, 1.4, multiple=2))),
    "U-Net of any size": u_net,
    "volumes": of_volumes,
    "early exit": exiting,
    "views": viewed,
    "any size": lambda: viewed((None, None)),
    "chunked": lambda: viewed(chunk_size=2),
    "at": embedded,
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "views")) for name in MODELS]
)
def test_the_export_answers_as_keras(name, format, tmp_path):
    model, x = MODELS[name]()
    path = export(model, tmp_path, format)
    serve = None if format in FILES else tf.saved_model.load(path)
    # One row at a time, an early exit takes every view or none.
    for rows in (x, *(x[:, None] if name == "early exit" else ())):
        if serve:
            (answer,) = serve.signatures["serving_default"](tf.constant(rows)).values()
        np.testing.assert_allclose(
            answer if serve else run_file(path, rows), model(rows), atol=1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("format", FILES)
def test_a_file_refuses_a_size_that_cannot_be_aligned(format, tmp_path):
    base = keras.Sequential([keras.Input((None, None, 3), name="pixels"), layers.MaxPooling2D()])
    path = export(kcm.KCM(base, Flip(), outputs="aligned"), tmp_path, format)
    np.testing.assert_allclose(run_file(path, IMAGES), base(IMAGES), atol=1e-6)
    with pytest.raises(Exception, match=r"(?i)reshape"):
        run_file(path, IMAGES[:, :5, :5])


@pytest.mark.slow
def test_the_weights_of_an_early_exits_later_views_are_constants_in_onnx(tmp_path):
    """Only then does the runtime pack and fuse them, which more than halves their time."""
    graph = onnx.load(export(exiting()[0], tmp_path, "onnx")).graph
    (body,) = (node.attribute[0].g for node in graph.node if node.op_type == "Loop")
    known = {entry.name for entry in (*graph.initializer, *body.initializer)}
    known |= {node.output[0] for node in body.node if set(node.input) <= known}
    (convolution,) = (node for node in body.node if node.op_type == "Conv")
    assert convolution.input[1] in known
