"""Turns a `--data` argument into a data set."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import sklearn.datasets

from keras_kcm.experiments.dataset import Dataset, Split, check_size, from_arrays
from keras_kcm.experiments.errors import RunError
from keras_kcm.experiments.image_folder import load_folder
from keras_kcm.experiments.tfds_source import load_tfds

_KEYS = ("x_train", "y_train", "x_test", "y_test")


def load(source: str, image_size: int | None = None) -> Dataset:
    """Reads `digits`, `moons`, an `.npz` file, a folder of images or a TFDS name."""
    path = Path(source).expanduser()
    embedded = _EMBEDDED.get(source.lower())
    if (embedded or path.is_file()) and image_size:
        raise RunError(f"--image-size resizes folders and TFDS sets, not {source}. Leave it out.")
    if embedded and path.exists():
        raise RunError(
            f"--data {source} is both an embedded set and a path here. For the path, write "
            f"./{source}; for the embedded set, run from another folder."
        )
    if embedded:
        return embedded()
    if path.is_dir():
        return load_folder(path, image_size)
    if path.is_file():
        return _load_npz(path)
    if path.suffix.lower() == ".npz" or path.is_absolute() or source.startswith("."):
        raise RunError(f"--data {source} does not exist. Check the path.")
    return load_tfds(source.lower(), image_size)


def locate(source: str) -> str:
    """The form of `source` that still finds the data from another working directory."""
    path = Path(source).expanduser()
    is_path = source.lower() not in _EMBEDDED and path.exists()
    return str(path.resolve()) if is_path else source.lower()


def _digits() -> Dataset:
    digits = sklearn.datasets.load_digits()
    everything = Split((digits.images[..., None] / 16).astype(np.float32), digits.target)
    return Dataset(*everything.hold_out(0.25), list("0123456789"))


def _moons() -> Dataset:
    x, y = sklearn.datasets.make_moons(500, noise=0.15, random_state=0)
    x = (x - x.min(0)) / np.ptp(x, axis=0)
    return Dataset(*Split(x.astype(np.float32), y).hold_out(0.25), ["upper", "lower"])


_EMBEDDED = {"digits": _digits, "moons": _moons}


def _load_npz(path: Path) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(str(path), sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as file:
            keys = {key.lower(): key for key in file.files}
            if missing := [key for key in _KEYS if key not in keys]:
                raise RunError(
                    f"{path} lacks {', '.join(missing)}; it has {file.files}. "
                    "Save it with np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
                )
            arrays = {key: file[keys[key]] for key in (*_KEYS, "class_names") if key in keys}
    except RunError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise RunError(
            f"{path} is not a whole .npz file of plain arrays ({error}). Save it again with "
            "np.savez, with numbers or strings and no Python objects."
        ) from None
    return from_arrays(**arrays)
