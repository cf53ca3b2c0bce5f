"""Wrap a Keras model in KCM and Mixup, train it, and save it."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_kcm as kcm

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x / 16, y, random_state=0)

base = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
)
model = kcm.KCM(base, noise=0.1, num_samples=4, mixup=0.2)
model.compile(
    "adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
)
model.fit(x_train, y_train, epochs=20, verbose=0)
model.save("digits.keras")

_, accuracy = keras.saving.load_model("digits.keras").evaluate(x_test, y_test, verbose=0)
print(f"Test accuracy: {accuracy:.1%}")
