"""Reads the weight matrices of a ReLU multilayer perceptron, and refuses anything else."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

_PASSIVE = (keras.layers.InputLayer, keras.layers.Flatten, keras.layers.Dropout)
_ACTIVATIONS = (keras.activations.linear, keras.activations.relu)


def weight_matrices(model: Any) -> tuple[list[np.ndarray], bool]:
    """The matrices of `f(x) = relu(... relu(x W_1) ...) W_last`, and whether `x` gains a 1.

    The paper's network has no biases. One with biases is the same function of `(x, 1)` with the
    matrices `[[W, 0], [b, 1]]`, since `relu(1) = 1`; those are returned unless every bias is zero.
    """
    dense: list[keras.layers.Dense] = []
    rectified = True
    for layer in _chain(model):
        if type(layer) is keras.layers.Dense:
            if not rectified:
                raise _refusal(f"no ReLU precedes the layer '{layer.name}'")
            dense.append(layer)
            rectified = False
        if _applies_relu(layer):
            if not dense:
                raise _refusal(f"the ReLU '{layer.name}' precedes the first Dense layer")
            rectified = True
    if not dense or rectified or dense[-1].units != 1:
        raise _refusal("it does not end in a Dense layer with one unit and no activation")
    if not all(layer.built for layer in dense):
        raise ValueError("The model has no weights yet. Train or call it first.")
    kernels = [np.asarray(layer.kernel, np.float64) for layer in dense]
    biases = [
        np.asarray(layer.bias, np.float64) if layer.use_bias else np.zeros(layer.units)
        for layer in dense
    ]
    if not all(np.isfinite(weight).all() for weight in (*kernels, *biases)):
        raise ValueError("The model's weights contain NaN or infinity. Train it again.")
    if not any(bias.any() for bias in biases):
        return kernels, False
    stacked = [np.vstack(pair) for pair in zip(kernels, biases, strict=True)]
    hidden = [np.column_stack([m, np.arange(len(m)) == len(m) - 1]) for m in stacked[:-1]]
    return [*hidden, stacked[-1]], True


def _chain(model: Any) -> Iterator[Any]:
    """The operations in order. All that pass `_applies_relu` are unary, so they form a chain."""
    if isinstance(model, keras.Sequential):
        steps = model.layers
    elif isinstance(model, keras.Function):
        steps = model.operations
        reused = any(len(entry["inbound_nodes"]) > 1 for entry in model.get_config()["layers"])
        if reused or len(model.outputs) > 1:
            raise _refusal("it calls a layer twice or has several outputs")
    else:
        yield model
        return
    for step in steps:
        yield from _chain(step)


def _applies_relu(layer: Any) -> bool:
    kind = type(layer)
    if kind in _PASSIVE:
        return False
    if kind is keras.layers.ReLU:
        if layer.max_value is None and not layer.negative_slope and not layer.threshold:
            return True
    elif kind in (keras.layers.Dense, keras.layers.Activation):
        if layer.activation in _ACTIVATIONS:
            return layer.activation is keras.activations.relu
        raise _refusal(f"the layer '{layer.name}' has another activation")
    raise _refusal(f"it contains a {kind.__name__}")


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"The paper's bounds cover a chain of Dense and ReLU layers with one linear output, but "
        f"{reason}. `rademacher_complexity` and `smoothness` take other models."
    )
