"""Noise on the inputs of one network: a wrapped layer, or the half of it after a cut."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.export_mode import is_exporting
from keras_kcm._core.images import has_spatial_axes
from keras_kcm._core.keras_internals import get_mask, with_mask
from keras_kcm._core.types import Config, Specs, Tensors
from keras_kcm.layers._draws import offsets, stacking
from keras_kcm.layers._network import tf32
from keras_kcm.layers._network.facts import Facts
from keras_kcm.layers._network.network import Network
from keras_kcm.noise import sampling
from keras_kcm.noise.base import Noise

# For each input, the parts of its noise with their draws.
Sources = list[list[tuple[Noise, sampling.Draws]]]
_RESTORING = contextvars.ContextVar("restoring", default=False)


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    """Meanwhile no input is refused as indices: a stored model opens whatever is learned later."""
    token = _RESTORING.set(True)
    try:
        yield
    finally:
        _RESTORING.reset(token)


class Placement:
    """Checks that `noises` suit `network`, on inputs like `specs`, and puts them on its inputs.

    Attributes:
        noises: That of each input, or None.
        dtype: That of the noise.
        is_stored: Whether it is of a model that is being loaded, which no new refusal applies to.
        is_cut: Whether `network` is the half after a cut.
        prefix: Tells its stored offsets from those of another placement in the same layer.
    """

    def __init__(
        self,
        network: Network,
        noises: list[Noise | None],
        specs: Specs,
        dtype: str,
        *,
        is_cut: bool = False,
        prefix: str = "",
    ) -> None:
        self.network, self.noises, self.specs, self.dtype = network, noises, specs, dtype
        self.is_cut, self.prefix = is_cut, prefix
        each = [noise.parts if noise else () for noise in noises]
        self.parts = [part for own in each for part in own]
        self._is_noisy = [any(part.additive for part in own) for own in each]
        self.is_stored = _RESTORING.get()
        if self.parts:
            self.check(self.facts(specs))
        if network.declared is not None:
            check_outputs(self.parts, network.function.outputs)
        self._spreads = list(map(self._spread, noises, keras.tree.flatten(specs)))

    def check(self, facts: Facts) -> None:
        """Raises if a noise does not suit its input."""
        for index, (noise, spec) in enumerate(
            zip(self.noises, keras.tree.flatten(self.specs), strict=True)
        ):
            for part in noise.parts if noise else ():
                self._check(part, index, spec, facts.discrete[index])

    def _check(self, noise: Noise, index: int, spec: Specs, discrete: np.ndarray) -> None:
        if not np.all(discrete):
            noise.check_shape(spec.shape[1:])
        if np.any(noise.moves() & discrete) and not self.is_stored:
            what = f"input {index} (shape {spec.shape})"
            if np.ndim(discrete):
                columns = np.flatnonzero(discrete).tolist()
                what, remedy = f"columns {columns} of {what}", f"`scaled_to(x, exclude={columns})`"
            else:
                remedy = "None in a dict or list of noises"
            raise ValueError(
                f"`noise` would perturb {what}, which '{self.network.name}' reads as integers, "
                f"flags or text, as an Embedding does. Leave that out with {remedy}, "
                f"{self.advice_on_indices}"
            )
        bypassing = keras.tree.flatten(self.specs)[1:] if self.is_cut else []
        if not noise.additive and any(has_spatial_axes(x.shape) for x in bypassing):
            raise ValueError(
                f"{noise!r} would move the output of the layer named in `at` against a feature map "
                "that passes it by. Cut where the two have been joined."
            )

    @property
    def advice_on_indices(self) -> str:
        example = "".join(f" ('{path}')" for path in self.network.embeddings()[:1])
        return f"pass the embedding's name{example} as `at`, or declare an image input as float32."

    def _spread(self, noise: Noise | None, spec: keras.KerasTensor) -> np.ndarray | None:
        """Of each feature's additive noise, where TF32 may round that away."""
        parts = [part for part in noise.parts if part.additive] if noise else []
        if not parts or self.dtype == "float64" or not tf32.is_on():
            return None
        shape = 64, *offsets.tile_shape(spec.shape[1:])
        draws = np.sum([part.sample(shape, seed) for seed, part in enumerate(parts)], 0)
        return draws.std(tuple(range(max(len(shape) - 1, 1))))

    @property
    def needs_checks(self) -> bool:
        """Whether `check_rounding` has something to do, which XLA would leave out."""
        uncentred = self.facts(self.specs).uncentred if tf32.is_on() and self.parts else []
        return any(raw and s is not None for raw, s in zip(uncentred, self._spreads, strict=False))

    def check_rounding(self, inputs: Tensors, facts: Facts) -> None:
        flat = keras.tree.flatten(inputs)
        for index, spread in enumerate(
            self._spreads if tf32.is_on() and not is_exporting() else ()
        ):
            if spread is not None and facts.uncentred[index] and (x := flat[index]) is not None:
                padding = facts.padding[index]
                tf32.check(x if padding is None else tf.where(padding.of(x), 0.0, x), spread)

    def facts(self, inputs: Tensors, training: bool = False) -> Facts:
        return self.network.facts(inputs, training, self._is_noisy)

    @property
    def discrete(self) -> list[np.ndarray]:
        """For each input, whether it is read as indices, flags or text."""
        return self.facts(self.specs).discrete

    def continuous(self, inputs: Tensors) -> list[Tensors]:
        """Those inputs that hold quantities."""
        pairs = zip(keras.tree.flatten(inputs), self.discrete, strict=True)
        return [x for x, discrete in pairs if x is not None and not np.all(discrete)]

    def as_quantities(self, inputs: Tensors) -> Tensors:
        """`inputs`, with those that get noise in its dtype."""

        def cast(x: tf.Tensor | None, noise: Noise | None) -> tf.Tensor | None:
            if x is None or noise is None:
                return x
            if not stacking.can_stack([x]):
                raise TypeError(
                    f"`noise` needs a dense input, got a {type(x).__name__}. Pad it, or give that "
                    "input None in a dict or list of noises."
                )
            return with_mask(tf.cast(x, self.dtype), get_mask(x))

        if not self.parts:
            return inputs
        flat = list(map(cast, keras.tree.flatten(inputs), self.noises))
        return keras.tree.pack_sequence_as(inputs, flat)

    def draw_offsets(self, **options: Any) -> dict[str, offsets.Offsets]:
        """Those of fixed inference."""
        found: dict[str, offsets.Offsets] = {}
        options |= {"dtype": self.dtype, "prefix": self.prefix}
        for index, spec in enumerate(keras.tree.flatten(self.specs)):
            if (noise := self.noises[index]) is not None:
                found |= offsets.draw(noise, index, spec.shape[1:], **options)
        return found

    def sources(
        self,
        inputs: Tensors,
        seed: tf.Tensor | None,
        stored: Mapping[str, offsets.Offsets],
        share_noise: bool,
        options: Config,
    ) -> Sources:
        """Fresh draws from `seed`, made with `options`, or without one the `stored` offsets."""
        fresh = functools.partial(sampling.make_draws, dtype=self.dtype, **options)

        def draws(index: int, noise: Noise | None, x: tf.Tensor | None) -> Iterator[Any]:
            if noise is None or x is None:
                return
            noise.check_shape(x.shape[1:])
            rows, *example_shape = keras.ops.shape(x)
            shape = [1 if share_noise else rows, *example_shape]
            for position, stream in enumerate(sampling.streams(noise, index)):
                part = noise.parts[position]
                if seed is None:
                    kept = stored[offsets.key(self.prefix, index, position)]
                    yield part, kept.draws(part.draw_shape(example_shape))
                else:
                    own = sampling.fold_in(seed, stream + 1)
                    yield part, fresh(noise=part, shape=shape, seed=own)

        flat = keras.tree.flatten(inputs)
        return list(map(list, map(draws, range(len(flat)), self.noises, flat)))


def perturbed(
    inputs: Tensors, sources: Sources, facts: Facts, start: int | tf.Tensor, count: int
) -> Tensors:
    """`inputs` under `count` draws from `start` on, one after the other along the batch axis."""
    perturb = functools.partial(stacking.perturb, start, count)
    flat = list(map(perturb, keras.tree.flatten(inputs), sources, facts.padding))
    return keras.tree.pack_sequence_as(inputs, flat)


def check_outputs(parts: Sequence[Noise], outputs: Tensors) -> None:
    """Raises if a transformation among `parts` would leave the outputs' positions unaligned."""
    moving = [part for part in parts if not part.additive]
    for y in keras.tree.flatten(outputs) if moving else ():
        if y is not None and has_spatial_axes(y.shape):
            raise ValueError(
                f"{moving[0]!r} moves the image, and an output of shape {tuple(y.shape)} has "
                "spatial axes, whose average would be of different places. Use additive noise, or "
                "wrap a model that returns a vector for each image."
            )
