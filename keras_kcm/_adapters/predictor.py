"""Any model and its inputs, seen as one graph function from rows to outputs or class scores."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._adapters import logits
from keras_kcm._adapters.examples import Examples
from keras_kcm._adapters.unwrap import base_and_noise, needing_a_graph, network_of, smoothing_layer
from keras_kcm._core.graphs import compiled, operation_types
from keras_kcm._core.types import Specs, Tensors
from keras_kcm.layers._network.facts import Facts
from keras_kcm.layers._network.inputs import conform, declared_inputs, is_stateful
from keras_kcm.layers._network.saved_function import SavedFunction, is_saved_model
from keras_kcm.layers.reusable import Reusable

_SMALLEST_PROBABILITY = 1e-35
_PROBE_SIZE = 8
_NO_GRADIENT = (
    "The model has no gradient with respect to its input: it casts to integers, looks up an "
    "embedding, stops the gradient or leaves TensorFlow. Pass the part after that step, or a "
    "differentiable copy."
)


class Predictor:
    """Calls a Keras model, a loaded SavedModel or a function of tensors, in inference mode.

    Use it inside `running`, which puts back whatever state the model moves. With `under_noise` it
    calls a `KCM`'s base, and keeps the first layers of a 16-bit model in float32, as in training.

    Attributes:
        network: What is known of the model.
        examples: The checked and packed inputs.
        spec: The `tf.TensorSpec` of a batch of packed rows.
    """

    def __init__(
        self,
        model: Any,
        x: Tensors,
        output: str | int | None = None,
        from_logits: bool | None = None,
        under_noise: bool = False,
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
        self.network, self._under_noise = network_of(model), under_noise
        self._facts: Facts | None = None
        shapes = [(None, *shape) for shape in self.examples.shapes]
        self._input_specs = self.examples.nest([tf.TensorSpec(s, self.dtype) for s in shapes])
        with needing_a_graph(model, self._input_specs):
            self._forward = compiled(
                lambda rows: self._evaluate(self.examples.split(rows)), self.spec
            )
        self.facts.require_known(self.network.name)
        self.require_batches_of(len(self.examples))

    def require_batches_of(self, size: int | None) -> None:
        """Raises if the model takes only batches of another size, or remembers earlier ones."""
        own = self._forward.outputs[0].shape[:1].num_elements()
        if is_stateful(self.network.layers):
            raise ValueError(
                f"'{self.network.name}' carries a state from one batch to the next, so each pass "
                "would change its answer. Copy its weights to one built with `stateful=False`."
            )
        if own not in (None, size):
            raise ValueError(
                f"'{self.network.name}' works only for batches of {own}. Copy its weights to one "
                "that takes any number of rows, as with -1 in its `reshape`."
            )

    @property
    def facts(self) -> Facts:
        """Their lists are in the order in which the network declares its inputs."""
        if self._facts is None:
            noisy = [self._under_noise] * len(self.examples.shapes)
            self._facts = self.network.facts(self._input_specs, noisy=noisy)
        return self._facts

    @property
    def has_padding(self) -> bool:
        return any(self.facts.padding)

    def fixed(self, rows: tf.Tensor) -> tf.Tensor:
        """For packed rows, True at padding and at indices, which nothing may move."""
        parts, declared = self.examples.split(rows), self.network.declared
        order = keras.tree.flatten(conform(self.examples.nest(list(range(len(parts)))), declared))
        arranged = keras.tree.flatten(conform(self.examples.nest(parts), declared))
        flags, facts = {}, self.facts
        for index, (own, x) in enumerate(zip(order, arranged, strict=True)):
            padded = facts.padded(index, arranged)
            found = tf.constant(facts.discrete[index]) | (False if padded is None else padded)
            flags[own] = tf.reshape(tf.broadcast_to(found, tf.shape(x)), [tf.shape(x)[0], -1])
        unread = [tf.reshape(tf.ones_like(x, tf.bool), [tf.shape(x)[0], -1]) for x in parts]
        return tf.concat([flags.get(i, all_of_it) for i, all_of_it in enumerate(unread)], 1)

    def tensor(self, values: np.ndarray) -> tf.Tensor:
        """`values` in the dtype that the model computes in."""
        return tf.constant(np.asarray(values, self.dtype.as_numpy_dtype))

    def outputs(self, parts: list[tf.Tensor]) -> tf.Tensor:
        """The chosen output for a flat list of inputs, with shape `(n, k)`."""
        return _as_rows(self._evaluate(parts)[0])

    def scores(self, parts: list[tf.Tensor]) -> tf.Tensor:
        """Log-probabilities up to a constant for each row, with shape `(n, num_classes)`."""
        outputs, behind = self._evaluate(parts)
        exact = self.returns_probabilities and self._has_logits
        scores = tf.cast(_as_rows(behind if exact else outputs), self.dtype)
        binary = self._probe.shape[1] == 1
        if exact or not self.returns_probabilities:
            return tf.concat([tf.zeros_like(scores), scores], axis=1) if binary else scores
        if binary:
            scores = tf.concat([1 - scores, scores], axis=1)
        return tf.math.log(tf.maximum(scores, _SMALLEST_PROBABILITY))

    def require_gradients(self, rows: np.ndarray) -> None:
        """Raises if probabilities have rounded to 0 and 1, and their logits are out of reach."""
        if self._has_logits or not self.returns_probabilities:
            return
        outputs = np.asarray(self(rows), np.float64)
        if outputs.shape[1] == 1:
            outputs = np.hstack([1 - outputs, outputs])
        if (np.sort(outputs, axis=1)[:, -2] <= _SMALLEST_PROBABILITY).any():
            raise ValueError(
                "The model's probabilities round to exactly 0 and 1, where they have no gradient, "
                "so an attack would overstate its robustness. Pass a model that returns logits, "
                "the Keras model itself, or what `tf.saved_model.load` returns for a new export."
            )

    def require_quantities(self) -> None:
        """Raises if the model would round noisy inputs, or read them as indices."""
        if any(map(np.any, self.facts.discrete)):
            raise ValueError(
                "The model reads its input as integers, which would round the noise away. Pass a "
                "model or an export that takes floats, or the part after the embedding."
            )

    def gradient(self, value: tf.Tensor, parts: list[tf.Tensor]) -> tuple[tf.Tensor, np.ndarray]:
        """The gradient of `sum(value)` as packed rows, and which features have one."""
        try:
            gradients = tf.gradients(value, parts)
        except LookupError as error:
            raise ValueError(_NO_GRADIENT) from error
        if all(gradient is None for gradient in gradients) or self._has_only_indices:
            raise ValueError(_NO_GRADIENT)
        reached = [gradient is not None for gradient in gradients]
        columns = [
            tf.reshape(
                tf.zeros_like(part) if gradient is None else gradient, (tf.shape(part)[0], -1)
            )
            for gradient, part in zip(gradients, parts, strict=True)
        ]
        return tf.concat(columns, axis=1), self.examples.per_feature(reached, "x")

    @property
    def _has_only_indices(self) -> bool:
        return all(map(np.all, self.facts.discrete))

    def classes(self, outputs: tf.Tensor) -> tf.Tensor:
        """The int64 class that each row of `outputs` stands for, and -1 where it holds NaN."""
        if self._probe.shape[1] == 1:
            classes = tf.cast(outputs[:, 0] > (0.5 if self.returns_probabilities else 0), tf.int64)
        else:
            classes = tf.argmax(outputs, axis=1)
        return tf.where(tf.reduce_any(tf.math.is_nan(outputs), axis=1), np.int64(-1), classes)

    def __call__(self, rows: np.ndarray) -> tf.Tensor:
        """The compiled forward pass."""
        return _as_rows(self._forward(self.tensor(rows))[0])

    @property
    def num_classes(self) -> int:
        """The number of outputs; one output separates two classes."""
        if sum(size > 1 for size in self._trial[0].shape[1:]) > 1:
            raise ValueError(
                f"The model's output has shape {self._trial[0].shape[1:]} for each example, as in "
                "segmentation, but this is for one class an example. Pass a model or function that "
                "returns `(n, classes)`."
            )
        return max(self._probe.shape[1], 2)

    @cached_property
    def is_random(self) -> bool:
        """Whether the model draws random numbers that change its answer."""
        if not any("Random" in name for name in operation_types(self._forward.graph)):
            return False
        rows = self.examples.rows[:_PROBE_SIZE]
        # Saturated probabilities can agree although the draws differ.
        return self.returns_probabilities or not np.array_equal(self(rows), self(rows))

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
            yield
        finally:
            for variable, value in zip(state, saved, strict=True):
                variable.assign(value)

    @cached_property
    def returns_probabilities(self) -> bool:
        """From `from_logits`, Keras's attached logits, the last activation, or else the values.

        Values decide only where they leave no doubt: probabilities stay within [0, 1] on any
        input, and those of several classes sum to 1.
        """
        if self._from_logits is not None:
            return not self._from_logits
        activation = self.facts.activations.get(self._position)
        if self._has_logits or activation == "sigmoid":
            return True
        if activation == "linear" or not _within_unit(self._probe):
            return False
        if self._probe.shape[1] > 1:
            return bool(np.allclose(self._probe.sum(axis=1), 1, atol=0.02))
        with tf.init_scope():
            if not _within_unit(self._far_outputs()):
                return False
        raise ValueError(
            "The model's one output stays between 0 and 1, and nothing says whether it is a "
            "probability or a small logit. Pass `from_logits=False` or `from_logits=True`, or end "
            "the model in a Dense layer."
        )

    def _far_outputs(self) -> np.ndarray:
        """The outputs on inputs up to far outside the data; none if the model rejects those."""
        rows = self.examples.rows[:_PROBE_SIZE]
        steps = np.random.default_rng(0).normal(size=rows.shape) * (1 + np.abs(rows).max())
        try:
            return np.concatenate([self(rows + size * steps) for size in (1, -1, 30, -30)])
        except tf.errors.InvalidArgumentError:
            return np.zeros(0)

    @cached_property
    def _trial(self) -> tuple[np.ndarray, np.ndarray | None]:
        outputs, behind = self._forward(self.tensor(self.examples.rows[:_PROBE_SIZE]))
        if not outputs.dtype.is_floating:
            raise ValueError(
                f"The model returns {outputs.dtype.name}, which has no gradient and no scores. "
                "Pass a model that returns logits or probabilities."
            )
        return np.asarray(outputs, np.float64), None if behind is None else np.asarray(
            behind, np.float64
        )

    @property
    def _probe(self) -> np.ndarray:
        return self._trial[0].reshape(len(self._trial[0]), -1)

    @cached_property
    def _has_logits(self) -> bool:
        return self._trial[1] is not None and logits.explains(self._trial[1], self._probe)

    def _evaluate(self, parts: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The chosen output, and what may be its logits."""
        inputs = self.examples.nest(parts)
        kept: dict[str, tf.Tensor] = {}
        if isinstance(self._model, SavedFunction):
            outputs, kept = self._model.outputs_and_logits(inputs)
        elif smoothing_layer(self._model) is not None and not self._under_noise:
            outputs = self._model(inputs, training=False)
        else:
            inputs = conform(inputs, self.network.declared)
            outputs = self.network(inputs, facts=self.facts if self._under_noise else None)
        chosen = self._select(outputs)
        self._position = next(
            (i for i, y in enumerate(tf.nest.flatten(outputs)) if y is chosen), -1
        )
        chosen, key = tf.convert_to_tensor(chosen), str(self._position)
        return chosen, kept[key] if key in kept else logits.candidate(chosen)

    def _select(self, outputs: Tensors) -> Tensors:
        if not isinstance(outputs, (dict, list, tuple)):
            return outputs
        keys: list[Any] = list(outputs if isinstance(outputs, dict) else range(len(outputs)))
        key: Any = keys[0] if self._output is None and len(keys) == 1 else self._output
        if key not in keys:
            raise ValueError(
                f"The model has the outputs {keys}. Choose one with `output=`; got {key!r}."
            )
        return outputs[key]


def _as_rows(outputs: tf.Tensor) -> tf.Tensor:
    if outputs.shape.rank == 2:
        return outputs
    return tf.reshape(outputs, (tf.shape(outputs)[0], outputs.shape[1:].num_elements() or -1))


def _within_unit(outputs: np.ndarray) -> bool:
    return not ((outputs < 0) | (outputs > 1 + 1e-3)).any()


def _keras_inputs(model: object) -> Specs:
    base, _ = base_and_noise(model)
    return base.input_signature if isinstance(base, Reusable) else declared_inputs(base)
