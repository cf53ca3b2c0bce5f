"""A user's callbacks, for many fits."""

import contextlib
import copy
import inspect
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import callbacks

from keras_kcm._core.errors import UsageError
from keras_kcm.layers import Mixup
from keras_kcm.models import KCM

_MONITORING = callbacks.EarlyStopping, callbacks.ModelCheckpoint, callbacks.ReduceLROnPlateau
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_CONTAINERS = dict, list, set, tuple, deque, np.ndarray
_LARGEST_STATE = 2**20  # A larger array is data.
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
    """Gives each fit its own copies, which find what they hold as it was at first."""

    def __init__(self, given: Sequence[callbacks.Callback] = ()) -> None:
        self.given = list(given)
        held = _held([vars(callback) for callback in given], set())
        self._at_first = [(part, copy.copy(part)) for part in held]
        self._added: dict[int, list[object]] = defaultdict(list)

    @contextlib.contextmanager
    def for_one_fit(self, folder: Path) -> Iterator[list[callbacks.Callback]]:
        """They remember no best score, and write into `folder`.

        Afterwards a list holds what every fit so far has added to it.
        """
        for part, content in self._at_first:
            if isinstance(part, list | np.ndarray):
                part[:] = content
            else:
                part.clear()
                (part.extend if isinstance(part, deque) else part.update)(content)
        copies = list(map(copy.copy, self.given))
        for callback in copies:
            if isinstance(callback, _MONITORING):
                callback.best = None
            for kind, name in _PATHS.items():
                if isinstance(callback, kind):
                    setattr(callback, name, _within(folder, getattr(callback, name)))
        try:
            yield copies
        finally:
            for part, content in self._at_first:
                if isinstance(part, list):
                    self._added[id(part)] += part[len(content) :]
                    part[len(content) :] = self._added[id(part)]


def _held(values: Iterable[Any], seen: set[int]) -> Iterator[Any]:
    """The containers among them, and within them and the user's own objects."""
    for value in values:
        value = value.__self__ if inspect.ismethod(value) else value
        module = getattr(sys.modules.get(type(value).__module__), "__file__", None) or ""
        is_own = type(value).__module__ != "builtins" and not module.startswith(_INSTALLED)
        if is_own and not isinstance(value, keras.Layer | keras.Optimizer):
            value = getattr(value, "__dict__", value)
        if id(value) in seen or not isinstance(value, _CONTAINERS):
            continue
        seen.add(id(value))
        if not isinstance(value, np.ndarray):
            yield from [value] * (not isinstance(value, tuple))
            yield from _held(value.values() if isinstance(value, dict) else value, seen)
        elif value.ndim and value.flags.writeable and value.size <= _LARGEST_STATE:
            yield value


def _within(folder: Path, path: str | Path) -> str:
    folder.mkdir(exist_ok=True)
    return str(folder / Path(path).name)


class AsTheirModel:
    """What a callback finds as `self.model`: the run's `KCM`, with its base's parts.

    One callback serves every candidate, so there is always a `mixup`, if only an idle one. What
    it saves goes into `folder`.
    """

    def __init__(self, model: KCM, folder: Path) -> None:
        parts = {name: getattr(model.base, name) for name in ("layers", "get_layer")}
        vars(self).update(parts, _kcm=model, _folder=folder, mixup=model.mixup or Mixup(0.0))

    def save(self, filepath: str | Path, *args: Any, **kwargs: Any) -> None:
        self._kcm.save(_within(self._folder, filepath), *args, **kwargs)

    def save_weights(self, filepath: str | Path, *args: Any, **kwargs: Any) -> None:
        self._kcm.save_weights(_within(self._folder, filepath), *args, **kwargs)

    def load_weights(self, filepath: str | Path, *args: Any, **kwargs: Any) -> None:
        saved = self._folder / Path(filepath).name
        self._kcm.load_weights(saved if saved.exists() else filepath, *args, **kwargs)

    def _owner(self, name: str) -> keras.Model:
        is_the_kcms = name == "history" or hasattr(self._kcm, name)
        return self._kcm if is_the_kcms or not hasattr(self._kcm.base, name) else self._kcm.base

    def __getattr__(self, name: str) -> Any:
        return getattr(self._owner(name), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._owner(name), name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._kcm(*args, **kwargs)
