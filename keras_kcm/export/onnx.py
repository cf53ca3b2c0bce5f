"""Writes an ONNX file, and checks it in ONNX Runtime."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._adapters.agreement import FLOAT32, require_agreement
from keras_kcm._core.export_mode import exporting
from keras_kcm._core.graphs import operation_types
from keras_kcm._core.types import Tensors
from keras_kcm.export.conversion import MISTRANSLATED, explained

# TensorFlow reads its bicubic weights from a table of 1,024, and ONNX Runtime computes them.
_BICUBIC = dataclasses.replace(FLOAT32, of_spread=0.02)


def write(
    model: keras.Model,
    serve: Any,
    file: Path,
    names: list[str] | None,
    examples: Tensors,
    opset_version: int | None = None,
) -> None:
    try:
        import onnxruntime
        import tf2onnx
    except ImportError as error:
        raise ImportError(
            "ONNX export needs the converter, and the runtime to check the file in. Run "
            "`pip install tf2onnx onnxruntime`."
        ) from error
    with explained("onnx", model, serve):
        with exporting():
            traced = serve.get_concrete_function()
            proto, _ = tf2onnx.convert.from_function(
                serve, serve.input_signature, opset_version, custom_rewriter=[_rewrite_erfc]
            )
        _store_constants(proto.graph, traced)
        _show_weights_to_loops(proto.graph, {entry.name for entry in proto.graph.initializer})
        if names:
            proto.metadata_props.add(key="class_names", value=json.dumps(names))
        file.write_bytes(proto.SerializeToString())
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])

        def run(*inputs: tf.Tensor) -> Tensors:
            pairs = zip(session.get_inputs(), inputs, strict=True)
            outputs = session.run(None, {entry.name: _array(x) for entry, x in pairs})
            if isinstance(traced.structured_outputs, Mapping):
                return dict(zip((y.name for y in session.get_outputs()), outputs, strict=True))
            return tf.nest.pack_sequence_as(traced.structured_outputs, outputs)

        tolerance = _BICUBIC if "ResizeBicubic" in operation_types(traced.graph) else None
        require_agreement(model, traced, run, examples, tolerance=tolerance, remedy=MISTRANSLATED)


def _store_constants(graph: Any, traced: Any) -> None:
    """The converter makes inputs of the tensors that layers hold, as `Normalization` does."""
    from onnx.numpy_helper import from_array

    constants = {inner.name: value for value, inner in traced.graph.captures}
    for entry in [entry for entry in graph.input if entry.name in constants]:
        graph.initializer.append(from_array(np.asarray(constants[entry.name]), entry.name))
        graph.input.remove(entry)


def _show_weights_to_loops(graph: Any, constants: set[str]) -> None:
    """The converter hands them round as state, which the runtime neither fuses nor packs."""
    for loop in (node for node in graph.node if node.op_type == "Loop"):
        (body,) = (attribute.g for attribute in loop.attribute)
        carried = zip(loop.input[2:], body.input[2:], body.output[1:], strict=False)
        outer = {x.name: name for name, x, y in carried if name in constants and x.name == y.name}
        for node in body.node:
            node.input[:] = [outer.get(name, name) for name in node.input]
        _show_weights_to_loops(body, constants)


def _array(x: tf.Tensor) -> np.ndarray:
    array = np.asarray(x)
    return np.vectorize(bytes.decode, [object])(array) if x.dtype == tf.string else array


def _rewrite_erfc(graph: Any, nodes: list[Any]) -> list[Any]:
    """Exact GELU uses erfc, which ONNX lacks. The converter applies this to loop bodies too."""
    from tf2onnx.utils import map_onnx_to_numpy_type

    for node in [node for node in nodes if node.type == "Erfc"]:
        dtype = map_onnx_to_numpy_type(graph.get_dtype(node.input[0]))
        one = graph.make_const(f"{node.name}/one", np.ones((), dtype))
        erf = graph.make_node("Erf", [node.input[0]], op_name_scope=node.name)
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])
    return graph.get_nodes()
