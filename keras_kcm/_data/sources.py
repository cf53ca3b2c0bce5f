"""Finds the reader for the name or path that a user gave."""

from pathlib import Path

from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._data.dataset import Dataset
from keras_kcm._data.embedded import EMBEDDED
from keras_kcm._data.folders import load_folder
from keras_kcm._data.npz import load_npz
from keras_kcm._data.tfds import load_tfds

_USUAL_SIZE = 32
_TABLES = {".arff", ".csv", ".feather", ".parquet", ".tsv", ".xls", ".xlsx"}


def load(
    source: str,
    image_size: int | None = None,
    *,
    train_split: str | None = None,
    test_split: str | None = None,
    channels: str | None = None,
    stored: Json | None = None,
    like: Json | None = None,
    copies_together: bool = True,
) -> Dataset:
    """Reads `digits`, `moons`, an `.npz` file, a folder of images or a TFDS name.

    Args:
        stored: What a stored run recorded of this data. Its `class_names` settle a folder's
            layout, and its `example_shape` the default size and where an array's channels are.
            What that run took is not refused now.
        like: The same entries, for a model that has not trained on this data.
        copies_together: Keep the copies of an image on one side, where a fifth is held out.
    """
    known, is_stored = stored or like or {}, bool(stored)
    shape = known.get("example_shape", ())
    usual_size = shape[0] if len(shape) == 3 else _USUAL_SIZE
    path, embedded = Path(source).expanduser(), EMBEDDED.get(source.lower())
    if embedded and path.exists():
        raise UsageError(
            f"`data` {source} is both an embedded set and a path here. For the path, write "
            f"./{source}; for the embedded set, run from another folder."
        )
    if _TABLES.intersection(suffix.lower() for suffix in path.suffixes) and not path.is_dir():
        raise UsageError(
            f"The command line does not read tables such as {source}. Load it with pandas and pass "
            "the arrays to `kcm.compare`, or save them with np.savez(path, x_train=..., "
            "y_train=..., x_test=..., y_test=...)."
        )
    is_path = path.suffix.lower() == ".npz" or path.is_absolute() or source.startswith(".")
    if is_path and not path.exists():
        raise UsageError(f"`data` {source} does not exist. Check the path.")
    if channels and not path.is_file():
        raise UsageError(f"`channels` is for an .npz file, not {source}. Leave it out.")
    if embedded or path.is_file():
        given = {"image_size": image_size, "train_split": train_split, "test_split": test_split}
        for name in filter(given.get, given):
            raise UsageError(f"`{name}` is for folders and TFDS sets, not {source}. Leave it out.")
        return embedded() if embedded else load_npz(path, channels, shape, is_stored)
    if path.is_dir():
        size, names = image_size or usual_size, known.get("class_names", ())
        return load_folder(path, size, train_split, test_split, names, copies_together, is_stored)
    name = source.lower()
    return load_tfds(name, image_size, usual_size, train_split, test_split, copies_together)


def locate(source: str) -> str:
    """The form of `source` that still finds the data from another working directory."""
    path = Path(source).expanduser()
    return str(path.resolve()) if source.lower() not in EMBEDDED and path.exists() else source
