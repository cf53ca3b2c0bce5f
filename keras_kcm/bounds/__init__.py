"""The bounds of Kim et al. (2021) for a given network, and measures of what smoothing did."""

from keras_kcm.bounds.estimate import Estimate
from keras_kcm.bounds.measures import Smoothness, smoothness
from keras_kcm.bounds.rademacher import rademacher_complexity
from keras_kcm.bounds.risk import RiskBounds, risk_bounds

__all__ = [
    "Estimate",
    "RiskBounds",
    "Smoothness",
    "rademacher_complexity",
    "risk_bounds",
    "smoothness",
]
