"""A user's callbacks, for many fits."""

import copy
from collections.abc import Sequence
from pathlib import Path

import keras
from keras import callbacks

from keras_kcm._core.errors import UsageError

_MONITORING = callbacks.EarlyStopping, callbacks.ModelCheckpoint, callbacks.ReduceLROnPlateau
_PATHS = {
    callbacks.ModelCheckpoint: "filepath",
    callbacks.CSVLogger: "filename",
    callbacks.TensorBoard: "log_dir",
}


def checked(given: object) -> list[callbacks.Callback]:
    listed = keras.tree.flatten(given or [])
    for callback in listed:
        if not isinstance(callback, callbacks.Callback):
            raise TypeError(f"`callbacks` must hold Keras callbacks, got {callback!r}.")
        if isinstance(callback, callbacks.BackupAndRestore):
            raise UsageError(
                "`BackupAndRestore` would restore one model into another. Leave it out, and pass "
                "`out`, which resumes."
            )
    return listed


def for_one_fit(given: Sequence[callbacks.Callback], folder: Path) -> list[callbacks.Callback]:
    """Shallow copies that remember no best score, and write into the run's own folder.

    Keras keeps `best` from one fit to the next, so the second would be judged by the first.
    """
    copies = list(map(copy.copy, given))
    for callback in copies:
        if isinstance(callback, _MONITORING):
            callback.best = None
        for kind, name in _PATHS.items():
            if isinstance(callback, kind):
                (place := folder / "callbacks").mkdir(exist_ok=True)
                setattr(callback, name, str(place / Path(getattr(callback, name)).name))
    return copies
