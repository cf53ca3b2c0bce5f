"""Rewrites those operations of a SavedModel that LiteRT's converter gets wrong or gives up on."""

import functools
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

_OUTPUTS = {"AddV2": "z", "Sub": "z", "Relu": "activations", "Softplus": "activations"}


def rewrite(file: Path) -> None:
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    for function in saved.meta_graphs[0].graph_def.library.function:
        for node in list(function.node_def):
            if node.op == "Softplus":
                _keep_finite(function.node_def, node)
            elif node.op == "Reshape":
                _state_known_sizes(function.node_def, node)
    file.write_bytes(saved.SerializeToString())


def _add(nodes: Any, like: Any, op: str, *inputs: str, **attributes: Any) -> str:
    name = f"{like.name}/{len(nodes)}"
    nodes.add(name=name, op=op, input=inputs, attr=attributes)
    return f"{name}:{_OUTPUTS.get(op, 'output')}:0"


def _keep_finite(nodes: Any, node: Any) -> None:
    """LiteRT's log(1 + exp(x)) is infinite above 88. This gives it relu(x) + softplus(-|x|)."""
    new, x = functools.partial(_add, nodes, node, T=node.attr["T"]), node.input[0]
    relu = new("Relu", x)
    rest = new("Softplus", new("Sub", new("Sub", x, relu), relu))
    # Its readers name an output that Relu has too, and the sum is positive.
    node.op, node.input[0] = "Relu", new("AddV2", relu, rest)


def _state_known_sizes(nodes: Any, node: Any) -> None:
    """The converter forgets the sizes that were known within a shape that is joined at run time.

    `UpSampling2D` makes one for images of any size, and a convolution needs its channels known.
    """
    traced = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else ()
    sizes = [axis.size for shape in traced for axis in shape.dim]
    is_joined = any(n.op == "ConcatV2" and node.input[1] == f"{n.name}:output:0" for n in nodes)
    if not is_joined or max(sizes, default=-1) < 0:
        return
    new, count = functools.partial(_add, nodes, node), {"i": len(sizes)}
    dtype = {
        "type": node.attr["Tshape"].type if "Tshape" in node.attr else tf.int32.as_datatype_enum
    }
    given = new("Unpack", node.input[1], T=dtype, num=count).removesuffix("0")
    parts = [
        new("Const", dtype=dtype, value={"tensor": tf.make_tensor_proto(size, dtype["type"])})
        if size >= 0
        else f"{given}{axis}"
        for axis, size in enumerate(sizes)
    ]
    node.input[1] = new("Pack", *parts, T=dtype, N=count)
