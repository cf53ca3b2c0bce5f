"""Short texts that tell a resume whether something is still what it was."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

# They differ between two traces of one computation.
_INCIDENTAL = ("config_proto", "seed", "seed2", "shared_name", "token")


def digest(*values: object) -> str:
    """Of JSON values and arrays."""

    def plain(value: Any) -> str:
        array = np.asarray(value)
        return str(value) if array.dtype == object else hashlib.sha256(array.tobytes()).hexdigest()

    text = json.dumps(values, sort_keys=True, default=plain)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_graph(function: Any) -> str:
    """Of what a concrete function computes, whatever its layers are named."""
    definition = function.graph.as_graph_def()
    library = {inner.signature.name: inner for inner in definition.library.function}

    def of_value(value: Any) -> object:
        if value.HasField("func"):
            inner = library[value.func.name]
            return of_nodes(inner.node_def, [arg.name for arg in inner.signature.input_arg])
        is_text = value.tensor.string_val or value.list.func  # Messages name layers.
        return None if is_text else value.SerializeToString(deterministic=True)

    def of_nodes(nodes: Sequence[Any], arguments: list[str]) -> str:
        place = {name: i for i, name in enumerate([*arguments, *(node.name for node in nodes)])}
        entries = []
        for node in nodes:
            sources = [name.partition(":") for name in node.input if name[0] != "^"]
            names = [name for name in node.attr if name[0] != "_" and name not in _INCIDENTAL]
            values = {name: of_value(node.attr[name]) for name in names}
            entries.append([node.op, [(place[name], slot) for name, _, slot in sources], values])
        return digest(entries)

    constants = [x for x in function.captured_inputs if x.dtype.is_numpy_compatible]
    return digest(of_nodes(definition.node, []), [x.numpy() for x in constants])
