"""Kernel-convoluted models, Mixup and smoothed kernel regression for Keras 3 on TensorFlow."""

from keras_kcm._startup import require_tensorflow as _require_tensorflow

_require_tensorflow()

from keras_kcm import applications, bounds, layers, losses, noise, regression, robustness
from keras_kcm._compare.api import compare
from keras_kcm._compare.verdict import Verdict
from keras_kcm._version import __version__
from keras_kcm.export import export_model, export_reusable
from keras_kcm.models import KCM

__all__ = [
    "KCM",
    "Verdict",
    "__version__",
    "applications",
    "bounds",
    "compare",
    "export_model",
    "export_reusable",
    "layers",
    "losses",
    "noise",
    "regression",
    "robustness",
]
