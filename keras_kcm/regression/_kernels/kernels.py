"""Reproducing kernels."""

import abc
import copy
import inspect
import math
import numbers
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_kcm._core import arguments
from keras_kcm._core.types import Config
from keras_kcm.regression import _checks
from keras_kcm.regression._kernels.forms import TILE, Blend, Form, Tangent
from keras_kcm.regression._kernels.quadrature import MAX_SHAPE, Variance, matern_form

_MAX_ENTRIES = 2**31


class Kernel(abc.ABC):
    """The type of every kernel: a value that is called on two sets of rows.

    It is public for annotations and `isinstance`, not for subclassing.
    """

    @abc.abstractmethod
    def get_config(self) -> Config:
        """The constructor's arguments, as JSON values."""

    @classmethod
    def from_config(cls, config: Config) -> "Kernel":
        """The inverse of `get_config`."""
        return cls(**config)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments; if `deep`, also an inner kernel's, as `kernel__nu`."""
        names = inspect.signature(type(self)).parameters
        params = {name: copy.copy(getattr(self, f"_{name}")) for name in names}
        inner = params["kernel"].get_params() if deep and "kernel" in params else {}
        return params | {f"kernel__{name}": value for name, value in inner.items()}

    def set_params(self, **params: Any) -> "Kernel":
        """Changes arguments in place, as a grid search does. A fitted model keeps its own."""
        if unknown := params.keys() - self.get_params().keys():
            raise ValueError(f"{self!r} has no {sorted(unknown)}, only {list(self.get_params())}.")
        inner = {n.removeprefix("kernel__"): params.pop(n) for n in list(params) if "__" in n}
        params = self.get_params(deep=False) | params
        if inner:
            params["kernel"] = copy.copy(params["kernel"]).set_params(**inner)
        self.__dict__ = vars(type(self)(**params))
        return self

    @abc.abstractmethod
    def _build(self, num_features: int) -> Form: ...

    def form(self, num_features: int) -> Form:
        forms = vars(self).setdefault("_forms", {})
        if num_features not in forms:
            forms[num_features] = self._build(num_features)
        return forms[num_features]

    def frozen(self, num_features: int) -> "Kernel":
        # An equal kernel whose config does not rely on a random generator.
        return self

    def __call__(
        self, x1: ArrayLike | tf.Tensor, x2: ArrayLike | tf.Tensor | None = None
    ) -> np.ndarray | tf.Tensor:
        """Returns the float64 matrix of kernel values.

        Shapes: `(n1, D)` and `(n2, D)` give `(n1, n2)`; `x2` defaults to `x1`. Arrays give an
        array of at most 2**31 entries. Tensors give a differentiable tensor, computed in one
        piece, and work inside `tf.function`.
        """
        x2 = x1 if x2 is None else x2
        as_tensor = tf.is_tensor(x1) or tf.is_tensor(x2)
        left, right = _rows("x1", x1), _rows("x2", x2)
        if left.shape[1] != right.shape[1]:
            raise ValueError(
                f"`x1` has {left.shape[1]} features and `x2` has {right.shape[1]}; they must match."
            )
        form = self.form(left.shape[1])
        scale = math.exp(form.log_scale)
        if as_tensor:
            return scale * form.block(tf.convert_to_tensor(left), tf.convert_to_tensor(right))
        entries = len(left) * len(right)
        if entries > _MAX_ENTRIES:
            raise ValueError(
                f"A {len(left):,} x {len(right):,} kernel matrix needs {entries / 2**27:.0f} GiB; "
                "the limit is 16 GiB. Call the kernel on blocks of rows, or fit a "
                "`SmoothedKernelRegressor`, which does so."
            )
        result = np.empty((len(left), len(right)))
        for start in range(0, len(left) if entries else 0, TILE):
            panel = form.matrix(left[start : start + TILE], right, form.worth_compiling(entries))
            np.multiply(panel.numpy(), scale, out=result[start : start + TILE])
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self.get_params(deep=False).values())

    def __sklearn_clone__(self) -> "Kernel":
        return copy.copy(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Kernel):
            return NotImplemented
        return type(other) is type(self) and other.get_config() == self.get_config()

    def __hash__(self) -> int:
        return hash((type(self), repr(self.get_config())))

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in self.get_config().items())
        return f"{type(self).__name__}({values})"


