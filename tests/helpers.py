"""Small tools that several test modules share."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_kcm._runs import recipe

ROOT = Path(__file__).parent.parent

KERAS = tuple(map(int, keras.__version__.split(".")[:2]))

# Before 3.15, Keras rejects the config that 3.16 writes for Glorot, most layers' initialiser.
reads_stored_keras_files = pytest.mark.skipif(KERAS < (3, 15), reason="written by Keras 3.16")


def python(*args, cwd=None, env=None, check=True):
    """Runs a fresh interpreter."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 or not check, done.stderr[-3000:]
    return done


def graph(function, **options):
    """A `tf.function` without AutoGraph, as Keras makes them. Converting takes seconds."""
    return tf.function(function, autograph=False, **options)


def assert_mean(samples, expected, slack=1e-6):
    """The mean along axis 0 is within five standard errors of `expected`."""
    samples = np.asarray(samples, np.float64)
    error = np.abs(samples.mean(0) - expected)
    assert np.all(error <= 5 * samples.std(0, ddof=1) / np.sqrt(len(samples)) + slack), error


def assert_same_weights(a, b, atol=1e-6):
    for left, right in zip(a.get_weights(), b.get_weights(), strict=True):
        np.testing.assert_allclose(left, right, atol=atol, rtol=0, equal_nan=False)


def dense_net(inputs=4, outputs=3, *middle, seed=0, **last):
    keras.utils.set_random_seed(seed)
    hidden = keras.layers.Dense(6, activation="tanh")
    return keras.Sequential(
        [keras.Input((inputs,)), hidden, *middle, keras.layers.Dense(outputs, **last)]
    )


def table(rows=12, columns=4, classes=3):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, columns)).astype("float32"), np.arange(rows) % classes


def sparse_loss(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def moved(images, flipped, down, right):
    """Mirrored if `flipped`, and then shifted."""
    images, room = images[:, :, ::-1] if flipped else images, max(abs(down), abs(right))
    pads = [(0, 0), (room, room), (room, room), (0, 0)][: images.ndim]
    height, width = images.shape[1:3]
    return np.pad(images, pads, "reflect")[:, room - down :, room - right :][:, :height, :width]


def six_views(function, images):
    views = [(0, 0, 0), (1, 0, 0), (0, 1, 1), (1, -1, -1), (0, 1, -1), (1, -1, 1)]
    return np.mean([function(moved(images, *view)) for view in views], axis=0)


def by_the_recipe(settings, shape, outputs, statistics, for_training=True):
    """A built-in network, wrapped as a run with these settings wraps it."""
    keras.utils.set_random_seed(settings.seed)
    base = recipe.application(settings, shape, outputs, statistics, for_training)
    unit = np.array(statistics["std"]) if settings.noise_units == "normalised" else 1
    return recipe.wrap(base, settings, unit, for_training=for_training)
