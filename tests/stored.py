"""The models and commands behind the `*-v2` fixtures, which commit 6993645 wrote with Keras 3.16.

The files hold what these gave then, so a change here must leave each model and setting as it is.
"""

import keras
import numpy as np
from keras import layers

import keras_kcm as kcm
from keras_kcm.noise import Compose, Flip, Shift
from tests.helpers import ROOT

FIXTURES = ROOT / "tests/fixtures"
V2 = dict(np.load(FIXTURES / "expected-v2.npz"))

_DIGITS = ["--data", "digits", "--model", "mlp", "--train-size", 200]
TRAIN = ["train", *_DIGITS, "--views", "--noise", 0.25, "--epochs", 12]
CERTIFY = ["--examples", 8, "--num-samples", 100_000]
COMPARE = ["compare", *_DIGITS, "--noise", 0.1, "--alpha", 1, "--seeds", 1, "--epochs", 2]


def convnet():
    steps = [layers.Conv2D(4, 3), layers.BatchNormalization(momentum=0.5), layers.Flatten()]
    return keras.Sequential([keras.Input((6, 6, 3), name="pixels"), *steps, layers.Dense(3)])


def text_net():
    embedding = layers.Embedding(9, 4, "normal", mask_zero=True, name="embedding")
    steps = [layers.Dense(4, "tanh"), layers.GlobalAveragePooling1D(), layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((5,), dtype="int32"), embedding, *steps])


def with_views():
    return kcm.KCM(convnet(), Compose(Flip(), Shift(1), 0.1), inference_samples=6)


def with_at():
    return kcm.KCM(text_net(), 0.5, 3, mixup=0.4, at="embedding")


def _compare(model, x, y, out, **options):
    options |= {"resume": True}
    options |= {"num_samples": 1, "alpha": 0, "seeds": 1, "epochs": 2, "verbose": False}
    return kcm.compare(model, x[:40], y[:40], x[40:], y[40:], out=out, **options)


def compare_by_recipe(out):
    views = Compose(Flip(), Shift(1))
    return _compare(convnet(), V2["images"], V2["labels"], out, noise=[views])


def compare_with_a_callback(out):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh"), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
    callbacks = [keras.callbacks.EarlyStopping(patience=5)]
    return _compare(model, V2["table"], V2["values"], out, noise=0.1, callbacks=callbacks)


def compare_at(out):
    model = text_net()
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", metrics=["acc"])
    return _compare(model, V2["tokens"], V2["labels"], out, noise=0.1, at="embedding")
