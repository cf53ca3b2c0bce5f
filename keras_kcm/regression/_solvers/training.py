"""One run of kernel gradient descent."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from keras_kcm.regression._kernels.forms import Form
from keras_kcm.regression._solvers.local import Local, LocalDescent
from keras_kcm.regression._solvers.memory import Limits, Plan
from keras_kcm.regression._solvers.path import Stop, follow
from keras_kcm.regression._solvers.spectrum import Descent
from keras_kcm.regression._solvers.systems import EigenSystem, LanczosSystem, LowRankSystem, System
from keras_kcm.regression._tables.folds import few_folds
from keras_kcm.regression._tables.rows import Fold, Rows


class Fit(NamedTuple):
    """`f(x) = form(x, centers) @ weights`, plus the cells if any, and how it was reached."""

    centers: np.ndarray
    weights: np.ndarray
    descent: Descent
    stop: Stop
    num_products: int
    folds: list[Fold]  # Those of `stop.misses`.
    local: Local | None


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

    def settings(self) -> dict[str, Any]:
        """All but the progress bar, as plain values."""
        plain = {name: value for name, value in vars(self).items() if name != "progress"}
        return plain | {"limits": self.limits._asdict()}

    def descent(self, form: Form, rows: Rows) -> Descent:
        """The update for all `rows`."""
        if self.step_size is None:
            step_size = 1 / (2 * rows.weights.sum() * (form.peak(rows.x) or 1))
        else:
            step_size = self.step_size * math.exp(form.log_scale)
        return Descent(step_size, self.weight_decay, form.log_scale)

    def system(self, form: Form, rows: Rows, folds: list[Fold], route: Plan) -> System:
        """The system that `route` calls for."""
        kinds = {"eigen": EigenSystem, "lanczos": LanczosSystem}
        return kinds.get(route.solver, LowRankSystem)(form, rows, folds, route, self.progress)

    def run(self, form: Form, rows: Rows, folds: list[Fold], route: Plan) -> Fit:
        """Descends on all rows, and without each fold to see the held-out error."""
        descent, num_targets = self.descent(form, rows), rows.y.shape[1]
        is_local = route.solver == "local"
        folds = few_folds(folds) if is_local else folds
        system = self.system(form, rows, [*folds, Fold.whole(rows)], route)
        tolerance = self.tolerance or (None if self.num_steps is None else 1e-8)
        stop = follow(system, descent, self.num_steps, tolerance)
        spectra = stop.spectra if is_local else stop.spectra[-num_targets:]
        steps = np.array([stop.num_steps])
        weights = system.weights(
            np.hstack([each.expand(each.coordinates(descent, steps)) for each in spectra])
        )
        centers, num_products = system.centers, system.num_products
        stop, local = stop._replace(spectra=[]), None
        if is_local:
            del system, spectra
            fitted = np.split(form.expand(rows.x, centers, weights), len(folds) + 1, 1)
            local = LocalDescent(form, rows, descent, route, self.progress).run(
                folds, [rows.y - each for each in fitted], steps[0], self.num_steps, self.tolerance
            )
            stop = stop._replace(
                misses=local.misses,
                residual=max(stop.residual, local.residual),
                converged=stop.converged and local.residual <= (self.tolerance or 5e-3),
            )
        return Fit(centers, weights[:, -num_targets:], descent, stop, num_products, folds, local)
