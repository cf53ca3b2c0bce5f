"""The kernel-convoluted layer."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core import arguments, keras_internals
from keras_kcm._core.keras_internals import all_layers, with_mask
from keras_kcm._core.types import Config, Shapes, Specs, Tensors
from keras_kcm.layers._draws import alignment, offsets, options
from keras_kcm.layers._draws.early_exit import check as check_early_exit
from keras_kcm.layers._draws.placement import Placement
from keras_kcm.layers._draws.plan import SAME, Plans
from keras_kcm.layers._draws.seeded import SeededLayer
from keras_kcm.layers._draws.smoothing import Smoothing
from keras_kcm.layers._draws.stored import restoring
from keras_kcm.layers._network import inputs as input_forms
from keras_kcm.layers._network import tf32
from keras_kcm.layers._network.network import Network
from keras_kcm.layers._network.preprocessor import has_preprocessor
from keras_kcm.layers.reusable import as_layer
from keras_kcm.noise import config as noise_config
from keras_kcm.noise import sampling as schemes

OPTIONS = ["num_samples", "gradient_samples", "inference_samples", "sampling", "share_noise"]
OPTIONS += ["inference", "chunk_size", "seed", "at", "independent_rows", "outputs", "early_exit"]


@keras.saving.register_keras_serializable(package="keras_kcm")
class KernelConvoluted(SeededLayer):
    """Averages `layer(x - u)` over draws `u` from `noise` (Kim et al., AAAI 2021, Definition 1).

    It averages whatever `layer` returns, logits or probabilities, with any nesting. Unlike
    dropout, the noise stays on at inference. Only the noise differs between draws: each starts
    from the same state and has the same Dropout masks, and state and `add_loss` terms count once.

    >>> smoothed = KernelConvoluted(keras.layers.ReLU(), 1.0, 4096, sampling="sobol", seed=0)
    >>> round(float(smoothed(np.zeros((1, 1)))[0, 0]), 2)  # 1 / sqrt(2 pi)
    0.4

    Args:
        layer: Any Keras layer or model whose inputs and outputs have the batch as first axis.
        noise: A `kcm.noise` object, a TFP distribution, a Gaussian's scale, or None. For several
            inputs, a dict or list gives each its own, and None leaves one untouched.
        num_samples: N, the draws averaged in training. They are fresh at every step.
        gradient_samples: Back-propagate through only this many of the N draws. The value still
            averages all N, and the gradient stays unbiased. Default: all.
        inference_samples: The draws averaged at inference. Default: `num_samples`, rounded up so
            that stored offsets come in pairs, and every flip, turn and size comes equally often.
            In an `inference_noise`, a `Shift` beside a flip or turn triples that unit.
        sampling: `"iid"`, `"antithetic"` (pairs u, -u; for symmetric noise and an even N) or
            `"sobol"` (scrambled; for few dimensions).
        share_noise: Use one set of draws for the whole batch, as the paper's Algorithm 1 does.
            By default each example has its own, as in the authors' CIFAR code.
        inference: `"fixed"` stores offsets with the weights, in pairs u, -u if the noise is
            symmetric, so that an answer depends on its input alone. They repeat as a tile over
            examples of another size. `"random"` draws afresh.
        chunk_size: The most draws evaluated in one pass at inference, and among the training draws
            that carry no gradient. It bounds memory, and changes nothing but which fresh draws a
            seed gives. Default: as many as keep a pass's largest tensor near 128 MiB.
        seed: Makes the draws repeatable.
        at: The name of a layer of a Functional or Sequential `layer`, or its path through nested
            models, as in `"backbone/name"`. The noise goes on its output instead of the input,
            and what comes before it runs once.
        inference_noise: The noise at inference, if it is not `noise`. None leaves inference
            without any. Views in it, such as flips, act on the input, even with `at`.
        independent_rows: States that no row's output depends on the other rows of its batch, so
            that draws may share a pass also through operations that are not known to be so.
        outputs: What an output does under a view. `"aligned"` is for a map of the input, at its
            size or a whole fraction of it: each draw's is moved back, and a place is the mean of
            the draws that saw it, or else the plain view's. `"invariant"` is for an output that
            does not move, and is the default for class scores. A dict or list gives each its own.
        early_exit: For a classifier of one label, at inference: an example whose plain view gives
            some class at least this probability is answered by that view, and takes no other.
    """

    _CONSTANT = (*OPTIONS, "layer", "noise", "inference_noise")

    def __init__(
        self,
        layer: keras.Layer,
        noise: Any,
        num_samples: int = 1,
        *,
        gradient_samples: int | None = None,
        inference_samples: int | None = None,
        sampling: str = "iid",
        share_noise: bool = False,
        inference: str = "fixed",
        chunk_size: int | None = None,
        seed: int | None = None,
        at: str | None = None,
        inference_noise: Any = SAME,
        independent_rows: bool = False,
        outputs: str | Mapping[str, str] | Sequence[str] | None = None,
        early_exit: float | None = None,
        **kwargs: Any,
    ) -> None:
        layer = as_layer(layer)
        input_forms.require_layer("layer", layer)
        kwargs.setdefault("dtype", layer.dtype_policy)
        super().__init__(seed, **kwargs)
        self.layer = layer
        self.supports_masking = True
        self._noise = _Untracked(noise_config.as_noises(noise))
        is_same = isinstance(inference_noise, str) and inference_noise == SAME
        self._served = _Untracked(SAME if is_same else noise_config.as_noises(inference_noise))
        self.num_samples = arguments.count(
            "num_samples", num_samples, "To turn smoothing off, pass `noise=None`."
        )
        self.gradient_samples = _optional_count("gradient_samples", gradient_samples)
        self.inference_samples = _optional_count("inference_samples", inference_samples)
        self.sampling = arguments.choice("sampling", sampling, schemes.SCHEMES)
        self.share_noise = bool(share_noise)
        self.inference = arguments.choice("inference", inference, ("fixed", "random"))
        self.chunk_size = _optional_count("chunk_size", chunk_size)
        self.at, self.independent_rows = at, bool(independent_rows)
        self._outputs = _Untracked(alignment.checked(outputs))
        if early_exit is not None:
            remedy = "It is the probability at which the plain view answers alone."
            early_exit = arguments.number("early_exit", early_exit, remedy, maximum=1)
        self.early_exit = early_exit
        self._building = _Untracked(threading.Lock())
        self._step = _Untracked(threading.local())  # Each replica traces in a thread of its own.
        self._input_dtypes = _Untracked(None)
        self._offsets: dict[str, offsets.Offsets] = {}
        self.inference_draws = options.inference_draws(self, is_apart=self._served.value != SAME)
        options.check(self, serves_none=self._served.value is None)
        # XLA cannot compile a preprocessor, drops the check of TF32's rounding, and skips no row.
        self.supports_jit = not (has_preprocessor(layer) or tf32.is_on()) and early_exit is None

    @property
    def noise(self) -> Any:
        """The noise as `kcm.noise` objects: one, None, or a dict or list of them."""
        return self._noise.value

    @property
    def inference_noise(self) -> Any:
        """The noise that inference averages over, in the same form."""
        return self.noise if self._served.value == SAME else self._served.value

    @property
    def outputs(self) -> Any:
        """The argument of that name."""
        return self._outputs.value

    @property
    def network(self) -> Network:
        """What is known of `layer`."""
        return self._plans.value.network if self.built else Network(self.layer)

    @property
    def placement(self) -> Placement:
        """Where training puts the noise, and mixes."""
        return self._plans.value.training.placed

    @property
    def metrics(self) -> list[keras.Metric]:
        """Without a compiled inner model's idle trackers, which would hide the outer model's."""
        compiled = [part for part in all_layers(self.layer) if getattr(part, "compiled", False)]
        idle = {id(metric) for model in compiled for metric in model.metrics}
        return [metric for metric in super().metrics if id(metric) not in idle]

    # Building

    def __call__(self, inputs: Tensors, *args: Any, **kwargs: Any) -> Tensors:
        return super().__call__(self.arrange(inputs), *args, **kwargs)

    def arrange(self, inputs: Tensors) -> Tensors:
        inputs = input_forms.conform(inputs, input_forms.declared_inputs(self.layer))
        if not self.built:  # Keras tells `build` the shapes only.
            self._input_dtypes.value = [_dtype_name(x) for x in keras.tree.flatten(inputs)]
        return inputs

    def can_build_for(self, specs: Specs) -> bool:
        # A scale for each position along an axis of unknown size has to wait for an example.
        served = None if self.at else self.inference_noise
        noises = input_forms.noise_per_input(self.layer, served, specs)
        for noise, spec in zip(noises, keras.tree.flatten(specs), strict=True):
            for part in noise_config.parts_of(noise) if self.inference == "fixed" else ():
                if not part.additive:
                    continue
                part.check_shape(spec.shape[1:])
                try:
                    part.check_shape(offsets.tile_shape(spec.shape[1:]))
                except ValueError:
                    return False
        return True

    def build(self, input_shape: Shapes) -> None:
        with self._building.value, tf.init_scope():
            if hasattr(self, "_plans"):  # Another thread's first call came first.
                return
            specs = self._specs(input_shape)
            arguments = self.noise, self._served.value, self.at, specs, self._noise_dtype
            plans = Plans(self.layer, *arguments, self.outputs)
            placed = plans.inference.placed
            if self.early_exit is not None and placed.network.declared is not None:
                check_early_exit(placed.network.function.outputs, placed.facts(placed.specs))
            self._offsets.update(self._draw_offsets(plans))
            placements = *plans.training.placements, *plans.inference.placements
            is_checked = any(placed.needs_checks for placed in placements)
            self.supports_jit = not (plans.network.preprocessed or is_checked)
            self.supports_jit &= self.early_exit is None
            self._input_specs, self._plans = _Untracked(specs), _Untracked(plans)

    def _draw_offsets(self, plans: Plans) -> dict[str, offsets.Offsets]:
        chosen = {"scheme": self.sampling, "count": self.inference_draws, "seed": self.seed}
        found: dict[str, offsets.Offsets] = {}
        for placed in plans.inference.placements if self.inference == "fixed" else ():
            found |= placed.draw_offsets(**chosen, origin=self._origin(plans))
        return found

    def _reseed(self, seed: int) -> None:
        super()._reseed(seed)
        for key, drawn in self._draw_offsets(self._plans.value).items():
            self._offsets[key].assign(drawn.numpy())

    def _specs(self, input_shape: Shapes) -> Specs:
        declared, stateful = (
            input_forms.declared_inputs(self.layer),
            input_forms.is_stateful(all_layers(self.layer)),
        )
        specs = keras.tree.map_shape_structure(
            lambda shape: keras.KerasTensor(shape if stateful else (None, *shape[1:])), input_shape
        )
        flat = keras.tree.flatten(specs)
        dtypes = self._input_dtypes.value or [self._noise_dtype] * len(flat)
        if declared is not None:
            specs, dtypes = declared, [spec.dtype for spec in keras.tree.flatten(declared)]
        typed = [keras.KerasTensor(x.shape, dtype) for x, dtype in zip(flat, dtypes, strict=True)]
        return keras.tree.pack_sequence_as(specs, typed)

    def _origin(self, plans: Plans | None) -> str:
        """Tells this layer's offsets from those of another noise, or for another place."""
        described = noise_config.describe(self.inference_noise)
        return noise_config.identity(described) + (plans.place if plans else self.at or "")

    @property
    def _noise_dtype(self) -> str:
        declared = keras.tree.flatten(input_forms.declared_inputs(self.layer))
        dtypes = [self.variable_dtype, *(spec.dtype for spec in declared if spec is not None)]
        return "float64" if "float64" in dtypes else "float32"

    # Calling

    @contextlib.contextmanager
    def in_a_step(
        self, mix: Callable[[Tensors], Tensors] | None, gaps: alignment.Gaps
    ) -> Iterator[None]:
        """For a training step that calls this layer meanwhile.

        Args:
            mix: With `at`, the tensors that cross the cut are passed through it.
            gaps: What the step needs at the places of an aligned output that no draw saw.
        """
        vars(self._step.value).update(mix=mix, gaps=gaps)
        try:
            yield
        finally:
            vars(self._step.value).clear()

    def each_draw(self, inputs: Tensors, training: bool | None = None) -> Tensors:
        """What a call averages: each output with the shape `(draws, batch, ...)`, without masks.

        Aligned outputs are moved back. Where a draw did not see a place, it has the call's value.
        `early_exit` skips nothing here.
        """
        return self(inputs, training=training, average=False)

    def passes(self, inputs: Tensors) -> tf.Tensor:
        """For each example, how many passes through `layer` its answer takes at inference."""
        inputs = keras.tree.map_structure(tf.convert_to_tensor, self.arrange(inputs))
        if not self.built:
            self(inputs)
        return self._smoothing(training=False).passes(inputs)

    def call(
        self,
        inputs: Tensors,
        training: bool | None = None,
        mask: Tensors = None,
        average: bool = True,
    ) -> Tensors:
        training, flat = bool(training), keras.tree.flatten(inputs)
        if has_preprocessor(self.layer) and not self._plans.value.network.preprocessed:
            raise ValueError(f"'{self.layer.name}' has gained a preprocessor. Wrap it again.")
        masks = [None] * len(flat) if mask is None else keras.tree.flatten(mask)
        inputs = keras.tree.pack_sequence_as(inputs, list(map(with_mask, flat, masks)))
        smoothing = self._smoothing(training)
        is_random = self.inference == "random" and smoothing.plan.placed.parts
        if is_random and (format := keras_internals.keras_export_format()):
            raise ValueError(self.random_export_error(format))
        return smoothing(inputs, getattr(self._step.value, "mix", None), average)

    def _smoothing(self, training: bool) -> Smoothing:
        total = self.num_samples if training else self.inference_draws
        return Smoothing(
            plan=self._plans.value.training if training else self._plans.value.inference,
            training=training,
            total=total,
            with_gradient=(self.gradient_samples or total) if training else total,
            scheme=self.sampling,
            share_noise=self.share_noise,
            chunk_size=self.chunk_size,
            independent_rows=self.independent_rows,
            next_seed=self._next_seed if training or self.inference == "random" else None,
            stored=self._offsets,
            exit_at=None if training else self.early_exit,
            gaps=getattr(self._step.value, "gaps", alignment.Gaps.FILLED),
        )

    def random_export_error(self, format: str) -> str:
        return (
            f"Layer '{self.name}' has `inference=\"random\"`, and {format} cannot run its random "
            'operations. Wrap the same trained base with `inference="fixed"`, or export with '
            '`format="tf_saved_model"`.'
        )

    def compute_output_spec(
        self, inputs: Specs, training: bool | None = None, mask: Specs = None, average: bool = True
    ) -> Specs:
        if not average:
            raise TypeError("`each_draw` takes real tensors. Call it in a layer's `call`.")
        if not self.built:
            return self(inputs)
        return self._plans.value.output_spec(inputs)

    def compute_output_shape(self, input_shape: Shapes) -> Shapes:
        return self.layer.compute_output_shape(input_shape)

    def compute_mask(self, inputs: Tensors, previous_mask: Tensors) -> Tensors:
        # A model's masks are known only once it has run; `call` attaches those to the outputs.
        if isinstance(self.layer, keras.Model) or not self.layer.supports_masking:
            return None
        return self.layer.compute_mask(inputs, previous_mask)

    # Saving

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        super().save_own_variables(store)
        described = noise_config.describe(self.inference_noise)
        store["noise"] = np.frombuffer(described.encode(), np.uint8)
        if place := self._plans.value.place if self.built else self.at:
            store["at"] = np.frombuffer(place.encode(), np.uint8)
        for variable in self._offsets.values():
            store[variable.name] = variable.numpy()

    def load_own_variables(self, store: Mapping[str, np.ndarray]) -> None:
        super().load_own_variables(store)
        names = {"noise", "at"} & set(store.keys())
        text = {name: np.asarray(store[name]).tobytes().decode() for name in names}
        if "noise" in text:
            origin = noise_config.identity(text["noise"]) + text.get("at", "")
            is_own = origin == self._origin(self._plans.value if self.built else None)
        else:  # Files that do not name their noise are of one additive noise on each input.
            noises = filter(None, keras.tree.flatten(self.inference_noise))
            is_own = not self.at and all(n.additive and len(n.parts) == 1 for n in noises)
        if not is_own:
            return  # The file's offsets are of another noise, so the layer keeps its own.
        if difference := offsets.mismatch(self._offsets, store):
            self._load_failure = (
                f"Layer '{self.name}' {difference}. Build it with the `inference` and "
                "`inference_samples` that it was saved with."
            )
            raise ValueError(self._load_failure)
        for key, variable in list(self._offsets.items()):
            if (loaded := variable.loaded(store[variable.name])) is not variable:
                keras_internals.replace_weight(self, variable, loaded)
                self._offsets[key] = loaded

    def options(self) -> Config:
        own = {name: getattr(self, name) for name in OPTIONS}
        served = SAME if self._served.value == SAME else noise_config.serialize(self._served.value)
        return {"noise": noise_config.serialize(self.noise), "inference_noise": served, **own}

    def around(self, layer: keras.Layer, **changes: Any) -> "KernelConvoluted":
        """An unbuilt layer with the same options. Its weights file holds the same offsets."""
        own = {name: getattr(self, name) for name in OPTIONS} | changes
        return KernelConvoluted(layer, self.noise, inference_noise=self._served.value, **own)

    def get_config(self) -> Config:
        layer = keras.saving.serialize_keras_object(self.layer)
        return {**super().get_config(), "layer": layer, **self.options()}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        layer = keras.saving.deserialize_keras_object(config["layer"])
        return cls(**{**config, **stored_noises(config), "layer": layer})

    def get_build_config(self) -> Config | None:
        if not self.built:
            return None
        specs = self._input_specs.value
        return {
            "input_shape": keras.tree.map_structure(lambda spec: spec.shape, specs),
            "input_dtypes": [spec.dtype for spec in keras.tree.flatten(specs)],
        }

    def build_from_config(self, config: Config) -> None:
        if not self.built:
            self._input_dtypes.value = config["input_dtypes"]
            with restoring():
                self.build(config["input_shape"])


def stored_noises(config: Config) -> Config:
    """The noises that `options` described, as arguments."""
    names = [name for name in ("noise", "inference_noise") if config.get(name, SAME) != SAME]
    return {name: noise_config.deserialize(config[name]) for name in names}


class _Untracked:
    """Hides a value from Keras and TensorFlow, which wrap and walk a layer's dicts and lists."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _dtype_name(x: Tensors) -> str:
    """The dtype that an input has once Keras has read it."""
    dtype = keras.backend.standardize_dtype(getattr(x, "dtype", None))
    return "float32" if isinstance(x, np.ndarray) and dtype == "float64" else dtype


def _optional_count(name: str, value: int | None) -> int | None:
    return None if value is None else arguments.count(name, value, "Or leave it out.")
