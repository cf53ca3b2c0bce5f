"""A user's callbacks, for many fits."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
from keras import callbacks

from keras_kcm._core.errors import UsageError
from keras_kcm.layers import Mixup
from keras_kcm.models import KCM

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


def settings_of(callback: callbacks.Callback) -> dict[str, object] | None:
    """The arguments of one of Keras's own callbacks; None if it runs the user's Python."""
    if not type(callback).__module__.startswith("keras."):
        return None
    names = inspect.signature(type(callback)).parameters.keys() - {*_PATHS.values(), "verbose"}
    values = {name: vars(callback).get(name) for name in names}
    return None if any(map(callable, values.values())) else values


class Callbacks:
    """Gives each fit its own copies, as they were at first."""

    def __init__(self, given: Sequence[callbacks.Callback] = ()) -> None:
        self.given = list(given)
        self._lists = [
            {name: list(value) for name, value in vars(callback).items() if type(value) is list}
            for callback in given
        ]

    @contextlib.contextmanager
    def for_one_fit(self, folder: Path) -> Iterator[list[callbacks.Callback]]:
        """They remember no best score, and write into `folder`.

        What they add to a list of theirs, the given callback's list gets afterwards.
        """
        copies, records = list(map(copy.copy, self.given)), []
        for callback, lists in zip(copies, self._lists, strict=True):
            for name, entries in lists.items():
                records.append((vars(callback)[name], own := list(entries), len(entries)))
                vars(callback)[name] = own
            if isinstance(callback, _MONITORING):
                callback.best = None
            for kind, name in _PATHS.items():
                if isinstance(callback, kind):
                    folder.mkdir(exist_ok=True)
                    setattr(callback, name, str(folder / Path(getattr(callback, name)).name))
        try:
            yield copies
        finally:
            for theirs, own, start in records:
                theirs += own[start:]


class AsTheirModel:
    """What a callback finds as `self.model`: the run's `KCM`, with its base's parts.

    One callback serves every candidate, so there is always a `mixup`, if only an idle one.
    """

    def __init__(self, model: KCM) -> None:
        parts = {name: getattr(model.base, name) for name in ("layers", "get_layer")}
        vars(self).update(parts, _kcm=model, mixup=model.mixup or Mixup(0.0))

    def _owner(self, name: str) -> keras.Model:
        is_the_kcms = name == "history" or hasattr(self._kcm, name)
        return self._kcm if is_the_kcms or not hasattr(self._kcm.base, name) else self._kcm.base

    def __getattr__(self, name: str) -> Any:
        return getattr(self._owner(name), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._owner(name), name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._kcm(*args, **kwargs)
