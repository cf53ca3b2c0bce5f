"""Tracing a function, and reading what its graph holds."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf


def compiled(function: Callable[..., Any], *specs: Any) -> Any:
    """`function` as a graph, traced once for arguments of any batch size."""
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def call_apart(function: Callable[..., tf.Tensor], *args: Any) -> tf.Tensor:
    """`function(*args)`, traced into a graph that does not know the one that calls it.

    TFP's Gamma functions register a gradient, which TensorFlow keeps for good, together with the
    graphs around it and all their weights.
    """
    if tf.executing_eagerly():
        return function(*args)
    specs = tf.nest.map_structure(
        lambda x: tf.TensorSpec(x.shape, x.dtype) if tf.is_tensor(x) else x, args
    )
    with tf.init_scope():
        traced = compiled(lambda *given: function(*given), *specs)
    return traced(*args)


def operation_types(graph: tf.Graph) -> set[str]:
    """The type of every operation in `graph` and in the functions that it calls."""
    definition = graph.as_graph_def()
    nested = (node for function in definition.library.function for node in function.node_def)
    return {node.op for node in (*definition.node, *nested)}


def writes_variables(types: set[str]) -> bool:
    """Whether any of these operations changes a `tf.Variable`."""
    return any(name.startswith(("ResourceScatter", "Assign")) for name in types)


@contextlib.contextmanager
def without_retracing_notices() -> Iterator[None]:
    """For work that builds many models, each of which has to be traced."""

    def is_other(record: logging.LogRecord) -> bool:
        return "triggered tf.function retracing" not in record.getMessage()

    tf.get_logger().addFilter(is_other)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_other)
