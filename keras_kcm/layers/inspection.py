"""What smoothing and mixing need to know about the layer that a user has wrapped."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._core.keras_internals import all_layers, get_mask, throwaway_scope, with_mask
from keras_kcm.layers.reusable import Reusable
from keras_kcm.noise.base import Noise

_INDEX_LAYERS = (
    keras.layers.CategoryEncoding,
    keras.layers.Embedding,
    keras.layers.Hashing,
    keras.layers.IntegerLookup,
)
# Operations that are applied to indices on their way to a lookup.
_INDEX_OPS = frozenset(
    {"Cast", "ConcatV2", "ExpandDims", "GatherV2", "Identity", "Pack", "Reshape", "Slice"}
    | {"Split", "SplitV", "Squeeze", "StridedSlice", "Transpose", "Unpack"}
    | {"AddV2", "ClipByValue", "FloorMod", "Maximum", "Minimum", "SelectV2", "Sub"}
)


def require_layer(name: str, layer: Any) -> None:
    """Raises unless `layer` is a Keras 3 layer."""
    if isinstance(layer, keras.Layer):
        return
    if any(cls.__module__.startswith("tf_keras.") for cls in type(layer).__mro__):
        raise TypeError(
            f"`{name}` is a tf_keras (Keras 2) {type(layer).__name__}, but this needs Keras 3. "
            "Build it with `import keras`, and unset TF_USE_LEGACY_KERAS."
        )
    raise TypeError(
        f"`{name}` must be a Keras layer or model, got {layer!r}. Wrap a function in "
        "`keras.layers.Lambda`, and a SavedModel in `kcm.layers.Reusable`."
    )


def declared_inputs(layer: keras.Layer) -> Any:
    """The symbolic inputs of a functional or built Sequential model; otherwise None."""
    if isinstance(layer, keras.Sequential):
        inputs = getattr(layer, "inputs", None)
        return inputs[0] if inputs else None
    if not isinstance(layer, keras.Function):
        return None
    inputs = layer.input
    return inputs[0] if isinstance(inputs, list | tuple) and len(inputs) == 1 else inputs


def conform(inputs: Any, declared: Any) -> Any:
    """Arranges inputs as a model declares them, from any of the forms that Keras accepts."""
    if declared is None:
        return inputs
    specs = keras.tree.flatten(declared)
    if isinstance(inputs, Mapping):
        is_dict = isinstance(declared, Mapping)
        names = sorted(declared) if is_dict else [spec.name for spec in specs]
        if missing := [name for name in names if name not in inputs]:
            raise ValueError(f"The inputs lack {missing}: got the keys {list(inputs)}.")
        inputs = [inputs[name] for name in names]
    flat = keras.tree.flatten(inputs)
    if len(flat) != len(specs):
        raise ValueError(f"The model takes {len(specs)} input(s), got {len(flat)}.")
    return keras.tree.pack_sequence_as(declared, list(map(_match_rank, flat, specs)))


def _match_rank(x: Any, spec: Any) -> Any:
    rank = len(x.shape) if hasattr(x, "shape") else len(spec.shape)
    if rank == len(spec.shape) - 1 and spec.shape[-1] == 1:
        return with_mask(keras.ops.expand_dims(x, -1), get_mask(x))
    if rank == len(spec.shape) + 1 and x.shape[-1] == 1:
        return with_mask(keras.ops.squeeze(x, -1), get_mask(x))
    return x


def noise_per_input(layer: keras.Layer, noise: Any, specs: Any) -> list[Noise | None]:
    """Matches one noise, or a dict or list of them, to the flattened inputs."""
    size = len(keras.tree.flatten(specs))
    if not keras.tree.is_nested(noise):
        return [noise] * size
    if isinstance(noise, Mapping):
        declared = keras.tree.flatten(declared_inputs(layer))
        by_key = isinstance(specs, Mapping)
        names = sorted(specs) if by_key else [x.name for x in declared if x is not None]
        if set(noise) != set(names):
            raise ValueError(
                f"`noise` has the keys {sorted(noise)}, but the inputs are named {names}. "
                "Give every input an entry; None leaves one untouched."
            )
        noise = [noise[name] for name in names]
    flat = keras.tree.flatten(noise)
    if len(flat) != size:
        raise ValueError(
            f"`noise` has {len(flat)} entries for {size} input(s). Give one per input; for a "
            "scale per feature, use `kcm.noise.Gaussian([...])`."
        )
    return flat


def discrete_inputs(layer: keras.Layer, specs: Any) -> list[bool]:
    """For each input, whether `layer` reads it as indices, flags or text and not as a quantity."""
    flat = keras.tree.flatten(specs)
    declared = declared_inputs(layer)
    if declared is not None:
        discrete = ["float" not in spec.dtype for spec in keras.tree.flatten(declared)]
    else:
        discrete = [spec.dtype in ("string", "bool") for spec in flat]
    suspect = any("int" in spec.dtype and spec.dtype != "uint8" for spec in flat)
    if all(discrete) or not (suspect or any(map(_takes_indices, all_layers(layer)))):
        return discrete

    # Keras declares token inputs as float32 by default, so follow each input through the graph.
    def call(*tensors: tf.Tensor) -> None:
        with throwaway_scope([]):
            layer(keras.tree.pack_sequence_as(specs, tensors), training=False)

    signature = [
        tf.TensorSpec(spec.shape, spec.dtype if known else "float32")
        for spec, known in zip(flat, discrete, strict=True)
    ]
    try:
        with tf.init_scope():
            graph = tf.function(call, autograph=False).get_concrete_function(*signature).graph
    except (TypeError, ValueError):  # It cannot even be traced with its integers made floats.
        return ["float" not in spec.dtype for spec in flat]
    return [known or _becomes_index(x) for known, x in zip(discrete, graph.inputs, strict=False)]


def _takes_indices(layer: keras.Layer) -> bool:
    if isinstance(layer, Reusable):
        return any(spec.dtype.is_integer for spec in tf.nest.flatten(layer.input_signature))
    return isinstance(layer, _INDEX_LAYERS)


def _becomes_index(tensor: tf.Tensor) -> bool:
    pending, seen = [tensor], set()
    while pending:
        tensor = pending.pop()
        if tensor.dtype.is_integer:
            return True
        if tensor.dtype.is_floating and tensor.name not in seen:
            seen.add(tensor.name)
            pending += [y for op in tensor.consumers() if op.type in _INDEX_OPS for y in op.outputs]
    return False


def accepting_floats(layer: keras.Layer) -> keras.Layer:
    """A model that declares uint8 images would truncate noisy ones; its twin shares its layers."""
    declared = declared_inputs(layer)
    if declared is None or all(spec.dtype != "uint8" for spec in keras.tree.flatten(declared)):
        return layer

    def widened(spec: keras.KerasTensor) -> keras.KerasTensor:
        dtype = "float32" if spec.dtype == "uint8" else spec.dtype
        return keras.Input(batch_shape=spec.shape, dtype=dtype, name=spec.name)

    inputs = layer.input if isinstance(layer, keras.Function) else declared
    inputs = keras.tree.map_structure(widened, inputs)
    return keras.models.clone_model(layer, inputs, clone_function=lambda part: part)


def padding(layer: keras.Layer, x: tf.Tensor) -> tf.Tensor | None:
    """Where a `Masking` layer within `layer` will see padding in `x`, with a last axis of 1."""
    values = {p.mask_value for p in all_layers(layer) if isinstance(p, keras.layers.Masking)}
    if not values or len(x.shape) < 3:
        return None
    return tf.reduce_any([tf.reduce_all(x == value, -1, keepdims=True) for value in values], 0)


def batch_norms(layer: keras.Layer) -> list[keras.layers.BatchNormalization]:
    """The BatchNormalization layers that use the batch's statistics in training."""
    parts = all_layers(layer)
    return [p for p in parts if isinstance(p, keras.layers.BatchNormalization) and p.trainable]


def entry_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that an input meets, up to the first one with trainable weights."""
    if not isinstance(layer, keras.Model) or not layer.layers:
        return [layer]
    found = []
    for part in layer.layers:
        if not isinstance(part, keras.layers.InputLayer):
            found += entry_layers(part)
            if part.trainable_weights:
                break
    return found
