"""Noise that moves an image's pixels. A draw is a few signed numbers, which its mirror negates."""

import abc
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

_MAX_PIXELS = 256


class Transformation(Noise):
    """Picks, for each row and each column of the result, one of the image's."""

    additive = False

    def __init__(self, data_format: str | None) -> None:
        self._format = ImageFormat(data_format)
        self.data_format = self._format.name

    def get_config(self) -> Config:
        return {"data_format": self.data_format}

    def __repr__(self) -> str:
        default = f"data_format={keras.config.image_data_format()!r}"
        return super().__repr__().replace(f", {default}", "").replace(default, "")

    def check_shape(self, example_shape: Shape) -> None:
        self._height_axis(example_shape)

    def _height_axis(self, example_shape: Shape) -> int:
        return self._format.height_axis(example_shape, f"`{type(self).__name__}`")

    def _sample(self, shape: list[Any], seed: tf.Tensor, dtype: str) -> tf.Tensor:
        size = [shape[0], self.uniform_size(())]
        return self.from_uniform(tf.random.stateless_uniform(size, seed, dtype=dtype), ())

    def uniform_size(self, example_shape: Sequence[int]) -> int:
        return self.draw_shape(example_shape)[0]

    @abc.abstractmethod
    def stored(self, count: int, with_flip: bool) -> np.ndarray:
        """The `count` draws of fixed inference. `with_flip` says that a `Flip` shares them."""

    @abc.abstractmethod
    def _sources(self, draws: tf.Tensor, height: Size, width: Size) -> tuple[tf.Tensor, tf.Tensor]:
        """For `(n, k)` int64 draws, the rows and the columns to read: `(n or 1, length)` each."""

    def apply(self, x: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        x = tf.convert_to_tensor(x)
        is_first = self._height_axis(x.shape[1:]) == 1
        if is_first:
            x = tf.transpose(x, [0, 2, 3, 1])
        shape = count, height, width, *channels = keras.ops.shape(x)
        # Beside a GPU, TensorFlow does int32 arithmetic on the host, and would copy every index.
        draws, count, height, width = (tf.cast(v, tf.int64) for v in (draws, count, height, width))
        rows, columns = self._sources(draws, height, width)
        rows = (tf.range(count)[:, None] * height + rows) * width
        # One flat gather runs in every export format. Along axis 0 its gradient would be sparse.
        pixels = tf.reshape(x, [1, -1, *(channels or [1])])
        sources = tf.reshape(tf.expand_dims(rows, 2) + tf.expand_dims(columns, 1), [-1])
        moved = tf.reshape(tf.gather(pixels, sources, axis=1), shape)
        return tf.transpose(moved, [0, 3, 1, 2]) if is_first else moved


class Flip(Transformation):
    """Mirrors an image left to right with probability 1/2.

    Stored draws come in pairs, so the default two give the mean of an image and its mirror.

    Args:
        data_format: `"channels_last"` or `"channels_first"`. Default: Keras's.
    """

    def __init__(self, data_format: str | None = None) -> None:
        super().__init__(data_format)

    def draw_shape(self, example_shape: Sequence[Size]) -> list[Size]:
        return [1]  # -1 mirrors, and 1 does not.

    def from_uniform(self, points: tf.Tensor, example_shape: Sequence[int]) -> tf.Tensor:
        return 2 * tf.cast(points < 0.5, points.dtype) - 1

    def stored(self, count: int, with_flip: bool) -> np.ndarray:
        return np.array([1] * (count % 2) + [1, -1] * (count // 2))[:, None]

    def _sources(self, draws: tf.Tensor, height: Size, width: Size) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.range(height)[None], draws * tf.range(width) + tf.maximum(-draws, 0) * (width - 1)


class Shift(Transformation):
    """Moves an image by whole pixels, uniformly from `-pixels` to `pixels` on each axis.

    The image is reflected at its edge, as by NumPy's `pad(mode="reflect")`. Stored draws sum to
    zero, and none repeats until all have been used. Those nearest the standard deviation on both
    axes come first: for one pixel, the four diagonals.

    Args:
        pixels: The largest move.
        data_format: `"channels_last"` or `"channels_first"`. Default: Keras's.
    """

    def __init__(self, pixels: int, data_format: str | None = None) -> None:
        super().__init__(data_format)
        self.pixels = arguments.count(
            "pixels", pixels, "It counts pixels, not a share.", minimum=0, maximum=_MAX_PIXELS
        )

    def get_config(self) -> Config:
        return {"pixels": self.pixels, **super().get_config()}

    def draw_shape(self, example_shape: Sequence[Size]) -> list[Size]:
        return [2]  # Down, and to the right.

    def from_uniform(self, points: tf.Tensor, example_shape: Sequence[int]) -> tf.Tensor:
        return tf.minimum(tf.floor(points * (2 * self.pixels + 1)), 2 * self.pixels) - self.pixels

    def stored(self, count: int, with_flip: bool) -> np.ndarray:
        spread = math.sqrt(self.pixels * (self.pixels + 1) / 3)
        quadrant = [(a, b) for a in range(1, self.pixels + 1) for b in range(self.pixels + 1)]
        quadrant.sort(key=lambda move: math.dist(move, (spread, spread)))
        # With their mirrors, a move and its quarter turn spread equally in all directions.
        moves = [turned for a, b in quadrant for turned in ((a, b), (b, -a))]
        still = [(0, 0)]
        if with_flip:  # A pair's second is flipped, so it differs even where nothing moves.
            moves += [(-a, -b) for a, b in moves]
            firsts = moves + still if count % 2 else still + moves
        else:  # A pair that stays still counts twice, so it comes once in two rounds.
            firsts = moves + still + moves
        pairs = np.array([firsts[i % len(firsts)] for i in range(count // 2)]).reshape(-1, 2)
        return np.vstack([np.zeros((count % 2, 2)), np.hstack([pairs, -pairs]).reshape(-1, 2)])

    def _sources(self, draws: tf.Tensor, height: Size, width: Size) -> tuple[tf.Tensor, tf.Tensor]:
        def reflected(length: Size, move: tf.Tensor) -> tf.Tensor:
            period = tf.maximum(2 * (length - 1), 1)
            source = tf.range(length) - move
            folded = tf.maximum(source, -source) % period  # LiteRT has no `abs` for int64.
            return tf.minimum(folded, period - folded)

        return reflected(height, draws[:, :1]), reflected(width, draws[:, 1:])
