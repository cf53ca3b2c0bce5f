"""A user's own network, as a source of fresh copies to train."""

import hashlib
import json
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._adapters.outputs import returns_probabilities
from keras_kcm._core.errors import UsageError
from keras_kcm._core.keras_internals import all_layers
from keras_kcm._data.dataset import Dataset
from keras_kcm._runs.task import Task
from keras_kcm.layers import inspection
from keras_kcm.layers.unwrap import base_and_noise

ModelSource: TypeAlias = str | os.PathLike[str] | keras.Model | Callable[[], keras.Model]
# Parts of a config that differ between two builds of one architecture.
_INCIDENTAL = {"name", "shared_object_id", "keras_history", "input_layers", "output_layers"}


class OwnModel:
    """A `.keras` file, a model or a function that builds one, checked against the data.

    A copy of a file or model keeps its frozen layers and adapted statistics. Trainable layers
    start afresh unless `keep_weights` is set, since they may have seen the held-out examples.
    With `takes_bytes`, a copy first multiplies its pixels by 255.
    """

    def __init__(
        self,
        source: ModelSource,
        data: Dataset,
        keep_weights: bool = False,
        takes_bytes: bool = False,
    ) -> None:
        self._source = _load(Path(source)) if isinstance(source, str | os.PathLike) else source
        if isinstance(self._source, keras.Model):
            self._source = base_and_noise(self._source)[0]
        elif isinstance(self._source, keras.Layer) or not callable(self._source):
            raise TypeError(
                "`model` must be a Keras model, a function that returns one or the path of a "
                f".keras file, got {source!r}."
            )
        self._keep_weights, self._takes_bytes = keep_weights, takes_bytes
        self._examples = data.train.inputs(slice(8))
        keras.utils.set_random_seed(0)
        self._sample = self.build()
        self.task = _task(
            self._sample, self._examples, self._call(self._sample), len(data.class_names)
        )
        self.fingerprint = self._fingerprint()

    def build(self) -> keras.Model:
        """A new, built copy, initialised from Keras's global seed."""
        if not isinstance(self._source, keras.Model):
            model = self._source()
            inspection.require_layer("model", model)
            if model is getattr(self, "_sample", None):
                raise UsageError(
                    "The function returned the same model twice. Build a new one in it."
                )
            self._call(model)
            return model
        model = _from_config(self._source)
        self._call(model)
        for old, new in self._kept_layers(model):
            store: dict[str, np.ndarray] = {}
            old.save_own_variables(store)
            new.load_own_variables(store)
        if not self._takes_bytes:
            return model
        pixels = keras.Input(self._examples.shape[1:], name="image")
        return keras.Model(pixels, model(keras.layers.Rescaling(255.0)(pixels)))

    def require_known_pixels(self, is_stated: bool) -> None:
        """Images are read as floats in [0, 1], which a model made for bytes would misread."""
        declared = keras.tree.flatten(inspection.declared_inputs(self._sample))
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

    def _kept_layers(self, copy: keras.Model) -> list[tuple[keras.Layer, keras.Layer]]:
        if not isinstance(self._source, keras.Model) or not self._source.weights:
            return []
        pairs = zip(_weighted_layers(self._source), _weighted_layers(copy), strict=True)
        return [pair for pair in pairs if self._keep_weights or not pair[0].trainable_weights]

    def _call(self, model: keras.Model) -> tf.Tensor:
        try:
            return model(inspection.conform(self._examples, inspection.declared_inputs(model)))
        except Exception as error:  # The user's own code runs here.
            expected = getattr(model, "input_shape", "another shape")
            raise UsageError(
                f"The model fails on examples of shape {self._examples.shape[1:]} "
                f"({type(error).__name__}); it expects {expected}. Give it one input of that "
                "shape, or reshape the data."
            ) from error

    def _fingerprint(self) -> str:
        """Tells a resume whether the architecture and the kept weights are the same."""
        config = _without_incidentals(keras.saving.serialize_keras_object(self._sample))
        digest = hashlib.sha256(json.dumps(config, sort_keys=True, default=repr).encode())
        for weight in self._sample.get_weights():  # Seeded, so fresh ones repeat too.
            digest.update(np.asarray(weight).tobytes())
        return digest.hexdigest()[:16]


def _load(path: Path) -> keras.Model:
    if not zipfile.is_zipfile(path):
        raise UsageError(
            f"{path} is missing or is not a whole .keras file. Save it with model.save."
        )
    try:
        return keras.saving.load_model(path, compile=False)
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"Keras cannot load {path} in safe mode: {str(error)[:200]} For custom or Lambda "
            "layers, pass the model itself to `kcm.compare` in Python."
        ) from error


def _from_config(model: keras.Model) -> keras.Model:
    classes = {type(layer).__name__: type(layer) for layer in all_layers(model)}
    try:
        config = keras.saving.serialize_keras_object(model)
        config.pop("compile_config", None)
        return keras.saving.deserialize_keras_object(config, classes)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise UsageError(
            f"'{model.name}' cannot be rebuilt from its config ({type(error).__name__}). Pass a "
            "function that builds it instead."
        ) from error


def _weighted_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in all_layers(model) if layer.weights]


def _task(model: keras.Model, examples: np.ndarray, outputs: tf.Tensor, num_classes: int) -> Task:
    widths = (1, 2) if num_classes == 2 else (num_classes,)
    shapes = [tuple(y.shape[1:]) for y in keras.tree.flatten(outputs)]
    if keras.tree.is_nested(outputs) or shapes[0] not in [(width,) for width in widths]:
        raise UsageError(
            f"The model's output has shape {shapes[0] if len(shapes) == 1 else shapes}, but the "
            f"data has {num_classes} classes. Give it a single output of one value per class."
        )
    try:
        return Task(shapes[0][0], logits=not returns_probabilities(model, examples))
    except ValueError as error:
        raise UsageError(
            "Nothing says whether the model returns logits or probabilities. End it in a Dense "
            "layer, with no activation or with a sigmoid or a softmax."
        ) from error


def _without_incidentals(config: object) -> object:
    if isinstance(config, dict):
        return {k: _without_incidentals(v) for k, v in config.items() if k not in _INCIDENTAL}
    return list(map(_without_incidentals, config)) if isinstance(config, list | tuple) else config
