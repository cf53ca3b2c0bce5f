"""What a model's inputs are like in the training examples: their kinds, spreads and ranges."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable

import keras
import numpy as np

from keras_kcm._core.images import ImageFormat
from keras_kcm._core.moments import Moments
from keras_kcm._core.types import Tensors
from keras_kcm.layers._network.inputs import conform
from keras_kcm.layers._network.network import Network
from keras_kcm.robustness import corruptions

_ATTACK_ON_IMAGES, _ATTACK_ON_FEATURES = 2 / 255, 0.1  # Of the range; of a standard deviation.


@dataclasses.dataclass(frozen=True)
class Input:
    """One input that holds quantities. Its arrays have a value for each feature or channel.

    Attributes:
        channel_axis: In a batch of images; None for other inputs.
        moves: False for the columns that are read as indices.
        std: 0 for those, and for constants.
    """

    channel_axis: int | None
    moves: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def is_image(self) -> bool:
        return self.channel_axis is not None

    @property
    def kinds(self) -> dict[str, corruptions.Corruption]:
        return corruptions.IMAGES if self.is_image else corruptions.FEATURES

    @property
    def attack_budget(self) -> np.ndarray:
        if self.is_image:
            return _ATTACK_ON_IMAGES * (self.high - self.low)
        return _ATTACK_ON_FEATURES * self.std

    def corrupted(self, x: np.ndarray, kind: str, rng: np.random.Generator) -> np.ndarray:
        if kind not in self.kinds:
            return x
        origin, unit = (self.low, self.high - self.low) if self.is_image else (self.mean, self.std)
        standard = (x - origin) / np.where(unit > 0, unit, 1)
        if self.channel_axis is None:
            damaged = self.kinds[kind](standard, rng)
        else:
            images = np.moveaxis(standard, self.channel_axis, -1).clip(0, 1)
            damaged = np.moveaxis(self.kinds[kind](images, rng).clip(0, 1), -1, self.channel_axis)
        dtype = x.dtype if x.dtype.kind == "f" else np.float32
        return np.where(unit > 0, origin + unit * damaged, x).astype(dtype)


class Inputs:
    """Reads `batches` of inputs once. Padding counts in no statistic, and is never corrupted.

    Attributes:
        each: For each input in the model's order; None where it holds indices, flags or text.
        facts: What is known of the model on such inputs.
        has_one_shape: False if batches are padded to lengths of their own.
    """

    def __init__(
        self, model: keras.Model, batches: Iterable[Tensors], has_one_shape: bool = True
    ) -> None:
        self.has_one_shape = has_one_shape
        network = Network(model)
        self._declared = network.declared
        tallies: list[_Tally | None] = []
        for x in map(self.arranged, batches):
            if not tallies:
                self._layout = keras.tree.map_structure(lambda part: part[:0], x)
                self.facts = network.facts(keras.tree.map_structure(_spec, x))
                pairs = zip(keras.tree.flatten(x), self.facts.discrete, strict=True)
                tallies = [None if np.all(d) else _Tally(part, ~d) for part, d in pairs]
            flat = keras.tree.flatten(x)
            for index, tally in enumerate(tallies):
                if tally:
                    padded = self.facts.padded(index, flat)
                    tally.add(
                        flat[index] if padded is None else np.where(padded, np.nan, flat[index])
                    )
        self.each = [tally.result() if tally else None for tally in tallies]

    @property
    def quantities(self) -> list[Input]:
        return [entry for entry in self.each if entry]

    @property
    def has_images(self) -> bool:
        return any(entry.is_image for entry in self.quantities)

    @property
    def kinds(self) -> list[str]:
        """The names of the corruptions that suit them. Where there are images, those of images."""
        if not self.quantities:
            return []
        return list(corruptions.IMAGES if self.has_images else corruptions.FEATURES)

    def arranged(self, x: Tensors) -> Tensors:
        """As arrays, nested as the model declares them."""
        return keras.tree.map_structure(np.asarray, conform(x, self._declared))

    def nested(self, value_of: Callable[[Input], object]) -> Tensors:
        """A value for each input, nested like them."""
        values = [value_of(entry) if entry else None for entry in self.each]
        if isinstance(self._layout, dict):
            return dict(zip(sorted(self._layout), values, strict=True))
        return values if keras.tree.is_nested(self._layout) else values[0]

    def corrupted(self, x: Tensors, kind: str, rng: np.random.Generator) -> Tensors:
        x = self.arranged(x)
        flat = keras.tree.flatten(x)

        def damaged(index: int, entry: Input | None) -> np.ndarray:
            if entry is None:
                return flat[index]
            result, padded = (
                entry.corrupted(flat[index], kind, rng),
                self.facts.padded(index, flat),
            )
            return result if padded is None else np.where(padded, flat[index], result)

        return keras.tree.pack_sequence_as(
            x, list(itertools.starmap(damaged, enumerate(self.each)))
        )


def _spec(part: np.ndarray) -> keras.KerasTensor:
    dtype = "string" if part.dtype.kind in "OSU" else part.dtype.name
    return keras.KerasTensor((None, *part.shape[1:]), dtype)


class _Tally:
    def __init__(self, first: np.ndarray, moves: np.ndarray) -> None:
        self._channel_axis = None
        if first.ndim == 4:
            try:
                self._channel_axis = 1 if ImageFormat(None).height_axis(first.shape[1:], "") else 3
            except ValueError:  # Its shape belies Keras's data format.
                self._channel_axis = 1 if keras.config.image_data_format() == "channels_last" else 3
        self._moves, self._is_one_column = moves, first.ndim == 1
        self._moments = Moments(1 if first.ndim == 1 else first.shape[self._channel_axis or -1])

    def add(self, part: np.ndarray) -> None:
        part = np.moveaxis(part, self._channel_axis or -1, -1)
        self._moments.add(part.reshape(-1, len(self._moments.count)))

    def result(self) -> Input:
        found = self._moments
        values = found.mean, found.std * self._moves, found.low, found.high
        shape = (-1, 1, 1) if self._channel_axis == 1 else (-1,) * (not self._is_one_column)
        arrays = (np.nan_to_num(value).reshape(shape) for value in values)
        return Input(self._channel_axis, self._moves, *arrays)
