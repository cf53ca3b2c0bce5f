"""Tells the inputs that are quantities from those that noise or Mixup would turn into nonsense."""

import keras
import tensorflow as tf

from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.types import Specs
from keras_kcm.layers import dataflow
from keras_kcm.layers.inspection import declared_inputs, is_stock
from keras_kcm.layers.reusable import Reusable

_INDEX_LAYERS = (
    keras.layers.CategoryEncoding,
    keras.layers.Embedding,
    keras.layers.HashedCrossing,
    keras.layers.Hashing,
    keras.layers.IntegerLookup,
)


def discrete_inputs(network: keras.Layer, specs: Specs) -> list[bool]:
    """For each input, whether `network` reads it as indices, flags or text.

    That is so if it is declared as other than a float. Keras declares token inputs as float32 by
    default, so it is also so if its values reach a layer that takes indices, or a cast to integers,
    before a Keras layer has treated them as quantities.
    """
    flat = keras.tree.flatten(specs)
    declared = declared_inputs(network)
    if declared is not None:
        discrete = ["float" not in spec.dtype for spec in keras.tree.flatten(declared)]
    else:
        discrete = [spec.dtype in ("string", "bool") for spec in flat]
    given_integers = any("int" in spec.dtype and spec.dtype != "uint8" for spec in flat)
    if all(discrete) or not (given_integers or any(map(_takes_integers, all_layers(network)))):
        return discrete

    as_floats = [
        keras.KerasTensor(spec.shape, spec.dtype if known else "float32")
        for spec, known in zip(flat, discrete, strict=True)
    ]
    flow = dataflow.trace(network, keras.tree.pack_sequence_as(specs, as_floats), training=False)
    if flow is None:  # It cannot even be traced with its integers made floats.
        return ["float" not in spec.dtype for spec in flat]
    return [known or _is_index(flow, x) for known, x in zip(discrete, flow.inputs, strict=True)]


def _takes_integers(layer: keras.Layer) -> bool:
    if isinstance(layer, Reusable):
        return any(spec.dtype.is_integer for spec in tf.nest.flatten(layer.input_signature))
    declared = keras.tree.flatten(declared_inputs(layer))
    return isinstance(layer, _INDEX_LAYERS) or any(
        "int" in x.dtype for x in declared if x is not None
    )


def _is_index(flow: dataflow.Dataflow, x: tf.Tensor | None) -> bool:
    def is_quantity(_: tf.Tensor, op: tf.Operation) -> bool:
        return any(_takes_quantities(call.layer) for call in flow.owners(op))

    return any(
        (op.type == "Cast" and op.outputs[0].dtype.is_integer)
        or any(isinstance(call.layer, _INDEX_LAYERS) for call in flow.owners(op))
        for op in flow.reached([x], is_quantity)
    )


def _takes_quantities(layer: keras.Layer) -> bool:
    parts = all_layers(layer)
    if isinstance(layer, keras.Model) or not is_stock(layer) or any(map(_takes_integers, parts)):
        return False
    return bool(layer.weights) or ".preprocessing." in type(layer).__module__
