"""Kernel-convoluted models, Mixup and smoothed kernel regression for Keras 3 on TensorFlow."""

from keras_kcm._startup import import_backend as _import_backend

_import_backend()

from keras_kcm import applications, bounds, layers, losses, noise, regression, robustness
from keras_kcm._version import __version__
from keras_kcm.experiments.comparison import compare
from keras_kcm.experiments.reports.verdict import Verdict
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
