"""One scratch trace of a layer, which shows the inner layers that each input reaches."""

import contextlib
import functools
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._core.keras_internals import all_layers, get_mask, with_mask
from keras_kcm._core.types import Specs, Tensors


@dataclass(frozen=True, eq=False)
class Call:
    """One call of an inner layer, with the first tensor that it was given, and its masks."""

    layer: keras.Layer
    argument: tf.Tensor
    masks: list[tf.Tensor]


class Dataflow:
    """The graph of `layer` on inputs like `inputs`. Use `trace` to make one.

    Attributes:
        inputs: The flattened inputs, as they are in the graph; None where one is not dense.
        outputs: The flattened outputs.
        calls: The calls of inner layers, without those inside a graph loop or branch.
        nested: The layers that were called inside a graph loop or branch.
    """

    def __init__(self, layer: keras.Layer, inputs: Specs, training: bool) -> None:
        self.calls: list[Call] = []
        self.nested: list[keras.Layer] = []
        self._spans: list[tuple[Call, int, int]] = []
        flat = keras.tree.flatten(inputs)

        def run() -> None:
            self.graph = tf.compat.v1.get_default_graph()
            given = list(map(_placeholder, flat))
            self.inputs = [x if isinstance(x, tf.Tensor) else None for x in given]
            outputs = layer(keras.tree.pack_sequence_as(inputs, given), training=training)
            self.outputs = keras.tree.flatten(outputs)

        with keras.StatelessScope(), self._recording(all_layers(layer)):
            self._function = tf.compat.v1.wrap_function(_Outermost(run), [])
        self._owners: dict[str, list[Call]] = defaultdict(list)
        operations = self.graph.get_operations()
        for call, start, stop in reversed(self._spans):
            for op in operations[start:stop]:
                self._owners[op.name].append(call)

    def owners(self, op: tf.Operation) -> list[Call]:
        """The calls that `op` was made in, from the outermost."""
        return self._owners[op.name]

    def reached(
        self,
        sources: Iterable[tf.Tensor | None],
        blocks: Callable[[tf.Tensor, tf.Operation], bool] = lambda tensor, op: False,
    ) -> list[tf.Operation]:
        """The operations that the values of `sources` flow into as floats, except where blocked."""
        found: dict[str, tf.Operation] = {}
        pending = [source for source in sources if source is not None]
        while pending:
            tensor = pending.pop()
            for op in tensor.consumers():
                if op.name not in found and not blocks(tensor, op):
                    found[op.name] = op
                    pending += [y for y in op.outputs if y.dtype.is_floating]
        return list(found.values())

    def between(self, source: tf.Tensor, target: Tensors) -> Callable[[tf.Tensor], Tensors]:
        """The function that computes tensors of the graph from an earlier one."""
        return self._function.prune(source, target)

    @contextlib.contextmanager
    def _recording(self, layers: list[keras.Layer]) -> Iterator[None]:
        def recorded(layer: keras.Layer, call: Callable[..., Tensors]) -> Callable[..., Tensors]:
            @functools.wraps(call)
            def record(*args: Any, **kwargs: Any) -> Tensors:
                if tf.compat.v1.get_default_graph() is not self.graph:
                    self.nested.append(layer)
                    return call(*args, **kwargs)
                start = len(self.graph.get_operations())
                outputs = call(*args, **kwargs)
                given = (x for x in keras.tree.flatten([args, kwargs]) if tf.is_tensor(x))
                masks = masks_among(kwargs)
                self.calls.append(Call(layer, next(given, None), masks))
                self._spans.append((self.calls[-1], start, len(self.graph.get_operations())))
                return outputs

            return record

        own_calls = [vars(layer).get("call") for layer in layers]
        try:
            for layer in layers:
                vars(layer)["call"] = recorded(layer, layer.call)
            yield
        finally:
            for layer, own in zip(layers, own_calls, strict=True):
                vars(layer).pop("call", None)
                if own is not None:
                    vars(layer)["call"] = own


def trace(layer: keras.Layer, inputs: Specs, training: bool) -> Dataflow | None:
    """Traces `layer` and leaves it as it was. None if it runs only eagerly, or not on `inputs`.

    Keras and TensorFlow keep their scopes, tapes and replicas by thread, so a thread of its own
    keeps the trace out of whatever call it is made from.
    """
    strategy = tf.distribute.get_strategy()
    makes_weights = not all(part.built for part in all_layers(layer))

    def attempt() -> Dataflow | None:
        with strategy.scope() if makes_weights else contextlib.nullcontext():
            try:
                return Dataflow(layer, inputs, training)
            except Exception:  # The user's code. If it is at fault, the real call says so next.
                return None

    seeds = random.getstate()  # Keras would seed that thread's own generator from it.
    with ThreadPoolExecutor(1) as thread:
        flow = thread.submit(attempt).result()
    random.setstate(seeds)
    return flow


class _Outermost(keras.Layer):
    """Keras clears the `add_loss` terms of the outermost layer called, which must not be ours."""

    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__(name="trace", autocast=False, dtype="float32")
        self._function = function
        self.built = True

    def __call__(self) -> None:
        super().__call__(tf.zeros(()))

    def call(self, unused: tf.Tensor) -> tf.Tensor:
        self._function()
        return unused


def _placeholder(x: Specs) -> Tensors:
    if x is None:
        return None
    if isinstance(x, tf.RaggedTensor | tf.SparseTensor):
        spec = tf.type_spec_from_value(x)
        return tf.nest.map_structure(_placeholder, spec, expand_composites=True)
    mask = get_mask(x)
    placeholder = tf.compat.v1.placeholder(x.dtype, x.shape)
    return with_mask(placeholder, None if mask is None else _placeholder(mask))


def masks_among(keywords: dict[str, Tensors]) -> list[Tensors]:
    """Keras names such arguments `mask`, `attention_mask`, `padding_mask` and so on."""
    return keras.tree.flatten([value for name, value in keywords.items() if "mask" in name])
