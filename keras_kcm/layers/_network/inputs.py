"""The inputs that a wrapped layer declares, and the forms in which users pass them."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras

from keras_kcm._core.keras_internals import get_mask, with_mask
from keras_kcm._core.types import Specs, Tensors
from keras_kcm.layers._network.preprocessor import has_preprocessor, text_as_tensors
from keras_kcm.noise.base import Noise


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


def conform(inputs: Tensors, declared: Specs) -> Tensors:
    """Arranges inputs as a model declares them, from any of the forms that Keras accepts."""
    inputs = text_as_tensors(with_plain_dicts(inputs))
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


def is_stateful(layers: Iterable[keras.Layer]) -> bool:
    """Whether any carries a state for each row from one batch to the next."""
    return any(getattr(layer, "stateful", False) for layer in layers)


def is_keras(layer: keras.Layer) -> bool:
    """Whether `layer` itself runs nothing but Keras's own code."""
    code = (type(layer), getattr(layer, "activation", None), getattr(layer, "function", None))
    return all(getattr(part, "__module__", "").startswith("keras.") for part in code if part)
