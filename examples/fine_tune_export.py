"""Train on the digits 0 to 4, export the smoothed backbone, and fine-tune it on 5 to 9."""

import keras
from sklearn.datasets import load_digits

import keras_kcm as kcm

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

base = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(64, "relu", name="features"), keras.layers.Dense(5)]
)
model = kcm.KCM(base, noise=0.1)
model.compile(keras.optimizers.Adam(0.01), loss)
model.fit(x[y < 5], y[y < 5], epochs=5, verbose=0)
kcm.export_reusable(model, "backbone", output_layer="features")

# Another project needs only the folder.
x, y = x[y >= 5], y[y >= 5] - 5
backbone = kcm.layers.Reusable("backbone", trainable=True)
tuned = keras.Sequential([keras.Input((64,)), backbone, keras.layers.Dense(5)])
tuned.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
tuned.fit(x[:600], y[:600], epochs=10, verbose=0)
tuned.save("fine_tuned.keras")

# A SavedModel is code, so Keras reloads it only when told that the file is trusted.
reloaded = keras.saving.load_model("fine_tuned.keras", safe_mode=False)
print(f"Test accuracy on the new classes: {reloaded.evaluate(x[600:], y[600:], verbose=0)[1]:.3f}")
