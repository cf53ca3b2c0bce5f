"""A sample mean with its standard error."""

import math
from typing import Any, NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """A mean over random draws or examples, and its standard error."""

    value: float
    standard_error: float


def mean_of(samples: Any) -> Estimate:
    """The mean of independent `samples`. The standard error of a single one is NaN."""
    samples = np.asarray(samples, np.float64)
    spread = samples.std(ddof=1) if samples.size > 1 else math.nan
    return Estimate(float(samples.mean()), float(spread / math.sqrt(samples.size)))
