"""Smooth and mix a text classifier after its embedding."""

import keras
import numpy as np
import tensorflow as tf

import keras_kcm as kcm

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
verdicts = [["dull", "slow", "weak", "clumsy"], ["moving", "sharp", "funny", "superb"]]
filler = ["the", "plot", "was", "rather", "film", "and", "cast", "a", "ending", "quite"]


def review(label):
    words = [*rng.choice(filler, rng.integers(2, 8)), *rng.choice(verdicts[label], 2)]
    return " ".join(rng.permutation(words))


labels = rng.integers(0, 2, 400)
texts = tf.constant([review(label) for label in labels])

vectorize = keras.layers.TextVectorization()
vectorize.adapt(texts[:300])
base = keras.Sequential(
    [
        keras.Input((), dtype="string"),
        vectorize,
        keras.layers.Embedding(vectorize.vocabulary_size(), 8, mask_zero=True, name="embedding"),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(1, "sigmoid"),
    ]
)
model = kcm.KCM(base, 0.05, mixup=0.2, at="embedding")
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])
model.fit(texts[:300], labels[:300], epochs=5, verbose=0)

_, accuracy = model.evaluate(texts[300:], labels[300:], verbose=0)
print(f"Test accuracy: {accuracy:.1%}")
