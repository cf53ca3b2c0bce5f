"""Noise on the inputs of one network: a wrapped layer, or the half of it after a cut."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.export_mode import is_exporting
from keras_kcm._core.images import has_spatial_axes
from keras_kcm._core.keras_internals import get_mask, with_mask
from keras_kcm._core.types import Config, Specs, Tensors
from keras_kcm.layers._draws import alignment, offsets, stacking
from keras_kcm.layers._draws.stored import is_restoring, with_stored_axes
from keras_kcm.layers._network import tf32
from keras_kcm.layers._network.facts import Facts
from keras_kcm.layers._network.network import Network
from keras_kcm.noise import Compose, Resize, Shift, sampling, stored_views
from keras_kcm.noise.base import Noise
from keras_kcm.noise.config import as_noise
from keras_kcm.noise.transformations import View

# For each input, the parts of its noise with their draws.
Sources = list[list[tuple[Noise, sampling.Draws]]]


class Placement:
    """Checks that `noises` suit `network`, on inputs like `specs`, and puts them on its inputs.

    Attributes:
        noises: That of each input, or None.
        dtype: That of the noise.
        is_stored: Whether it is of a model that is being loaded, which no new refusal applies to.
        is_cut: Whether `network` is the half after a cut.
        prefix: Tells its stored offsets from those of another placement in the same layer.
        views: The parts that move an input. With `alignment`, all are of the input `moved`.
        alignment: How the outputs are moved back, if `outputs` says that any is to be.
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
        outputs: Any = None,
    ) -> None:
        self.is_stored, self.outputs = is_restoring(), outputs
        if self.is_stored:
            noises = list(map(with_stored_axes, noises, keras.tree.flatten(specs)))
        self.network, self.noises, self.specs, self.dtype = network, noises, specs, dtype
        self.is_cut, self.prefix = is_cut, prefix
        each = [noise.parts if noise else () for noise in noises]
        self.parts = [part for own in each for part in own]
        self._is_noisy = [any(part.additive for part in own) for own in each]
        views = [[part for part in own if isinstance(part, View)] for own in each]
        self.views = [view for own in views for view in own]
        self.moved = next((index for index, own in enumerate(views) if own), 0)
        self.resizes = any(isinstance(view, Resize) for view in self.views)
        if self.parts:
            self.check(self.facts(specs))
        if network.declared is not None:
            self.check_outputs(network.function.outputs, self.facts(specs) if self.views else None)
        self.alignment = self._aligned(views)
        self._spreads = list(map(self._spread, noises, keras.tree.flatten(specs)))

    def _aligned(self, views: list[list[View]]) -> alignment.Alignment | None:
        if not self.views or not (self.outputs or self.resizes):
            return None
        flat, found = keras.tree.flatten(self.specs), None
        shape = flat[self.moved].shape
        axes = {a for view in views[self.moved] for a in view.image_axes or view.axes_in(shape[1:])}
        if self.outputs:
            shifted = [
                [a for view in own if isinstance(view, Shift) for a in view.axes_in(x.shape[1:])]
                for own, x in zip(views, flat, strict=True)
            ]
            shapes, forms = self.network.forms(self.specs, shifted)
            given = shapes[self.moved]
            found = alignment.Alignment(self.outputs, forms, views[self.moved], given, shape)
            found = found if found.maps else None
        sizes = {
            (*own, *(x.shape[a] for view in own for a in view.axes_in(x.shape[1:]) if found))
            for own, x in zip(views, flat, strict=True)
            if own
        }
        still = [x.shape[1:] for own, x in zip(views, flat, strict=True) if found and not own]
        is_left = any(alignment.may_follow([shape[a] for a in sorted(axes)], own) for own in still)
        if is_left or (len(sizes) > 1 and (found or self.resizes)):
            raise ValueError(
                "For aligned outputs or `Resize`, all inputs that may be maps of each other must "
                "have the same views, with the same `axes`, and the same size along those. Declare "
                "them as floats of one size and layout, and resize or convert them in the model."
            )
        if found and found.step > 1:
            self.noises = [_in_steps(noise, found.step) for noise in self.noises]
        return found

    def check_outputs(self, outputs: Tensors, facts: Facts | None) -> None:
        """Raises if views would average different places of an output that nothing is stated of."""
        if not (self.views and facts) or self.outputs:
            return
        # A dense decoder shows its map by nothing but its number of units.
        view, shape = self.views[0], keras.tree.flatten(self.specs)[self.moved].shape
        places = [shape[axis] for axis in view.image_axes] or shape[1:-1]
        sizes = {math.prod(own) for own in (places, shape[1:]) if all(own)} - {1}
        for index, y in enumerate(keras.tree.flatten(outputs)):
            if y is not None:
                is_decoded = sizes & set(y.shape[1:]) and facts.activations.get(index) != "softmax"
                is_flattened = index in facts.flattened or bool(is_decoded)
                alignment.require_stated(view, y.shape, is_flattened and not self.is_stored)

    def check(self, facts: Facts) -> None:
        """Raises if a noise does not suit its input."""
        for index, (noise, spec) in enumerate(
            zip(self.noises, keras.tree.flatten(self.specs), strict=True)
        ):
            for part in noise.parts if noise else ():
                self._check(part, index, spec, facts.discrete[index])
                is_masked = facts.padding[index] or facts.masks[index]
                if is_masked and not (part.additive or self.is_stored):
                    raise ValueError(stacking.moves_padding(part))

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
        declared = keras.tree.flatten(self.network.declared)
        if isinstance(noise, Resize) and self.network.declared is not None:
            shape = declared[index].shape
            if any(shape[axis] for axis in noise.image_axes):
                raise ValueError(
                    f"`Resize` needs a base for images of any size, but '{self.network.name}' "
                    f"takes {shape[1:]}. Build it on a `keras.Input` with None for the height and "
                    "the width, and copy its weights with `set_weights`."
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
        # Under `Resize`, the network need not take the inputs at their own size.
        return self.network.facts(self.specs if self.resizes else inputs, training, self._is_noisy)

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

    def stored_views(self, count: int) -> dict[View, np.ndarray]:
        """The draws of each view of the input `moved`, at fixed inference."""
        noise, spec = self.noises[self.moved], keras.tree.flatten(self.specs)[self.moved]
        return stored_views.draws(noise, spec.shape[1:], count) if noise and self.views else {}

    def resized(self, inputs: Tensors, factor: float) -> Tensors:
        def resize(x: tf.Tensor, noise: Noise | None) -> tf.Tensor:
            views = [part for part in noise.parts if isinstance(part, Resize)] if noise else []
            return views[0].apply(x, [[factor]]) if views and x is not None else x

        flat = list(map(resize, keras.tree.flatten(inputs), self.noises))
        return keras.tree.pack_sequence_as(inputs, flat)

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
                if isinstance(part := noise.parts[position], Resize):
                    continue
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


def _in_steps(noise: Noise | None, step: int) -> Noise | None:
    parts = noise.parts if noise else ()
    return as_noise(Compose(*(p.in_steps(step) if isinstance(p, Shift) else p for p in parts)))
