"""The network that runs train, and the weights that each seed starts from.

The network is borrowed, not copied. So freezing, LoRA, vocabularies, schedules and callbacks that
hold a layer work as in the user's own `fit`, and one traced step serves every seed.
"""

import dataclasses
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._adapters.unwrap import base_and_noise
from keras_kcm._core.errors import UsageError
from keras_kcm._core.keras_internals import ThrowawayScope, all_layers
from keras_kcm._core.types import Tensors
from keras_kcm._runs import presets
from keras_kcm._runs.snapshot import Snapshot, own_weights, values_of
from keras_kcm.layers._network.inputs import conform, declared_inputs, require_layer
from keras_kcm.layers._network.network import Network

ModelSource: TypeAlias = str | os.PathLike[str] | keras.Model | Callable[[], keras.Model]
_WITH_STATISTICS = keras.layers.BatchNormalization, keras.layers.SpectralNormalization
_SEED_STRIDE, _SEED_RANGE = 1_000_003, 2**31 - 1


@dataclasses.dataclass
class _Beginning:
    """Of one seed: a model, its state, and the values that then differ."""

    model: keras.Model
    snapshot: Snapshot
    values: list[tuple[keras.Variable, np.ndarray]]


class Start:
    """From a model, a function that builds one, or a `.keras` file. A `KCM` stands for its base.

    Attributes:
        model: As it was given, or what the function built under the seed `first`.
        base: That model without any smoothing.
        kind: "function", "weights" for those that it has, or "fresh" for new trainable layers.
        is_replaced: Whether `load` has brought other weights than those.
    """

    def __init__(
        self, source: ModelSource, keep_weights: bool = True, first: int = 0, compile: bool = False
    ) -> None:
        keras.utils.set_random_seed(first)
        self.kind, self._first = "weights" if keep_weights else "fresh", first
        if isinstance(source, str | os.PathLike):
            source = load(Path(source), compile)
        elif callable(source) and not isinstance(source, keras.Layer):
            self._function, source = source, source()
            self.kind = "function" if keep_weights else "fresh"
            require_layer("model", source)
        if not isinstance(source, keras.Model):
            raise TypeError(
                "`model` must be a Keras model, a function that returns one or the path of a "
                f".keras file, got {source!r}."
            )
        self.model, self.base = source, base_and_noise(source)[0]
        self._seeds: dict[int, _Beginning] = {}
        self._stored: list[tuple[keras.Variable, np.ndarray]] = []
        self._snapshot, self.is_replaced = Snapshot(()), False
        self._outside: list[Snapshot] = []

    def borrow(self, examples: Tensors, with_optimizer: bool) -> None:
        """Builds the model on a batch, and notes its state."""
        self._examples, self._with_optimizer = examples, with_optimizer
        self._outputs(self.model)
        self._snapshot = self._noted(self.model)

    def borrow_too(self, others: Iterable[object]) -> None:
        """Notes the state of what a run may change outside the model."""
        self._outside.append(Snapshot(others))

    def restore(self, snapshot: Snapshot | None = None) -> None:
        """Leaves everything as it was borrowed."""
        for own in (snapshot or self._snapshot, *self._outside):
            own.restore()

    def model_of(self, seed: int) -> keras.Model:
        """The model that this seed trains: `model`, unless a function builds more than weights."""
        return self._beginning(seed).model

    def reset(self, seed: int) -> None:
        """Puts that model at the start of the seed's runs."""
        beginning = self._beginning(seed)
        self.restore(beginning.snapshot)
        for variable, value in (*self._stored, *beginning.values):
            variable.assign(value)
        for variable in self.base.variables if seed and self.kind != "function" else ():
            if _is_a_seed(variable):
                key, count = variable.numpy().tolist()
                variable.assign([(key + seed * _SEED_STRIDE) % _SEED_RANGE, count])

    def save(self, path: Path) -> None:
        self.reset(0)
        with path.open("wb") as file:
            np.savez(file, *values_of(self.base.variables))

    def load(self, path: Path) -> None:
        """From now on, runs start from what `save` wrote, if that fits the model."""
        with np.load(path, allow_pickle=False) as file:
            values = [file[f"arr_{index}"] for index in range(len(file.files))]
        if [value.shape for value in values] == [tuple(v.shape) for v in self.base.variables]:
            self._stored = list(zip(self.base.variables, values, strict=True))
            pairs = (pair for pair in self._stored if not _is_a_seed(pair[0]))
            self.is_replaced = not all(np.array_equal(v.numpy(), value) for v, value in pairs)

    def _beginning(self, seed: int) -> _Beginning:
        if seed not in self._seeds:
            self._seeds[seed] = found = _Beginning(self.model, self._snapshot, [])
            if self.kind == "fresh":
                keras.utils.set_random_seed(seed)
                found.values = [pair for part in all_layers(self.base) for pair in _afresh(part)]
            elif self.kind == "function" and seed != self._first:
                keras.utils.set_random_seed(seed)
                self._seeds[seed] = self._built_again()
        return self._seeds[seed]

    def _built_again(self) -> _Beginning:
        """The first model takes the weights of another, if it then computes the same."""
        self.restore()  # The two may share layers.
        twin = self._function()
        outputs, own = self._outputs(twin), self.base.variables
        values = values_of(base_and_noise(twin)[0].variables)
        if [value.shape for value in values] == [tuple(variable.shape) for variable in own]:
            pairs = zip(own, values, strict=True)
            changes = [(v, value) for v, value in pairs if not np.array_equal(v.numpy(), value)]
            for variable, value in changes:
                variable.assign(value)
            is_same = all(map(np.array_equal, outputs, self._outputs(self.model)))
            self.restore()
            if is_same:
                return _Beginning(self.model, self._snapshot, changes)
        return _Beginning(twin, self._noted(twin), [])

    def _outputs(self, model: keras.Model) -> list[Tensors]:
        return keras.tree.flatten(call(base_and_noise(model)[0], self._examples))

    def _noted(self, model: keras.Model) -> Snapshot:
        model.stop_training = False
        owners = [*all_layers(model), *model.metrics, getattr(model, "loss", None)]
        if self._with_optimizer:
            optimizer = model.optimizer
            if not optimizer.built:
                optimizer.build(base_and_noise(model)[0].trainable_variables)
            owners += [optimizer, getattr(optimizer, "inner_optimizer", None)]
        return Snapshot(owners)


