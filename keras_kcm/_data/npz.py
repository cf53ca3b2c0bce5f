"""Reads an `.npz` file of four arrays."""

import dataclasses
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_kcm._core.errors import UsageError
from keras_kcm._data import arrays
from keras_kcm._data.dataset import Dataset, check_size

_KEYS = ("x_train", "y_train", "x_test", "y_test")
# The sums of the training bytes of CIFAR-10 and CIFAR-100, which no order of the rows changes.
_CIFAR_SHAPE, _CIFAR_SUMS = (50_000, 32, 32, 3), (18_540_682_003, 18_729_378_732)


def load_npz(
    path: Path, channels: str | None, known_shape: Sequence[int] = (), is_stored: bool = False
) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(str(path), sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as file:
            keys = {key.lower(): key for key in file.files}
            if missing := [key for key in _KEYS if key not in keys]:
                raise UsageError(
                    f"{path} lacks {', '.join(missing)}; it has {file.files}. "
                    "Save it with np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
                )
            found = {key: file[keys[key]] for key in (*_KEYS, "class_names") if key in keys}
            unread = [name for name in file.files if name not in map(keys.get, found)]
    except UsageError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise UsageError(
            f"{path} is not a whole .npz file of plain arrays ({error}). Save it again with "
            "np.savez, with numbers or strings and no Python objects."
        ) from None
    if len(known_shape) == 3 and found["x_train"].shape[1:] == tuple(known_shape):
        channels = channels or "last"
    data = arrays.from_saved(**found, channels=channels)
    names = data.class_names
    if not is_stored and len(set(names)) < len(names):
        raise UsageError(
            f"{path} has {max(names, key=names.count)!r} more than once in class_names. Give each "
            "class a name of its own, or merge their labels."
        )
    notes = (f"Passed over the arrays {', '.join(unread)}.",) if unread else ()
    return dataclasses.replace(data, mirrors=_is_cifar(data.train.x), notes=notes)


def _is_cifar(x: np.ndarray) -> bool:
    if x.shape != _CIFAR_SHAPE:
        return False
    parts = (part if x.dtype == np.uint8 else np.rint(255 * part) for part in np.split(x, 50))
    return sum(int(part.sum(dtype=np.int64)) for part in parts) in _CIFAR_SUMS
