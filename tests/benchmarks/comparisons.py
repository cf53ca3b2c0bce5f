"""`kcm.compare` on a regression, on an imbalanced stream and on random labels; its memory and time.

    python -m tests.benchmarks.comparisons [--uci DIR] [PART...]

DIR is as for the regression benchmark. The reports go to `runs/bench-PART`.
"""

import argparse
import functools
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import keras_kcm as kcm
from tests.benchmarks.regression import load

QUICK = {"num_samples": 1, "verbose": False}


def network(features, activation, loss, metric, width=64):
    hidden = [keras.layers.Dense(width, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((features,)), *hidden, keras.layers.Dense(1, activation)])
    model.compile(keras.optimizers.Adam(0.003), loss, metrics=[metric])
    return model


def rmse(uci):
    """Concrete's strength, with early stopping."""
    data = load(uci, "concrete", None)

    def model():
        metric = keras.metrics.RootMeanSquaredError(name="rmse")
        return network(data[0].shape[1], None, "mse", metric)

    stopping = keras.callbacks.EarlyStopping(patience=10, restore_best_weights=True)
    options = {"callbacks": [stopping], "epochs": 60, "out": "runs/bench-rmse", "verbose": False}
    for choose_by in ("clean", "corrupted"):
        print(kcm.compare(model, *data, monitor="rmse", choose_by=choose_by, **options))


def auc(uci):
    """Whether a row of kin40k is among the twentieth with the highest target."""
    x, y, x_test, y_test = load(uci, "kin40k", 8000)

    def stream(x, values):
        pairs = x.astype("float32"), (values > np.quantile(y, 0.95)).astype("float32")
        return tf.data.Dataset.from_tensor_slices(pairs).batch(128)

    def model():
        return network(8, "sigmoid", "binary_crossentropy", keras.metrics.AUC(name="auc"))

    sets = {"validation": stream(x[4000:], y[4000:]), "x_test": stream(x_test, y_test)}
    options = {"class_weight": {0: 1, 1: 10}, "epochs": 20, "out": "runs/bench-auc", **QUICK}
    print(kcm.compare(model, stream(x[:4000], y[:4000]), monitor="auc", **sets, **options))


def peak_gib(batches):
    def stream(count, seed):
        def batch(index):
            x = tf.random.stateless_normal((256, 500), [seed, index])
            return x, tf.cast(x[:, 0] > 0, "float32")

        return tf.data.Dataset.range(count).map(batch)

    model = network(500, "sigmoid", "binary_crossentropy", "accuracy", width=8)
    sets = {"validation": stream(batches // 10, 1), "x_test": stream(batches // 10, 2)}
    options = {"noise": 0.1, "alpha": 0, "seeds": 1, "epochs": 1, **QUICK}
    kcm.compare(model, stream(batches, 0), **sets, **options)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def memory(_):
    for batches in (200, 2000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak = process.submit(peak_gib, batches).result()
        print(f"{batches * 256 * 500 * 4 / 2**30:.2f} GiB of training data: peak {peak:.2f} GiB")


def chance(_):
    rules = []
    options = {"noise": [0.1, 1], "alpha": 0, "epochs": 5, "corruptions": [], "epsilon": 0, **QUICK}
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x, y = rng.normal(size=(400, 10)), rng.integers(0, 2, 400)
        model = functools.partial(network, 10, "sigmoid", "binary_crossentropy", "accuracy", 16)
        rules.append(kcm.compare(model, x, y, validation=0.5, **options).rule)
        keras.backend.clear_session()
    print(f"On random labels the verdict was ERM {rules.count('erm')} times in {len(rules)}.")


def attention_peak_gib(compares):
    x = keras.Input((400, 8))
    steps = keras.layers.MultiHeadAttention(4, 8)(x, x)
    outputs = keras.layers.Dense(2, "softmax")(keras.layers.GlobalAveragePooling1D()(steps))
    model = keras.Model(x, outputs)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    x, y = np.random.default_rng(0).normal(size=(600, 400, 8)), np.arange(600) % 2
    if compares:
        options = {"noise": 0.1, "alpha": 0, "seeds": 1, "epochs": 1, "corruptions": [], **QUICK}
        kcm.compare(model, x, y, validation=0.5, batch_size=8, **options)
    else:
        model.fit(x, y, 8, validation_split=0.5, verbose=0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def small_batches(_):
    for name, compares in ("fit", False), ("compare", True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak = process.submit(attention_peak_gib, compares).result()
        print(f"{name}, with attention over 400 steps in batches of 8: peak {peak:.2f} GiB")


def speed(_):
    """CPU time of a default comparison on digits, over that of a bare fit for each training run."""
    digits = load_digits()
    x, y = np.float32(digits.images[..., None] / 16), digits.target

    def convnet():
        steps = [keras.layers.Conv2D(width, 3, activation="relu") for width in (16, 32)]
        head = [keras.layers.Flatten(), keras.layers.Dense(10, "softmax")]
        model = keras.Sequential([keras.Input((8, 8, 1)), *steps, *head])
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    def bare_fit():
        start = time.process_time()
        convnet().fit(x[:600], y[:600], epochs=5, validation_split=0.2, verbose=0)
        return time.process_time() - start

    bare = [bare_fit() for _ in range(4)][1:]
    with tempfile.TemporaryDirectory() as out:
        start = time.process_time()
        kcm.compare(convnet, x[:600], y[:600], x[1500:], y[1500:], epochs=5, out=out, verbose=False)
        spent = time.process_time() - start
        rows = json.loads(Path(out, "numbers.json").read_text())["rows"]
    bare += [bare_fit() for _ in range(3)]
    fits = sum(len(row["runs"]) for row in rows if not row.get("inference_only"))
    ratio = spent / (fits * np.mean(bare))
    print(
        f"{spent:.0f} s for {fits} fits; a bare one takes {np.mean(bare):.2f} s: {ratio:.2f} times."
    )


PARTS = {"rmse": rmse, "auc": auc, "memory": memory, "small-batches": small_batches}
PARTS |= {"chance": chance, "speed": speed}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uci", default=os.environ.get("KCM_UCI"))
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    args = parser.parse_args()
    for name in args.parts or PARTS:
        if args.uci or name not in ("rmse", "auc"):
            print(f"\n{name}", flush=True)
            PARTS[name](args.uci)
