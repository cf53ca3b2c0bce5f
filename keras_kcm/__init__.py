"""Kernel-convoluted models, Mixup and smoothed kernel regression for Keras 3 on TensorFlow."""

import os

if os.environ.get("KERAS_BACKEND", "tensorflow") == "tensorflow":
    import keras

    _backend = keras.backend.backend()
else:  # Keras itself would fail first, and less clearly, if that back end is not installed.
    _backend = os.environ["KERAS_BACKEND"]
if _backend not in ("tensorflow", ""):
    raise ImportError(
        f"keras_kcm needs Keras's TensorFlow back end, but {_backend!r} is selected. "
        "Set KERAS_BACKEND=tensorflow before importing Keras."
    )

from keras_kcm import applications, bounds, layers, losses, noise
from keras_kcm import robustness
from keras_kcm.export import export_model, export_reusable
from keras_kcm._version import __version__
from keras_kcm.models import KCM

__all__ = [
    "KCM",
    "__version__",
    "applications",
    "layers",
    "losses",
    "noise",
    "bounds",
    "export_model",
    "export_reusable",
    "robustness",
]
