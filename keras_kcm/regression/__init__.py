"""Kernel regression with random smoothing, by gradient descent with early stopping or decay."""

from keras_kcm.regression import schedules
from keras_kcm.regression._estimator import SmoothedKernelRegressor
from keras_kcm.regression._kernels.kernels import (
    RBF,
    Kernel,
    Matern,
    MetricBlend,
    NeuralTangent,
    TensorMatern,
)
from keras_kcm.regression._kernels.smoothing import smoothed
from keras_kcm.regression._solvers.lanczos import Solution, gradient_descent
from keras_kcm.regression._solvers.path import ValidationPath

__all__ = [
    "RBF",
    "Kernel",
    "Matern",
    "MetricBlend",
    "NeuralTangent",
    "SmoothedKernelRegressor",
    "Solution",
    "TensorMatern",
    "ValidationPath",
    "gradient_descent",
    "schedules",
    "smoothed",
]

# A pickle names these by their public path, which leaves the inner modules free to move.
for _stored in (
    SmoothedKernelRegressor,
    ValidationPath,
    smoothed,
    RBF,
    Matern,
    TensorMatern,
    NeuralTangent,
    MetricBlend,
):
    _stored.__module__ = __name__
