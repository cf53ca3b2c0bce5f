"""Wrote `fixtures/`. Old files must keep opening: add new ones beside them, never rewrite them.

Run as `python -m tests.export.write_fixtures FOLDER`.
"""

import json
import os
import sys
from pathlib import Path

import keras
import numpy as np

import keras_kcm as kcm


def main(folder):
    folder.mkdir(parents=True)
    # A relative path keeps the writer's own folders out of the files.
    os.chdir(folder)
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(4, 3)).round(2)
    hidden = keras.layers.Dense(4, "tanh", kernel_regularizer="l2")
    stack = [keras.layers.GaussianNoise(0.5), hidden, keras.layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((3,)), *stack])
    model(x, training=True)
    kcm.export_reusable(model, "reusable")
    tuned = keras.Sequential(
        [keras.Input((3,)), kcm.layers.Reusable("reusable"), keras.layers.Dense(1)]
    )
    tuned.compile("sgd", "mse")
    tuned.fit(x, np.arange(4.0), epochs=3, verbose=0)
    tuned.save("fine_tuned.keras")
    arrays = {"inputs": x, "reusable": model(x), "fine_tuned": tuned(x)}
    predictions = {name: np.asarray(array).tolist() for name, array in arrays.items()}
    Path("predictions.json").write_text(json.dumps(predictions) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