def _is_a_seed(variable: keras.Variable) -> bool:
    return variable.name == "seed_generator_state"


def call(model: keras.Model, examples: Tensors) -> Tensors:
    """The outputs on a batch as `fit` takes it. It builds the model, and changes nothing else."""
    try:
        inputs = conform(examples, declared_inputs(model))
        inputs = keras.tree.map_structure(tf.convert_to_tensor, inputs)
        if not all(layer.built for layer in all_layers(model)):
            Network(model).function(inputs)
        with ThrowawayScope():
            return Network(model).function(inputs)
    except Exception as error:  # The user's own code runs here.
        shapes = keras.tree.map_structure(lambda x: tuple(x.shape[1:]), examples)
        expected = getattr(model, "input_shape", "another shape")
        raise UsageError(
            f"The model fails on examples of shape {shapes} ({type(error).__name__}); it expects "
            f"{expected}. Give it inputs of that shape, or reshape the data."
        ) from error


def _afresh(layer: keras.Layer) -> list[tuple[keras.Variable, np.ndarray]]:
    """New values for what the layer itself learns. A built layer's initialisers would repeat."""
    learns_all = isinstance(layer, _WITH_STATISTICS) and layer.trainable
    if not any(weight.trainable or learns_all for weight in own_weights(layer)):
        return []
    functions = {f.__name__: f for f in vars(layer).values() if hasattr(f, "__code__")}
    try:
        with keras.saving.custom_object_scope(functions):
            twin = type(layer).from_config(layer.get_config())
        twin.build_from_config(layer.get_build_config())
        pairs = zip(own_weights(layer), values_of(own_weights(twin)), strict=True)
        return [(w, value.reshape(w.shape)) for w, value in pairs if w.trainable or learns_all]
    except Exception as error:  # The user's own code runs here.
        raise UsageError(
            f"The layer '{layer.name}' cannot be made anew from its config ({type(error).__name__})"
            ". Keep its weights, or pass a function that builds the model to `kcm.compare`."
        ) from error


def number_afresh(metrics: list[object]) -> None:
    """Keras names each build's metric anew, as auc_1 and auc_2, which no callback monitors."""
    seen: Counter[str] = Counter()
    for metric in (metric for metric in metrics if isinstance(metric, keras.Metric)):
        stem = re.sub(r"_\d+$", "", metric.name)
        if stem.replace("_", "") == type(metric).__name__.lower():
            metric.name = f"{stem}_{seen[stem]}" if seen[stem] else stem
            seen[stem] += 1


def load(path: Path, compile: bool) -> keras.Model:
    if not zipfile.is_zipfile(path):
        raise UsageError(
            f"{path} is missing or is not a whole .keras file. Save it with model.save."
        )
    presets.require_for(path)
    try:
        return keras.saving.load_model(path, compile=compile)
    except (KeyError, TypeError, ValueError) as error:
        if unknown := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
            raise UsageError(
                f"Keras {keras.__version__} does not know the argument {unknown[1]!r} in {path}. "
                "Install the version that saved it. If that argument is the loss's or the "
                "optimiser's, you can instead load the file with `keras.saving.load_model(path, "
                "compile=False)`, compile the model and pass that."
            ) from error
        raise UsageError(
            f"Keras cannot load {path} in safe mode: {str(error)[:200]} For custom or Lambda "
            "layers, pass the model itself to `kcm.compare` in Python."
        ) from error
