"""One scratch trace of a network: its operations, and the calls of the layers that made them."""

import contextlib
import inspect
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

import keras
import tensorflow as tf

from keras_kcm._core.keras_internals import function_graph, get_mask, with_mask
from keras_kcm._core.types import Specs, Tensors

# By the type of an operation, the attributes that name the functions that it runs.
_BODIES = {
    "PartitionedCall": ("f",),
    "While": ("body",),
    "If": ("then_branch", "else_branch"),
}
READ_NO_VALUES = {"OnesLike", "Rank", "Shape", "Size", "ZerosLike"}
FAILURES = ValueError, tf.errors.OpError  # Of `Trace.evaluate`.
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Call:
    """One call of an inner layer, with the tensors that it was given."""

    layer: keras.Layer
    arguments: list[tf.Tensor]
    masks: list[tf.Tensor]


def in_a_thread(job: Callable[[], Result], layers: Sequence[keras.Layer]) -> Result:
    """Runs `job`, which calls `layers`, and discards what that does to their state.

    Keras and TensorFlow keep their scopes, tapes and replicas by thread, so a thread of its own
    keeps the job out of whatever call it is made from.
    """
    strategy = tf.distribute.get_strategy()
    makes_weights = not all(layer.built for layer in layers)

    def run() -> Result:
        scope = strategy.scope() if makes_weights else contextlib.nullcontext()
        with scope, keras.StatelessScope():
            return _Outermost().run(job)

    seeds = random.getstate()  # Keras would seed that thread's own generator from it.
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(run).result()
    finally:
        random.setstate(seeds)


class _Outermost(keras.Layer):
    """Keras clears the `add_loss` terms of the outermost layer called, which must not be ours."""

    def __init__(self) -> None:
        super().__init__(name="trace", autocast=False, dtype="float32")
        self.built = True

    def run(self, job: Callable[[], Result]) -> Result:
        outcome: Future[Result] = Future()
        self._job = lambda: outcome.set_result(job())
        self._fail = outcome.set_exception
        self(tf.zeros(()))
        return outcome.result()

    def call(self, unused: tf.Tensor) -> tf.Tensor:
        try:
            self._job()
        except Exception as error:  # Keras would report it as this layer's.
            self._fail(error)
        return unused


