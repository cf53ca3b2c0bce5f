"""Smoothing distributions: the KCM paper's kernel K, with its bandwidth h as `scale`."""

from keras_kcm.noise.base import Noise
from keras_kcm.noise.distributions import (
    Empirical,
    Epanechnikov,
    Gaussian,
    Laplace,
    Polynomial,
    TensorPolynomial,
    Uniform,
)

__all__ = [
    "Empirical",
    "Epanechnikov",
    "Gaussian",
    "Laplace",
    "Noise",
    "Polynomial",
    "TensorPolynomial",
    "Uniform",
]
