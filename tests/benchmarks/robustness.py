"""PGD against the Adversarial Robustness Toolbox, and vote counting against the bare model.

Run as `python -m tests.benchmarks.robustness [attacks] [votes]`; the default is both.
"""

import resource
import sys
import time

import keras
import numpy as np
import tensorflow as tf
from art.attacks.evasion import ProjectedGradientDescent
from sklearn.datasets import load_digits

import keras_kcm as kcm
from tests.robustness.models import peer_classifier

STEPS = 10
BATCH_SIZE = 128


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def digits_network():
    """A convnet trained on 1,000 digits, and the other 797."""
    x, y = load_digits(return_X_y=True)
    x = np.float32(x / 16).reshape(-1, 8, 8, 1)
    convolutions = [keras.layers.Conv2D(32, 3, padding="same", activation="relu") for _ in range(2)]
    head = [keras.layers.Flatten(), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input((8, 8, 1)), *convolutions, *head])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x[:1000], y[:1000], epochs=10, verbose=0)
    return model, x[1000:], y[1000:]


def cifar_sized_network():
    """An untrained convnet of 0.4M weights on random images, labelled as it predicts them."""
    stack = [keras.Input((32, 32, 3)), keras.layers.Conv2D(64, 2, 2, activation="relu")]
    for filters in (64, 128, 256):
        stack += [
            keras.layers.Conv2D(filters, 3, padding="same"),
            keras.layers.BatchNormalization(),
            keras.layers.ReLU(),
            keras.layers.MaxPooling2D(),
        ]
    model = keras.Sequential([*stack, keras.layers.Flatten(), keras.layers.Dense(10)])
    x = np.random.default_rng(0).random((256, 32, 32, 3), np.float32)
    return model, x, model.predict(x, verbose=0).argmax(axis=1)


def attacks(digits, cifar_sized):
    print("| Model | Examples | Norm | Budget | Accuracy: ours | ART | Seconds: ours | ART |")
    print("|---|---|---|---|---|---|---|---|")
    cases = [
        ("digits convnet", digits, np.inf, 0.1),
        ("digits convnet", digits, 2, 0.7),
        ("32 x 32 convnet, untrained", cifar_sized, np.inf, 0.002),
    ]
    for name, (model, x, y), norm, epsilon in cases:
        step = 2.5 * epsilon / STEPS
        peer = ProjectedGradientDescent(
            peer_classifier(model),
            norm,
            epsilon,
            step,
            max_iter=STEPS,
            num_random_init=1,
            batch_size=BATCH_SIZE,
            verbose=False,
        )
        options = {"steps": STEPS, "norm": norm, "clip": (0, 1), "seed": 0, "verbose": False}
        runs = [
            timed(kcm.robustness.pgd, model, x, y, epsilon, **options),
            timed(peer.generate, x, y),
        ]
        left = " | ".join(f"{kcm.robustness.accuracy(model, found, y):.1%}" for found, _ in runs)
        seconds = " | ".join(f"{elapsed:.2f}" for _, elapsed in runs)
        print(f"| {name} | {len(x)} | {norm} | {epsilon} | {left} | {seconds} |", flush=True)


def bare_throughput(model, x, batch_size, seconds=3):
    forward = tf.function(lambda batch: model(batch, training=False))
    batch = tf.constant(np.resize(x, (batch_size, *x.shape[1:])))
    forward(batch)
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        count += len(forward(batch).numpy())
    return count / elapsed


def votes(digits, cifar_sized):
    print("| Model | Draws | Batch | Votes/s | Bare model/s | Ratio | Peak memory so far, MB |")
    print("|---|---|---|---|---|---|---|")
    cases = [
        ("digits convnet", digits, 100_000, 1024),
        ("digits convnet", digits, 1_000_000, 1024),
        ("32 x 32 convnet", cifar_sized, 100_000, 128),
    ]
    for name, (model, x, _), draws, batch_size in cases:
        options = {"noise": 0.25, "num_samples": draws, "batch_size": batch_size, "verbose": False}
        before = bare_throughput(model, x, batch_size)
        _, seconds = timed(kcm.robustness.certify, model, x[:1], **options)
        ours, bare = draws / seconds, (before + bare_throughput(model, x, batch_size)) / 2
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        figures = f"{ours:,.0f} | {bare:,.0f} | {ours / bare:.0%} | {peak:,.0f}"
        print(f"| {name} | {draws:,} | {batch_size} | {figures} |", flush=True)


def main(names):
    keras.utils.set_random_seed(0)
    models = digits_network(), cifar_sized_network()
    for table in (votes, attacks):
        if not names or table.__name__ in names:
            table(*models)
            print()


if __name__ == "__main__":
    main(sys.argv[1:])
