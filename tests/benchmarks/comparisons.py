"""`kcm.compare` on a regression, on an imbalanced stream and on random labels, and its memory.

    python -m tests.benchmarks.comparisons [--uci DIR] [PART...]

DIR is as for the regression benchmark. The reports go to `runs/bench-PART`.
"""

import argparse
import multiprocessing
import os
import resource
from concurrent.futures import ProcessPoolExecutor

import keras
import numpy as np
import tensorflow as tf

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
    model = network(data[0].shape[1], None, "mse", keras.metrics.RootMeanSquaredError(name="rmse"))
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

    model = network(8, "sigmoid", "binary_crossentropy", keras.metrics.AUC(name="auc"))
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
        model = network(10, "sigmoid", "binary_crossentropy", "accuracy", width=16)
        rules.append(kcm.compare(model, x, y, validation=0.5, **options).rule)
        keras.backend.clear_session()
    print(f"On random labels the verdict was ERM {rules.count('erm')} times in {len(rules)}.")


PARTS = {"rmse": rmse, "auc": auc, "memory": memory, "chance": chance}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uci", default=os.environ.get("KCM_UCI"))
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    args = parser.parse_args()
    for name in args.parts or PARTS:
        if args.uci or name not in ("rmse", "auc"):
            print(f"\n{name}", flush=True)
            PARTS[name](args.uci)
