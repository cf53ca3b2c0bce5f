"""The random smoothing kernel."""

import copy
import functools
import math
from typing import Any

import keras
import numpy as np

from keras_kcm import noise as noises
from keras_kcm._core.types import Config
from keras_kcm.noise.config import as_additive, deserialize, serialize
from keras_kcm.regression import _checks
from keras_kcm.regression._kernels.forms import Average, Form
from keras_kcm.regression._kernels.kernels import Kernel, MetricBlend, StationaryKernel
from keras_kcm.regression._kernels.quadrature import MAX_SHAPE, Variance

MAX_SAMPLES = 10_000


def smoothed(
    kernel: Kernel, noise: Any, num_samples: int | None = None, *, seed: int = 0
) -> Kernel:
    """Returns `K_S(x, x') = E kernel(x + e, x' + e')` for independent draws `e`, `e'` of `noise`.

    This is equation (3) of Ding et al.'s slides. It is not normalised: `K_S(x, x)` is below
    `kernel(x, x)`. Unlike theirs, the default is the limit of infinitely many draws, since
    the finite sum has mean `(1 - 1/N) K_S + K / N` and in many dimensions the second term wins.

    Args:
        kernel: Any kernel of this module.
        noise: A `kcm.noise` object or TFP distribution, a number for `Gaussian`, or `None`.
        num_samples: `None` for the limit, which exists for `RBF`, `Matern` and `TensorMatern`
            under `Gaussian`, `Laplace`, `Polynomial` and `TensorPolynomial` noise. A number N,
            at most 10,000, gives the mean over all N^2 pairs of one set of N draws, for any
            kernel and noise, at N^2 times the cost. `Empirical` noise with `None` averages over
            all pairs of its own offsets.
        seed: Fixes the N draws.

    >>> from keras_kcm.regression import RBF
    >>> smoothed(RBF(1.0), 0.3)([[0.0]], [[0.0], [0.7]]).round(4)
    array([[0.9206, 0.748 ]])
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(
            "`kernel` must be a kernel from `keras_kcm.regression`, such as "
            f"`Matern(length_scale=1.0, nu=1.5)`, got {kernel!r}."
        )
    if num_samples is not None:
        num_samples = _checks.count("num_samples", num_samples, maximum=MAX_SAMPLES)
    seed = _checks.count("seed", seed, 0, 2**31 - 1)
    noise = as_additive(noise, "Kernel regression")
    if noise is not None and isinstance(kernel, MetricBlend):
        terms = smoothed(kernel.kernel, noise, num_samples, seed=seed)
        return MetricBlend(terms, kernel.metric, kernel.share)
    return kernel if noise is None else SmoothedKernel(kernel, noise, num_samples, seed)


def _difference(noise: noises.Noise) -> Variance | None:
    """The variance of `(e - e') / scale`, where that is a Gamma mixture of normals."""
    if isinstance(noise, noises.Gaussian):
        return Variance(math.inf, 2.0, False)
    if isinstance(noise, noises.Laplace):
        return Variance(2.0, 4.0, True)
    if isinstance(noise, noises.Polynomial | noises.TensorPolynomial) and noise.degree <= MAX_SHAPE:
        per_feature = isinstance(noise, noises.TensorPolynomial)
        return Variance(2 * noise.degree, 4 * noise.degree, per_feature)
    return None


@keras.saving.register_keras_serializable(package="keras_kcm")
class SmoothedKernel(Kernel):
    """What `smoothed` returns."""

    def __init__(self, kernel: Kernel, noise: Any, num_samples: int | None, seed: int) -> None:
        finite = num_samples is not None or isinstance(noise, noises.Empirical)
        if not finite and not (isinstance(kernel, StationaryKernel) and _difference(noise)):
            raise ValueError(
                f"{kernel!r} under {noise!r} has no known limit of infinitely many draws. "
                "Pass `num_samples`, for example 16, to average over finitely many."
            )
        self._kernel, self._noise = copy.copy(kernel), noise
        self._num_samples, self._seed = num_samples, seed

    def _offsets(self, num_features: int) -> np.ndarray:
        if self._num_samples is not None:
            shape = (self._num_samples, num_features)
            return np.asarray(self._noise.sample(shape, seed=self._seed, dtype="float64"))
        offsets = self._noise.offsets
        if len(offsets) > MAX_SAMPLES:
            raise ValueError(
                f"The noise has {len(offsets):,} offsets; all pairs of at most {MAX_SAMPLES:,} can "
                "be averaged. Pass `num_samples` to draw some of them."
            )
        return np.stack([_checks.per_feature("An offset", row, num_features) for row in offsets])

    def _build(self, num_features: int) -> Form:
        difference = _difference(self._noise)
        if self._num_samples is None and difference and isinstance(self._kernel, StationaryKernel):
            scales = _checks.per_feature("The noise's `scale`", self._noise.scale, num_features)
            return self._kernel.smoothed_form(difference, scales)
        return Average(self._kernel.form(num_features), self._offsets(num_features))

    def frozen(self, num_features: int) -> Kernel:
        noise, form = self._noise, self.form(num_features)
        if isinstance(form, Average):
            noise = noises.Empirical(form.offsets)
        return SmoothedKernel(self._kernel.frozen(num_features), noise, None, 0)

    def get_config(self) -> Config:
        return {
            "kernel": keras.saving.serialize_keras_object(self._kernel),
            "noise": serialize(self._noise),
            "num_samples": self._num_samples,
            "seed": self._seed,
        }

    @classmethod
    def from_config(cls, config: Config) -> Kernel:
        kernel = keras.saving.deserialize_keras_object(config["kernel"])
        noise = deserialize(config["noise"])
        return smoothed(kernel, noise, config["num_samples"], seed=config["seed"])

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._kernel, self._noise, self._num_samples
        return functools.partial(smoothed, seed=self._seed), arguments

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SmoothedKernel) and self.get_params(False) == other.get_params(
            False
        )

    def __hash__(self) -> int:
        return hash((self._kernel, self._num_samples, self._seed))

    def __repr__(self) -> str:
        draws = f", num_samples={self._num_samples}, seed={self._seed}" if self._num_samples else ""
        return f"smoothed({self._kernel!r}, {self._noise!r}{draws})"
