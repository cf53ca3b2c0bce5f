"""Finds the logits behind a model's probabilities."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from scipy import special

from keras_kcm._core.keras_internals import get_logits
from keras_kcm._core.types import Tensors


def candidate(output: tf.Tensor) -> tf.Tensor | None:
    """The logits that Keras attached to a graph tensor, or to the one tensor that it is made from.

    A reshape or a cast loses them. `explains` tells whether nothing else came between.
    """
    while (logits := get_logits(output)) is None and tf.is_symbolic_tensor(output):
        sources = [x for x in output.op.inputs if x.dtype.is_floating]
        if len(sources) != 1:
            return None
        (output,) = sources
    return logits


def with_candidates(forward: Callable[..., Tensors]) -> Callable[..., Tensors]:
    """`forward`, returning also its outputs' candidates by flat position. Exports keep this."""

    def both(*inputs: Tensors) -> tuple[Tensors, dict[str, tf.Tensor]]:
        outputs = forward(*inputs)
        found = {str(i): candidate(y) for i, y in enumerate(tf.nest.flatten(outputs))}
        return outputs, {key: logits for key, logits in found.items() if logits is not None}

    return both


def explains(logits: np.ndarray, outputs: np.ndarray) -> bool:
    """Whether `outputs`, of shape `(n, k)`, are the softmax or the sigmoid of `logits`.

    The mean of several draws is so too, of the logits that the smoothing layer attaches.
    """
    if logits.size != outputs.size:
        return False
    logits = logits.reshape(outputs.shape)
    activated = special.softmax(logits, axis=1), special.expit(logits)
    return any(np.allclose(outputs, p, atol=0.02) for p in activated)
