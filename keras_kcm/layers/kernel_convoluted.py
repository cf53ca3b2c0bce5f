"""The kernel-convoluted layer."""

import functools
import math
import random
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core import arguments
from keras_kcm._core.keras_internals import all_layers, with_mask
from keras_kcm.layers import averaging, inspection, rounding
from keras_kcm.layers.reusable import as_layer
from keras_kcm.layers.seeded import SeededLayer
from keras_kcm.noise import config as noise_config
from keras_kcm.noise import sampling as schemes
from keras_kcm.noise.base import Noise

_MAX_OFFSET_BYTES = 2**31


@keras.saving.register_keras_serializable(package="keras_kcm")
class KernelConvoluted(SeededLayer):
    """Averages `layer(x - u)` over draws `u` from `noise` (Kim et al., AAAI 2021, Definition 1).

    It averages whatever `layer` returns, logits or probabilities, with any nesting. Unlike
    dropout, the noise stays on at inference. Each draw has its own Dropout masks and batch
    statistics; moving statistics, regularisers and `add_loss` terms count once.

    >>> square = keras.layers.Lambda(lambda x: x**2)
    >>> smoothed = KernelConvoluted(square, 0.5, 4096, sampling="sobol", seed=0)
    >>> round(float(smoothed(np.ones((1, 1)))[0, 0]), 2)  # 1 + 0.5**2
    1.25

    Args:
        layer: Any Keras layer or model whose inputs and outputs have the batch as first axis.
        noise: A `kcm.noise` object, a TFP distribution, a Gaussian's scale, or None. For several
            inputs, a dict or list gives each its own, and None leaves one untouched.
        num_samples: N, the draws averaged in training. They are fresh at every step.
        gradient_samples: Back-propagate through only this many of the N draws. The value still
            averages all N, and the gradient stays unbiased. Default: all.
        inference_samples: The draws averaged at inference. Default: `num_samples`, rounded up to
            an even number when the offsets come in pairs.
        sampling: `"iid"`, `"antithetic"` (pairs u, -u; for symmetric noise and an even N) or
            `"sobol"` (scrambled; for few dimensions).
        share_noise: Use one set of draws for the whole batch, as the paper's Algorithm 1 does.
            By default each example has its own, as in the authors' CIFAR code.
        inference: `"fixed"` stores offsets with the weights, in pairs u, -u if the noise is
            symmetric, so that an answer depends on its input alone. `"random"` draws afresh,
            which inputs of varying size need.
        chunk_size: The most draws evaluated in one pass at inference, and among the training draws
            that carry no gradient. It bounds memory and does not change the result.
        seed: Makes the draws repeatable.
    """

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
        **kwargs: Any,
    ) -> None:
        layer = as_layer(layer)
        inspection.require_layer("layer", layer)
        kwargs.setdefault("dtype", layer.dtype_policy)
        super().__init__(seed, **kwargs)
        self.layer = layer
        self.supports_masking = True
        self._noise = _Untracked(noise_config.as_noises(noise))
        self.num_samples = arguments.count(
            "num_samples", num_samples, "To turn smoothing off, pass `noise=None`."
        )
        self.gradient_samples = _optional_count("gradient_samples", gradient_samples)
        self.inference_samples = _optional_count("inference_samples", inference_samples)
        self.sampling = arguments.choice("sampling", sampling, schemes.SCHEMES)
        self.share_noise = bool(share_noise)
        self.inference = arguments.choice("inference", inference, ("fixed", "random"))
        self.chunk_size = _optional_count("chunk_size", chunk_size)
        self._input_dtypes = _Untracked(None)
        self._offsets: dict[str, keras.Variable] = {}
        self._check_options()

    @property
    def noise(self) -> Any:
        """The noise as `kcm.noise` objects: one, None, or a dict or list of them."""
        return self._noise.value

    @property
    def metrics(self) -> list[keras.Metric]:
        """Without a compiled inner model's idle trackers, which would hide the outer model's."""
        compiled = [part for part in all_layers(self.layer) if getattr(part, "compiled", False)]
        idle = {id(metric) for model in compiled for metric in model.metrics}
        return [metric for metric in super().metrics if id(metric) not in idle]

    def _check_options(self) -> None:
        if (self.gradient_samples or 0) > self.num_samples:
            raise ValueError(
                f"`gradient_samples` ({self.gradient_samples}) cannot exceed `num_samples` "
                f"({self.num_samples}). Lower it, or leave it out to use every draw."
            )
        noises = [noise for noise in keras.tree.flatten(self.noise) if noise is not None]
        symmetric = all(noise.symmetric for noise in noises)
        pairs = self.inference == "fixed" and any(noise.symmetric for noise in noises)
        default = self.num_samples + (self.num_samples % 2 if pairs else 0)
        self._num_inference = self.inference_samples or default
        if self.sampling != "antithetic":
            return
        if not symmetric:
            raise ValueError(
                f"`sampling='antithetic'` needs noise known to be symmetric about 0, got "
                f"{self.noise}. Use `sampling='iid'`."
            )
        counts = {"num_samples": self.num_samples, "inference_samples": self._num_inference}
        for name, value in counts.items():
            if value % 2:
                raise ValueError(
                    f"`sampling='antithetic'` draws pairs, so `{name}` must be even, got {value}. "
                    f"Use {value + 1}."
                )

    # Building

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = inspection.conform(inputs, inspection.declared_inputs(self.layer))
        self._note_dtypes(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def _note_dtypes(self, inputs: Any) -> None:
        if not self.built:  # Keras tells `build` the shapes only.
            self._input_dtypes.value = [_dtype_name(x) for x in keras.tree.flatten(inputs)]

    def build(self, input_shape: Any) -> None:
        specs = self._specs(input_shape)
        self._input_specs = _Untracked(specs)
        self._noises = _Untracked(inspection.noise_per_input(self.layer, self.noise, specs))
        with tf.init_scope():
            self._target = _Untracked(inspection.accepting_floats(self.layer))
            if inspection.declared_inputs(self.layer) is None:
                # Its weights must exist before a loop or a throwaway scope first calls it.
                trace = self.layer.compute_output_spec if self.layer.built else self.layer
                try:
                    trace(self._as_perturbed(specs))
                except (TypeError, ValueError):  # It needs integers, which is reported below.
                    trace(specs)
        if not any(self._noises.value):
            return
        discrete = self._discrete_inputs()
        for index, spec in enumerate(keras.tree.flatten(specs)):
            noise = self._noises.value[index]
            if noise is None:
                continue
            if discrete[index]:
                raise ValueError(
                    f"`noise` would perturb input {index} (shape {spec.shape}), which "
                    f"'{self.layer.name}' reads as integers, flags or text, as an Embedding does. "
                    "Give that input None in a dict or list of noises, wrap only the layers after "
                    "the embedding, or declare an image input as float32."
                )
            noise._check_shape(spec.shape[1:])
            if self.inference == "fixed":
                self._add_offsets(index, noise, spec.shape[1:])

    def _specs(self, input_shape: Any) -> Any:
        declared = inspection.declared_inputs(self.layer)
        specs = keras.tree.map_shape_structure(
            lambda shape: keras.KerasTensor((None, *shape[1:])), input_shape
        )
        flat = keras.tree.flatten(specs)
        dtypes = self._input_dtypes.value or [self._noise_dtype] * len(flat)
        if declared is not None:
            specs, dtypes = declared, [spec.dtype for spec in keras.tree.flatten(declared)]
        typed = [keras.KerasTensor(x.shape, dtype) for x, dtype in zip(flat, dtypes, strict=True)]
        return keras.tree.pack_sequence_as(specs, typed)

    def _as_perturbed(self, specs: Any) -> Any:
        """The inputs as they reach the layer: integer images have become floats."""
        flat = [
            keras.KerasTensor(spec.shape, self._noise_dtype)
            if noise is not None or spec.dtype == "uint8"
            else spec
            for spec, noise in zip(keras.tree.flatten(specs), self._noises.value, strict=True)
        ]
        return keras.tree.pack_sequence_as(specs, flat)

    def _discrete_inputs(self) -> list[bool]:
        return inspection.discrete_inputs(self._target.value, self._input_specs.value)

    def _add_offsets(self, index: int, noise: Noise, example_shape: tuple[Any, ...]) -> None:
        if None in example_shape:
            raise ValueError(
                f"`inference='fixed'` stores offsets, so it needs examples of a known size, got "
                f"{example_shape}. Pass `inference='random'`, or fix the input's shape."
            )
        count, dtype = self._num_inference, self._noise_dtype
        size = count * math.prod(example_shape) * np.dtype(dtype).itemsize
        if size > _MAX_OFFSET_BYTES:
            raise ValueError(
                f"{count} fixed offsets of shape {example_shape} take {size / 2**30:.1f} GiB, "
                "above the limit of 2. Lower `inference_samples`, or pass `inference='random'`."
            )
        seed = random.getrandbits(31) if self.seed is None else self.seed + 7919 * index
        values = schemes.fixed_offsets(self.sampling, noise, example_shape, count, seed, dtype)
        self._offsets[str(index)] = self.add_weight(
            name=f"offsets_{index}",
            shape=values.shape,
            initializer=keras.initializers.Constant(values),
            dtype=dtype,
            trainable=False,
            autocast=False,
        )

    @property
    def _noise_dtype(self) -> str:
        declared = keras.tree.flatten(inspection.declared_inputs(self.layer))
        dtypes = [self.variable_dtype, *(spec.dtype for spec in declared if spec is not None)]
        return "float64" if "float64" in dtypes else "float32"

    # Calling

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        flat = keras.tree.flatten(inputs)
        masks = [None] * len(flat) if mask is None else keras.tree.flatten(mask)
        noises, training = self._noises.value, bool(training)
        if not any(noises):
            masked = list(map(with_mask, flat, masks))
            return self._target.value(
                keras.tree.pack_sequence_as(inputs, masked), training=training
            )

        total = self.num_samples if training else self._num_inference
        with_gradient = (self.gradient_samples or total) if training else total
        runs = averaging.plan(self.layer, training, total, with_gradient, self.chunk_size)
        seed = self._next_seed() if training or self.inference == "random" else None
        sources: list[schemes.Draws | None] = [None] * len(flat)
        for index, noise in enumerate(noises):
            if noise is None or flat[index] is None:
                continue
            x = flat[index] = tf.cast(flat[index], self._noise_dtype)
            rounding.warn_if_rounded_away(self.layer, noise, x)
            if seed is None:
                sources[index] = self._stored_draws(index, x)
                continue
            rows, *example_shape = keras.ops.shape(x)
            sources[index] = schemes.make_draws(
                self.sampling,
                noise,
                [1 if self.share_noise else rows, *example_shape],
                total=total,
                longest_run=max(run.size for run in runs),
                seed=schemes.fold_in(seed, index + 1),
                dtype=self._noise_dtype,
            )

        def perturb(start: Any, count: int) -> Any:
            stack = functools.partial(self._stack, start, count)
            return keras.tree.pack_sequence_as(inputs, list(map(stack, flat, masks, sources)))

        inner_seed = None if seed is None else schemes.fold_in(seed, 0)
        return averaging.average(self._target.value, perturb, runs, training, inner_seed)

    def _stored_draws(self, index: int, x: tf.Tensor) -> schemes.Draws:
        offsets = self._offsets[str(index)]
        if not x.shape[1:].is_compatible_with(offsets.shape[1:]):
            raise ValueError(
                f"The stored offsets fit examples of shape {tuple(offsets.shape[1:])}, got "
                f"{tuple(x.shape[1:])}. For inputs of varying size, pass `inference='random'`."
            )
        values, last = tf.convert_to_tensor(offsets), offsets.shape[0] - 1
        return lambda start, count: tf.gather(
            values, tf.minimum(start + tf.range(count), last)[:, None]
        )

    def _stack(self, start: Any, count: int, x: Any, mask: Any, draws: schemes.Draws | None) -> Any:
        """`x` under `count` draws, one after the other along the batch axis."""
        if x is None:
            return None
        if draws is None:
            return with_mask(_repeat(x, count), _repeat(mask, count))
        offsets = draws(start, count)
        padding = inspection.padding(self.layer, x)
        if padding is not None:  # Noise would hide the padding from the Masking layer.
            offsets = tf.where(padding, tf.zeros((), x.dtype), offsets)
        rows, *example_shape = keras.ops.shape(x)
        batch = count * rows if isinstance(rows, int) or 0 in x.shape[1:] else -1
        stacked = tf.reshape(x - offsets, [batch, *example_shape])
        return with_mask(stacked, _repeat(mask, count))

    def compute_output_spec(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        if not self.built:
            return self(inputs)
        return self._target.value.compute_output_spec(self._as_perturbed(inputs))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        # A model's masks are known only once it has run; `call` attaches those to the outputs.
        if isinstance(self.layer, keras.Model) or not self.layer.supports_masking:
            return None
        return self.layer.compute_mask(inputs, previous_mask)

    # Saving

    def _stored_variables(self) -> dict[str, keras.Variable]:
        offsets = {f"offsets_{index}": variable for index, variable in self._offsets.items()}
        return {**super()._stored_variables(), **offsets}

    def _options(self) -> dict[str, Any]:
        names = ["num_samples", "gradient_samples", "inference_samples", "sampling"]
        names += ["share_noise", "inference", "chunk_size", "seed"]
        options = {name: getattr(self, name) for name in names}
        return {"noise": noise_config.serialize(self.noise), **options}

    def get_config(self) -> dict[str, Any]:
        layer = keras.saving.serialize_keras_object(self.layer)
        return {**super().get_config(), "layer": layer, **self._options()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        noise = noise_config.deserialize(config["noise"])
        layer = keras.saving.deserialize_keras_object(config["layer"])
        return cls(**{**config, "layer": layer, "noise": noise})

    def get_build_config(self) -> dict[str, Any] | None:
        if not self.built:
            return None
        specs = self._input_specs.value
        return {
            "input_shape": keras.tree.map_structure(lambda spec: spec.shape, specs),
            "input_dtypes": [spec.dtype for spec in keras.tree.flatten(specs)],
        }

    def build_from_config(self, config: dict[str, Any]) -> None:
        if not self.built:
            self._input_dtypes.value = config["input_dtypes"]
            self.build(config["input_shape"])


class _Untracked:
    """Hides a value from Keras and TensorFlow, which wrap and walk a layer's dicts and lists."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _dtype_name(x: Any) -> str:
    """The dtype that an input has once Keras has read it."""
    dtype = keras.backend.standardize_dtype(getattr(x, "dtype", None))
    return "float32" if isinstance(x, np.ndarray) and dtype == "float64" else dtype


def _optional_count(name: str, value: Any) -> int | None:
    return None if value is None else arguments.count(name, value, "Or leave it out.")


def _repeat(x: Any, count: int) -> Any:
    if x is None or count == 1:
        return x
    return tf.tile(x, [count] + [1] * (len(x.shape) - 1))
