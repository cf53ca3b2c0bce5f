"""Views, which move an input's pixels or steps. A draw is a few numbers that its mirror negates."""

import abc
import itertools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core import arguments
from keras_kcm._core.images import ImageFormat
from keras_kcm._core.types import Config
from keras_kcm.noise.base import Noise, Shape, Size

_MAX_MOVES = 513**2  # They are listed to be ranked. That is 256 pixels on two axes.
Axes = tuple[int, ...]
# By axis, for `(n, k)` draws: what each position of the result adds to the flat index it reads.
Terms = dict[int, tf.Tensor]


class View(Noise):
    """Acts along `axes`, which count the batch as 0, or else on an image with channels."""

    additive = False

    def __init__(self, data_format: str | None, axes: int | Sequence[int] | None = None) -> None:
        if axes is not None and data_format is not None:
            raise ValueError("`axes` already says where the channels are. Leave `data_format` out.")
        self._format = ImageFormat(data_format)
        self.data_format = self._format.name
        self.axes = None if axes is None else _checked_axes(axes)

    def get_config(self) -> Config:
        return {"data_format": self.data_format} if self.axes is None else {"axes": [*self.axes]}

    def __repr__(self) -> str:
        default = f"data_format={keras.config.image_data_format()!r}"
        return super().__repr__().replace(f", {default}", "").replace(default, "")

    @property
    def image_axes(self) -> Axes:
        """The height and the width, unless `axes` are given."""
        return () if self.axes else (2, 3) if self.data_format == "channels_first" else (1, 2)

    @property
    def stated_axes(self) -> Axes:
        """Those that it acts along, as far as they are known without an input."""
        return self.axes or self.image_axes

    def axes_in(self, example_shape: Shape) -> Axes:
        """The axes of a batch that it acts along, from 1 up. Raises unless it suits the shape."""
        name, shape = f"`{type(self).__name__}`", tuple(example_shape)
        if self.axes is None:
            if len(shape) != 3:
                raise ValueError(
                    f"{name} takes an input for images with channels, but an example has shape "
                    f"{shape}. {self._remedy}"
                )
            self._format.height_axis(shape, name)
            return self.stated_axes
        axes = tuple(axis + (len(shape) + 1) * (axis < 0) for axis in self.axes)
        if len(set(axes) & set(range(1, len(shape) + 1))) != len(axes):
            raise ValueError(
                f"{self!r} does not fit examples of shape {shape}: their axes are 1 to "
                f"{len(shape)}, since the batch is axis 0, and each can be named once."
            )
        return axes

    _remedy = (
        "Name its `axes`, with the batch as 0: `axes=1` is the time of a series, and for a "
        "grayscale image 1 is the height and 2 the width."
    )

    def check_shape(self, example_shape: Shape) -> None:
        self.axes_in(example_shape)

    def _sample(self, shape: list[Any], seed: tf.Tensor, dtype: str) -> tf.Tensor:
        size = [shape[0], self.uniform_size(())]
        return self.from_uniform(tf.random.stateless_uniform(size, seed, dtype=dtype), ())

    @property
    @abc.abstractmethod
    def still(self) -> list[float]:
        """The draw that changes nothing."""

    def draw_shape(self, example_shape: Sequence[Size]) -> list[Size]:
        return [len(self.still)]

    def uniform_size(self, example_shape: Sequence[int]) -> int:
        return len(self.still)


class Transformation(View):
    """Picks, for each place of the result, one of the input's."""

    def apply(self, x: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        x = tf.convert_to_tensor(x)
        return self.move(x, draws, self.axes_in(x.shape[1:]))

    def move(self, x: tf.Tensor, draws: tf.Tensor, axes: Axes) -> tf.Tensor:
        shape, last = keras.ops.shape(x), max(axes)
        # Beside a GPU, TensorFlow does int32 arithmetic on the host, and would copy every index.
        sizes = [tf.cast(size, tf.int64) for size in shape[: last + 1]]
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(last + 1)]
        terms = self._terms(tf.cast(draws, tf.int64), axes, sizes, strides)
        sources, places = tf.range(sizes[0])[:, None] * strides[0], 1
        for axis in range(1, last + 1):
            term = terms[axis] if axis in terms else tf.range(sizes[axis])[None] * strides[axis]
            places *= shape[axis]
            sources = tf.reshape(
                tf.expand_dims(sources, 2) + tf.expand_dims(term, 1), [shape[0], places]
            )
        # One flat gather runs in every export format. Along axis 0 its gradient would be sparse.
        entries = tf.reshape(x, [1, -1, math.prod(shape[last + 1 :])])
        return tf.reshape(tf.gather(entries, tf.reshape(sources, [-1]), axis=1), shape)

    @abc.abstractmethod
    def _terms(self, draws: tf.Tensor, axes: Axes, sizes: list[Size], strides: list[Size]) -> Terms:
        """Each is `(n, length)`. `sizes` and `strides` are those of every axis."""

    @abc.abstractmethod
    def undone(self, draws: tf.Tensor, strides: Sequence[int]) -> tf.Tensor:
        """The draws that move a map back, if it has these `strides` along the axes."""


