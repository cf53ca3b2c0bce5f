"""Damage that real inputs suffer. Each function takes a float batch and a NumPy generator.

`IMAGES` are for `(n, height, width, channels)` in [0, 1]. They are in the manner of Hendrycks and
Dietterich (ICLR 2019), at one strength each, and are not CIFAR-10-C. `FEATURES` are for values in
standard deviations from their mean. Only the first of each is the kind of noise that KCM adds.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from scipy import ndimage

Corruption: TypeAlias = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def _replaced(x: np.ndarray, rng: np.random.Generator, share: float, *values: float) -> np.ndarray:
    return np.where(rng.random(x.shape) < share, rng.choice(values, x.shape), x)


def _jpeg(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if x.shape[-1] not in (1, 3):
        return np.concatenate([_jpeg(plane, rng) for plane in np.split(x, x.shape[-1], -1)], -1)
    files = [tf.io.encode_jpeg(image, quality=50) for image in np.round(255 * x).astype("uint8")]
    return np.stack([tf.io.decode_jpeg(file) for file in files]) / 255


IMAGES: dict[str, Corruption] = {
    "gaussian": lambda x, rng: x + 0.08 * rng.standard_normal(x.shape),
    "shot": lambda x, rng: rng.poisson(100 * x) / 100,
    "impulse": lambda x, rng: _replaced(x, rng, 0.02, 0, 1),
    "jpeg": _jpeg,
    "blur": lambda x, rng: ndimage.gaussian_filter(
        x, max(min(x.shape[1:3]) / 45, 0.6), axes=(1, 2)
    ),
    "contrast": lambda x, rng: tf.image.adjust_contrast(np.float32(x), 0.4).numpy(),
}
FEATURES: dict[str, Corruption] = {
    "gaussian": lambda x, rng: x + 0.3 * rng.standard_normal(x.shape),
    "missing": lambda x, rng: _replaced(x, rng, 0.1, 0),
    "outliers": lambda x, rng: _replaced(x, rng, 0.02, -3, 3),
    "rounding": lambda x, rng: np.round(x),
}
