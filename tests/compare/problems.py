"""Small data and compiled models for `kcm.compare`."""

import json

import keras
import numpy as np
import tensorflow as tf

from tests.helpers import dense_net

X = np.random.default_rng(0).normal(size=(160, 4)).astype("float32")
Y = (X[:, 0] > 0).astype(int)
CLASSES = X[:100], Y[:100], X[100:], Y[100:]
VALUES = X[:100], X[:100, 0], X[100:], X[100:, 0]
# ERM and one candidate, once each.
BRIEF = {"noise": 0.1, "num_samples": 1, "alpha": 0, "seeds": 1, "epochs": 1, "verbose": False}
# The same without corruptions or an attack, each of which is traced for every candidate.
CLEAN = BRIEF | {"corruptions": [], "epsilon": 0}


def regressor(rate=0.05, loss="mse", **layer):
    model = dense_net(4, 1, **layer)
    metrics = [keras.metrics.RootMeanSquaredError(name="rmse")]
    model.compile(keras.optimizers.Adam(rate), loss, metrics=metrics)
    return model


def stream(*arrays, size=16):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(size)


def rows_of(out):
    return json.loads((out / "numbers.json").read_text())["rows"]


def trained(model, out, run="erm/seed-0"):
    model.load_weights(out / run / "model.weights.h5")
    return model
