"""Small models with known weights, and the peer's view of one."""

import keras
import numpy as np


def linear(weights, activation=None):
    """`activation(x @ weights)`."""
    weights = np.float32(weights)
    dense = keras.layers.Dense(weights.shape[1], activation, use_bias=False)
    model = keras.Sequential([keras.Input(weights.shape[:1]), dense])
    model.set_weights([weights])
    return model


def convnet():
    """A seeded, untrained classifier of 6 x 6 x 3 images into four classes."""
    model = keras.Sequential(
        [
            keras.Input((6, 6, 3)),
            keras.layers.Rescaling(2, -1),
            keras.layers.Conv2D(8, 3, activation="tanh"),
            keras.layers.BatchNormalization(),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.5),
            keras.layers.Dense(4),
        ]
    )
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        if weight.ndim > 1:
            weight.assign(rng.normal(scale=0.15, size=weight.shape))
    return model


def peer_classifier(model):
    """`model`, which returns logits for pixels in [0, 1], as the peer toolbox takes it."""
    from art.estimators.classification import TensorFlowV2Classifier

    return TensorFlowV2Classifier(
        model,
        nb_classes=model.output_shape[-1],
        input_shape=model.input_shape[1:],
        loss_object=keras.losses.CategoricalCrossentropy(from_logits=True),
        clip_values=(0, 1),
    )
