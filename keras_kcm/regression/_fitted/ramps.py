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
    inputs: np.ndarray, errors: np.ndarray, weights: np.ndarray, units: np.ndarray, level: float
) -> list[tuple[int, float, float, float]]:
    """The column, foot, top and gain of each ramp. The last column is the prediction.

    Ramps are added while a score test finds more than the best of so many would by chance. Rows
    of one of the `units` count together in it.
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
        excess, pull = (logs - design @ gains) / _ROUNDING, _RIDGE * np.append(0, gains[1:])
        value = _ROUNDING * weights @ (np.logaddexp(0, excess) - (1 - level) * excess)
        return value + pull @ gains / 2, pull - (weights * (expit(excess) - 1 + level)) @ design

    design, gains = np.ones((len(logs), 1)), np.quantile(logs, [level])
    chosen: list[tuple[int, float, float]] = []
    while True:
        gains = minimize(loss, gains, method="L-BFGS-B", jac=True).x
        pulls = expit((logs - design @ gains) / _ROUNDING) - 1 + level
        projector = np.linalg.pinv(design.T * weights @ design) @ (design.T * weights)
        best: tuple[float, Any, np.ndarray] = 0.0, None, design
        for column in np.flatnonzero(list(map(len, spans))):
            feet, tops = spans[column].T
            heights = np.clip((inputs[:, column, None] - feet) / (tops - feet), 0, 1)
            new = heights - design @ (projector @ heights)
            # The errors of one unit are alike, which can only widen the test.
            alone = np.square(weights) @ np.square(new) * level * (1 - level)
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
