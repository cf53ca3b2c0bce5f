"""Any TFP distribution as a noise, and its description as JSON."""

import inspect
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_kcm._core.graphs import call_apart
from keras_kcm.noise.base import Noise, Shape, check_broadcast, refuse_variables

tfd = tfp.distributions

_CATALOGUES = {
    "distribution": (tfp.distributions, tfd.Distribution),
    "bijector": (tfp.bijectors, tfp.bijectors.Bijector),
}
_SYMMETRIC_ABOUT_LOC = (
    tfd.Cauchy,
    tfd.GeneralizedNormal,
    tfd.Laplace,
    tfd.Logistic,
    tfd.MultivariateNormalLinearOperator,
    tfd.Normal,
    tfd.StudentT,
)


class FromDistribution(Noise):
    """A TFP distribution whose batch and event shapes fill the last axes of an example.

    The remaining axes, and batch axes of size 1, get independent draws.
    """

    def __init__(self, distribution: Any) -> None:
        if tf.nest.is_nested(distribution.dtype):
            raise ValueError(
                f"`noise` must yield one tensor, got the joint distribution {distribution}. "
                "For several inputs, pass a dict or list with one distribution each."
            )
        refuse_variables("noise", [distribution.variables, distribution.parameters])
        self.distribution = distribution

    @property
    def symmetric(self) -> bool:
        with tf.init_scope():
            return _is_symmetric(self.distribution)

    def get_config(self) -> dict[str, Any]:
        return {"distribution": _encode(self.distribution)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        distribution = _decode(config["distribution"])
        if not isinstance(distribution, tfd.Distribution):
            raise ValueError(f"The noise config describes {distribution!r}, not a distribution.")
        return cls(distribution)

    def __repr__(self) -> str:
        return str(self.distribution)

    def check_shape(self, example_shape: Shape) -> None:
        event = list(self.distribution.event_shape)
        shape = [*self.distribution.batch_shape, *event]
        check_broadcast("The `noise` distribution", shape, example_shape)

    def _sample(self, shape: list[Any], seed: tf.Tensor, dtype: str) -> tf.Tensor:
        return call_apart(self._draw, shape, seed, dtype)

    def _draw(self, shape: list[Any], seed: tf.Tensor, dtype: str) -> tf.Tensor:
        distribution = self.distribution
        batch = list(distribution.batch_shape)
        split = len(shape) - len(batch) - len(distribution.event_shape)
        if 1 in batch:
            distribution = tfd.BatchBroadcast(distribution, shape[split : split + len(batch)])
        draws = distribution.sample(shape[:split], seed=seed)
        return tf.broadcast_to(tf.cast(draws, dtype), shape)

    def from_uniform(self, points: tf.Tensor, example_shape: Sequence[int]) -> tf.Tensor:
        scalar = _coordinates(self.distribution)
        try:
            levels = tf.cast(tf.reshape(points, [-1, *example_shape]), scalar.dtype)
            return tf.cast(call_apart(scalar.quantile, levels), points.dtype)
        except NotImplementedError:
            raise ValueError(
                f"`sampling='sobol'` needs a quantile function, which {self} lacks. "
                "Use `sampling='iid'`."
            ) from None


def normal_scale(noise: Any) -> Any:
    """The standard deviation of a centred TFP `Normal`; None for any other noise."""
    inner = _coordinates(noise.distribution) if isinstance(noise, FromDistribution) else None
    if inner is None or type(inner) is not tfd.Normal or np.any(inner.loc):
        return None
    return inner.scale


def _coordinates(distribution: Any) -> Any:
    while isinstance(distribution, tfd.Independent | tfd.Sample):
        distribution = distribution.distribution
    return distribution


def _is_symmetric(distribution: Any) -> bool:
    """True only where symmetry is certain: wrongly mirrored draws would be biased."""
    inner = _coordinates(distribution)
    if isinstance(inner, _SYMMETRIC_ABOUT_LOC):
        return inner.loc is None or not np.any(inner.loc)
    if isinstance(inner, tfd.Uniform):
        return not np.any(inner.low + inner.high)
    if isinstance(inner, tfd.TruncatedNormal):
        return not np.any(inner.loc) and not np.any(inner.low + inner.high)
    if isinstance(inner, tfd.MixtureSameFamily):
        return _is_symmetric(inner.components_distribution)
    return False


def _encode(value: Any) -> Any:
    for kind, (module, base) in _CATALOGUES.items():
        if isinstance(value, base):
            # TFP swaps in a private twin, `_Name`, when a part is not a composite tensor.
            name = type(value).__name__.lstrip("_")
            if not type(value).__module__.startswith("tensorflow_probability."):
                break
            accepted = inspect.signature(getattr(module, name).__init__).parameters
            parameters = {
                key: _encode(item)
                for key, item in value.parameters.items()
                if key in accepted and key != "parameters" and item is not accepted[key].default
            }
            return {kind: name, "parameters": parameters}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple | tf.TensorShape):
        return [_encode(item) for item in value]
    if isinstance(value, tf.DType) or (isinstance(value, type) and issubclass(value, np.generic)):
        return {"dtype": tf.as_dtype(value).name}
    if isinstance(value, np.ndarray | np.generic) or tf.is_tensor(value):
        array = np.asarray(value)
        return {"array": array.tolist(), "dtype": array.dtype.name}
    if isinstance(value, dict) and not value:
        return {}
    raise ValueError(
        f"The noise cannot be saved, because it holds {value!r}. Only TFP's own distributions and "
        "bijectors with numeric parameters can be; `kcm.noise.Empirical` holds samples of others."
    )


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict) or not value:
        return value
    for kind, (module, base) in _CATALOGUES.items():
        if kind in value:
            cls = getattr(module, str(value[kind]), None)
            if not (isinstance(cls, type) and issubclass(cls, base)):
                raise ValueError(
                    f"The noise config names {value[kind]!r}, which is not a TFP {kind}. "
                    "The file is damaged or was not written by keras_kcm."
                )
            return cls(**{name: _decode(item) for name, item in value["parameters"].items()})
    dtype = tf.as_dtype(value["dtype"])
    return np.array(value["array"], dtype.as_numpy_dtype) if "array" in value else dtype
