"""What the cheaper draws cost in accuracy. Nothing here is timed.

Usage: KCM_CIFAR=cifar10.npz python -m tests.benchmarks.draws [FOLDER [SETTING...]]
Training runs are kept in FOLDER (default runs/bench), and resume. Name the settings, starting with
`exact`, to leave out bfloat16 on a CPU that only emulates it.
"""

import dataclasses
import os
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_kcm as kcm
from keras_kcm._data import sources
from keras_kcm._runs import devices, trainer
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.problem import Problem
from keras_kcm._runs.run import Run

SETTINGS = {
    "exact": {"num_samples": 5},
    "subsampled": {"num_samples": 5, "gradient_samples": 1},
    "bfloat16": {"num_samples": 5, "gradient_samples": 1, "precision": "mixed_bfloat16"},
    "pair": {"num_samples": 2, "gradient_samples": 1, "sampling": "antithetic"},
}


def variance(base, noise, x, count, sampling, repeats):
    """Every scheme is unbiased, so its variance is its squared error."""
    layer = kcm.layers.KernelConvoluted(
        base, noise, count, sampling=sampling, inference="random", seed=0
    )
    layer.build(x.shape)
    call = tf.function(layer)
    return np.var([call(x) for _ in range(repeats)], axis=0, ddof=1).mean()


def sobol():
    keras.utils.set_random_seed(0)
    base, x = kcm.applications.mlp(), tf.random.uniform((200, 2))
    ratio = variance(base, 0.1, x, 64, "sobol", 30) / variance(base, 0.1, x, 1000, "iid", 30)
    print(f"Two dimensions, h = 0.1: error of 64 Sobol draws over 1,000 independent: {ratio:.2f}\n")


def train_all(data, out, names):
    print("| Setting | Test accuracy by seed (%) | Mean | Standard deviation |\n|---|---|---|---|")
    for name in names:
        scores = []
        for seed in range(3):
            options = dict(
                data="cifar10",
                epochs=5,
                seed=seed,
                train_size=2000,
                batch_size=64,
                inference_samples=2,
                **SETTINGS[name],
            )
            folder = RunFolder(out / f"{name}-{seed}")
            result = trainer.train(
                Run(Problem.of(options, data, devices.choose("single"))), folder, verbose=False
            )
            scores.append(100 * result["test_accuracy"])
            keras.backend.clear_session()
        listed = ", ".join(f"{score:.1f}" for score in scores)
        print(
            f"| {name} | {listed} | {np.mean(scores):.1f} | {np.std(scores, ddof=1):.1f} |",
            flush=True,
        )


def added_gradient_variance(base, noise, split):
    """The variance that one gradient in five adds, over the variance between batches of 128."""
    layers = [
        kcm.layers.KernelConvoluted(base, noise, 5, gradient_samples=k, seed=0) for k in (5, 1)
    ]

    @tf.function
    def gradient(layer, x, y):
        with tf.GradientTape() as tape:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(
                y, layer(x, training=True)
            )
        return tf.concat(
            [tf.reshape(g, [-1]) for g in tape.gradient(loss, base.trainable_weights)], 0
        )

    batches = [split.take(slice(start, start + 128)) for start in range(0, 768, 128)]
    for layer in layers:
        layer.build((None, 32, 32, 3))
    exact, subsampled = ([gradient(layer, b.inputs(), b.y) for b in batches] for layer in layers)
    # The two layers draw the same noise only for draw 0, so compare variances, not differences.
    return np.var(subsampled, 0, ddof=1).sum() / np.var(exact, 0, ddof=1).sum() - 1


def bandwidths(data, folder):
    std, x = np.array(folder.record()["data"]["std"]), data.test.inputs(slice(64))
    print(
        "\n| h, normalised | Error of 5 independent draws over 1 pair | Gradient variance added |"
    )
    print("|---|---|---|")
    for h in (0.01, 0.05, 0.25):
        base, noise = folder.load_model().base, kcm.noise.Gaussian(h * std)
        ratio = variance(base, noise, x, 5, "iid", 12) / variance(
            base, noise, x, 2, "antithetic", 12
        )
        print(f"| {h} | {ratio:.1f} | {added_gradient_variance(base, noise, data.train):.1%} |")


if __name__ == "__main__":
    sobol()
    cifar = sources.load(os.environ.get("KCM_CIFAR", "cifar10"))
    cifar = dataclasses.replace(cifar, test=cifar.test.take(slice(2000)))
    runs = Path(sys.argv[1] if sys.argv[1:] else "runs/bench")
    train_all(cifar, runs, sys.argv[2:] or SETTINGS)
    bandwidths(cifar, RunFolder(runs / "exact-0"))
