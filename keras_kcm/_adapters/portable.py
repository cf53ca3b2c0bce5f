"""Tracing a model so that any CPU can serve it, and opening the result as one would."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._core.keras_internals import all_layers, cpu_convolutions, input_names
from keras_kcm._core.types import Specs, Tensors

# An export that began meanwhile would take our settings for the user's, and leave them in place.
_ONE_AT_A_TIME = threading.RLock()


@contextlib.contextmanager
def for_a_cpu(model: keras.Layer, *, float32: bool = False) -> Iterator[None]:
    """Suspends the operations that only a GPU has and, if `float32`, mixed precision."""
    with _ONE_AT_A_TIME, cpu_convolutions(), contextlib.ExitStack() as undo:

        def change(layer: keras.Layer, name: str, value: object) -> None:
            undo.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, value)

        for layer in all_layers(model):
            if getattr(layer, "use_cudnn", False):
                change(layer, "use_cudnn", False)
            if float32 and layer.dtype_policy.name.startswith("mixed_"):
                change(layer, "dtype_policy", "float32")
        yield


def serving_function(forward: Callable[..., Tensors], specs: list[Specs]) -> Any:
    """`forward` with its 16-bit outputs as float32, since TF Serving cannot write those as JSON."""

    def widened(y: Any) -> Any:
        return tf.cast(y, tf.float32) if y.dtype in (tf.float16, tf.bfloat16) else y

    @functools.wraps(forward)  # Inputs that have no name take that of the argument.
    def serve(*inputs: Tensors) -> Tensors:
        return tf.nest.map_structure(widened, forward(*inputs))

    return tf.function(serve, input_signature=specs, autograph=False)


def load_on_cpu(folder: Path) -> Any:
    def load() -> Any:
        with tf.device("CPU:0"):
            return tf.saved_model.load(str(folder))

    with ThreadPoolExecutor(1) as thread:  # Which is outside any strategy's scope.
        return thread.submit(load).result()


def signature_runner(folder: Path, traced: Any) -> Callable[..., Tensors]:
    """The `serving_default` that was saved from `traced`, as a function of its flat inputs."""
    loaded, names = load_on_cpu(folder), input_names(traced)
    return lambda *x: loaded.signatures["serving_default"](**dict(zip(names, x, strict=True)))
