"""Gradient descent in an eigenbasis, where its cost does not depend on the number of steps."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Descent(NamedTuple):
    """The update `w <- (1 - weight_decay) w + step_size (y - K w)`, from `w = 0`.

    The solvers work with `K / exp(log_scale)`. `step_size` is in those units, and `log_scale`
    only turns it back into the caller's for messages.
    """

    step_size: float
    weight_decay: float
    log_scale: float = 0.0

    def filter(self, eigenvalues: np.ndarray, num_steps: np.ndarray) -> np.ndarray:
        """`g` with `w_t = g(K) y`: `step_size (1 - (1 - u)^t) / u`, `u = decay + step_size K`.

        Shapes: `(k,)` and `(P,)` give `(k, P)`.
        """
        u = self.weight_decay + self.step_size * eigenvalues[:, None]
        steps = np.asarray(num_steps, np.float64)
        with np.errstate(all="ignore"):
            done = np.where(u < 1, -np.expm1(steps * np.log1p(-u)), 1 - (1 - u) ** steps)
            return self.step_size * np.where(u > 0, done / u, steps)

    def check_stable(self, largest_eigenvalue: float) -> None:
        """Raises if the iteration diverges."""
        if self.weight_decay + self.step_size * largest_eigenvalue >= 2:
            unit = np.exp(-self.log_scale)
            limit = (2 - self.weight_decay) / largest_eigenvalue * unit
            raise ValueError(
                f"`step_size` = {self.step_size * unit:.6g} makes gradient descent diverge. The "
                f"stability limit, (2 - weight_decay) / largest eigenvalue, is {limit:.6g}. "
                "Use a smaller step and more of them, which cost nothing."
            )


class Spectrum(NamedTuple):
    """One target vector expanded in k exact or approximate eigenvectors of one matrix."""

    eigenvalues: np.ndarray  # (k,), clipped at 0
    components: np.ndarray  # (k,): the target in that basis
    leak: np.ndarray  # (k,): what each vector's product leaves outside the basis, over |target|
    expand: Callable[[np.ndarray], np.ndarray]  # Coordinates (k, P) to coefficients (n, P).
    read_out: Callable[[np.ndarray], np.ndarray]  # Coordinates to held-out predictions (h, P).

    def coordinates(self, descent: Descent, num_steps: np.ndarray) -> np.ndarray:
        """The iterates in this basis, `(k, P)`."""
        return descent.filter(self.eigenvalues, num_steps) * self.components[:, None]

    def gain(self, descent: Descent, num_steps: np.ndarray) -> np.ndarray:
        """`|w_t| / |y|`: how much an error in the matrix is magnified."""
        norms = np.linalg.norm(self.coordinates(descent, num_steps), axis=0)
        return norms / (np.linalg.norm(self.components) or 1)

    def residual(self, descent: Descent, num_steps: np.ndarray) -> np.ndarray:
        """An estimate of `|K (w_t - exact w_t)| / |y|` for each t in `num_steps`.

        The approximate path is exact descent on targets that are perturbed at each step, and
        descent does not amplify that. So the error follows the largest perturbation up to t,
        which is sought on a geometric grid.
        """
        grid = np.union1d(num_steps, np.round(np.geomspace(1, max(num_steps.max(), 1), 49)))
        perturbation = np.abs(np.einsum("k,kp->p", self.leak, self.coordinates(descent, grid)))
        return np.maximum.accumulate(perturbation)[np.searchsorted(grid, num_steps)]