class Flip(Transformation):
    """Mirrors an image left to right, or any input along each of `axes`, with probability 1/2.

    By default, inference averages over every combination: an image and its mirror, or four views
    for two axes.

    Args:
        data_format: `"channels_last"` or `"channels_first"`. Default: Keras's.
        axes: One axis or several, with the batch as 0. An input that is not an image with channels
            needs them.
    """

    def __init__(
        self, data_format: str | None = None, *, axes: int | Sequence[int] | None = None
    ) -> None:
        super().__init__(data_format, axes)

    @property
    def stated_axes(self) -> Axes:
        return self.axes or self.image_axes[1:]

    @property
    def still(self) -> list[float]:
        return [1] * len(self.stated_axes)  # -1 mirrors.

    def from_uniform(self, points: tf.Tensor, example_shape: Sequence[int]) -> tf.Tensor:
        return 2 * tf.cast(points < 0.5, points.dtype) - 1

    def _terms(self, draws: tf.Tensor, axes: Axes, sizes: list[Size], strides: list[Size]) -> Terms:
        return {a: _walk(draws[:, i : i + 1], sizes[a]) * strides[a] for i, a in enumerate(axes)}

    def undone(self, draws: tf.Tensor, strides: Sequence[int]) -> tf.Tensor:
        return draws


class Rotate90(Transformation):
    """Turns a square image by 0, 1, 2 or 3 quarter turns, as NumPy's `rot90` does.

    By default, inference averages over all four, and with `Flip()` over the eight symmetries.

    Args:
        data_format: `"channels_last"` or `"channels_first"`. Default: Keras's.
        axes: The two axes of the square, with the batch as 0. An input that is not an image with
            channels needs them.
    """

    def __init__(
        self, data_format: str | None = None, *, axes: Sequence[int] | None = None
    ) -> None:
        super().__init__(data_format, axes)
        if len(self.stated_axes) != 2:
            raise ValueError(f"`Rotate90` turns a square, so it needs two `axes`, got {axes!r}.")

    @property
    def still(self) -> list[float]:
        return [1, 0]  # The cosine and the sine.

    def axes_in(self, example_shape: Shape) -> Axes:
        axes = super().axes_in(example_shape)
        if len({example_shape[axis - 1] for axis in axes} - {None}) > 1:
            raise ValueError(
                f"`Rotate90` needs a square, but an example has shape {tuple(example_shape)}. Crop "
                f"or pad it, or use `Flip(axes={axes})`, which includes the half turn."
            )
        return axes

    def uniform_size(self, example_shape: Sequence[int]) -> int:
        return 1

    def from_uniform(self, points: tf.Tensor, example_shape: Sequence[int]) -> tf.Tensor:
        angles = math.pi / 2 * tf.floor(4 * points)
        return tf.round(tf.concat([tf.cos(angles), tf.sin(angles)], 1))

    def _terms(self, draws: tf.Tensor, axes: Axes, sizes: list[Size], strides: list[Size]) -> Terms:
        (first, second), cos, sin = axes, draws[:, :1], draws[:, 1:]
        # Where the sizes are known only at run time, this fails for unequal ones, in exports too.
        # A graph's optimiser would drop a reshape to the other size, for being of one axis.
        grid = tf.range(sizes[first] * sizes[second])
        down = tf.reshape(grid, [sizes[first]] * 2, "Rotate90_needs_a_square")[0]
        along, across = strides[first], strides[second]
        return {
            first: _walk(cos, sizes[first], down) * along
            + _walk(-sin, sizes[first], down) * across,
            second: _walk(cos, sizes[first], down) * across
            + _walk(sin, sizes[first], down) * along,
        }

    def undone(self, draws: tf.Tensor, strides: Sequence[int]) -> tf.Tensor:
        return draws * [1, -1]


