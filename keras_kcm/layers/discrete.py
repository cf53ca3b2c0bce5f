"""Tells the inputs that are quantities from those that noise or Mixup would turn into nonsense."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.types import Specs
from keras_kcm.layers import dataflow
from keras_kcm.layers.inspection import declared_inputs, is_stock, treats_rows_alone
from keras_kcm.layers.reusable import Reusable

_INDEX_LAYERS = (
    keras.layers.CategoryEncoding,
    keras.layers.Embedding,
    keras.layers.HashedCrossing,
    keras.layers.Hashing,
    keras.layers.IntegerLookup,
)


def discrete_inputs(network: keras.Layer, specs: Specs) -> list[np.ndarray]:
    """For each input, whether `network` reads it as indices, flags or text.

    The answer is one bool, or for a table that is only partly so, one for each column.
    That is so if it is declared as other than a float. Keras declares token inputs as float32 by
    default, so it is also so if its values reach a layer that takes indices, a mask argument, or a
    cast to integers or flags, before a weight or a Keras layer has treated them as quantities.
    """
    flat = keras.tree.flatten(specs)
    declared = declared_inputs(network)
    if declared is not None:
        discrete = ["float" not in spec.dtype for spec in keras.tree.flatten(declared)]
    else:
        discrete = [spec.dtype in ("string", "bool") for spec in flat]
    is_plain = len(flat) == 1 and treats_rows_alone(network, training=False)
    if all(discrete) or (is_plain and not any(map(_takes_integers, all_layers(network)))):
        return list(map(np.array, discrete))

    as_floats = [
        keras.KerasTensor(spec.shape, spec.dtype if known else "float32")
        for spec, known in zip(flat, discrete, strict=True)
    ]
    flow = dataflow.trace(network, keras.tree.pack_sequence_as(specs, as_floats), training=False)
    if flow is None:  # It cannot even be traced with its integers made floats.
        return [np.array("float" not in spec.dtype and spec.dtype != "uint8") for spec in flat]
    pairs = zip(discrete, flow.inputs, strict=True)
    return [np.array(known) if known or x is None else _indices(flow, x) for known, x in pairs]


def _takes_integers(layer: keras.Layer) -> bool:
    if isinstance(layer, Reusable):
        return any(spec.dtype.is_integer for spec in tf.nest.flatten(layer.input_signature))
    declared = keras.tree.flatten(declared_inputs(layer))
    return isinstance(layer, _INDEX_LAYERS) or any(
        "int" in x.dtype for x in declared if x is not None
    )


def _indices(flow: dataflow.Dataflow, x: tf.Tensor) -> np.ndarray:
    def is_index(op: tf.Operation) -> bool:
        casts = op.type == "Cast" and not (
            op.outputs[0].dtype.is_floating or op.outputs[0].dtype.is_complex
        )
        return casts or any(isinstance(call.layer, _INDEX_LAYERS) for call in flow.owners(op))

    read: list[tf.Tensor] = []

    def ends(tensor: tf.Tensor, op: tf.Operation) -> bool:
        is_mask = any(tensor is mask for call in flow.owners(op) for mask in call.masks)
        is_weighed = any(given.op.type == "ReadVariableOp" for given in op.inputs)
        if not is_mask and (is_weighed or any(_takes_quantities(c.layer) for c in flow.owners(op))):
            return True
        if is_mask or is_index(op):
            read.append(tensor)
        return is_mask or is_index(op)

    flow.reached([x], ends)
    width = x.shape[-1] if len(x.shape) > 1 else None
    if not read or not width or any(tensor is x for tensor in read):
        return np.array(bool(read))
    try:
        with tf.init_scope():
            return _columns(flow.between(x, read), [size or 1 for size in x.shape], x.dtype)
    except Exception:  # The indices depend on another input too, or the user's code needs more.
        return np.array(True)


def _columns(
    indices_of: Callable[[tf.Tensor], list[tf.Tensor]], shape: list[int], dtype: tf.DType
) -> np.ndarray:
    """The columns in which a NaN reaches the indices. If none does, all count."""

    def search(columns: np.ndarray) -> list[int]:
        trial = np.ones(shape)
        trial[..., columns] = np.nan
        if not any(np.isnan(y).any() for y in indices_of(tf.cast(trial, dtype))):
            return []
        halves = np.array_split(columns, 2)
        return list(columns) if len(columns) == 1 else search(halves[0]) + search(halves[1])

    found = np.isin(np.arange(shape[-1]), search(np.arange(shape[-1])))
    return found if found.any() and not found.all() else np.array(True)


def _takes_quantities(layer: keras.Layer) -> bool:
    parts = all_layers(layer)
    if isinstance(layer, keras.Model) or not is_stock(layer) or any(map(_takes_integers, parts)):
        return False
    return bool(layer.weights) or ".preprocessing." in type(layer).__module__
