"""Which outputs of a network are probabilities, come from a linear layer, or are flattened maps."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from keras_kcm._core.images import has_spatial_axes
from keras_kcm._core.keras_internals import get_logits
from keras_kcm.layers._draws.probabilities import ClassAxes, best_fit
from keras_kcm.layers._network.trace import Trace

_RESHAPING = {"Cast", "EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze"}
_REORDERING = {"GatherV2", "ReverseV2", "Roll", "Transpose"}


@dataclass(frozen=True)
class Form:
    """The shape of one output, and that of the map that it was flattened from, if it was.

    Attributes:
        coverage: The share of the input's extent that it covers; infinite if that is unknown.
    """

    name: str
    shape: tuple[int, ...]
    unflattened: tuple[int, ...] | None
    coverage: float


def class_axes(trace: Trace, output: tf.Tensor) -> ClassAxes | None:
    """Keras attaches logits without naming the activation, so it is tried on mild ones."""
    logits = get_logits(output)
    if logits is None or hasattr(output, "class_axes"):
        return getattr(output, "class_axes", None)
    shape = [size or 2 for size in logits.shape]
    trial = tf.cast(np.random.default_rng(0).uniform(-1, 1, shape), logits.dtype)
    return best_fit(trial, trace.evaluate(output, {id(logits): trial}))


def activation(trace: Trace, output: tf.Tensor) -> str | None:
    """`"softmax"`, `"sigmoid"` or `"linear"`, behind whatever only reshapes; otherwise None."""
    *_, source = trace.history(output, _RESHAPING)
    if source.op.type in ("Sigmoid", "Softmax"):
        return source.op.type.lower()
    if source.op.type in ("AddV2", "BiasAdd"):
        *_, source = trace.history(source.op.inputs[0], _RESHAPING)
    is_product = source.op.type == "Einsum" or "MatMul" in source.op.type
    return "linear" if is_product and trace.is_weighed(source.op) else None


def unflattened(trace: Trace, output: tf.Tensor) -> tuple[int, ...] | None:
    """The shape of the map that was reshaped to fewer axes, and since changed entry by entry.

    If its entries were also put in another order, that is only its batch axis.
    """
    reached, rank = trace.reached(trace.inputs), output.shape.rank or 0
    # A map that has only lost an axis of 1, as within a 1-D convolution, is still a map.
    own = _sizes(output) if rank > 2 else None
    source: tf.Tensor | None = output
    is_reordered = False
    while rank and source is not None:
        for x in trace.history(source, _RESHAPING):
            if (x.shape.rank or 0) > rank and has_spatial_axes(x.shape) and _sizes(x) != own:
                if x.op.type == "Tile":  # Upsampling repeats along a new axis, and merges that.
                    return None
                return tuple(x.shape[:1] if is_reordered else x.shape)
        is_reordered |= x.op.type in _REORDERING
        is_product = x.op.type == "Einsum" or "MatMul" in x.op.type
        alike = (y for y in x.op.inputs if id(y) in reached and _sizes(y) == _sizes(x))
        source = None if is_product else next(alike, None)
    return None


def _sizes(x: tf.Tensor) -> list[int]:
    """Of an example's axes other than those of 1, in rising order. 0 is any size."""
    return sorted(size or 0 for size in x.shape[1:] if size != 1) if x.shape.rank else [-1]
