"""The small network and data that the export tests share."""

import keras
import numpy as np
from keras import layers

RNG = np.random.default_rng(0)
IMAGES = RNG.random((7, 6, 6, 3), np.float32)
LABELS = np.arange(7) % 3


def network(dtype=None):
    """Three logits, with Dropout, a regulariser and BatchNormalization that has moved."""
    inputs = keras.Input((6, 6, 3), name="pixels")
    x = layers.Conv2D(4, 3, kernel_regularizer=keras.regularizers.L2(0.1), dtype=dtype)(inputs)
    x = layers.BatchNormalization(momentum=0.5, name="norm", dtype=dtype)(x)
    x = layers.Dropout(0.3, dtype=dtype)(layers.ReLU(dtype=dtype)(x))
    x = layers.GlobalAveragePooling2D(name="pool", dtype=dtype)(x)
    model = keras.Model(inputs, layers.Dense(3, name="logits", dtype=dtype)(x))
    model(IMAGES, training=True)
    return model


def fit(model, x=IMAGES, y=LABELS):
    """One step of plain gradient descent. Returns the loss."""
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), loss, jit_compile=False)
    return model.fit(x, y, batch_size=len(x), verbose=0).history["loss"][0]
