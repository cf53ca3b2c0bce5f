"""Every use of private Keras and TensorFlow API. `tests/test_keras_internals.py` tests each."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record

from keras_kcm._core.types import Tensors

# (the compiled loss of one output, labels, predictions, weights) -> the value to use in its place
LossInterceptor = Callable[[keras.Loss, Tensors, Tensors, tf.Tensor | None], tf.Tensor]


def get_mask(tensor: Tensors) -> tf.Tensor | None:
    """The mask on a tensor. A model's `compute_mask` does not report its output's mask."""
    return getattr(tensor, "_keras_mask", None)


def with_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Attaches a mask, which is the only way to hand one to a compiled loss."""
    if mask is not None:
        tensor._keras_mask = mask
    return tensor


def get_logits(probabilities: Tensors) -> tf.Tensor | None:
    """The logits that Keras's cross-entropy would use in place of `probabilities`.

    Keras attaches them to its own softmax and sigmoid. For TensorFlow's, which attach nothing, its
    losses look at the graph, and so does this.
    """
    logits = getattr(probabilities, "_keras_logits", None)
    if logits is None and tf.is_symbolic_tensor(probabilities):
        op = probabilities.op
        return op.inputs[0] if op.type in ("Softmax", "Sigmoid") else None
    return logits


def with_logits(probabilities: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Attaches logits. Without them cross-entropy clips, and confident errors get no gradient."""
    probabilities._keras_logits = logits
    return probabilities


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and all layers within it. Only models list theirs in public."""
    return layer._flatten_layers()


def function_graph(op: tf.Operation, attribute: str) -> tf.Graph:
    """The function that a call, loop or branch runs. In public, it has only its name."""
    name, graph = op.get_attr(attribute).name, op.graph
    while (function := graph._get_function(name)) is None:
        graph = graph.outer_graph
    return function.graph


def is_trained_within_another(layer: keras.Layer) -> bool:
    """Inside `layer.call`: whether an outer layer made the call, under a gradient tape."""
    return layer._get_call_context().entry_layer is not layer and record.could_possibly_record()


def replace_weight(layer: keras.Layer, old: keras.Variable, new: keras.Variable) -> None:
    """Swaps a frozen weight for one of another shape. Keras locks a built layer's weights."""
    weights = layer._non_trainable_variables
    weights[[id(weight) for weight in weights].index(id(old))] = new
    layer._tracker.stored_ids["non_trainable_variables"].add(id(new))


def enclosing_scope() -> keras.StatelessScope | None:
    """The `StatelessScope` in force, if any. Keras tells only a new scope which that is."""
    with keras.StatelessScope(initialize_variables=False) as scope:
        return scope.original_scope


def variable_index(optimizer: keras.Optimizer, variable: keras.Variable) -> int:
    """Where an optimiser keeps a variable's state. Keras's own optimisers look it up this way."""
    return optimizer._get_variable_index(variable)


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """What `compile` was given. The public config of that loses functions and custom classes."""
    return dict(model._compile_config.config)


def saved_root(archive: keras.export.ExportArchive) -> tf.Module:
    """The object that an archive saves. In public, it takes functions only as signatures."""
    return archive._tf_trackable


def under_xla() -> bool:
    """Whether the function being traced will be compiled by XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def _keras_exporters() -> Iterator[str]:
    """The modules of Keras's own exporters among the callers. They tell a layer nothing."""
    frame, package = inspect.currentframe(), "keras.src.export."
    while frame is not None:
        if (name := frame.f_globals.get("__name__", "")).startswith(package):
            yield name.removeprefix(package)
        frame = frame.f_back


def in_keras_export() -> bool:
    return any(_keras_exporters())


def keras_export_format() -> str | None:
    """`"onnx"` or `"litert"` while Keras's own exporter for that format traces a layer."""
    return next((name for name in _keras_exporters() if name in ("onnx", "litert")), None)


def is_preprocessing(layer: keras.Layer) -> bool:
    """Whether it is one of Keras's preprocessing layers, which have no public base class."""
    return type(layer).__module__.startswith("keras.src.layers.preprocessing.")


class ThrowawayScope(keras.StatelessScope):
    """Discards updates and `add_loss` terms, and otherwise computes as if there were no scope.

    `StatelessScope` differs in two ways. It hides the values set by an enclosing scope, and it lets
    gradients flow through an assignment, such as `SpectralNormalization` makes to its kernel.
    """

    def __init__(self) -> None:
        super().__init__()
        if (enclosing := enclosing_scope()) is not None:
            self.state_mapping = dict(enclosing.state_mapping)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        value = tf.stop_gradient(value)
        if variable.trainable and value.dtype.is_floating:
            before = tf.cast(variable.value, value.dtype)
            value += before - tf.stop_gradient(before)
        super().add_update((variable, value))


def compiled_losses(model: keras.Model) -> list[keras.Loss]:
    """The loss objects that `compile` made of its argument, once they have been called."""
    entries = None if model._compile_loss is None else model._compile_loss._flat_losses
    return [_unwrapped(entry.loss) for entry in entries or ()]


@contextlib.contextmanager
def intercepting_losses(model: keras.Model, interceptor: LossInterceptor) -> Iterator[None]:
    """Routes each output's compiled loss through `interceptor`.

    Keras thereby does the matching of losses, labels and weights to outputs, and `compute_loss` is
    called once, so that regularisers and trackers count once.
    """
    compiled = model._compile_loss
    if compiled is None:
        yield
        return

    def route(wrap: Callable[[keras.Loss], Any]) -> None:
        entries = compiled._flat_losses or []
        compiled._flat_losses = [e._replace(loss=wrap(_unwrapped(e.loss))) for e in entries]

    def intercept() -> None:
        route(lambda loss: functools.partial(interceptor, loss))

    def build(*args: Tensors) -> None:
        type(compiled).build(compiled, *args)
        intercept()

    vars(compiled)["build"] = build
    intercept()
    try:
        yield
    finally:
        vars(compiled).pop("build", None)
        route(lambda loss: loss)


def _unwrapped(loss: Any) -> keras.Loss:
    return loss.args[0] if isinstance(loss, functools.partial) else loss


class Trainer(keras.Model):
    """A model with the two private parts of Keras's trainer that a custom step needs."""

    def objective(
        self, x: Tensors, y: Tensors, y_pred: Tensors, sample_weight: Tensors
    ) -> tf.Tensor:
        """`compute_loss` in training, whether or not an override of it takes `training`."""
        return self._compute_loss(x, y, y_pred, sample_weight, training=True)

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Tensors = None) -> None:
        """Lets `fit` and `evaluate` start under any `tf.distribute` strategy.

        To find the input shapes, Keras averages the first batch over the replicas. That fails
        across workers, and when the replicas' batches differ in size. One local batch serves.
        """
        if self.distribute_strategy.num_replicas_in_sync > 1 and iterator is not None:
            iterator.reset()  # That of `validation_data` was read to its end in the last epoch.
            for _, _, batches in iterator:
                data_batch = keras.tree.map_structure(self._first_local, next(batches))
                break
            iterator = None
        super()._maybe_symbolic_build(iterator=iterator, data_batch=data_batch)

    def _first_local(self, value: Tensors) -> Tensors:
        if isinstance(value, tf.distribute.DistributedValues):
            return self.distribute_strategy.experimental_local_results(value)[0]
        return value


@contextlib.contextmanager
def cpu_convolutions() -> Iterator[None]:
    """Beside a GPU, Keras traces channels-first convolutions in a layout that CPUs lack.

    No argument changes that, so this answers its test for a GPU. The oldest Keras has no test.
    """
    backend = keras.src.backend
    names = vars(backend.nn if hasattr(backend, "nn") else backend.ops.nn)
    original, names["_cpu_only"] = names.get("_cpu_only"), lambda: True
    try:
        yield
    finally:
        names["_cpu_only"] = original


def input_names(traced: Any) -> list[str]:
    """What a signature calls each flat input of a concrete function. Its tensors are renamed."""
    return list(traced._arg_keywords)
