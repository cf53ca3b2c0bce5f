"""Where a layer's noise goes in training, and where at inference."""

import contextlib
from dataclasses import dataclass
from typing import Any

import keras

from keras_kcm._core.types import Specs
from keras_kcm.layers._draws.placement import Placement
from keras_kcm.layers._network.inputs import noise_per_input
from keras_kcm.layers._network.network import Network
from keras_kcm.noise import Compose
from keras_kcm.noise.config import as_noise, parts_of

SAME = "same"


@dataclass(frozen=True)
class Plan:
    """What runs in one mode.

    Attributes:
        placed: The first noise on the way: on the input, or on what `front` returns.
        front: The layers up to `at`, if noise follows them. They run once unless `placed` is
            before them.
        inner: The noise after `front`, if `placed` is before it.
    """

    placed: Placement
    front: Network | None = None
    inner: Placement | None = None

    @property
    def placements(self) -> list[Placement]:
        return [self.placed] if self.inner is None else [self.placed, self.inner]


class Plans:
    """Those of a layer with these arguments, on inputs like `specs`.

    Attributes:
        network: All of the wrapped layer.
        place: Tells the stored draws of inference from those of the same noise elsewhere.
    """

    def __init__(
        self,
        layer: keras.Layer,
        noise: Any,
        inference_noise: Any,
        at: str | None,
        specs: Specs,
        dtype: str,
        outputs: Any,
    ) -> None:
        self._layer, self._specs, self._dtype, self._outputs = layer, specs, dtype, outputs
        noises = noise_per_input(layer, None if at else noise, specs)
        self._is_noisy = [own is not None for own in noises]
        self.network = Network(layer)
        if self.network.declared is None and not (at and self.network.preprocessed):
            # Its weights must exist before a loop or a throwaway scope first calls it.
            function = self.network.function
            build = function.compute_output_spec if function.built else function
            for attempt in self._as_perturbed(specs), specs:  # It may need integers.
                with contextlib.suppress(Exception):  # Or real values, and then a trial builds it.
                    build(attempt)
                    break
            self.network = Network(layer)
        self._halves = self.network.cut(at) if at else None
        self.training = self.inference = self._after_the_cut(noise) if at else self._on_input(noise)
        if inference_noise != SAME:
            self.inference = (self._split if at else self._on_input)(inference_noise)
        placed, self.place = self.inference.placed, at or ""
        self.place += ", with views of the input" * bool(at and placed.views and not placed.is_cut)
        if placed.alignment and placed.alignment.step > 1:
            self.place += f", in steps of {placed.alignment.step}"

    def _on_input(self, noise: Any, prefix: str = "") -> Plan:
        noises = noise_per_input(self._layer, noise, self._specs)
        options = {"prefix": prefix, "outputs": self._outputs}
        return Plan(Placement(self.network, noises, self._specs, self._dtype, **options))

    def _after_the_cut(self, noise: Any) -> Plan:
        assert self._halves
        front, back = self._halves
        flat = keras.tree.flatten(back.declared)
        dtype = "float64" if flat[0].dtype == "float64" else self._dtype
        noises = [noise, *[None] * (len(flat) - 1)]
        placed = Placement(back, noises, back.declared, dtype, is_cut=True, outputs=self._outputs)
        return Plan(placed, front)

    def _split(self, noise: Any) -> Plan:
        """Views act on the input, and additive noise after the cut."""
        parts = parts_of(noise)
        views, added = ([p for p in parts if p.additive == flag] for flag in (False, True))
        if not added and views:
            return self._on_input(noise, "view_")
        if added and keras.tree.is_nested(noise):
            raise ValueError(
                "With `at`, additive `inference_noise` is that of one layer's output. Give just "
                "one, or only views for each input."
            )
        inner = self._after_the_cut(as_noise(Compose(*added)))
        if not views:
            return inner
        return Plan(self._on_input(Compose(*views), "view_").placed, inner.front, inner.placed)

    def output_spec(self, inputs: Specs) -> Specs:
        if self._halves:
            front, back = (half.function for half in self._halves)
            return back.compute_output_spec(front.compute_output_spec(inputs))
        return self.network.function.compute_output_spec(self._as_perturbed(inputs))

    def _as_perturbed(self, specs: Specs) -> Specs:
        """The wrapped layer's inputs as they reach it: integer images have become floats."""
        flat = keras.tree.flatten(specs)
        is_noisy = self._is_noisy if len(flat) == len(self._is_noisy) else [False] * len(flat)
        flat = [
            keras.KerasTensor(x.shape, self._dtype) if noisy or x.dtype == "uint8" else x
            for x, noisy in zip(flat, is_noisy, strict=True)
        ]
        return keras.tree.pack_sequence_as(specs, flat)
