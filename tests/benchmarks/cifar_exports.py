"""A CIFAR-10 run's test accuracy through each export, and its backbone fine-tuned on CIFAR-100.

Usage: python -m tests.benchmarks.cifar_exports RUN cifar10.npz cifar100.npz
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from keras_kcm import cli
from keras_kcm._data import sources
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.uses import exporting
from tests.benchmarks import serving

# Another project: its own process and folder, with nothing of the run but the export.
OTHER_PROJECT = """
import sys, keras, numpy, keras_kcm as kcm
keras.utils.set_random_seed(0)
data = numpy.load(sys.argv[1])
x, y = data["x_train"][:5000] / numpy.float32(255), data["y_train"][:5000]
test = data["x_test"][:2000] / numpy.float32(255), data["y_test"][:2000]
backbone = kcm.layers.Reusable("backbone")
model = keras.Sequential([keras.Input((32, 32, 3)), backbone, keras.layers.Dense(100)])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
for backbone.trainable, rate, epochs in (False, 0.02, 1), (True, 0.001, 2):
    model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
    model.fit(x, y, batch_size=64, epochs=epochs, verbose=0)
    print(f"CIFAR-100, trainable={backbone.trainable}: {model.evaluate(*test, verbose=0)[1]:.1%}")
"""


def main(run, cifar10, cifar100):
    test = sources.load(cifar10).test
    batches = np.array_split(test.inputs(), 100)
    model = RunFolder(run).load_model()
    expected = np.concatenate([model.predict_on_batch(batch) for batch in batches])
    print(f"Keras: {np.mean(expected.argmax(1) == test.y):.2%}")
    runtimes = {
        "saved-model": serving.saved_model,
        "litert": serving.litert,
        "onnx": serving.onnx,
        "reusable": tf.saved_model.load,
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, load in runtimes.items():
            path = str(Path(folder, exporting.FORMATS[name]))
            assert cli.main(["export", run, "--format", name, "--out", path]) == 0
            logits = np.concatenate(list(map(load(path), batches)))
            accuracy, gap = np.mean(logits.argmax(1) == test.y), np.abs(logits - expected).max()
            print(f"{name}: {accuracy:.2%}, largest difference {gap:.1e}", flush=True)
        backbone = ["--format", "reusable", "--backbone", "--out", f"{folder}/backbone"]
        assert cli.main(["export", run, *backbone]) == 0
        command = [sys.executable, "-c", OTHER_PROJECT, Path(cifar100).resolve()]
        subprocess.run(command, cwd=folder, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
