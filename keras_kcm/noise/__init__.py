"""What to average over: the KCM paper's kernel K, with its bandwidth h as `scale`, or views."""

from keras_kcm.noise.base import Noise
from keras_kcm.noise.compose import Compose
from keras_kcm.noise.distributions import (
    Empirical,
    Epanechnikov,
    Gaussian,
    Laplace,
    Polynomial,
    TensorPolynomial,
    Uniform,
)
from keras_kcm.noise.resize import Resize
from keras_kcm.noise.transformations import Flip, Rotate90, Shift

__all__ = [
    "Compose",
    "Empirical",
    "Epanechnikov",
    "Flip",
    "Gaussian",
    "Laplace",
    "Noise",
    "Polynomial",
    "Resize",
    "Rotate90",
    "Shift",
    "TensorPolynomial",
    "Uniform",
]
