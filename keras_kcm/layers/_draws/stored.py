"""What a stored model is spared when it is opened."""

import contextlib
import contextvars
from collections.abc import Iterator

import keras

from keras_kcm.noise import Compose, Flip, Shift
from keras_kcm.noise.base import Noise
from keras_kcm.noise.config import as_noise
from keras_kcm.noise.transformations import View

_RESTORING = contextvars.ContextVar("restoring", default=False)


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    """Meanwhile the newer refusals rest: a stored model opens whatever is learned later."""
    token = _RESTORING.set(True)
    try:
        yield
    finally:
        _RESTORING.reset(token)


def is_restoring() -> bool:
    return _RESTORING.get()


def with_stored_axes(noise: Noise | None, spec: keras.KerasTensor) -> Noise | None:
    """Format 2 took an example of two axes for a grayscale image, and did not store that."""

    def migrated(part: Noise) -> Noise:
        if not isinstance(part, View) or part.axes:
            return part
        return Shift(part.pixels, axes=(1, 2)) if isinstance(part, Shift) else Flip(axes=2)

    if noise is None or noise.additive or len(spec.shape) != 3:
        return noise
    return as_noise(Compose(*map(migrated, noise.parts)))
