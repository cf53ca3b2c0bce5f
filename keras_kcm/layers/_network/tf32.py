"""Refuses noise that TensorFloat-32 would round away.

NVIDIA cards since Ampere round the inputs of a float32 kernel to 10 bits, unless that is turned off
for the whole process. A pixel of 200 then moves in steps of 0.125.
"""

import functools

import numpy as np
import tensorflow as tf

from keras_kcm.layers._network.trace import Trace

_RELATIVE_STEP = 2.0**-10
_MESSAGE = (
    "This GPU rounds a kernel's inputs to TF32, whose steps at inputs of this size are larger than "
    "the noise. Call `tf.config.experimental.enable_tensor_float_32_execution(False)` first, or "
    "centre the inputs in the model with a `Normalization` layer."
)


def is_on() -> bool:
    return tf.config.experimental.tensor_float_32_execution_enabled() and _has_a_card_with_it()


@functools.cache
def _has_a_card_with_it() -> bool:
    cards = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return any(card.get("compute_capability", (0, 0)) >= (8, 0) for card in cards)


def reaches_a_kernel(trace: Trace, x: tf.Tensor) -> bool:
    """Whether `x` does so uncentred. Scaling alone changes the noise and the steps alike."""
    kernels = []

    def ends(tensor: tf.Tensor, op: tf.Operation) -> bool:
        if op.type.startswith(("Conv", "Einsum")) or "MatMul" in op.type:
            kernels.append(op)
            return True
        if op.type not in ("AddV2", "Sub"):
            return "BatchNorm" in op.type
        terms = [tf.get_static_value(term) for term in op.inputs if term is not tensor]
        return any(term is None or np.any(term) for term in terms)

    trace.reached([x], ends)
    return bool(kernels)


def check(x: tf.Tensor, spread: np.ndarray) -> None:
    """Raises if a feature's mean step is above its noise's `spread`; in a graph, as it runs."""
    steps = _RELATIVE_STEP * tf.reduce_mean(tf.abs(x), range(max(len(x.shape) - 1, 1)))
    is_lost = tf.reduce_any((steps > tf.cast(spread, x.dtype)) & (spread > 0))
    if not tf.executing_eagerly():
        tf.debugging.Assert(~is_lost, [_MESSAGE])
    elif is_lost:
        raise ValueError(_MESSAGE)
