"""Tracing a function, and reading what its graph holds."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def compiled(function: Callable[..., Any], *specs: Any) -> Any:
    """`function` as a graph, traced once for arguments of any batch size."""
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def operation_types(graph: tf.Graph) -> set[str]:
    """The type of every operation in `graph` and in the functions that it calls."""
    definition = graph.as_graph_def()
    nested = (node for function in definition.library.function for node in function.node_def)
    return {node.op for node in (*definition.node, *nested)}


def writes_variables(types: set[str]) -> bool:
    """Whether any of these operations changes a `tf.Variable`."""
    return any(name.startswith(("ResourceScatter", "Assign")) for name in types)
