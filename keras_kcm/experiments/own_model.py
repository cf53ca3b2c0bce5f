"""A user's own network, as a source of fresh copies to train."""

import hashlib
import json
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_kcm._core.keras_internals import all_layers, get_logits
from keras_kcm.experiments.dataset import Dataset
from keras_kcm.experiments.errors import RunError
from keras_kcm.experiments.heads import Head
from keras_kcm.layers import inspection
from keras_kcm.layers.unwrap import base_and_noise

Source: TypeAlias = str | os.PathLike[str] | keras.Model | Callable[[], keras.Model]
# Parts of a config that differ between two builds of one architecture.
_INCIDENTAL = {"name", "shared_object_id", "keras_history", "input_layers", "output_layers"}


class OwnModel:
    """A `.keras` file, a model or a function that builds one, checked against the data.

    A copy of a file or model keeps its frozen layers and adapted statistics. Trainable layers
    start afresh unless `keep_weights` is set, since they may have seen the held-out examples.
    """

    def __init__(self, source: Source, data: Dataset, keep_weights: bool = False) -> None:
        self._source = _load(Path(source)) if isinstance(source, str | os.PathLike) else source
        if isinstance(self._source, keras.Model):
            self._source = base_and_noise(self._source)[0]
        elif isinstance(self._source, keras.Layer) or not callable(self._source):
            raise TypeError(
                "`model` must be a Keras model, a function that returns one or the path of a "
                f".keras file, got {source!r}."
            )
        self._keep_weights = keep_weights
        self._examples = data.train.inputs(slice(8))
        keras.utils.set_random_seed(0)
        self._sample = self.build()
        self.head = _head(self._call(self._sample), len(data.class_names))
        self.fingerprint = self._fingerprint()

    def build(self) -> keras.Model:
        """A new, built copy, initialised from Keras's global seed."""
        if not isinstance(self._source, keras.Model):
            model = self._source()
            inspection.require_layer("model", model)
            if model is getattr(self, "_sample", None):
                raise RunError("The function returned the same model twice. Build a new one in it.")
            self._call(model)
            return model
        model = _from_config(self._source)
        self._call(model)
        for old, new in self._kept_layers(model):
            store: dict[str, Any] = {}
            old.save_own_variables(store)
            new.load_own_variables(store)
        return model

    def require_unit_pixels(self) -> None:
        """The command line feeds pixels in [0, 1], which a model made for bytes would misread."""
        declared = keras.tree.flatten(inspection.declared_inputs(self._sample))
        shrinks = [
            isinstance(layer, keras.layers.Rescaling) and np.max(np.abs(layer.scale)) < 0.02
            for layer in inspection.entry_layers(self._sample)
        ]
        if any(shrinks) or any(x is not None and x.dtype == "uint8" for x in declared):
            raise RunError(
                "The model expects pixels from 0 to 255, and the command line gives it pixels in "
                "[0, 1]. Leave out its rescaling, or pass your own arrays to `kcm.compare`."
            )

    def _kept_layers(self, copy: keras.Model) -> list[tuple[keras.Layer, keras.Layer]]:
        if not isinstance(self._source, keras.Model) or not self._source.weights:
            return []
        pairs = zip(_weighted_layers(self._source), _weighted_layers(copy), strict=True)
        return [pair for pair in pairs if self._keep_weights or not pair[0].trainable_weights]

    def _call(self, model: keras.Model) -> Any:
        try:
            return model(inspection.conform(self._examples, inspection.declared_inputs(model)))
        except Exception as error:  # The user's own code runs here.
            expected = getattr(model, "input_shape", "another shape")
            raise RunError(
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
        raise RunError(f"{path} is missing or is not a whole .keras file. Save it with model.save.")
    try:
        return keras.saving.load_model(path, compile=False)
    except (KeyError, TypeError, ValueError) as error:
        raise RunError(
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
        raise RunError(
            f"'{model.name}' cannot be rebuilt from its config ({type(error).__name__}). Pass a "
            "function that builds it instead."
        ) from error


def _weighted_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in all_layers(model) if layer.weights]


def _head(outputs: Any, num_classes: int) -> Head:
    widths = (1, 2) if num_classes == 2 else (num_classes,)
    shapes = [tuple(y.shape[1:]) for y in keras.tree.flatten(outputs)]
    if keras.tree.is_nested(outputs) or shapes[0] not in [(width,) for width in widths]:
        raise RunError(
            f"The model's output has shape {shapes[0] if len(shapes) == 1 else shapes}, but the "
            f"data has {num_classes} classes. Give it a single output of one value per class."
        )
    values = np.asarray(outputs, np.float32)
    is_softmax = values.min() >= 0 and np.allclose(values.sum(1), 1, atol=0.02)
    return Head(values.shape[1], logits=not is_softmax and get_logits(outputs) is None)


def _without_incidentals(config: Any) -> Any:
    if isinstance(config, dict):
        return {k: _without_incidentals(v) for k, v in config.items() if k not in _INCIDENTAL}
    return list(map(_without_incidentals, config)) if isinstance(config, list | tuple) else config
