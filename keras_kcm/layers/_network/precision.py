"""Keeps the first layers in float32 while they read noisy inputs.

A layer that computes in bfloat16 rounds its input to 8 bits, which erases noise of 0.1 on a pixel
of 200. Once a kernel has combined many inputs, rounding only adds a little noise of its own.
"""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence

import keras
import tensorflow as tf

from keras_kcm._core.keras_internals import all_layers, get_mask, with_mask
from keras_kcm._core.types import Tensors
from keras_kcm.layers._network.trace import Call, Trace

_SWAPPING = threading.Lock()


class _Float32(keras.DTypePolicy):
    """Stands in for a 16-bit policy, and differs from it only in the threads that asked."""

    def __init__(self, original: keras.DTypePolicy) -> None:
        super().__init__(original.name)
        self.original = original
        self.threads: list[int] = []

    @property
    def compute_dtype(self) -> str:
        return "float32" if threading.get_ident() in self.threads else self.original.compute_dtype


def narrow_layers(layers: Sequence[keras.Layer]) -> list[keras.Layer]:
    """Those of `layers` that compute in 16 bits when they are left alone."""

    def is_narrow(policy: keras.DTypePolicy) -> bool:
        narrow = policy.compute_dtype in ("float16", "bfloat16") and not policy.quantization_mode
        return narrow or isinstance(policy, _Float32)

    return [layer for layer in layers if is_narrow(layer.dtype_policy)]


def entry_layers(trace: Trace, noisy: Sequence[tf.Tensor | None]) -> list[keras.Layer]:
    """The layers that `noisy` reaches, up to and with the first kernel on each path."""

    def kernel_of(op: tf.Operation) -> Call | None:
        return next((call for call in trace.owners(op) if _has_kernel(call)), None)

    def has_left_a_kernel(tensor: tf.Tensor, op: tf.Operation) -> bool:
        return (first := kernel_of(tensor.op)) is not None and first not in trace.owners(op)

    reached = trace.reached(noisy, has_left_a_kernel)
    calls = {call for x in reached.values() for call in trace.owners(x.op)}
    # A layer that does nothing, as Dropout at inference, still has its input rounded by Keras.
    rounded = {key for key, x in reached.items() if x.op.type == "Cast" and not kernel_of(x.op)}
    calls |= {call for call in trace.calls if rounded & set(map(id, call.arguments))}
    found: dict[int, keras.Layer] = {}
    for layer in (call.layer for call in calls):
        if not isinstance(layer, keras.Function | keras.Sequential):  # Those cast nothing.
            found |= {id(p): p for p in (all_layers(layer) if _is_whole(layer) else [layer])}
    return list(found.values())


def _is_whole(layer: keras.Layer) -> bool:
    """Whether it is one step of the network, and not a container of steps."""
    is_keras = type(layer).__module__.startswith("keras.")
    return not isinstance(layer, keras.Model) and (is_keras or len(all_layers(layer)) == 1)


def _has_kernel(call: Call) -> bool:
    return _is_whole(call.layer) and any(weight.ndim > 1 for weight in call.layer.weights)


@contextlib.contextmanager
def in_float32(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Meanwhile `layers`, which `narrow_layers` returned, compute in float32 in this thread."""
    with _SWAPPING:
        for layer in layers:
            if not isinstance(layer.dtype_policy, _Float32):
                layer.dtype_policy = _Float32(layer.dtype_policy)
            layer.dtype_policy.threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _SWAPPING:
            for layer in layers:
                layer.dtype_policy.threads.remove(threading.get_ident())
                if not layer.dtype_policy.threads:
                    layer.dtype_policy = layer.dtype_policy.original


def restore(outputs: Tensors, dtypes: Mapping[int, tf.DType]) -> Tensors:
    """Gives the outputs, by position, the dtypes that they have without `in_float32`."""
    flat = keras.tree.flatten(outputs)
    for index, dtype in dtypes.items():
        if dtype.is_floating and flat[index].dtype != dtype:
            flat[index] = with_mask(tf.cast(flat[index], dtype), get_mask(flat[index]))
    return keras.tree.pack_sequence_as(outputs, flat)
