"""Imports Keras and TensorFlow for the package."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def import_backend() -> None:
    """Raises unless Keras runs on TensorFlow."""
    # Read first: Keras would fail less clearly if the selected back end is not installed.
    backend = os.environ.get("KERAS_BACKEND") or "tensorflow"
    if backend == "tensorflow":
        with _quiet() if _is_command_line() else contextlib.nullcontext():
            import keras
        backend = keras.backend.backend()
    if backend != "tensorflow":
        raise ImportError(
            f"keras_kcm needs Keras's TensorFlow back end, but {backend!r} is selected. "
            "Set KERAS_BACKEND=tensorflow before importing Keras."
        )


def _is_command_line() -> bool:
    # The command imports this package before any code of its own can run.
    is_script = Path(sys.argv[0] if sys.argv else "").stem == "keras-kcm"
    is_module = sys.orig_argv[1:3] == ["-m", "keras_kcm"]
    return (is_script or is_module) and not os.environ.get("KERAS_KCM_DEBUG")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides TensorFlow's start-up notices, some of which ignore its log level."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    stderr = os.dup(2)
    with open(os.devnull, "wb") as sink:
        os.dup2(sink.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
