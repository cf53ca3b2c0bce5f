"""What a network is trained to do: its labels, loss and metric, and how its outputs are read."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm import losses
from keras_kcm._adapters.labels import class_indices
from keras_kcm._adapters.outputs import returns_probabilities
from keras_kcm._core.errors import UsageError
from keras_kcm._core.types import Tensors
from keras_kcm._runs.start import call
from keras_kcm.layers._network.inputs import conform, declared_inputs
from keras_kcm.layers._network.network import Network


@dataclasses.dataclass(frozen=True)
class Task:
    """One output per class, or a single one for two classes.

    Attributes:
        logits: False if the network ends in a softmax or a sigmoid.
        hinge: A single output is a margin, trained on the labels -1 and +1.
        one_hot: Several outputs are trained on one-hot labels, which Mixup can blend.
        smoothing: The share of each label that is spread over all classes.
    """

    outputs: int
    logits: bool = True
    hinge: bool = False
    one_hot: bool = False
    smoothing: float = 0.0

    def encode(self, y: tf.Tensor) -> tf.Tensor:
        """From class indices to what the loss takes."""
        if self.outputs > 1:
            return tf.one_hot(y, self.outputs) if self.one_hot else y
        labels = tf.cast(y, tf.float32)[:, None]
        return 2 * labels - 1 if self.hinge else labels

    def encoded(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        """With that done to their labels, unless those are one-hot already."""
        shape = batches.element_spec[1].shape
        if shape.rank > 1 and shape[-1] != 1:
            return batches

        @tf.autograph.experimental.do_not_convert
        def encode(x: Tensors, y: tf.Tensor, *weights: Tensors) -> Tensors:
            return x, self.encode(tf.cast(tf.reshape(y, [-1]), tf.int64)), *weights

        return batches.map(encode)

    def loss(self) -> keras.Loss:
        if self.hinge:
            return losses.Hinge()
        if self.outputs == 1:
            return keras.losses.BinaryCrossentropy(self.logits, self.smoothing)
        if self.one_hot:
            return keras.losses.CategoricalCrossentropy(self.logits, self.smoothing)
        return keras.losses.SparseCategoricalCrossentropy(from_logits=self.logits)

    def metric(self) -> keras.Metric | str:
        """Keras's own "accuracy" would cut a single logit at 1/2."""
        if self.outputs > 1:
            return "accuracy"
        return keras.metrics.MeanMetricWrapper(
            lambda y, outputs: tf.cast((y > 0) == self._is_second_class(outputs), tf.float32),
            name="accuracy",
        )

    def classes(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(-1) if self.outputs > 1 else self._is_second_class(outputs[:, 0])

    def _is_second_class(self, outputs: np.ndarray | tf.Tensor) -> np.ndarray | tf.Tensor:
        return outputs > (0 if self.logits else 0.5)


@contextlib.contextmanager
def as_a_classifier() -> Iterator[None]:
    """Around checks for the recipe, which the user may not have meant to ask for."""
    try:
        yield
    except UsageError as error:
        raise UsageError(
            f"{error} For another task than one class an example, compile the model, and pass it "
            "to `kcm.compare` without the recipe's options."
        ) from error


def for_the_recipe(model: keras.Model, batch: Tensors, class_names: list[str] | None) -> Task:
    """Raises unless the model and the batch are of one class an example."""
    outputs, count = call(model, batch[0]), len(class_names or ())
    shapes = [tuple(y.shape[1:]) for y in keras.tree.flatten(outputs)]
    widths = (1, 2) if count == 2 else (count,) if count else shapes[0][:1]
    with as_a_classifier():
        if keras.tree.is_nested(outputs) or shapes[0] not in [(width,) for width in widths]:
            classes = f", but the data has {count} classes" if count else ""
            raise UsageError(
                f"The model's output has shape {shapes[0] if len(shapes) == 1 else shapes}"
                f"{classes}. Give it a single output of one value per class."
            )
        if len(batch) < 2 or keras.tree.is_nested(batch[1]):
            raise UsageError("The examples have several targets, or none.")
        class_indices(batch[1], len(batch[1]), max(width := shapes[0][0], 2))
    x = keras.tree.map_structure(np.asarray, conform(batch[0], declared_inputs(model)))
    activation = Network(model).facts(batch[0]).activations.get(0)
    try:
        is_bounded = activation != "linear" and (activation or returns_probabilities(model, x))
    except (TypeError, ValueError) as error:
        raise UsageError(
            "Nothing says whether the model returns logits or probabilities. End it in a Dense "
            "layer, with no activation or with a sigmoid or a softmax."
        ) from error
    return Task(width, logits=not is_bounded, one_hot=width > 1 and batch[1].shape[1:] == [width])


def of_a_compiled_model(
    model: keras.Model, loss: Any, batch: Tensors, held_out: Iterable[tf.data.Dataset]
) -> Task | None:
    """From its loss and its last activation. None for regression, several labels or outputs."""
    outputs = keras.tree.flatten(call(model, batch[0]))
    if len(batch) < 2 or len(outputs) > 1 or len(outputs[0].shape) != 2:
        return None
    loss, width = keras.tree.flatten(loss)[0], outputs[0].shape[1]
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    name, activation = (
        name.lower().replace("_", ""),
        Network(model).facts(batch[0]).activations.get(0),
    )
    is_binary = width == 1 and name.startswith(("binary", "bce"))
    is_categorical = "categorical" in name or activation == "softmax"
    if not (is_binary or (is_categorical and width > 1)):
        return None
    stated = loss.get_config().get("from_logits") if isinstance(loss, keras.Loss) else None
    is_bounded = activation in ("softmax", "sigmoid")
    try:
        for _, y, *_ in itertools.chain(*held_out):
            class_indices(targets := keras.tree.flatten(y)[0], len(targets), max(width, 2))
        if stated is None and activation != "linear" and not is_bounded:
            stated = not returns_probabilities(
                model, keras.tree.map_structure(np.asarray, batch[0])
            )
    except (TypeError, ValueError):  # Soft or ignored labels, or outputs that could be either.
        return None
    takes_logits = bool(stated) or activation == "linear"
    one_hot = width > 1 and "categorical" in name and "sparse" not in name
    return Task(width, logits=takes_logits and not is_bounded, one_hot=one_hot)
