"""Find out what smoothing buys a network that learns clean digits, and will read dirty ones."""

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_kcm as kcm

digits = load_digits()
x, x_test, y, y_test = train_test_split(
    digits.images[..., None] / 16, digits.target, test_size=500, random_state=0
)


def build():
    steps = [layers.Flatten(), layers.Dense(256, "relu"), layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((8, 8, 1)), *steps])
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, decay_steps=750))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def specks(batch):
    return np.where(np.random.random(batch.shape) < 0.1, 1.0, batch)


def grain(batch):
    return np.clip(batch + np.random.normal(0, 0.3, batch.shape), 0, 1)


verdict = kcm.compare(
    build,
    x,
    y,
    x_test,
    y_test,
    noise=[0.1, 0.3],
    alpha=0,
    corruptions=[specks, grain],
    choose_by="both",
    validation=0.4,
    epochs=30,
    out="runs/digits-demo",
    resume=True,  # `specks` and `grain` are as they were, if this has run before.
)
print(f"\n{verdict}\n")
print(f"Test accuracy: {verdict.accuracy:.1%}. The report is runs/digits-demo/report.html.")
