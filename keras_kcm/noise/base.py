"""What every noise offers to the layers."""

import abc
import math
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core import arguments
from keras_kcm.noise.spread import Column, deviations

Shape = Sequence[int | None]
Size = Any  # An int, or a scalar tensor where it is known only at run time.


class Noise(abc.ABC):
    """The base class of every noise. Use it in `isinstance` checks and annotations.

    For a distribution that the package lacks, pass a TFP distribution as `noise=`: subclasses of
    this class cannot be saved.

    Attributes:
        additive: Whether it turns `x` into `x - u`, and does not move pixels.
    """

    additive = True

    @property
    def symmetric(self) -> bool:
        """Whether a draw and its mirror have the same distribution."""
        return True

    def sample(self, shape: Any, seed: Any, dtype: str = "float32") -> tf.Tensor:
        """Draws noise for `shape[0]` examples. The same seed gives the same draws.

        Args:
            shape: `(draws, *example_shape)`, as integers or scalar tensors.
            seed: An integer, or an int32 tensor of shape `(2,)`.
            dtype: `"float32"` or `"float64"`.
        """
        dtype = tf.as_dtype(dtype).name
        if dtype not in ("float32", "float64"):
            raise ValueError(
                f"`dtype` must be 'float32' or 'float64', got {dtype!r}. "
                "Narrower types round small noise away."
            )
        sizes = tf.unstack(shape) if tf.is_tensor(shape) else list(shape)
        self.check_shape([tf.get_static_value(size) for size in sizes[1:]])
        if isinstance(seed, int | np.integer):
            seed = [int(seed) % 2**31, int(seed) // 2**31 % 2**31]
        return self._sample(sizes, tf.cast(seed, tf.int32), dtype)

    def apply(self, x: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        """The batch `x` under what `sample` drew, for each of its rows or once for all."""
        return x - draws

    def mirror(self, draws: tf.Tensor) -> tf.Tensor:
        """The opposite draws: -u, the shift back, or the other side of a flip."""
        return tf.nest.map_structure(tf.negative, draws)

    def scaled_to(
        self,
        data: Any,
        *,
        exclude: Sequence[Column] | Column = (),
        axis: int | None = None,
        padding: float | None = None,
    ) -> "Noise":
        """The same additive noise, in standard deviations of each feature or channel of `data`.

        >>> from keras_kcm.noise import Gaussian
        >>> Gaussian(0.5).scaled_to([[0, 10, 3], [2, 30, 7]], exclude=2)
        Gaussian(scale=[0.5, 5.0, 0.0])

        Args:
            data: One input as the model takes it: an array, a DataFrame, or a batched `tf.data`
                set, which is streamed and may have labels. Missing values are passed over.
            exclude: The columns that get no noise, such as those that an embedding reads: their
                positions, their names, or a flag for each. Nor do constant columns, and those of a
                DataFrame that are categories, flags or text.
            axis: That of the features or channels, in a batch. Default: the last, or for images
                the one that Keras's data format says.
            padding: The `mask_value` of the model's `Masking` layer. Steps whose features all have
                that value are left out; in data of shape `(n, steps)`, each such entry is.
        """
        if not self.additive:
            raise TypeError(f"`scaled_to` is for additive noise, and {self!r} has no scale.")
        if padding is not None and not arguments.is_real(padding):
            raise TypeError(
                f"`padding` must be the number that padded steps hold, got {padding!r}."
            )
        return self.times(deviations(data, exclude, axis, padding and float(padding)))

    @abc.abstractmethod
    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON values."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Rebuilds the noise from `get_config()`."""
        return cls(**config)

    @abc.abstractmethod
    def _sample(self, shape: list[Any], seed: tf.Tensor, dtype: str) -> tf.Tensor: ...

    # The layers' side of the interface. `from_uniform` maps `(draws, uniform_size(...))` uniform
    # points to `(draws, *draw_shape(...))`, and `check_shape` raises unless the noise fits.

    @property
    def parts(self) -> tuple["Noise", ...]:
        return (self,)

    def draw_shape(self, example_shape: Sequence[Size]) -> list[Size]:
        return list(example_shape)

    def moves(self) -> np.ndarray:
        """True for the entries of an example that a draw may change. It broadcasts against one."""
        return np.array(True)

    def times(self, factors: np.ndarray) -> "Noise":
        raise TypeError(f"{self!r} has no scale to multiply. Give it one for each feature.")

    @abc.abstractmethod
    def check_shape(self, example_shape: Shape) -> None: ...

    @abc.abstractmethod
    def from_uniform(self, points: tf.Tensor, example_shape: Sequence[int]) -> tf.Tensor: ...

    def uniform_size(self, example_shape: Sequence[int]) -> int:
        return math.prod(example_shape)

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(self, name) and not name.startswith("_"):
            raise AttributeError(
                f"`{name}` cannot change: layers have drawn offsets and traced graphs with it. "
                "Wrap the same base with a new noise."
            )
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Noise)
            and type(other) is type(self)
            and other.get_config() == self.get_config()
        )

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        arguments = ", ".join(
            f"{name}={value!r}" if np.size(value) <= 16 else f"{name}=<shape {np.shape(value)}>"
            for name, value in self.get_config().items()
        )
        return f"{type(self).__name__}({arguments})"


def check_broadcast(what: str, shape: Sequence[int], example_shape: Shape) -> None:
    """Raises unless `shape` broadcasts to `example_shape` without enlarging it."""
    aligned = zip(reversed(shape), reversed(example_shape), strict=False)
    if len(shape) > len(example_shape) or any(
        b is not None and a not in (1, b) for a, b in aligned
    ):
        example = tuple(None if size is None else int(size) for size in example_shape)
        raise ValueError(
            f"{what} has shape {tuple(shape)}, which does not broadcast to one example of shape "
            f"{example}. Give one value, or one for each entry of the last axis."
        )


def refuse_variables(name: str, value: object) -> None:
    """Raises if `value` holds a variable, which the stored offsets could not follow."""
    if any(isinstance(x, tf.Variable | keras.Variable) for x in tf.nest.flatten(value)):
        raise TypeError(
            f"`{name}` holds a variable, but noise is neither learned nor scheduled. Pass its "
            "value, and to change it, wrap the same base again."
        )