def _rows(name: str, x: ArrayLike | tf.Tensor) -> tf.Tensor:
    x = tf.cast(x, tf.float64) if tf.is_tensor(x) else _checks.finite_array(name, x)
    if len(x.shape) != 2 or not x.shape[1]:
        raise ValueError(
            f"`{name}` must have shape (rows, features), got {tuple(x.shape)}. "
            "For a single feature, use `x.reshape(-1, 1)`."
        )
    return x


class ScaledKernel(Kernel):
    """A kernel that divides each feature by a length scale."""

    def __init__(self, length_scale: ArrayLike = 1.0) -> None:
        try:
            scale = np.array(length_scale, np.float64)
        except (TypeError, ValueError):
            scale = np.array(math.nan)
        if scale.ndim > 1 or not scale.size or not (scale > 0).all():
            raise ValueError(
                "`length_scale` must be a number above 0, or one for each feature, "
                f"got {length_scale!r}."
            )
        self._length_scale = scale if scale.ndim else float(scale)

    @property
    def length_scale(self) -> float | np.ndarray:
        """One length for all features, or one each. Infinity ignores a feature."""
        return (
            np.array(self._length_scale)
            if np.ndim(self._length_scale)
            else float(self._length_scale)
        )

    def get_config(self) -> Config:
        return {"length_scale": np.asarray(self._length_scale).tolist()}

    def inverse_scales(self, num_features: int) -> np.ndarray:
        return 1 / _checks.per_feature("`length_scale`", self._length_scale, num_features)


class StationaryKernel(ScaledKernel):
    """A scale mixture of Gaussian bumps, whose smoothed limit is known."""

    _nu = math.inf
    _per_feature = False

    def _build(self, num_features: int) -> Form:
        return self.smoothed_form(Variance(math.inf, 0.0, False), np.zeros(num_features))

    def smoothed_form(self, noise: Variance, noise_scales: np.ndarray) -> Form:
        variance = Variance(self._nu, 1.0, self._per_feature)
        return matern_form(variance, self.inverse_scales(len(noise_scales)), noise, noise_scales)


@keras.saving.register_keras_serializable(package="keras_kcm")
class RBF(StationaryKernel):
    """The Gaussian kernel `exp(-r^2 / 2)`, where `r = |(x - x') / length_scale|`.

    scikit-learn's `gamma` is `1 / (2 length_scale^2)`.

    >>> RBF(2.0)([[0.0]], [[0.0], [2.0]]).round(4)
    array([[1.    , 0.6065]])
    """


class _OrderedKernel(StationaryKernel):
    def __init__(self, length_scale: ArrayLike = 1.0, nu: float = 1.5) -> None:
        super().__init__(length_scale)
        if not isinstance(nu, numbers.Real) or not (0 < float(nu) <= MAX_SHAPE or nu == math.inf):
            raise ValueError(
                f"`nu` must be above 0 and at most {MAX_SHAPE:g}, or infinite, got {nu!r}. "
                "The usual orders are 0.5, 1.5 and 2.5."
            )
        self._nu = float(nu)

    @property
    def nu(self) -> float:
        """The order. Infinity gives the RBF."""
        return self._nu

    def get_config(self) -> Config:
        return {**super().get_config(), "nu": self._nu}


@keras.saving.register_keras_serializable(package="keras_kcm")
class Matern(_OrderedKernel):
    """The Matern kernel `2^(1 - nu) / Gamma(nu) z^nu K_nu(z)`, in scikit-learn's convention.

    Here `z = sqrt(2 nu) |(x - x') / length_scale|`. Its space of functions is the Sobolev space
    of order `nu + D / 2`. Orders 0.5, 1.5 and 2.5 use closed forms, all others a table.

    >>> Matern(1.0, nu=0.5)([[0.0, 0.0]], [[0.6, 0.8]]).round(4)
    array([[0.3679]])
    """


@keras.saving.register_keras_serializable(package="keras_kcm")
class TensorMatern(_OrderedKernel):
    """The product over features of one-dimensional `Matern` kernels.

    Its space of functions is the mixed smooth Sobolev space of order `nu + 1 / 2`.

    >>> TensorMatern(1.0, nu=0.5)([[0.0, 0.0]], [[0.6, 0.8]]).round(4)
    array([[0.2466]])
    """

    _per_feature = True


