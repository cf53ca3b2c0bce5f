"""Finds a model's smoothing layer and its network, without importing the model's class."""

import contextlib
from collections.abc import Iterator
from typing import Any

from keras_kcm._core.errors import UsageError
from keras_kcm._core.types import Specs
from keras_kcm.layers._network.network import Network
from keras_kcm.layers.kernel_convoluted import KernelConvoluted


def smoothing_layer(model: Any) -> KernelConvoluted | None:
    """The layer of a `KCM`, a `KernelConvoluted` itself, and otherwise None."""
    layer = getattr(model, "smoothed", model)
    return layer if isinstance(layer, KernelConvoluted) else None


def network_of(model: Any) -> Network:
    """What is known of a model or function. That of a `KCM` is what it knows of its base."""
    layer = smoothing_layer(model)
    return layer.network if layer is not None and not has_its_own_call(model) else Network(model)


@contextlib.contextmanager
def needing_a_graph(model: Any, inputs: Specs) -> Iterator[None]:
    """Explains the error of a model that cannot be traced."""
    try:
        yield
    except (AttributeError, NotImplementedError, TypeError) as error:
        facts = (network := network_of(model)).facts(inputs)
        if facts.is_traced or facts.is_provisional:
            raise
        raise UsageError(
            f"'{network.name}' runs only eagerly, and this needs a graph. Write its `call` with "
            "`keras.ops`, and a branch on a tensor with `keras.ops.cond`."
        ) from error


def has_its_own_call(model: Any) -> bool:
    return not type(model).call.__module__.startswith("keras_kcm.")


def base_and_noise(model: Any, noise: Any = None) -> tuple[Any, Any]:
    """`model` without its smoothing, and its noise unless `noise` overrides that."""
    layer = smoothing_layer(model)
    if layer is None:
        return model, noise
    return layer.layer, layer.noise if noise is None else noise


def base_and_input_noise(model: Any, noise: Any = None) -> tuple[Any, Any]:
    """The same, for a claim that holds only if the noise is on the input."""
    layer = smoothing_layer(model)
    if layer is not None and has_its_own_call(model):
        raise ValueError(
            f"'{model.name}' has a `call` of its own, which its base does not run. Move that into "
            "the base, or pass a function that does both, with `noise=`."
        )
    if noise is None and layer is not None and layer.at and layer.noise is not None:
        raise ValueError(
            f"The model's noise is on the output of '{layer.at}', which says nothing of its input. "
            "Pass `noise=` in the units of the input."
        )
    return base_and_noise(model, noise)
