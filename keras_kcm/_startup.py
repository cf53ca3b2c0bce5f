"""Checks the back end before the package imports Keras."""

import os


def require_tensorflow() -> None:
    """Raises unless Keras runs on TensorFlow."""
    # Read first: Keras would fail less clearly if the selected back end is not installed.
    backend = os.environ.get("KERAS_BACKEND") or "tensorflow"
    if backend == "tensorflow":
        import keras

        backend = keras.backend.backend()
    if backend != "tensorflow":
        raise ImportError(
            f"keras_kcm needs Keras's TensorFlow back end, but {backend!r} is selected. "
            "Set KERAS_BACKEND=tensorflow before importing Keras."
        )
