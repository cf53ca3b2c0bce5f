"""Tells a layer that it is being traced for an export."""

import contextlib
import contextvars
from collections.abc import Iterator

from keras_kcm._core.keras_internals import in_keras_export

# None outside an export. Within one, whether the pass being traced is for training.
_TRAINING: contextvars.ContextVar[bool | None] = contextvars.ContextVar("training", default=None)


@contextlib.contextmanager
def exporting(*, training: bool = False) -> Iterator[None]:
    """Around all tracing for an export, in this thread. A reusable one has a `training` pass."""
    token = _TRAINING.set(training)
    try:
        yield
    finally:
        _TRAINING.reset(token)


def is_exporting() -> bool:
    """Whether this thread is inside `exporting`, or inside one of Keras's own exporters."""
    return _TRAINING.get() is not None or in_keras_export()


def is_exporting_inference() -> bool:
    return is_exporting() and not _TRAINING.get()
