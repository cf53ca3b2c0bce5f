"""What can be read from the layer that a user has wrapped, without calling it."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_kcm._core.keras_internals import all_layers, always_trains, get_mask, with_mask
from keras_kcm._core.types import Specs, Tensors
from keras_kcm.noise.base import Noise

_RUN_OTHER_CODE = (
    keras.layers.JaxLayer,
    keras.layers.Lambda,
    keras.layers.TFSMLayer,
    keras.layers.TorchModuleWrapper,
)


def require_layer(name: str, layer: object) -> None:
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


def is_stock(layer: keras.Layer) -> bool:
    """Whether `layer` itself runs nothing but Keras's own code, or that of our networks."""
    functions = [getattr(layer, name, None) for name in ("activation", "recurrent_activation")]
    modules = [getattr(part, "__module__", "") for part in (type(layer), *functions) if part]
    is_known = all(name.startswith(("keras.", "keras_kcm.applications.")) for name in modules)
    return is_known and not isinstance(layer, _RUN_OTHER_CODE)


def has_preprocessor(layer: keras.Layer) -> bool:
    """Whether `layer` is a KerasHub task that preprocesses in `predict` and `fit`, not `call`."""
    return hasattr(layer, "preprocess_samples") and getattr(layer, "preprocessor", None) is not None


def declared_inputs(layer: keras.Layer) -> Specs:
    """The symbolic inputs of a functional or built Sequential model; otherwise None.

    A task with a preprocessor declares what comes out of that, not what its user passes.
    """
    if isinstance(layer, keras.Sequential):
        inputs = getattr(layer, "inputs", None)
        return inputs[0] if inputs else None
    if not isinstance(layer, keras.Function) or has_preprocessor(layer):
        return None
    inputs = with_plain_dicts(layer.input)
    return inputs[0] if isinstance(inputs, list | tuple) and len(inputs) == 1 else inputs


def with_plain_dicts(inputs: Tensors) -> Tensors:
    """Keras flattens an OrderedDict in its own order, and any other dict, as saved, by key."""
    if isinstance(inputs, Mapping):
        return {key: with_plain_dicts(value) for key, value in inputs.items()}
    if type(inputs) in (list, tuple):
        return type(inputs)(map(with_plain_dicts, inputs))
    return inputs


def is_its_graph(model: keras.Layer) -> bool:
    """Whether the calls of its layers are all that a Functional or Sequential model does."""
    owner = next(cls for cls in type(model).__mro__ if "call" in vars(cls))
    return (
        isinstance(model, keras.Sequential | keras.Function)
        and owner.__module__.startswith("keras.")
        and model.activity_regularizer is None
    )


def conform(inputs: Tensors, declared: Specs) -> Tensors:
    """Arranges inputs as a model declares them, from any of the forms that Keras accepts."""
    inputs = with_plain_dicts(inputs)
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


def _match_rank(x: Tensors, spec: keras.KerasTensor) -> Tensors:
    rank = len(x.shape) if hasattr(x, "shape") else len(spec.shape)
    if rank == len(spec.shape) - 1 and spec.shape[-1] == 1:
        return with_mask(keras.ops.expand_dims(x, -1), get_mask(x))
    if rank == len(spec.shape) + 1 and x.shape[-1] == 1:
        return with_mask(keras.ops.squeeze(x, -1), get_mask(x))
    return x


def noise_per_input(layer: keras.Layer, noise: Any, specs: Specs) -> list[Noise | None]:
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


def batch_norms(layer: keras.Layer) -> list[keras.layers.BatchNormalization]:
    """The BatchNormalization layers that use the batch's statistics in training."""
    parts = all_layers(layer)
    return [p for p in parts if isinstance(p, keras.layers.BatchNormalization) and p.trainable]


def is_stateful(layer: keras.Layer) -> bool:
    """Whether `layer` carries a state for each row from one batch to the next."""
    return any(getattr(part, "stateful", False) for part in all_layers(layer))


def treats_rows_alone(layer: keras.Layer, training: bool) -> bool:
    """Whether a row's output is certain to depend on that row alone, and on no random mask.

    Only then can several draws share a pass. Nothing is certain of code that is not Keras's own.
    """
    parts = all_layers(layer)
    training = training or any(map(always_trains, parts))
    for part in parts:
        operations = part.operations if isinstance(part, keras.Function) else ()
        if not is_stock(part) or not all(isinstance(op, keras.Layer) for op in operations):
            return False
        axes = keras.tree.flatten(getattr(part, "axis", None))
        if any(axis is not None and (axis == 0 or axis < -1) for axis in axes):  # May be the rows.
            return False
    is_random = len(layer.variables) > len(layer.weights)  # The others are seed generators.
    moves = batch_norms(layer) or any(
        isinstance(part, keras.layers.SpectralNormalization) for part in parts
    )
    return not is_stateful(layer) and not (training and (is_random or moves))
