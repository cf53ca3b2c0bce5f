"""Smooth only the layers after an embedding, with any TFP distribution as the noise."""

import keras
import numpy as np
import tensorflow_probability as tfp

import keras_kcm as kcm

keras.utils.set_random_seed(0)
tokens = np.random.default_rng(0).integers(0, 20, (600, 8))  # 0 is padding.
has_a_seven = (tokens == 7).any(axis=1).astype("float32")

noise = tfp.distributions.StudentT(df=5.0, loc=0.0, scale=0.02)
model = keras.Sequential(
    [
        keras.Input((8,), dtype="int32"),
        keras.layers.Embedding(20, 8, mask_zero=True),
        kcm.layers.KernelConvoluted(keras.layers.GlobalAveragePooling1D(), noise, num_samples=4),
        keras.layers.Dense(1, "sigmoid"),
    ]
)
model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])
model.fit(tokens[:500], has_a_seven[:500], epochs=10, verbose=0)
print(f"Test accuracy: {model.evaluate(tokens[500:], has_a_seven[500:], verbose=0)[1]:.1%}")
