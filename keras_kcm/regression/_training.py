"""One run of kernel gradient descent."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from keras_kcm.regression._forms import Form
from keras_kcm.regression._memory import Limits, Plan
from keras_kcm.regression._path import Stop, follow
from keras_kcm.regression._spectrum import Descent
from keras_kcm.regression._systems import EigenSystem, LanczosSystem, LowRankSystem, System


class Fit(NamedTuple):
    """`f(x) = form(x, centers) @ weights`, and how it was reached."""

    centers: np.ndarray
    weights: np.ndarray
    descent: Descent
    stop: Stop
    num_products: int


@dataclasses.dataclass(frozen=True)
class Training:
    """Validated settings, where `None` means "choose", and what a fit shares between stages."""

    num_steps: int | None
    step_size: float | None
    weight_decay: float
    num_samples: int | None
    tolerance: float | None
    limits: Limits
    seed: int
    progress: tqdm

    def descent(self, form: Form, x: np.ndarray) -> Descent:
        """The update for all rows `x`."""
        if self.step_size is None:
            step_size = 1 / (2 * len(x) * (form.peak(x) or 1))
        else:
            step_size = self.step_size * math.exp(form.log_scale)
        return Descent(step_size, self.weight_decay, form.log_scale)

    def system(
        self, form: Form, x: np.ndarray, y: np.ndarray, folds: list[np.ndarray], route: Plan
    ) -> System:
        """The system that `route` calls for."""
        if route.solver == "low_rank":
            system = LowRankSystem(form, x, y, folds, route, self.progress)
            system.choose_centers(np.random.default_rng(self.seed))
            return system
        kind = EigenSystem if route.solver == "eigen" else LanczosSystem
        return kind(form, x, y, folds, route, self.progress)

    def run(
        self, form: Form, x: np.ndarray, y: np.ndarray, folds: list[np.ndarray], route: Plan
    ) -> Fit:
        """Descends on all rows; `folds` are needed only to choose the number of steps."""
        descent = self.descent(form, x)
        system = self.system(form, x, y, [*folds, np.zeros(0, np.int64)], route)
        tolerance = self.tolerance or (None if self.num_steps is None else 1e-8)
        stop = follow(system, descent, self.num_steps, tolerance)
        steps = np.array([stop.num_steps])
        final = stop.spectra[-y.shape[1] :]
        coefficients = np.hstack([each.expand(each.coordinates(descent, steps)) for each in final])
        weights = system.weights(coefficients)
        return Fit(system.centers, weights, descent, stop, system.num_products)
