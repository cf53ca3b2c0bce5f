"""Any model and its inputs, seen as one graph function from rows to outputs or class scores."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._adapters.examples import Examples
from keras_kcm._adapters.log_probabilities import log_probabilities, operation_types
from keras_kcm._core.keras_internals import all_layers
from keras_kcm.layers.inspection import declared_inputs
from keras_kcm.layers.kernel_convoluted import KernelConvoluted
from keras_kcm.layers.reusable import Reusable
from keras_kcm.layers.saved_function import SavedFunction, is_saved_model
from keras_kcm.layers.unwrap import base_and_noise

_PROBE_SIZE = 8
_NO_GRADIENT = (
    "The model has no gradient with respect to its input: it casts to integers, looks up an "
    "embedding, stops the gradient or leaves TensorFlow. Pass the part after that step, or a "
    "differentiable copy."
)


class Predictor:
    """Calls a Keras model, a loaded SavedModel or a function of tensors, in inference mode.

    Use it inside `running`, which puts back whatever state the model moves.

    Attributes:
        examples: The checked and packed inputs.
        spec: The `tf.TensorSpec` of a batch of packed rows.
    """

    def __init__(
        self, model: Any, x: Any, output: str | int | None = None, from_logits: bool | None = None
    ) -> None:
        if is_saved_model(model):
            model = SavedFunction(model)
            specs = model.input_specs
        elif callable(model):
            specs = _keras_inputs(model)
        else:
            raise TypeError(
                f"`model` must be a Keras model, a loaded SavedModel or a function, got {model!r}. "
                "Open a stored one with `keras.saving.load_model` or `tf.saved_model.load`."
            )
        specs = [] if specs is None else keras.tree.flatten(specs)
        self.examples = Examples(x, len(specs) > 1 if specs else isinstance(x, tuple))
        self._model, self._output, self._from_logits = model, output, from_logits
        self.dtype = tf.float64 if any(spec.dtype == "float64" for spec in specs) else tf.float32
        self.spec = tf.TensorSpec((None, self.examples.rows.shape[1]), self.dtype)
        self._forward = compiled(lambda rows: self.outputs(self.examples.split(rows)), self.spec)

    def tensor(self, values: np.ndarray) -> tf.Tensor:
        """`values` in the dtype that the model computes in."""
        return tf.constant(np.asarray(values, self.dtype.as_numpy_dtype))

    def outputs(self, parts: list[tf.Tensor]) -> tf.Tensor:
        """The chosen output for a flat list of inputs, with shape `(n, k)`."""
        options = {"training": False} if isinstance(self._model, keras.Layer) else {}
        outputs = tf.convert_to_tensor(
            self._select(self._model(self.examples.nest(parts), **options))
        )
        if outputs.shape.rank == 2:
            return outputs
        width = outputs.shape[1:].num_elements() or -1
        return tf.reshape(outputs, (tf.shape(outputs)[0], width))

    def scores(self, parts: list[tf.Tensor]) -> tf.Tensor:
        """Log-probabilities up to a constant for each row, with shape `(n, num_classes)`."""
        with _unchunked(self._model):
            outputs = self.outputs(parts)
        if self._returns_probabilities:
            scores = log_probabilities(outputs)
            if scores is not None:
                return tf.cast(scores, self.dtype)
        outputs = tf.cast(outputs, self.dtype)
        binary = self._probe.shape[1] == 1
        if not self._returns_probabilities:
            return tf.concat([tf.zeros_like(outputs), outputs], axis=1) if binary else outputs
        if binary:
            outputs = tf.concat([1 - outputs, outputs], axis=1)
        return tf.math.log(tf.maximum(outputs, 1e-35))

    def gradient(self, value: tf.Tensor, parts: list[tf.Tensor]) -> tuple[tf.Tensor, np.ndarray]:
        """The gradient of `sum(value)` as packed rows, and which features have one."""
        try:
            gradients = tf.gradients(value, parts)
        except LookupError as error:
            raise ValueError(_NO_GRADIENT) from error
        if all(gradient is None for gradient in gradients):
            raise ValueError(_NO_GRADIENT)
        reached = [gradient is not None for gradient in gradients]
        columns = [
            tf.reshape(
                tf.zeros_like(part) if gradient is None else gradient, (tf.shape(part)[0], -1)
            )
            for gradient, part in zip(gradients, parts, strict=True)
        ]
        return tf.concat(columns, axis=1), self.examples.per_feature(reached, "x")

    def classes(self, outputs: tf.Tensor) -> tf.Tensor:
        """The int64 class that each row of `outputs` stands for, and -1 where it holds NaN."""
        if self._probe.shape[1] == 1:
            classes = tf.cast(outputs[:, 0] > (0.5 if self._returns_probabilities else 0), tf.int64)
        else:
            classes = tf.argmax(outputs, axis=1)
        return tf.where(tf.reduce_any(tf.math.is_nan(outputs), axis=1), np.int64(-1), classes)

    def __call__(self, rows: np.ndarray) -> tf.Tensor:
        """The compiled forward pass."""
        return self._forward(self.tensor(rows))

    @property
    def num_classes(self) -> int:
        """The number of outputs; one output separates two classes."""
        return max(self._probe.shape[1], 2)

    @cached_property
    def is_random(self) -> bool:
        """Whether the model draws random numbers that change its answer."""
        if not any("Random" in name for name in self._operations):
            return False
        rows = self.examples.rows[:_PROBE_SIZE]
        # Saturated probabilities can agree although the draws differ.
        return self._returns_probabilities or not np.array_equal(self(rows), self(rows))

    @contextlib.contextmanager
    def running(self, rng: np.random.Generator) -> Iterator[None]:
        """Restores the model's state on exit, and meanwhile gives it seeds of its own.

        With the model's own seeds, an attack would see the very noise that is served next.
        """
        state = [variable for variable in self._forward.variables if not variable.trainable]
        saved = [tf.identity(variable) for variable in state]
        try:
            self._probe  # noqa: B018  Runs the model once, which shows the variables that move.
            for variable, value in zip(state, saved, strict=True):
                if variable.dtype.is_integer and not np.array_equal(variable.numpy(), value):
                    seed = rng.integers(2**30, size=variable.shape)
                    variable.assign(tf.cast(seed, variable.dtype))
            self._returns_probabilities  # noqa: B018  Settled here, outside any trace.
            yield
        finally:
            for variable, value in zip(state, saved, strict=True):
                variable.assign(value)

    @cached_property
    def _probe(self) -> np.ndarray:
        outputs = self(self.examples.rows[:_PROBE_SIZE])
        if not outputs.dtype.is_floating:
            raise ValueError(
                f"The model returns {outputs.dtype.name}, which has no gradient and no scores. "
                "Pass a model that returns logits or probabilities."
            )
        return outputs.numpy().astype(np.float64)

    @cached_property
    def _operations(self) -> set[str]:
        return operation_types(self._forward.graph)

    @cached_property
    def _returns_probabilities(self) -> bool:
        if self._from_logits is not None:
            return not self._from_logits
        probe = self._probe
        if not ((probe >= 0) & (probe <= 1 + 1e-3)).all():
            return False
        if probe.shape[1] > 1:
            sums_to_one = np.allclose(probe.sum(axis=1), 1, atol=0.02)
            if sums_to_one and self._operations & {"Softmax", "Exp"}:
                return True
        if "Sigmoid" not in self._operations:
            return False
        # A loop over draws hides the last activation; anywhere else it can be looked up.
        return bool(self._operations & {"While", "StatelessWhile"}) or self._ends_in_activation()

    def _ends_in_activation(self) -> bool:
        def look(rows: tf.Tensor) -> bool:
            return log_probabilities(self.outputs(self.examples.split(rows))) is not None

        return bool(compiled(look, self.spec)(self.tensor(self.examples.rows[:1])))

    def _select(self, outputs: Any) -> Any:
        if not isinstance(outputs, (dict, list, tuple)):
            return outputs
        keys: list[Any] = list(outputs if isinstance(outputs, dict) else range(len(outputs)))
        key: Any = keys[0] if self._output is None and len(keys) == 1 else self._output
        if key not in keys:
            raise ValueError(
                f"The model has the outputs {keys}. Choose one with `output=`; got {key!r}."
            )
        return outputs[key]


def compiled(function: Callable[..., Any], *specs: Any) -> Any:
    """`function` as a graph, traced once for arguments of any batch size."""
    return tf.function(function, autograph=False).get_concrete_function(*specs)


@contextlib.contextmanager
def _unchunked(model: Any) -> Iterator[None]:
    """A loop over chunks hides the logits, and saves no memory once a gradient is taken."""
    parts = all_layers(model) if isinstance(model, keras.Layer) else []
    layers = [layer for layer in parts if isinstance(layer, KernelConvoluted)]
    sizes = [layer.chunk_size for layer in layers]
    try:
        for layer in layers:
            layer.chunk_size = None
        yield
    finally:
        for layer, size in zip(layers, sizes, strict=True):
            layer.chunk_size = size


def _keras_inputs(model: Any) -> Any:
    base, _ = base_and_noise(model)
    return base.input_signature if isinstance(base, Reusable) else declared_inputs(base)
