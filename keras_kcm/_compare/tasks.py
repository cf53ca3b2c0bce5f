"""Whether a user's model gives each example one class, and its labels in the form that it takes."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._adapters.labels import class_indices
from keras_kcm._adapters.outputs import returns_probabilities
from keras_kcm._core.errors import UsageError
from keras_kcm._core.types import Tensors
from keras_kcm._runs.copies import call
from keras_kcm._runs.own_model import OTHER_TASKS, task_of
from keras_kcm._runs.task import Task
from keras_kcm.layers._network.network import Network


@contextlib.contextmanager
def as_a_classifier() -> Iterator[None]:
    """Around reading labels for the recipe, which may be another task's targets."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{error} {OTHER_TASKS}") from error


def for_the_recipe(model: keras.Model, batch: Tensors, class_names: list[str] | None) -> Task:
    """Raises unless the model and the batch are of one class an example."""
    x = keras.tree.map_structure(lambda part: part.numpy(), batch[0])
    task = task_of(model, x, len(class_names) if class_names else None)
    with as_a_classifier():
        if keras.tree.is_nested(batch[1]):
            raise UsageError("The examples have several targets.")
        class_indices(batch[1], len(batch[1]), max(task.outputs, 2))
    return dataclasses.replace(
        task, one_hot=task.outputs > 1 and batch[1].shape[1:] == [task.outputs]
    )


def of_a_compiled_model(
    model: keras.Model, loss: Any, batch: Tensors, held_out: Iterable[tf.data.Dataset]
) -> Task | None:
    """From its loss and its last activation. None for regression, several labels or outputs."""
    outputs = keras.tree.flatten(call(model, batch[0]))
    if len(outputs) > 1 or len(outputs[0].shape) != 2:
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


def encoded(batches: tf.data.Dataset, task: Task | None) -> tf.data.Dataset:
    """With class indices as the task's loss takes them."""
    shape = batches.element_spec[1].shape
    if task is None or (shape.rank > 1 and shape[-1] != 1):
        return batches

    def encode(x: Tensors, y: tf.Tensor, *weights: Tensors) -> Tensors:
        return x, task.encode(tf.cast(tf.reshape(y, [-1]), tf.int64)), *weights

    return batches.map(encode)


def class_weights(given: Any, class_names: list[str] | None) -> dict[int, float] | None:
    """By index, from keys that are the labels as the user has them."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise TypeError(f"`class_weight` must be a dict from a class to its weight, got {given!r}.")
    if class_names is None:
        return {int(key): float(weight) for key, weight in given.items()}
    keys = [key if isinstance(key, str) else str(int(key)) for key in given]
    if set(keys) <= set(class_names):
        return {class_names.index(k): float(w) for k, w in zip(keys, given.values(), strict=True)}
    if set(keys) <= set(map(str, range(len(class_names)))):
        return class_weights(given, None)
    raise UsageError(
        f"`class_weight` has the keys {list(given)}, but the classes are {class_names}."
    )
