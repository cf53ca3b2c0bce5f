"""Views, the fused BatchNormalization and `at` give Keras's answers in every format."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_kcm as kcm
from keras_kcm.applications.normalization import BatchNormalization
from keras_kcm.noise import Compose, Flip, Shift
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


MODELS = {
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
    if format in FILES:
        answer = run_file(path, x)
    else:
        (answer,) = tf.saved_model.load(path).signatures["serving_default"](tf.constant(x)).values()
    np.testing.assert_allclose(answer, model(x), atol=1e-5)
