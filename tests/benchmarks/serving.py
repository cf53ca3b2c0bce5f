"""The latency of a smoothed export, with its default pair of offsets, against the bare export's.

Run as `python -m tests.benchmarks.serving`.
"""

import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import keras_kcm as kcm
from keras_kcm.applications import small

SECONDS = 4
THREADS = 2


def saved_model(path):
    loaded = tf.saved_model.load(path)
    return lambda x: loaded.serve(x).numpy()


def litert(path):
    runner = Interpreter(path, num_threads=THREADS).get_signature_runner()
    (name,) = runner.get_input_details()
    return lambda x: next(iter(runner(**{name: x}).values()))


def onnx(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    # An idle session would otherwise keep a core busy while the other one is timed.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[0]


def median_milliseconds(functions, x):
    """Calls the functions in turn, in bursts, so that a drift of the machine affects all alike."""
    times, deadline = [[] for _ in functions], time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        for function, record in zip(functions, times, strict=True):
            function(x)
            for _ in range(50 if len(x) == 1 else 3):
                start = time.perf_counter()
                function(x)
                record.append(time.perf_counter() - start)
    return [1000 * np.median(record) for record in times]


def main():
    keras.utils.set_random_seed(0)
    base = small((32, 32, 3), 10)
    models = {"bare": base, "smoothed": kcm.KCM(base, noise=0.01)}
    x = np.random.default_rng(0).random((128, 32, 32, 3), np.float32)
    runtimes = [
        ("tf_saved_model", "", saved_model),
        ("litert", ".tflite", litert),
        ("onnx", ".onnx", onnx),
    ]
    print("| Format | Batch | Bare, ms | Smoothed, ms | Ratio | Largest difference from Keras |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for format, suffix, load in runtimes:
            functions = []
            for name, model in models.items():
                path = str(Path(folder, name + suffix))
                kcm.export_model(model, path, format, verbose=False)
                functions.append(load(path))
            for batch in (x[:1], x):
                error = np.abs(functions[1](batch) - models["smoothed"](batch)).max()
                bare, smoothed = median_milliseconds(functions, batch)
                figures = f"{bare:.2f} | {smoothed:.2f} | {smoothed / bare:.2f} | {error:.0e}"
                print(f"| {format} | {len(batch)} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
