"""What custom code in a base costs at inference, over the same base from Keras's own layers.

Usage: python -m tests.benchmarks.shared_passes
"""

import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import keras_kcm as kcm


class Tanh(layers.Layer):
    def call(self, x):
        return ops.tanh(x)


def smoothed(activation, draws):
    inputs = keras.Input((16,))
    hidden = layers.Dense(64, "tanh")(activation(layers.Dense(64)(inputs)))
    return kcm.KCM(keras.Model(inputs, layers.Dense(3)(hidden)), 0.1, inference_samples=draws)


def seconds(calls, x, rounds, repeats):
    """The median over rounds, in each of which every call takes its turn."""

    def timed(call):
        start = time.perf_counter()
        for _ in range(repeats):
            call(x)
        return (time.perf_counter() - start) / repeats

    return np.median([list(map(timed, calls)) for _ in range(rounds + 1)][1:], axis=0)


if __name__ == "__main__":
    kinds = {
        "Keras's layer": lambda: layers.Activation("tanh"),
        "A custom layer": Tanh,
        "`Lambda`": lambda: layers.Lambda(ops.tanh),
        "`keras.ops`": lambda: ops.tanh,
    }
    x, signature = tf.ones((1, 16)), [tf.TensorSpec((None, 16))]
    graphs = [tf.function(smoothed(make(), 256), signature) for make in kinds.values()]
    traced = seconds(graphs, x, 15, 50)
    eager = seconds([smoothed(make(), 40_000) for make in kinds.values()], x, 5, 1)
    print("| Activation | N = 256 in a graph, ms | Ratio | N = 40,000 eagerly, ms | Ratio |")
    print("|---|---|---|---|---|")
    for name, a, b in zip(kinds, traced, eager, strict=True):
        print(
            f"| {name} | {1e3 * a:.2f} | {a / traced[0]:.2f} | {1e3 * b:.0f} | {b / eager[0]:.2f} |"
        )
