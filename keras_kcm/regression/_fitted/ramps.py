"""Where errors are larger: a quantile regression of their logarithm on a few ramps.

A ramp rises from 0 to 1 between two quantiles of one input. The kernel cannot do this job, since
it ignores a feature that moves only the noise.
"""

import itertools
import math
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import expit

_KNOTS = (0.02, 0.25, 0.5, 0.75, 0.98)
_MOST_RAMPS = 8
_ROUNDING = 0.2  # Of the pinball loss's corner, in log errors.
_RIDGE = 0.25  # About a standard normal prior on each gain.


def fitted_ramps(
    inputs: np.ndarray,
    errors: np.ndarray,
    weights: np.ndarray,
    units: np.ndarray,
    level: float | None,
) -> list[tuple[int, float, float, float]]:
    """The column, foot, top and gain of each ramp. The last column is the prediction.

    Ramps are added while a score test finds more than the best of so many would by chance. Rows
    of one of the `units` count together in it. Without a `level`, they follow the root mean square.
    """
    if not errors.any():
        return []
    logs = np.log(np.maximum(errors, 1e-6 * errors.max()))
    weights = weights / (weights @ weights)
    units = np.unique(units, return_inverse=True)[1]
    by_unit = csr_array((weights, (units, np.arange(len(units)))))
    knots = np.quantile(inputs, _KNOTS, 0, weights=weights, method="inverted_cdf").T
    spans = [np.array(list(itertools.combinations(np.unique(each), 2))) for each in knots]
    count = sum(map(len, spans))

    def loss(gains: np.ndarray) -> tuple[float, np.ndarray]:
        values, pulls = _losses(logs - design @ gains, level)
        prior = _RIDGE * np.append(0, gains[1:])
        return weights @ values + prior @ gains / 2, prior - (weights * pulls) @ design

    design, gains = np.ones((len(logs), 1)), np.quantile(logs, [level or 1])
    spread = level * (1 - level) if level else 2  # The variance of one pull, for normal errors.
    chosen: list[tuple[int, float, float]] = []
    while True:
        gains = minimize(loss, gains, method="L-BFGS-B", jac=True).x
        pulls = _losses(logs - design @ gains, level)[1]
        projector = np.linalg.pinv(design.T * weights @ design) @ (design.T * weights)
        best: tuple[float, Any, np.ndarray] = 0.0, None, design
        for column in np.flatnonzero(list(map(len, spans))):
            feet, tops = spans[column].T
            heights = np.clip((inputs[:, column, None] - feet) / (tops - feet), 0, 1)
            new = heights - design @ (projector @ heights)
            # The errors of one unit are alike, which can only widen the test.
            alone = np.square(weights) @ np.square(new) * spread
            together = by_unit @ (pulls[:, None] * new)
            variance = np.maximum(alone, np.square(together).sum(0)) + 1e-9
            rivals = len(feet) if column == len(spans) - 1 else count
            evidence = np.square(together.sum(0)) / variance - 2 * math.log(1 + rivals)
            if evidence[index := evidence.argmax()] > best[0]:
                best = evidence[index], (column, feet[index], tops[index]), heights[:, index]
        if not best[0] or len(chosen) == _MOST_RAMPS:
            return [(*ramp, gain) for ramp, gain in zip(chosen, gains[1:], strict=True)]
        chosen.append(best[1])
        design, gains = np.column_stack([design, best[2]]), np.append(gains, 0)


def _losses(excess: np.ndarray, level: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Of each log error over its fitted size, and their derivatives: pinball, or else Gaussian."""
    if level is None:
        squares = np.exp(2 * np.minimum(excess, 50))
        return squares / 2 - excess, squares - 1
    rounded = _ROUNDING * np.logaddexp(0, excess / _ROUNDING)
    return rounded - (1 - level) * excess, expit(excess / _ROUNDING) - 1 + level
