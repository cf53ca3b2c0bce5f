"""Which outputs of a network are probabilities, and which come straight from a linear layer."""

import numpy as np
import tensorflow as tf

from keras_kcm._core.keras_internals import get_logits
from keras_kcm.layers._draws.probabilities import ClassAxes, best_fit
from keras_kcm.layers._network.trace import Trace

_RESHAPING = {"Cast", "EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze"}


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
