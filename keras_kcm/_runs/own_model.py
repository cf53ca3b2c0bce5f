"""A user's own classifier, as the recipe trains it."""

import hashlib
import json

import keras
import numpy as np

from keras_kcm._adapters.outputs import returns_probabilities
from keras_kcm._core.errors import UsageError
from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.types import Tensors
from keras_kcm._data.dataset import Dataset
from keras_kcm._runs.copies import Copies, call
from keras_kcm._runs.task import Task
from keras_kcm.layers._network.inputs import declared_inputs

OTHER_TASKS = (
    "For another task than one class an example, compile the model, and pass it to `kcm.compare` "
    "without the recipe's options."
)
# Parts of a config that differ between two builds of one architecture.
_INCIDENTAL = {"name", "shared_object_id", "keras_history", "input_layers", "output_layers"}


class OwnModel:
    """Copies of it, checked against the data.

    With `takes_bytes`, a copy first multiplies its pixels by 255.

    Attributes:
        fingerprint: Of its config and its kept weights.
        computation: Of what it computes, which the config shows only in part.
    """

    def __init__(self, copies: Copies, data: Dataset, takes_bytes: bool = False) -> None:
        self._copies, self._takes_bytes = copies, takes_bytes
        self._examples = data.train.inputs(slice(8))
        sample, self.computation = copies.sample(self._examples)
        self._sample = self._taking_pixels(sample)
        self.task = task_of(self._sample, self._examples, len(data.class_names))
        self.fingerprint = self._fingerprint()

    def build(self) -> keras.Model:
        """A new, built copy, initialised from Keras's global seed."""
        return self._taking_pixels(self._copies.build(self._examples))

    def require_known_pixels(self, is_stated: bool) -> None:
        """Images are read as floats in [0, 1], which a model made for bytes would misread."""
        declared = keras.tree.flatten(declared_inputs(self._sample))
        if any(x is not None and x.dtype == "uint8" for x in declared):
            raise UsageError(
                "The model's input is uint8, and the command line gives it floats. Declare it as "
                "float32 and add `pixel_max=255`, or pass your own arrays to `kcm.compare`."
            )
        rescales = any(
            isinstance(part, keras.layers.Rescaling) for part in all_layers(self._sample)
        )
        if rescales and not is_stated:
            raise UsageError(
                "The model has a Rescaling layer. Add `pixel_max=255` if it takes pixels from 0 to "
                "255, or `pixel_max=1` if it takes them in [0, 1]."
            )

    def _taking_pixels(self, model: keras.Model) -> keras.Model:
        if not self._takes_bytes:
            return model
        pixels = keras.Input(self._examples.shape[1:], name="image")
        return keras.Model(pixels, model(keras.layers.Rescaling(255.0)(pixels)))

    def _fingerprint(self) -> str:
        config = _without_incidentals(keras.saving.serialize_keras_object(self._sample))
        digest = hashlib.sha256(json.dumps(config, sort_keys=True, default=repr).encode())
        for weight in self._sample.get_weights():  # Seeded, so fresh ones repeat too.
            digest.update(np.asarray(weight).tobytes())
        return digest.hexdigest()[:16]


def task_of(model: keras.Model, examples: Tensors, num_classes: int | None) -> Task:
    """Raises unless `model` is a classifier, and of `num_classes` if that is known."""
    outputs = call(model, examples)
    shapes = [tuple(y.shape[1:]) for y in keras.tree.flatten(outputs)]
    widths = (1, 2) if num_classes == 2 else (num_classes,) if num_classes else shapes[0][:1]
    if keras.tree.is_nested(outputs) or shapes[0] not in [(width,) for width in widths]:
        classes = f", but the data has {num_classes} classes" if num_classes else ""
        raise UsageError(
            f"The model's output has shape {shapes[0] if len(shapes) == 1 else shapes}{classes}. "
            f"Give it a single output of one value per class. {OTHER_TASKS}"
        )
    try:
        return Task(shapes[0][0], logits=not returns_probabilities(model, examples))
    except (TypeError, ValueError) as error:
        raise UsageError(
            "Nothing says whether the model returns logits or probabilities. End it in a Dense "
            "layer, with no activation or with a sigmoid or a softmax."
        ) from error


def _without_incidentals(config: object) -> object:
    if isinstance(config, dict):
        return {k: _without_incidentals(v) for k, v in config.items() if k not in _INCIDENTAL}
    return list(map(_without_incidentals, config)) if isinstance(config, list | tuple) else config
