"""`keras-kcm` starts here. It installs beside `keras_kcm`, whose import starts TensorFlow."""

import contextlib
import gc
import os
import platform
from collections.abc import Iterator


def main() -> int:
    if platform.machine() in ("x86_64", "AMD64"):
        # TensorFlow uses oneDNN only on recent CPUs, though it halves a step on older ones too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    gc.disable()  # Importing makes a million lasting objects, which each collection would walk.
    with contextlib.nullcontext() if os.environ.get("KERAS_KCM_DEBUG") else _quiet():
        from keras_kcm import cli
    gc.freeze()
    gc.enable()
    return cli.main()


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
