"""Short texts that tell a resume whether something is still what it was."""

import hashlib
import json
import types
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.graphs import operation_types

# They differ between two traces of one computation.
_INCIDENTAL = ("config_proto", "seed", "seed2", "shared_name", "token")
_MAX_DEPTH = 9


def digest(*values: object) -> str:
    """Of JSON values and arrays."""

    def plain(value: Any) -> str:
        array = np.asarray(value)
        return str(value) if array.dtype == object else hashlib.sha256(array.tobytes()).hexdigest()

    text = json.dumps(values, sort_keys=True, default=plain)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def of_graph(function: Any, owners: Sequence[object]) -> str:
    """Of what a concrete function computes, whatever its layers are named.

    Where it calls back into Python, the code of the `owners` that it was traced from counts too.
    """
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
    code = []
    if any("PyFunc" in name for name in operation_types(function.graph)):
        for owner in owners:
            own = owner if isinstance(owner, types.FunctionType) else type(owner)
            code += [own, getattr(owner, "function", None)]
    return digest(of_nodes(definition.node, []), [x.numpy() for x in constants], of_code(code))


def of_code(value: object) -> str:
    """Of a user's function or object: its code, and the plain values that it holds or names."""
    return digest(_described(value, _MAX_DEPTH))


def _described(value: Any, depth: int) -> object:
    def each(values: Any) -> list[object]:
        return [_described(item, depth - 1) for item in values] if depth else []

    if value is None or isinstance(value, str | bytes | int | float | np.generic | np.ndarray):
        return value
    if isinstance(value, dict):
        return each(sorted(value.items(), key=lambda item: str(item[0])))
    if isinstance(value, list | tuple):
        return each(value)
    if isinstance(value, types.CodeType):
        return each([value.co_code, value.co_names, *value.co_consts])
    if isinstance(value, types.FunctionType) and not _is_from_a_library(value):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        closed = [cell.cell_contents for cell in value.__closure__ or ()]
        return each([value.__code__, value.__defaults__, value.__kwdefaults__, *closed, *named])
    if hasattr(value, "func") and hasattr(value, "keywords"):  # A partial.
        return each([value.func, value.args, value.keywords])
    if isinstance(value, type):
        owners = [vars(owner) for owner in value.__mro__ if not _is_from_a_library(owner)]
        methods = [f for own in owners for f in own.values() if isinstance(f, types.FunctionType)]
        return [value.__name__, each(methods)]
    if hasattr(value, "__name__") or isinstance(value, keras.Layer):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, tf.Tensor | tf.Variable | keras.Variable):
        return value.numpy()
    if not _is_from_a_library(type(value)) or isinstance(value, keras.callbacks.Callback):
        return each([type(value), *getattr(value, "__dict__", {}).values()])
    config = value.get_config() if hasattr(value, "get_config") else {}
    return each([type(value), {key: item for key, item in config.items() if key != "name"}])


def _is_from_a_library(value: Any) -> bool:
    package = (value.__module__ or "").partition(".")[0]
    return package in ("builtins", "keras", "numpy", "pandas", "scipy", "tensorflow")
