"""Fresh copies of a user's model."""

import contextlib
import itertools
import os
import re
import tempfile
import types
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._adapters.unwrap import base_and_noise
from keras_kcm._core import digests, keras_internals
from keras_kcm._core.errors import UsageError
from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.types import Config, Tensors
from keras_kcm.layers._network.inputs import conform, declared_inputs, require_layer
from keras_kcm.layers._network.network import Network

ModelSource: TypeAlias = str | os.PathLike[str] | keras.Model | Callable[[], keras.Model]
_WITH_STATISTICS = keras.layers.BatchNormalization, keras.layers.SpectralNormalization
_USE_A_FUNCTION = "Pass a function that builds and compiles the model instead."


class Copies:
    """Of a `.keras` file, a model or a function that builds one. A `KCM` stands for its base.

    A copy of a file or model keeps its frozen weights, adapted statistics and vocabularies.
    Trainable layers start afresh unless `keep_weights` is set, since they may have seen the
    held-out examples.

    Attributes:
        original: The model as it was given, or the function's first. It is never trained.
        base: That model without any smoothing.
    """

    def __init__(
        self, source: ModelSource, keep_weights: bool = False, with_compile: bool = False
    ) -> None:
        self._function, self._keep_weights = None, keep_weights
        if isinstance(source, str | os.PathLike):
            source = _load(Path(source), with_compile)
        elif callable(source) and not isinstance(source, keras.Layer):
            self._function, source = source, source()
            require_layer("model", source)
        if not isinstance(source, keras.Model):
            raise TypeError(
                "`model` must be a Keras model, a function that returns one or the path of a "
                f".keras file, got {source!r}."
            )
        self.original, self.base = source, base_and_noise(source)[0]

    def build(self, examples: Tensors) -> keras.Model:
        """A new, built copy, initialised from Keras's global seed."""
        return self._build(examples)[0]

    def build_compiled(self, examples: Tensors) -> tuple[keras.Model, Config]:
        """The same, with the arguments of its `compile`. The optimiser has taken no step."""
        model, compiled_one = self._build(examples)
        arguments = keras_internals.compile_arguments(compiled_one)
        if not self._function and (old := arguments["optimizer"]) is not None:
            new = arguments["optimizer"] = _rebuilt(old, [old, getattr(old, "inner_optimizer", 0)])
            flags, names = keras_internals.decay_exclusions(old, self.base.weights)
            if any(flags) or names:
                spared = list(itertools.compress(model.weights, flags))
                getattr(new, "inner_optimizer", new).exclude_from_weight_decay(spared, names)
        if self._function:
            _number_afresh(
                keras.tree.flatten([arguments["metrics"], arguments["weighted_metrics"]])
            )
        return model, arguments

    def sample(self, examples: Tensors) -> tuple[keras.Model, str]:
        """A copy from seed 0, and a digest of all in it that bears on training."""
        keras.utils.set_random_seed(0)
        model = self.build(examples)
        graph = _graph_digest(model, examples)
        if not self._function and self.base.built and graph != _graph_digest(self.base, examples):
            raise UsageError(
                f"'{model.name}', rebuilt from its config, computes something else: a `get_config` "
                f"leaves out an argument, or the model was changed afterwards. {_USE_A_FUNCTION}"
            )
        words = [p.get_vocabulary() for p in all_layers(model) if hasattr(p, "get_vocabulary")]
        rules = [(w.trainable, w.constraint) for w in model.weights]
        return model, digests.digest(graph, model.get_weights(), words, digests.of_code(rules))

    def _build(self, examples: Tensors) -> tuple[keras.Model, keras.Model]:
        """The copy, and the model whose `compile` speaks for it."""
        if self._function:
            made = self._function()
            model = base_and_noise(made)[0]
            if {id(w) for w in model.trainable_weights} & {id(w) for w in self.base.weights}:
                raise UsageError(
                    "The function returned the same model twice, or one with the same trainable "
                    "layers. Build new ones in it."
                )
            call(model, examples)
            return model, made
        model = _rebuilt(self.base, all_layers(self.base))
        pairs = _pairs(self.base, model)
        for old, new in pairs:
            if hasattr(old, "get_vocabulary"):
                with tempfile.TemporaryDirectory() as folder:
                    old.save_assets(folder)
                    new.load_assets(folder)
        call(model, examples)
        pairs = _pairs(self.base, model) or pairs  # A layer may make others as it is built.
        if self.base.weights and not pairs and _parts(self.base):
            raise UsageError(f"A copy of '{model.name}' has other layers. {_USE_A_FUNCTION}")
        for old, new in pairs:
            _keep(old, new, self._keep_weights)
        return model, self.original


