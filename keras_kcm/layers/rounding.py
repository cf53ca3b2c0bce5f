"""Notices noise that a layer's 16-bit arithmetic would round away."""

import warnings

import keras
import numpy as np
import tensorflow as tf

from keras_kcm.layers.inspection import entry_layers
from keras_kcm.noise.base import Noise

_SPACING_AT_ONE = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
_ASSUMED_MAGNITUDE = 2.0  # A graph has no values to look at; this is a normalised input's.


def warn_if_rounded_away(layer: keras.Layer, noise: Noise, x: tf.Tensor) -> None:
    entries = entry_layers(layer)
    narrow = next((part for part in entries if part.compute_dtype in _SPACING_AT_ONE), None)
    if narrow is None or None in x.shape[1:]:
        return
    magnitude = float(np.abs(x).max(initial=0)) if tf.executing_eagerly() else _ASSUMED_MAGNITUDE
    with tf.init_scope():
        spread = float(np.abs(noise.sample((16, *x.shape[1:]), seed=0)).mean())
    if spread < _SPACING_AT_ONE[narrow.compute_dtype] * magnitude:
        warnings.warn(
            f"Layer '{narrow.name}' computes in {narrow.compute_dtype}, which will round away "
            f"much of the noise {noise} on inputs of size {magnitude:g}. Give the first layers "
            "`dtype='float32'`, up to the first one with weights.",
            stacklevel=1,
        )
