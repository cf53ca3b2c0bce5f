"""Several noises, one after the other."""

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import tensorflow as tf

from keras_kcm._core.types import Config
from keras_kcm.noise import config
from keras_kcm.noise.base import Noise, Shape
from keras_kcm.noise.resize import Resize
from keras_kcm.noise.sampling import fold_in
from keras_kcm.noise.spread import Column
from keras_kcm.noise.transformations import Shift


class Compose(Noise):
    """Applies its parts in order, each with draws of its own.

    The six stored draws of `Compose(Flip(), Shift(1))` are the image, its mirror and the four
    diagonal shifts, two of them mirrored.

    >>> from keras_kcm.noise import Flip, Shift
    >>> Compose(Flip(), Shift(1), 0.04)
    Compose(Flip(), Shift(pixels=1), Gaussian(scale=0.04))

    Args:
        *parts: Whatever `noise=` takes for one input. A number means `Gaussian`.
    """

    def __init__(self, *parts: Any) -> None:
        noises = [noise for noise in map(config.as_noise, parts) if noise is not None]
        self._parts = tuple(part for noise in noises for part in noise.parts)
        kinds = [type(part).__name__ for part in self._parts if not part.additive]
        for kind in (kind for kind in kinds if kinds.count(kind) > 1):
            raise ValueError(f"`Compose` has two of `{kind}`, which would share draws. Keep one.")
        after = itertools.dropwhile(lambda part: not isinstance(part, Resize), self._parts)
        if any(part.additive or isinstance(part, Shift) for part in after):
            raise ValueError(
                "Shifts and additive noise are in pixels of the input as it is given. Put "
                "`Resize` after them."
            )

    @property
    def parts(self) -> tuple[Noise, ...]:
        return self._parts

    @property
    def additive(self) -> bool:  # type: ignore[override]
        return all(part.additive for part in self.parts)

    @property
    def symmetric(self) -> bool:
        return all(part.symmetric for part in self.parts)

    def scaled_to(
        self,
        data: Any,
        *,
        exclude: Sequence[Column] | Column = (),
        axis: int | None = None,
        padding: float | None = None,
    ) -> Noise:
        if not any(part.additive for part in self.parts):
            return super().scaled_to(data)
        options: Config = {"exclude": exclude, "axis": axis, "padding": padding}
        return Compose(*(p.scaled_to(data, **options) if p.additive else p for p in self.parts))

    def get_config(self) -> Config:
        return {"parts": list(map(config.serialize, self.parts))}

    @classmethod
    def from_config(cls, stored: Config) -> Self:
        return cls(*config.deserialize(stored["parts"]))

    def __repr__(self) -> str:
        return f"Compose({', '.join(map(repr, self.parts))})"

    def check_shape(self, example_shape: Shape) -> None:
        for part in self.parts:
            part.check_shape(example_shape)

    def _sample(self, shape: list[Any], seed: tf.Tensor, dtype: str) -> list[tf.Tensor]:
        return [part.sample(shape, fold_in(seed, i), dtype) for i, part in enumerate(self.parts)]

    def apply(self, x: tf.Tensor, draws: Sequence[tf.Tensor]) -> tf.Tensor:
        for part, own in zip(self.parts, draws, strict=True):
            x = part.apply(x, own)
        return x

    def from_uniform(self, points: tf.Tensor, example_shape: Sequence[int]) -> NoReturn:
        raise TypeError("Each of the `parts` has its own points.")


config.CLASSES["Compose"] = Compose