@keras.saving.register_keras_serializable(package="keras_kcm")
class NeuralTangent(ScaledKernel):
    """The neural tangent kernel of an infinitely wide two-layer ReLU network.

    The network is `sqrt(2 / width) sum_r a_r relu(w_r . z)` with `z = (x / length_scale, bias)`,
    standard normal weights and both layers trained. With `theta` the angle between `z` and `z'`,

        K = |z| |z'| (sin(theta) + 2 (pi - theta) cos(theta)) / pi.

    It is not stationary, so smoothing it needs `num_samples`.

    >>> NeuralTangent()([[1.0]], [[1.0], [-1.0]]).round(4)
    array([[4.    , 0.6366]])
    """

    def __init__(self, length_scale: ArrayLike = 1.0, bias: float = 1.0) -> None:
        super().__init__(length_scale)
        self._bias = 0.0 if bias == 0 else arguments.positive("bias", bias)

    @property
    def bias(self) -> float:
        """The constant input that gives the first layer its biases; 0 for none."""
        return self._bias

    def get_config(self) -> Config:
        return {**super().get_config(), "bias": self._bias}

    def _build(self, num_features: int) -> Form:
        return Tangent(self.inverse_scales(num_features), self._bias)


@keras.saving.register_keras_serializable(package="keras_kcm")
class MetricBlend(Kernel):
    """`(1 - share) kernel(x, x') + share kernel(x @ metric, x' @ metric)`.

    The second term can follow a function that varies along oblique directions, or on a second
    range. `kernel="auto"` learns such a kernel. Smoothing acts on each term in its own
    coordinates, so the second's noise is added after the map.

    Args:
        kernel: Any kernel of this module.
        metric: A matrix of shape `(D, D)`.
        share: From 0 to 1.

    >>> MetricBlend(RBF(1.0), [[1.0, 0.0], [1.0, 0.0]], share=1.0)([[0.0, 0.0]], [[1.0, -1.0]])
    array([[1.]])
    """

    def __init__(self, kernel: Kernel, metric: ArrayLike, share: float = 0.5) -> None:
        matrix = _checks.finite_array("metric", metric).copy()
        if not isinstance(kernel, Kernel):
            raise TypeError(f"`kernel` must be a kernel, such as `Matern()`, got {kernel!r}.")
        if matrix.ndim != 2 or len(matrix) != matrix.shape[1]:
            raise ValueError(f"`metric` must be a square matrix, got shape {matrix.shape}.")
        if not arguments.is_real(share) or not 0 <= share <= 1:
            raise ValueError(f"`share` must be from 0 to 1, got {share!r}.")
        self._kernel, self._metric, self._share = copy.copy(kernel), matrix, float(share)

    @property
    def kernel(self) -> Kernel:
        """That of both terms."""
        return copy.copy(self._kernel)

    @property
    def metric(self) -> np.ndarray:
        """The map of the second term."""
        return self._metric.copy()

    @property
    def share(self) -> float:
        """The weight of the second term."""
        return self._share

    @property
    def length_scale(self) -> np.ndarray:
        """The length along each feature of one kernel with the curvature of this sum."""
        size = len(self._metric)
        with np.errstate(divide="ignore"):
            return 1 / np.linalg.norm(self.form(size).coordinates(np.eye(size)), axis=1)

    @property
    def nu(self) -> float:
        """The order of `kernel`."""
        return getattr(self._kernel, "nu", math.inf)

    def get_config(self) -> Config:
        kernel = keras.saving.serialize_keras_object(self._kernel)
        return {"kernel": kernel, "metric": self._metric.tolist(), "share": self._share}

    @classmethod
    def from_config(cls, config: Config) -> Kernel:
        return cls(**{**config, "kernel": keras.saving.deserialize_keras_object(config["kernel"])})

    def _build(self, num_features: int) -> Form:
        if len(self._metric) != num_features:
            raise ValueError(
                f"`metric` has shape {self._metric.shape}, but there are {num_features} features."
            )
        return Blend(self._kernel.form(num_features), self._metric, self._share)

    def frozen(self, num_features: int) -> Kernel:
        return MetricBlend(self._kernel.frozen(num_features), self._metric, self._share)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, MetricBlend)
            and (self._kernel, self._share) == (other._kernel, other._share)
            and np.array_equal(self._metric, other._metric)
        )

    def __hash__(self) -> int:
        return hash((self._kernel, self._share))

    def __repr__(self) -> str:
        size = len(self._metric)
        return f"MetricBlend({self._kernel!r}, <{size} x {size} metric>, share={self._share:.3g})"
