"""Train a smoothed classifier, export it, and query the export with TensorFlow alone."""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import keras_kcm as kcm

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")

base = keras.Sequential(
    [keras.Input((64,), name="pixels"), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
)
model = kcm.KCM(base, noise=0.1, mixup=0.2)
model.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True))
model.fit(x[:1400], y[:1400], epochs=10, verbose=0)
model.export("serving/1", class_names=[f"digit {digit}" for digit in range(10)])

# The client's side needs neither keras_kcm nor Keras.
served = tf.saved_model.load("serving/1")
logits = served.signatures["serving_default"](pixels=tf.constant(x[1400:]))["output_0"].numpy()
names = served.signatures["class_names"]()["class_names"].numpy()
print("First answer:", names[logits[0].argmax()].decode())
print(f"Test accuracy of the export: {(logits.argmax(axis=1) == y[1400:]).mean():.3f}")
print(f"Largest difference from Keras: {abs(logits - model(x[1400:]).numpy()).max():.1e}")