class Shift(Transformation):
    """Moves an input by whole pixels or steps, uniformly from `-pixels` to `pixels` on each axis.

    The input is reflected at its edge, as by NumPy's `pad(mode="reflect")`. Stored draws sum to
    zero, and none repeats until all have been used. Those nearest the standard deviation on every
    axis come first: for one pixel of an image, the four diagonals.

    Args:
        pixels: The largest move. For an aligned output at a stride, it and every move are
            multiples of that stride.
        data_format: `"channels_last"` or `"channels_first"`. Default: Keras's.
        axes: One axis or several, with the batch as 0. An input that is not an image with channels
            needs them.
    """

    _step = 1

    def __init__(
        self,
        pixels: int,
        data_format: str | None = None,
        *,
        axes: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(data_format, axes)
        most = round(_MAX_MOVES ** (1 / len(self.stated_axes)) - 1) // 2
        self.pixels = arguments.count(
            "pixels", pixels, "It counts pixels, not a share.", minimum=0, maximum=most
        )

    def get_config(self) -> Config:
        return {"pixels": self.pixels, **super().get_config()}

    @property
    def still(self) -> list[float]:
        return [0] * len(self.stated_axes)  # For an image: down, and to the right.

    def in_steps(self, step: int) -> "Shift":
        """A twin that moves by multiples of `step` alone."""
        twin = Shift.from_config(self.get_config())
        twin._step = step
        return twin

    def from_uniform(self, points: tf.Tensor, example_shape: Sequence[int]) -> tf.Tensor:
        most = self.pixels // self._step
        return (tf.minimum(tf.floor(points * (2 * most + 1)), 2 * most) - most) * self._step

    def ranked(self) -> list[tuple[int, ...]]:
        """One of each move and its opposite, in the order in which they are stored."""
        most, rank = self.pixels // self._step, len(self.still)
        spread = [math.sqrt(most * (most + 1) / 3)] * rank
        moves: list[tuple[int, ...]]
        if rank == 2:  # With their mirrors, a move and its quarter turn spread equally all round.
            quadrant = [(a, b) for a in range(1, most + 1) for b in range(most + 1)]
            quadrant.sort(key=lambda move: math.dist(move, spread))
            moves = [turned for a, b in quadrant for turned in ((a, b), (b, -a))]
        else:
            moves = list(itertools.product(range(most, -most - 1, -1), repeat=rank))
            moves = sorted(moves[: len(moves) // 2], key=lambda m: math.dist(map(abs, m), spread))
        return [tuple(self._step * size for size in move) for move in moves]

    def _terms(self, draws: tf.Tensor, axes: Axes, sizes: list[Size], strides: list[Size]) -> Terms:
        def reflected(length: Size, move: tf.Tensor) -> tf.Tensor:
            period = tf.maximum(2 * (length - 1), 1)
            source = tf.range(length) - move
            folded = tf.maximum(source, -source) % period  # LiteRT has no `abs` for int64.
            return tf.minimum(folded, period - folded)

        return {
            a: reflected(sizes[a], draws[:, i : i + 1]) * strides[a] for i, a in enumerate(axes)
        }

    def undone(self, draws: tf.Tensor, strides: Sequence[int]) -> tf.Tensor:
        return tf.round(-draws / strides)


def _walk(sign: tf.Tensor, length: Size, steps: tf.Tensor | None = None) -> tf.Tensor:
    """Up an axis for a sign of 1, and down it for -1. Zeros for 0."""
    steps = tf.range(length) if steps is None else steps
    return sign * steps + tf.maximum(-sign, 0) * (length - 1)


def _checked_axes(axes: Any) -> Axes:
    listed = list(axes) if np.ndim(axes) else [axes]
    are_whole = all(isinstance(a, int | np.integer) and not isinstance(a, bool) for a in listed)
    if not (are_whole and listed and 0 not in listed and len(set(listed)) == len(listed)):
        raise ValueError(
            f"`axes` must be one whole number or several different ones, got {axes!r}. They count "
            "as in Keras: 0 is the batch, which cannot move, and -1 is the last."
        )
    return tuple(map(int, listed))
