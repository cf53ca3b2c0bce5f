"""Recovers exact log-probabilities from the graph of a model that returns probabilities.

In float32 a sigmoid is exactly 1 beyond a logit of 17, and a softmax exactly one-hot beyond a gap
of about 90. The gradient is then zero and an attack finds nothing. So the operations between the
last softmax or sigmoid and the output are rebuilt in log space, from the logits. That includes the
average over draws of a smoothed model, and the function calls in which a SavedModel is wrapped.
"""

import graphlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import tensorflow as tf

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


class _OpaqueError(Exception):
    """The output is not visibly an average of softmaxes or sigmoids."""


def log_probabilities(outputs: tf.Tensor) -> tf.Tensor | None:
    """The float32 logarithm of a graph tensor of shape `(n, k)`, or None if it cannot be had.

    A single sigmoid gives two columns, `log(1 - p)` and `log(p)`.
    """
    tail = _Tail(outputs.graph)
    try:
        positive = tail.log(outputs, tf.math.log_sigmoid)
        if outputs.shape[-1] != 1:
            return positive
        return tf.concat([tail.log(outputs, lambda z: tf.math.log_sigmoid(-z)), positive], axis=1)
    except _OpaqueError:
        return None


def operation_types(graph: tf.Graph) -> set[str]:
    """The type of every operation in `graph` and in the functions that it calls."""
    definition = graph.as_graph_def()
    nested = (node for function in definition.library.function for node in function.node_def)
    return {node.op for node in (*definition.node, *nested)}


class _Tail:
    """Walks back from a tensor through the operations that an average is made of."""

    def __init__(self, graph: tf.Graph) -> None:
        self._graph = graph
        self._inlined: dict[str, list[tf.Tensor]] = {}

    def log(self, tensor: tf.Tensor, log_sigmoid: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        op = tensor.op
        inputs = list(op.inputs)

        def log(argument: tf.Tensor) -> tf.Tensor:
            return self.log(argument, log_sigmoid)

        if op.type == "Softmax":
            return tf.nn.log_softmax(tf.cast(inputs[0], tf.float32))
        if op.type == "Sigmoid":
            return log_sigmoid(tf.cast(inputs[0], tf.float32))
        if op.type in _CALLS:
            if op.name not in self._inlined:
                self._inlined[op.name] = self._inline(op.get_attr("f").name, inputs)
            return log(self._inlined[op.name][tensor.value_index])
        if op.type in ("Identity", "Cast", "EnsureShape") and tensor.dtype.is_floating:
            return log(inputs[0])
        if op.type == "Reshape":
            return tf.reshape(log(inputs[0]), inputs[1])
        if op.type == "Squeeze":
            return tf.squeeze(log(inputs[0]), op.get_attr("squeeze_dims"))
        if op.type in ("Sum", "Mean"):
            total = tf.reduce_logsumexp(log(inputs[0]), inputs[1], op.get_attr("keep_dims"))
            if op.type == "Sum":
                return total
            return total - tf.math.log(tf.cast(tf.size(inputs[0]) // tf.size(total), tf.float32))
        if op.type in ("AddV2", "AddN"):
            return tf.reduce_logsumexp(tf.stack([log(term) for term in inputs]), axis=0)
        if op.type in ("Mul", "RealDiv") and inputs[1].shape.rank == 0:
            factor = tf.math.log(tf.cast(inputs[1], tf.float32))
            return log(inputs[0]) + (factor if op.type == "Mul" else -factor)
        raise _OpaqueError

    @cached_property
    def _functions(self) -> dict[str, Any]:
        library = self._graph.as_graph_def().library
        return {function.signature.name: function for function in library.function}

    def _inline(self, name: str, arguments: list[tf.Tensor]) -> list[tf.Tensor]:
        """Copies the body of a graph function into the graph, and returns its results."""
        function = self._functions[name]
        nodes = {node.name: node for node in function.node_def}
        values = {
            arg.name: value
            for arg, value in zip(function.signature.input_arg, arguments, strict=True)
        }
        sources = {
            node.name: {edge.lstrip("^").split(":")[0] for edge in node.input} & nodes.keys()
            for node in nodes.values()
        }
        # `tf.function` runs stateful operations in the order of their creation, which stands in
        # for the control edges.
        ordered = {key: sorted(names) for key, names in sources.items()}
        for node in map(nodes.__getitem__, graphlib.TopologicalSorter(ordered).static_order()):
            inputs = [values[edge] for edge in node.input if not edge.startswith("^")]
            if node.op in _CALLS:
                outputs = self._inline(node.attr["f"].func.name, inputs)
            elif node.op == "NoOp":
                continue
            else:
                outputs = self._copy(node, inputs)
            values.update(zip(self._output_names(node), outputs, strict=True))
        return [values[function.ret[arg.name]] for arg in function.signature.output_arg]

    def _copy(self, node: Any, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        attrs = {key: value for key, value in node.attr.items() if not key.startswith("_")}
        return list(self._graph.create_op(node.op, inputs, attrs=attrs).outputs)

    def _output_names(self, node: Any) -> list[str]:
        """The names by which a function's body refers to the outputs of `node`."""
        names = []
        for arg in self._graph.op_def_for_type(node.op).output_arg:
            count = 1
            if arg.number_attr:
                count = node.attr[arg.number_attr].i
            elif arg.type_list_attr:
                count = len(node.attr[arg.type_list_attr].list.type)
            names += [f"{node.name}:{arg.name}:{index}" for index in range(count)]
        return names
