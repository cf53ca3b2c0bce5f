"""Where a layer's noise goes: on the inputs of what it wraps, or on the output of one layer."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.images import has_spatial_axes
from keras_kcm._core.keras_internals import get_mask, with_mask
from keras_kcm._core.types import Specs, Tensors
from keras_kcm.layers import cutting, inspection, stacking
from keras_kcm.layers.discrete import discrete_inputs
from keras_kcm.layers.network import as_network
from keras_kcm.layers.padding import Padding, masking_layers
from keras_kcm.layers.survey import Surveyor
from keras_kcm.noise.base import Noise


class Placement:
    """Checks that `noise` suits `layer`, on inputs like `specs`.

    Attributes:
        cut: The two halves of `layer`, if the noise goes between them.
        network: What runs once for each draw: all of `layer`, or its second half.
        specs: The inputs of `network`.
        noises: The noise of each of those, or None.
        dtype: That of the noise.
    """

    def __init__(
        self, layer: keras.Layer, noise: Any, at: str | None, specs: Specs, dtype: str
    ) -> None:
        self._layer, self.dtype = layer, dtype
        self.noises = inspection.noise_per_input(layer, None if at else noise, specs)
        self._is_noisy = [noise is not None for noise in self.noises]
        if inspection.declared_inputs(layer) is None:
            # Its weights must exist before a loop or a throwaway scope first calls it.
            network = as_network(layer)
            trace = network.compute_output_spec if network.built else network
            try:
                trace(self._as_perturbed(specs))
            except (TypeError, ValueError):  # It needs integers, which is reported below.
                trace(specs)
        self.cut = cutting.cut(layer, at) if at else None
        self.network = as_network(self.cut.back if self.cut else layer)
        self.specs = inspection.declared_inputs(self.network) if self.cut else specs
        flat = keras.tree.flatten(self.specs)
        if self.cut:
            # Its layers hand masks on as they did, so Keras need not warn that it drops them.
            self.network.supports_masking, self.network.compute_mask = True, lambda *_: None
            self.noises = [noise, *[None] * (len(flat) - 1)]
            self.dtype = "float64" if flat[0].dtype == "float64" else dtype
        parts = [noise.parts if noise else () for noise in self.noises]
        self.survey = Surveyor(self.network, [any(p.additive for p in own) for own in parts])
        for index, spec in enumerate(flat):
            for part in parts[index]:
                self._check(part, index, spec)
        if inspection.declared_inputs(self.network) is not None:
            check_outputs([part for own in parts for part in own], self.network.outputs)

    def _check(self, noise: Noise, index: int, spec: keras.KerasTensor) -> None:
        if not np.all(self.discrete[index]):
            noise.check_shape(spec.shape[1:])
        if np.any(noise.moves() & self.discrete[index]):
            what = f"input {index} (shape {spec.shape})"
            if np.ndim(self.discrete[index]):
                columns = np.flatnonzero(self.discrete[index]).tolist()
                what, remedy = f"columns {columns} of {what}", f"`scaled_to(x, exclude={columns})`"
            else:
                remedy = "None in a dict or list of noises"
            raise ValueError(
                f"`noise` would perturb {what}, which '{self._layer.name}' reads as integers, "
                f"flags or text, as an Embedding does. Leave that out with {remedy}, pass the "
                "embedding's name as `at`, or declare an image input as float32."
            )
        bypassing = keras.tree.flatten(self.specs)[1:] if self.cut else []
        if not noise.additive and any(has_spatial_axes(x.shape) for x in bypassing):
            raise ValueError(
                f"{noise!r} would move the output of the layer named in `at` against a feature map "
                "that passes it by. Cut where the two have been joined."
            )

    @functools.cached_property
    def discrete(self) -> list[np.ndarray]:
        """For each input of `network`, what `discrete_inputs` says."""
        return discrete_inputs(self.network, self.specs)

    def continuous(self, inputs: Tensors) -> list[Tensors]:
        """Those inputs of `network` that hold quantities."""
        pairs = zip(keras.tree.flatten(inputs), self.discrete, strict=True)
        return [x for x, discrete in pairs if x is not None and not np.all(discrete)]

    def padding(self, inputs: Tensors) -> list[Padding | None]:
        if not masking_layers(self.network):
            return [None] * len(self.noises)
        return self.survey(inputs, training=True).padding

    def masks(self, inputs: Tensors) -> list[list[int]]:
        """For each input of `network` that holds quantities, the inputs that mask it."""
        whole = [np.all(discrete) for discrete in self.discrete]
        found = self.survey(inputs, training=True).masks if any(whole) else [[] for _ in whole]
        return [[] if is_discrete else own for is_discrete, own in zip(whole, found, strict=True)]

    def as_quantities(self, flat: Sequence[tf.Tensor | None]) -> list[tf.Tensor | None]:
        """The inputs of `network`, with those that get noise in its dtype."""

        def cast(x: tf.Tensor | None, noise: Noise | None) -> tf.Tensor | None:
            if x is None or noise is None:
                return x
            if not stacking.can_stack([x]):
                raise TypeError(
                    f"`noise` needs a dense input, got a {type(x).__name__}. Pad it, or give that "
                    "input None in a dict or list of noises."
                )
            return with_mask(tf.cast(x, self.dtype), get_mask(x))

        return [cast(x, noise) for x, noise in zip(flat, self.noises, strict=True)]

    def output_spec(self, inputs: Specs) -> Specs:
        if self.cut:
            return self.network.compute_output_spec(self.cut.front.compute_output_spec(inputs))
        return self.network.compute_output_spec(self._as_perturbed(inputs))

    def _as_perturbed(self, specs: Specs) -> Specs:
        """The wrapped layer's inputs as they reach it: integer images have become floats."""
        flat = [
            keras.KerasTensor(spec.shape, self.dtype) if is_noisy or spec.dtype == "uint8" else spec
            for spec, is_noisy in zip(keras.tree.flatten(specs), self._is_noisy, strict=True)
        ]
        return keras.tree.pack_sequence_as(specs, flat)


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