def _parts(model: keras.Model) -> list[keras.Layer]:
    """Without those that only wire others together, which come and go as a model is built."""
    wiring = keras.layers.InputLayer | keras.Sequential | keras.Function
    return [layer for layer in all_layers(model) if not isinstance(layer, wiring)]


def _pairs(original: keras.Model, copy: keras.Model) -> list[tuple[keras.Layer, keras.Layer]]:
    """Empty unless the two have the same layers."""
    old, new = _parts(original), _parts(copy)
    return list(zip(old, new, strict=True)) if [*map(type, old)] == [*map(type, new)] else []


def _keep(old: keras.Layer, new: keras.Layer, everything: bool) -> None:
    """Copies a layer's own frozen weights, and which are frozen."""
    if not old.weights or len(old.weights) != len(new.weights):
        return
    within = {id(weight) for part in all_layers(old)[1:] for weight in part.weights}
    everything = everything or not old.trainable_weights
    learns_statistics = isinstance(old, _WITH_STATISTICS)
    if everything and not getattr(old, "lora_enabled", False):  # Loading would merge its factors.
        store: dict[str, np.ndarray] = {}
        old.save_own_variables(store)
        new.load_own_variables(store)
    for weight, copy in zip(old.weights, new.weights, strict=True):
        if id(weight) not in within:
            if everything or not (weight.trainable or learns_statistics):
                copy.assign(weight.numpy())
            copy.trainable = weight.trainable


def _number_afresh(metrics: list[object]) -> None:
    """Keras would name each build's metric anew, as auc_1 and auc_2, which no callback monitors."""
    seen: Counter[str] = Counter()
    for metric in (metric for metric in metrics if isinstance(metric, keras.Metric)):
        stem = re.sub(r"_\d+$", "", metric.name)
        if stem.replace("_", "") == type(metric).__name__.lower():
            metric.name = f"{stem}_{seen[stem]}" if seen[stem] else stem
            seen[stem] += 1


def call(model: keras.Model, examples: Tensors) -> Tensors:
    """The outputs on a batch as `fit` takes it. It builds the model."""
    try:
        inputs = conform(examples, declared_inputs(model))
        return Network(model).function(keras.tree.map_structure(tf.convert_to_tensor, inputs))
    except Exception as error:  # The user's own code runs here.
        shapes = keras.tree.map_structure(lambda x: tuple(x.shape[1:]), examples)
        expected = getattr(model, "input_shape", "another shape")
        raise UsageError(
            f"The model fails on examples of shape {shapes} ({type(error).__name__}); it expects "
            f"{expected}. Give it inputs of that shape, or reshape the data."
        ) from error


def _graph_digest(model: keras.Model, examples: Tensors) -> str:
    """Configs leave out a subclass's code, so this reads what a pass does, in both modes."""
    inputs = conform(examples, declared_inputs(model))
    network = Network(model).function

    def both(x: Tensors) -> Tensors:
        return network(x, training=True), network(x, training=False), model.losses

    specs = keras.tree.map_structure(lambda x: tf.TensorSpec.from_tensor(tf.constant(x)), inputs)
    return digests.of_graph(tf.function(both).get_concrete_function(specs), all_layers(model))


def _load(path: Path, with_compile: bool) -> keras.Model:
    if not zipfile.is_zipfile(path):
        raise UsageError(
            f"{path} is missing or is not a whole .keras file. Save it with model.save."
        )
    try:
        return keras.saving.load_model(path, compile=with_compile)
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


def _rebuilt(original: Any, parts: list[Any]) -> Any:
    """From its config, with the very classes and functions that its `parts` hold."""
    values = [*parts, *(v for part in parts for v in getattr(part, "__dict__", {}).values())]
    classes = {type(v).__name__: type(v) for v in values if hasattr(type(v), "from_config")}
    functions = [v for v in values if isinstance(v, types.FunctionType)]
    try:
        with _named_apart(functions) as named:
            config = keras.saving.serialize_keras_object(original)
            config.pop("compile_config", None)
            return keras.saving.deserialize_keras_object(config, classes | named)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise UsageError(
            f"'{original.name}' cannot be rebuilt from its config ({type(error).__name__}). "
            f"{_USE_A_FUNCTION}"
        ) from error


@contextlib.contextmanager
def _named_apart(functions: list[types.FunctionType]) -> Iterator[dict[str, types.FunctionType]]:
    """Keras finds a function by its name. Two may share one, and a lambda loses its globals."""
    own = {f"function_{id(f)}": f for f in functions if not f.__module__.startswith("keras.")}
    before = {name: function.__name__ for name, function in own.items()}
    for name, function in own.items():
        function.__name__ = name
    try:
        yield own
    finally:
        for name, function in own.items():
            function.__name__ = before[name]