class Trace:
    """The graph of `function` on inputs like `specs`. Make it `in_a_thread`.

    It sees into loops, branches and loaded SavedModels.

    Attributes:
        inputs: The flattened inputs, as they are in the graph; None where one is not dense.
        outputs: The flattened outputs.
        operations: Those of the graph and of the functions within it.
        calls: The calls of Keras layers.
    """

    def __init__(self, function: Callable[[Tensors], Tensors], specs: Specs) -> None:
        self.calls: list[Call] = []
        self._owners: dict[tf.Operation, list[Call]] = defaultdict(list)

        def run() -> None:
            given = [like(spec, tf.compat.v1.placeholder) for spec in keras.tree.flatten(specs)]
            self.inputs = [x if isinstance(x, tf.Tensor) else None for x in given]
            sys.settrace(self._watch)  # It holds for this thread alone, and changes no layer.
            try:
                self.outputs = keras.tree.flatten(
                    function(keras.tree.pack_sequence_as(specs, given))
                )
            finally:
                sys.settrace(None)

        self.graph = tf.compat.v1.wrap_function(run, []).graph
        self.operations: list[tf.Operation] = []
        self._bodies: dict[tf.Operation, list[tf.Graph]] = {}
        # By `id`, the tensors that are the same value across the border of a function.
        self._later: dict[int, list[tf.Tensor]] = defaultdict(list)
        self._earlier: dict[int, tf.Tensor] = {}
        self._open(self.graph, set())
        reads = (op for op in self.operations if op.type in ("ReadVariableOp", "ResourceGather"))
        weights = [op.outputs[0] for op in reads if op.outputs[0].dtype.is_floating]
        self._weighted = set(self.reached(weights))

    def _watch(self, frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code.co_name != "call":
            return None
        given = inspect.getargvalues(frame)
        values = {name: given.locals[name] for name in given.args}
        values |= given.locals.get(given.keywords or "", {})
        if not isinstance(layer := next(iter(values.values()), None), keras.Layer):
            return None
        # These are the arguments that Keras itself fills with masks.
        names = ("mask", *(f"{name}_mask" for name in values))
        arguments = _tensors([values, given.locals.get(given.varargs or "")])
        call = Call(layer, arguments, _tensors([values.get(name) for name in names]))
        self.calls.append(call)
        graph = tf.compat.v1.get_default_graph()
        start, frame.f_trace_lines = len(graph.get_operations()), False

        def close(frame: FrameType, event: str, _: object) -> Any:
            for op in graph.get_operations()[start:] if event == "return" else ():
                self._owners[op].insert(0, call)
            return close

        return close

    def _open(self, graph: tf.Graph, seen: set[tf.Graph]) -> None:
        seen.add(graph)
        for op in graph.get_operations():
            self.operations.append(op)
            for attribute in _BODIES.get(kind(op), ()):
                body = function_graph(op, attribute)
                self._bodies.setdefault(op, []).append(body)
                given = op.inputs[len(op.inputs) - len(body.inputs) :]
                pairs = [*zip(given, body.inputs, strict=True)]
                for earlier, later in pairs:  # A later call may read this one's result: a cycle.
                    self._earlier.setdefault(id(later), earlier)
                results = [*zip(body.outputs, op.outputs, strict=False)]
                self._earlier |= {id(later): earlier for earlier, later in results}
                pairs += results
                if kind(op) == "While":
                    pairs += zip(body.outputs, body.inputs, strict=True)
                for earlier, later in pairs:
                    self._later[id(earlier)].append(later)
                if body not in seen:
                    self._open(body, seen)

    def bodies(self, op: tf.Operation) -> list[tf.Graph]:
        """The functions that `op` runs. They take the last of its inputs."""
        return self._bodies.get(op, [])

    def owners(self, op: tf.Operation) -> list[Call]:
        """The calls that `op` was made in, from the outermost within its function."""
        return self._owners.get(op, [])

    def is_weighed(self, op: tf.Operation) -> bool:
        """Whether it reads a weight, or something that was computed with one."""
        return any(id(x) in self._weighted for x in op.inputs)

    def reached(
        self,
        sources: Iterable[tf.Tensor | None],
        blocks: Callable[[tf.Tensor, tf.Operation], bool] = lambda tensor, op: False,
        any_dtype: bool = False,
    ) -> dict[int, tf.Tensor]:
        """By `id`, `sources` and the floats that their values flow into, except where blocked."""
        found: dict[int, tf.Tensor] = {}
        pending = [source for source in sources if source is not None]
        while pending:
            if id(tensor := pending.pop()) in found:
                continue
            found[id(tensor)], later = tensor, self._later.get(id(tensor), [])
            calls = [op for op in tensor.consumers() if op in self._bodies]
            if not calls or not all(blocks(tensor, op) for op in calls):
                pending += later
            for op in tensor.consumers():
                if op not in calls and op.type not in READ_NO_VALUES and not blocks(tensor, op):
                    pending += [y for y in op.outputs if any_dtype or _holds_floats(y)]
        return found

    def history(self, tensor: tf.Tensor, through: Collection[str]) -> Iterator[tf.Tensor]:
        """`tensor`, and what it was made from while that was by operations of these types."""
        while True:
            yield tensor
            if id(tensor) in self._earlier:
                tensor = self._earlier[id(tensor)]
            elif tensor.op.type in through:
                tensor = tensor.op.inputs[0]
            else:
                return

    def evaluate(self, tensor: tf.Tensor, known: dict[int, tf.Tensor]) -> tf.Tensor:
        """Its value, given those of earlier tensors by `id`. Raises if they do not settle it."""
        if id(tensor) not in known:
            op = tensor.op
            if id(tensor) in self._earlier:
                known[id(tensor)] = self.evaluate(self._earlier[id(tensor)], known)
            elif op.type == "Placeholder" or op.op_def.is_stateful:
                raise ValueError(f"'{op.name}' has no value.")
            else:
                values = run_operation(op, [self.evaluate(x, known) for x in op.inputs])
                known |= dict(zip(map(id, op.outputs), values, strict=True))
        return known[id(tensor)]


def kind(op: tf.Operation) -> str:
    """Its type, whether or not it has effects."""
    return op.type.removeprefix("Stateful").removeprefix("Stateless")


def run_operation(op: tf.Operation, values: Sequence[Any]) -> list[tf.Tensor]:
    """The outputs of a traced operation on real inputs."""
    if op.type == "Const":
        return [tf.constant(tf.get_static_value(op.outputs[0]), op.outputs[0].dtype)]
    function, arguments = getattr(tf.raw_ops, op.type), {}
    inputs = (tf.convert_to_tensor(v, x.dtype) for v, x in zip(values, op.inputs, strict=True))
    given = [name for name in inspect.signature(function).parameters if name != "name"]
    for name, declared in zip(given, op.op_def.input_arg, strict=False):
        several = declared.number_attr or declared.type_list_attr
        count = op.get_attr(several) if declared.number_attr else len(op.inputs)
        arguments[name] = [next(inputs) for _ in range(count)] if several else next(inputs)
    renamed = {"axis": "squeeze_dims"} if op.type == "Squeeze" else {}
    arguments |= {name: op.get_attr(renamed.get(name, name)) for name in given[len(arguments) :]}
    return tf.nest.flatten(function(**arguments))


def _holds_floats(x: tf.Tensor) -> bool:
    return x.dtype.is_floating or x.dtype == tf.variant  # A loop keeps its steps in a list.


def _tensors(nest: Tensors) -> list[tf.Tensor]:
    return [x for x in keras.tree.flatten(nest) if tf.is_symbolic_tensor(x)]


def like(spec: Specs, make: Callable[[str, Sequence[int | None]], tf.Tensor]) -> Tensors:
    """A tensor from `make(dtype, shape)`, with its mask, or a ragged or sparse one of such."""
    if spec is None:
        return None
    if isinstance(spec, tf.RaggedTensorSpec | tf.SparseTensorSpec):
        return tf.nest.map_structure(lambda part: like(part, make), spec, expand_composites=True)
    return with_mask(make(spec.dtype, spec.shape), like(get_mask(spec), make))
