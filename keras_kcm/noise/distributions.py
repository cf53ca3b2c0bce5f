"""The noise families of the two papers, sampled through TFP."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_kcm._core.graphs import call_apart
from keras_kcm.noise.base import Noise, Shape, check_broadcast, refuse_variables

tfd = tfp.distributions


def _finite_array(name: str, value: Any) -> np.ndarray:
    refuse_variables(name, value)
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "iuf" or array.size == 0 or not np.isfinite(array).all():
        raise ValueError(
            f"`{name}` must be finite numbers, got {value!r}. "
            "Pass a number or a rectangular array without NaN or infinity."
        )
    array = array.astype(np.float64)
    array.flags.writeable = False
    return array


def _times(scale: float | np.ndarray, factors: np.ndarray) -> np.ndarray:
    sizes = zip(reversed(np.shape(scale)), reversed(factors.shape), strict=False)
    if any(1 not in pair and pair[0] != pair[1] for pair in sizes):
        raise ValueError(
            f"The noise has values of shape {np.shape(scale)}, but `data` has {factors.size} "
            "features. Give it one value, or one for each."
        )
    return scale * factors


def _normal(dtype: Any) -> Any:
    return tfd.Normal(tf.zeros((), dtype), 1.0)


class ScaledNoise(Noise):
    """`scale` times a standard variable, by default independent in every coordinate."""

    def __init__(self, scale: Any) -> None:
        array = _finite_array("scale", scale)
        if (array < 0).any():
            raise ValueError(
                f"`scale` must not be negative, got {scale!r}. Use 0 or `noise=None` for no noise."
            )
        self.scale: Any = float(array) if array.ndim == 0 else array

    def get_config(self) -> dict[str, Any]:
        return {"scale": np.asarray(self.scale).tolist()}

    def moves(self) -> np.ndarray:
        return np.asarray(self.scale) != 0

    def times(self, factors: np.ndarray) -> Noise:
        return self.from_config(self.get_config() | {"scale": _times(self.scale, factors)})

    @abc.abstractmethod
    def _standard(self, dtype: Any) -> Any:
        """The scalar TFP distribution at scale 1."""

    def _quantile(self, points: tf.Tensor) -> tf.Tensor:
        return self._standard(points.dtype).quantile(points)

    def check_shape(self, example_shape: Shape) -> None:
        check_broadcast("The noise's `scale`", np.shape(self.scale), example_shape)

    def _sample(self, shape: list[Any], seed: tf.Tensor, dtype: str) -> tf.Tensor:
        draws = self._standard(dtype).sample(tf.reduce_prod(shape), seed=seed)
        return tf.reshape(draws, shape) * tf.constant(self.scale, dtype)

    def from_uniform(self, points: tf.Tensor, example_shape: Sequence[int]) -> tf.Tensor:
        draws = tf.reshape(self._quantile(points), [-1, *example_shape])
        return draws * tf.constant(self.scale, points.dtype)


class Gaussian(ScaledNoise):
    """Normal noise with standard deviation `scale`: the noise of the KCM paper's experiments.

    Args:
        scale: A number, or an array that broadcasts against one example (per feature, per
            channel), in the units of the input. Every other family reads `scale` the same way.
    """

    def _standard(self, dtype: Any) -> Any:
        return _normal(dtype)


class Laplace(ScaledNoise):
    """Noise with density proportional to `exp(-|u| / scale)`. Its variance is `2 * scale**2`."""

    def _standard(self, dtype: Any) -> Any:
        return tfd.Laplace(tf.zeros((), dtype), 1.0)


class Uniform(ScaledNoise):
    """Uniform noise between `-scale` and `scale`. Its variance is `scale**2 / 3`."""

    def _standard(self, dtype: Any) -> Any:
        return tfd.Uniform(-tf.ones((), dtype), 1.0)


class Epanechnikov(ScaledNoise):
    """Noise with density proportional to `1 - (u / scale)**2`. Its variance is `scale**2 / 5`."""

    def _standard(self, dtype: Any) -> Any:
        return tfd.TransformedDistribution(
            tfd.Uniform(tf.zeros((), dtype), 1.0),
            tfp.bijectors.Inline(forward_fn=self._quantile, forward_min_event_ndims=0),
        )

    def _quantile(self, points: tf.Tensor) -> tf.Tensor:
        # The root in [-1, 1] of the cubic distribution function.
        return 2 * tf.sin(tf.asin(2 * points - 1) / 3)


class _GammaMixture(ScaledNoise):
    """`scale * sqrt(2 G) * Z`, with Z standard normal and G ~ Gamma(degree)."""

    def __init__(self, scale: Any, degree: float) -> None:
        super().__init__(scale)
        array = _finite_array("degree", degree)
        if array.ndim or array <= 0:
            raise ValueError(f"`degree` must be one number above 0, got {degree!r}. Try 1.")
        self.degree = float(array)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "degree": self.degree}

    @abc.abstractmethod
    def _gamma_shape(self, example_shape: Sequence[Any]) -> list[Any]:
        """The shape of G for one example."""

    def _standard(self, dtype: Any) -> Any:
        return _normal(dtype)

    def _gamma(self, dtype: Any) -> Any:
        return tfd.Gamma(tf.constant(self.degree, dtype), 1.0)

    def _sample(self, shape: list[Any], seed: tf.Tensor, dtype: str) -> tf.Tensor:
        normal_seed, gamma_seed = tfp.random.split_seed(seed)
        gamma_shape = [shape[0], *self._gamma_shape(shape[1:])]
        gamma = call_apart(
            lambda count, seed: self._gamma(dtype).sample(count, seed=seed),
            tf.reduce_prod(gamma_shape),
            gamma_seed,
        )
        spread = tf.sqrt(2 * tf.reshape(gamma, gamma_shape))
        return spread * super()._sample(shape, normal_seed, dtype)

    def uniform_size(self, example_shape: Sequence[int]) -> int:
        return math.prod(example_shape) + math.prod(self._gamma_shape(example_shape))

    def from_uniform(self, points: tf.Tensor, example_shape: Sequence[int]) -> tf.Tensor:
        size = math.prod(example_shape)
        gamma = call_apart(
            lambda levels: self._gamma(levels.dtype).quantile(levels), points[:, size:]
        )
        spread = tf.sqrt(2 * tf.reshape(gamma, [-1, *self._gamma_shape(example_shape)]))
        return spread * super().from_uniform(points[:, :size], example_shape)


class Polynomial(_GammaMixture):
    """Isotropic noise with characteristic function `(1 + scale**2 * |w|**2) ** -degree`.

    Condition C1 of Ding et al. It is a Gaussian whose variance is drawn once per example. The
    variance of each coordinate is `2 * degree * scale**2`.
    """

    def _gamma_shape(self, example_shape: Sequence[Any]) -> list[Any]:
        return [1] * len(example_shape)


class TensorPolynomial(_GammaMixture):
    """Noise with characteristic function `prod_j (1 + scale**2 * w_j**2) ** -degree`.

    Condition C2 of Ding et al. Coordinates are independent, and degree 1 is `Laplace`.
    """

    def _gamma_shape(self, example_shape: Sequence[Any]) -> list[Any]:
        return list(example_shape)


class Empirical(Noise):
    """Noise that picks one of the given offsets, each with the same probability.

    Args:
        offsets: `(count, ...)`. Each offset broadcasts against one example.
    """

    def __init__(self, offsets: Any) -> None:
        self.offsets = _finite_array("offsets", offsets)
        if self.offsets.ndim == 0:
            raise ValueError(
                f"`offsets` must have shape (count, ...), got the number {offsets!r}. "
                "Pass a list with one entry per offset."
            )

    @property
    def symmetric(self) -> bool:
        rows = self.offsets.reshape(len(self.offsets), -1)
        return sorted(rows.tolist()) == sorted((-rows).tolist())

    def get_config(self) -> dict[str, Any]:
        return {"offsets": self.offsets.tolist()}

    def moves(self) -> np.ndarray:
        return np.any(self.offsets, axis=0)

    def times(self, factors: np.ndarray) -> Noise:
        return Empirical([_times(offset, factors) for offset in self.offsets])

    def check_shape(self, example_shape: Shape) -> None:
        check_broadcast("Each of the noise's `offsets`", self.offsets.shape[1:], example_shape)

    def _pick(self, rows: tf.Tensor, example_shape: Sequence[Any], dtype: Any) -> tf.Tensor:
        added_axes = range(1, len(example_shape) + 2 - self.offsets.ndim)
        offsets = tf.constant(np.expand_dims(self.offsets, tuple(added_axes)), dtype)
        return tf.broadcast_to(tf.gather(offsets, rows), [tf.shape(rows)[0], *example_shape])

    def _sample(self, shape: list[Any], seed: tf.Tensor, dtype: str) -> tf.Tensor:
        rows = tfd.Categorical(logits=tf.zeros(len(self.offsets))).sample(shape[0], seed=seed)
        return self._pick(rows, shape[1:], dtype)

    def uniform_size(self, example_shape: Sequence[int]) -> int:
        return 1

    def from_uniform(self, points: tf.Tensor, example_shape: Sequence[int]) -> tf.Tensor:
        count = len(self.offsets)
        rows = tf.minimum(tf.cast(points[:, 0] * count, tf.int32), count - 1)
        return self._pick(rows, example_shape, points.dtype)
