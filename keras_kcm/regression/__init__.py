"""Kernel regression with random smoothing, by gradient descent with early stopping or decay."""

from keras_kcm.regression import schedules
from keras_kcm.regression._estimator import SmoothedKernelRegressor
from keras_kcm.regression._kernels import (
    RBF,
    Kernel,
    Matern,
    MetricBlend,
    NeuralTangent,
    TensorMatern,
)
from keras_kcm.regression._path import ValidationPath
from keras_kcm.regression._smoothing import smoothed
from keras_kcm.regression._solvers import Solution, gradient_descent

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
