"""A wrapped model as every tool sees it."""

import contextlib
import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.keras_internals import all_layers, get_mask, with_mask
from keras_kcm._core.types import Specs, Tensors
from keras_kcm.layers._network import coverage, cut, graph, outputs, precision, probe
from keras_kcm.layers._network.facts import Facts, from_a_trace
from keras_kcm.layers._network.inputs import conform, declared_inputs
from keras_kcm.layers._network.preprocessor import Preprocessed, has_preprocessor
from keras_kcm.layers._network.trace import Trace, in_a_thread

# For the axes of any size, in turn: sizes that most strides divide. A trace costs no memory.
_TRACED_SIZE, _RUN_SIZE = 1920, 64


class Network:
    """The function that a model's `predict` computes, what is known of it, and its parts.

    It changes no layer, and may be used from several threads.

    Args:
        model: A Keras layer or model, or a function of tensors.

    Attributes:
        function: `model`, or a twin with its weights that preprocesses and reads floats whole.
        preprocessed: That twin, if it has a KerasHub task's preprocessor.
        declared: The symbolic inputs of `function`, if it has any.
    """

    def __init__(self, model: Any) -> None:
        self.name = getattr(model, "name", "model")
        task = model.task() if isinstance(model, Preprocessed) else model
        self._graph = model.model if isinstance(model, Preprocessed) else model
        self.preprocessed = Preprocessed(task, self._graph) if has_preprocessor(task) else None
        self.function = self.preprocessed or graph.reading_floats(self._graph)
        self.declared = declared_inputs(self.function)
        self._facts: dict[object, Facts] = {}
        self._lock = threading.Lock()

    @property
    def layers(self) -> list[keras.Layer]:
        return all_layers(self.function) if isinstance(self.function, keras.Layer) else []

    def __call__(self, inputs: Tensors, training: bool = False, facts: Facts | None = None) -> Any:
        """With the `facts` for noisy inputs, its first layers do not round the noise away."""
        options = {"training": training} if isinstance(self.function, keras.Layer) else {}
        if facts is None or not facts.in_float32:
            return self.function(inputs, **options)
        with precision.in_float32(facts.in_float32):
            return precision.restore(self.function(inputs, **options), facts.output_dtypes)

    def cut(self, name: str) -> tuple["Network", "Network"]:
        """What comes up to the layer with that name or path, and what comes after it."""
        front, back = cut.cut(self._graph, graph.find(self._graph, name, "at"))
        after = Network(back)
        # Its layers hand masks on as they did, so Keras need not warn that it drops them.
        after.function.supports_masking, after.function.compute_mask = True, lambda *_: None
        return Network(self._preprocessing(front)), after

    @staticmethod
    def check_cut(model: keras.Layer, name: str) -> None:
        """Raises unless `model` has a layer of that name. It need not be built."""
        graph.find(model.model if isinstance(model, Preprocessed) else model, name, "at")

    def up_to(self, name: str | int) -> keras.Layer:
        """A model that ends with the layer of that name, path or index."""
        if isinstance(name, int) and graph.is_its_graph(self._graph):
            name = self._graph.get_layer(index=name).name
        layer = graph.find(self._graph, str(name), "output_layer")
        return self._preprocessing(graph.up_to(next(graph.routes(self._graph, layer))))

    def features(self) -> str | None:
        """The path of the layer named `features`, or else of that before the head, if any."""
        if not graph.is_its_graph(self._graph):
            return None
        paths = (path for path, _ in graph.paths(self._graph))
        named = [path for path in paths if path.rpartition("/")[2] == "features"]
        return min(named, key=len) if named else graph.before_the_head(self._graph)

    def embeddings(self) -> list[str]:
        """The paths of the embeddings that the graph calls."""
        found = graph.paths(self._graph) if graph.is_its_graph(self._graph) else ()
        return [path for path, layer in found if isinstance(layer, keras.layers.Embedding)]

    def _preprocessing(self, part: keras.Model) -> keras.Layer:
        return Preprocessed(self.preprocessed.task(), part) if self.preprocessed else part

    def facts(self, inputs: Tensors, training: bool = False, noisy: Sequence[bool] = ()) -> Facts:
        """On real or symbolic inputs like these, of which those marked `noisy` get noise.

        They are found once for each mode, and again when the inputs have doubled in size.
        """
        inputs, layers = conform(inputs, self.declared), self.layers
        flat, narrow = keras.tree.flatten(inputs), precision.narrow_layers(layers)
        noisy = noisy if narrow and noisy else [False] * len(flat)
        mode = (training, *noisy, *map(id, narrow), *(layer.trainable for layer in layers))
        key = mode, tuple(map(_kind, flat))
        with self._lock:
            known = self._facts.get(key)
            if known is None or not known.fit(flat) or (known.is_provisional and _are_real(flat)):
                function = functools.partial(self, training=training)
                job = functools.partial(self._find, function, layers, inputs, noisy)
                self._facts[key] = in_a_thread(job, layers)
            return self._facts[key]

    def forms(
        self, specs: Specs, shifted: Sequence[Sequence[int]]
    ) -> tuple[list[tuple[int, ...]], list[outputs.Form]]:
        """The shapes of flat trial inputs like `specs`, and the forms of their outputs.

        `shifted` has the axes of each input along which their coverage is wanted.
        """

        def sized(unit: int) -> Specs:
            def one(spec: keras.KerasTensor) -> keras.KerasTensor:
                sizes = itertools.count(unit, unit)
                shape = [spec.shape[0] or 1, *(n or next(sizes) for n in spec.shape[1:])]
                return keras.KerasTensor(shape, "float32" if spec.dtype == "uint8" else spec.dtype)

            return keras.tree.map_structure(one, specs)

        def find() -> tuple[list[tuple[int, ...]], list[outputs.Form]]:
            found: list[Tensors] = []

            def function(inputs: Tensors) -> Tensors:
                found.append(self(inputs))
                return found[-1]

            try:
                trace = Trace(function, given := sized(_TRACED_SIZE))
                for y in trace.outputs:
                    y.shape[1:].assert_is_fully_defined()
                maps = [outputs.unflattened(trace, y) for y in trace.outputs]
                shares = coverage.of_outputs(trace, shifted)
            except Exception:  # The user's code may need real values, or hide its sizes.
                function(probe.ones_like(given := sized(_RUN_SIZE)))
                maps = [None] * len(keras.tree.flatten(found[-1]))
                shares = [math.inf] * len(maps)
            paths, flat = zip(*keras.tree.flatten_with_path(found[-1]), strict=True)
            names = ["/".join(map(str, path)) or "output" for path in paths]
            if not isinstance(found[-1], dict):
                names = getattr(self._graph, "output_names", names)
            forms = map(outputs.Form, names, (tuple(y.shape) for y in flat), maps, shares)
            return [tuple(x.shape) for x in keras.tree.flatten(given)], list(forms)

        return in_a_thread(find, self.layers)

    def _find(
        self,
        function: Callable[[Tensors], Tensors],
        layers: list[keras.Layer],
        inputs: Tensors,
        noisy: Sequence[bool],
    ) -> Facts:
        """Each failure is of the user's code, which may need more than that attempt gives it."""
        attempts = list(self._specs(inputs))
        for specs in attempts:
            try:
                trace = Trace(function, specs)
            except Exception:
                continue
            found = from_a_trace(function, layers, trace, specs, noisy)
            if any(
                "PyFunc" in op.type and op.inputs and op.inputs[0].dtype.is_floating
                for op in trace.operations
            ):
                with contextlib.suppress(Exception):  # The trace does not see into Python code.
                    hidden = probe.find_indices(function, probe.ones_like(specs))
                    found = dataclasses.replace(
                        found, discrete=list(map(np.logical_or, found.discrete, hidden))
                    )
            return found
        for specs in attempts[len(attempts) // 2 :]:
            with contextlib.suppress(Exception):
                return probe.without_a_trace(function, layers, probe.ones_like(specs))
        if _are_real(keras.tree.flatten(inputs)):
            return probe.without_a_trace(function, layers, inputs)
        return probe.provisional(layers, attempts[-1])

    def _specs(self, inputs: Tensors) -> Iterator[Specs]:
        """From the most telling: any batch size, and floats for whatever may be a quantity."""
        flat, declared = keras.tree.flatten(inputs), keras.tree.flatten(self.declared)
        given = ["" if x is None else tf.as_dtype(x.dtype).name for x in flat]
        floats = [name if name in ("string", "bool", "float64") else "float32" for name in given]
        options = [floats, given] if floats != given else [floats]
        if self.declared is not None:
            options = [[spec.dtype for spec in declared]]
        for any_batch in (True, False):
            for dtypes in options:
                specs = [_spec(x, dtype, any_batch) for x, dtype in zip(flat, dtypes, strict=True)]
                yield keras.tree.pack_sequence_as(inputs, specs)


def _spec(x: Tensors, dtype: str, any_batch: bool) -> Specs:
    if x is None:
        return None
    shape = (None, *x.shape[1:]) if any_batch else tuple(x.shape)
    if isinstance(x, tf.RaggedTensor):
        return tf.type_spec_from_value(x)
    if getattr(x, "ragged", False):
        return tf.RaggedTensorSpec(shape, dtype, x.ragged_rank)
    if isinstance(x, tf.SparseTensor) or getattr(x, "sparse", False):
        return tf.SparseTensorSpec(shape, dtype)
    mask = _spec(get_mask(x), "bool", any_batch)
    return with_mask(keras.KerasTensor(shape, dtype), mask)


def _are_real(flat: list[Tensors]) -> bool:
    parts = tf.nest.flatten(flat, expand_composites=True)
    return all(x is None or (tf.is_tensor(x) and not tf.is_symbolic_tensor(x)) for x in parts)


def _kind(x: Tensors) -> object:
    if x is None:
        return None
    size = math.prod(filter(None, x.shape[1:]))
    return len(x.shape), size.bit_length(), x.dtype == "string", get_mask(x) is None
