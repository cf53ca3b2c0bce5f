"""From votes to a bound on a class's share, and from that to a radius."""

import dataclasses
from typing import Any

import keras
import numpy as np
from scipy import special

from keras_kcm import noise as noises
from keras_kcm._core import arguments
from keras_kcm._core.errors import UsageError
from keras_kcm.noise.adapter import normal_scale
from keras_kcm.noise.config import as_additive

# The radius at scale 1 where the share is p, and its inverse. Gaussian noise certifies the L2 ball
# (Cohen et al. 2019), and with it the L1 ball. The others are for L1 alone (Yang et al. 2020).
_RADII: dict[type, tuple[Any, Any]] = {
    noises.Gaussian: (special.ndtri, special.ndtr),
    noises.Uniform: (lambda p: 2 * p - 1, lambda r: (1 + r) / 2),
    noises.Laplace: (lambda p: -np.log(2 * (1 - p)), lambda r: 1 - np.exp(-r) / 2),
}


@dataclasses.dataclass(frozen=True)
class Smoothing:
    """A noise that has a certificate.

    Attributes:
        scales: One, or one for each feature. Radii follow from the smallest.
    """

    family: type
    scales: np.ndarray

    @classmethod
    def of(cls, noise: Any, norm: Any = None) -> "Smoothing":
        """Raises unless it certifies `norm`; None stands for any."""
        flat = keras.tree.flatten(noise) if isinstance(noise, dict) else []
        noise = flat[0] if len(flat) == 1 else noise
        noise = noise if isinstance(noise, dict | list) else as_additive(noise, "A certificate")
        if noise is None:
            raise UsageError(
                "A certificate needs noise, and the model has none of its own. Pass `noise=`, the "
                "standard deviation that the model was trained with, in the units of `x`."
            )
        family = type(noise) if type(noise) in _RADII else noises.Gaussian
        scale = noise.scale if type(noise) in _RADII else normal_scale(noise)
        if scale is None or (
            norm is not None and norm_name(norm) == "l2" and family is not noises.Gaussian
        ):
            raise UsageError(
                f"An L2 certificate holds for centred Gaussian noise only, and one with `norm=1` "
                f"also for `Uniform` and `Laplace`; got {noise!r}. To certify the same network "
                "under Gaussian noise, pass its standard deviation as `noise`."
            )
        if not (np.asarray(scale) > 0).all():
            raise UsageError(
                "A feature without noise has no certificate. Give each a positive scale."
            )
        return cls(family, np.asarray(scale, np.float64))

    @property
    def scale(self) -> float:
        return float(self.scales.min())

    def radius(self, share: Any) -> Any:
        """0 unless the share exceeds 1/2."""
        return self.scale * np.abs(_RADII[self.family][0](np.maximum(share, 0.5)))

    def share(self, radius: float) -> float:
        """That above which `radius` holds."""
        return float(_RADII[self.family][1](radius / self.scale))


def norm_name(norm: Any) -> str:
    if isinstance(norm, bool) or norm not in (1, 2, "1", "2", "l1", "l2"):
        raise UsageError(f"`norm` must be 1 or 2, got {norm!r}.")
    return "l1" if norm in (1, "1", "l1") else "l2"


def clopper_pearson(votes: Any, draws: Any, failure_probability: float) -> np.ndarray:
    """The one-sided lower bound on a share, for a number of draws that was fixed beforehand."""
    return np.where(votes > 0, special.betaincinv(votes, draws - votes + 1, failure_probability), 0)


def largest_radius(smoothing: Smoothing, draws: int, failure_probability: float) -> float:
    """That of a unanimous vote."""
    return float(smoothing.radius(clopper_pearson(draws, draws, failure_probability)))


def log_wealth(votes: Any, draws: Any, share: Any) -> np.ndarray:
    """The likelihood of the votes under Jeffreys's prior, over that under `share`.

    If `share` is the true one, this is a martingale. By Ville's inequality it then ever reaches
    `1 / a` with probability at most `a`, however often it is looked at (Voracek, NeurIPS 2024).
    """
    mixture = special.betaln(votes + 0.5, draws - votes + 0.5) - special.betaln(0.5, 0.5)
    return mixture - special.xlogy(votes, share) - special.xlog1py(draws - votes, -share)


def anytime_bound(votes: Any, draws: Any, failure_probability: float) -> np.ndarray:
    """The largest share below `votes / draws` that `log_wealth` rejects, by bisection."""
    low, high = np.zeros(np.shape(votes)), votes / draws
    for _ in range(60):
        middle = (low + high) / 2
        is_rejected = log_wealth(votes, draws, middle) >= -np.log(failure_probability)
        low, high = np.where(is_rejected, middle, low), np.where(is_rejected, high, middle)
    return low


def certified_radius(
    votes: Any, num_samples: int, scale: float, failure_probability: float = 0.001
) -> Any:
    """`scale * inverse_normal_cdf(p)`, where `p` is the Clopper-Pearson bound on the vote share.

    `p` is the one-sided lower bound. The radius is 0 unless it exceeds 1/2.

    >>> certified_radius([1000, 990, 510], 1000, scale=0.25).round(5).tolist()
    [0.61582, 0.4945, 0.0]
    """
    arguments.counts(num_samples=num_samples)
    arguments.failure_probability(failure_probability)
    votes = np.asarray(votes, np.float64)
    if not ((votes >= 0) & (votes <= num_samples)).all():
        raise ValueError(f"`votes` must be counts from 0 to {num_samples}, got {votes}.")
    if not 0 < scale < np.inf:
        raise ValueError(f"`scale` must be a positive standard deviation, got {scale!r}.")
    bound = clopper_pearson(votes, num_samples, failure_probability)
    return Smoothing(noises.Gaussian, np.asarray(scale)).radius(bound)
