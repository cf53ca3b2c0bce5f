"""Reads an image classification set through TensorFlow Datasets."""

import math
import os
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from keras_kcm._core.errors import UsageError
from keras_kcm._core.progress import on_terminal, progress
from keras_kcm._data import census, images
from keras_kcm._data.dataset import Dataset, Split, check_size

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetInfo

# Photographs of things. A mirror changes the class of a digit, a letter or a sign.
_MIRRORED = {"beans", "caltech101", "cats_vs_dogs", "cifar10", "cifar100", "eurosat", "food101"}
_MIRRORED |= {"horses_or_humans", "imagenette", "oxford_flowers102", "oxford_iiit_pet"}
_MIRRORED |= {"stanford_dogs", "stl10", "tf_flowers"}
_LOCAL_DATA = (
    "To use local data, pass an .npz file or a folder of images by class as `data`, or point "
    "TFDS_DATA_DIR at a prepared copy."
)


def fail_fast(tfds: ModuleType) -> None:
    """Offline, TFDS spends minutes on its cloud bucket, its community index and retries."""
    from tensorflow_datasets.core.download import downloader

    downloader.MAX_RETRIES = 2
    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # It has no public switch.
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])


def load_tfds(
    name: str,
    size: int | None,
    usual_size: int,
    train_split: str | None,
    test_split: str | None,
    copies_together: bool = True,
) -> Dataset:
    """Loads a prepared set from TFDS_DATA_DIR, and downloads it first if it is not there.

    Without a `size`, images of several shapes get the `usual_size`.
    """
    os.environ.setdefault("NO_GCE_CHECK", "true")
    import tensorflow_datasets as tfds

    fail_fast(tfds)
    local = {"try_gcs": False, "data_dir": os.environ.get("TFDS_DATA_DIR")}
    try:
        builder = tfds.builder(name, **local)
    except (tfds.core.DatasetNotFoundError, AssertionError, ValueError):
        raise UsageError(
            f"`data` {name} is not a file, a folder, digits, moons or a TFDS name. {_LOCAL_DATA}"
        ) from None
    shape, label = _features(tfds, name, builder.info)
    try:
        splits, info = tfds.load(
            name, as_supervised=True, with_info=True, download=not builder.is_prepared(), **local
        )
    except Exception as error:  # The downloader passes on errors of several libraries.
        raise UsageError(
            f"TFDS could not download or read {name} ({type(error).__name__}). {_LOCAL_DATA}"
        ) from error

    def is_labelled(key: str) -> bool:  # Withheld labels are -1.
        return key in splits and all(y >= 0 for _, y in splits[key].as_numpy_iterator())

    train_key = train_split or "train"
    usual = (key for key in ("test", "validation") if key != train_key and is_labelled(key))
    test_key = test_split or next(usual, None)
    keys = [key for key in (train_key, test_key) if key]
    if train_key == test_key or not splits.keys() >= set(keys):
        raise UsageError(
            f"{name} has the splits {', '.join(splits)}. Give one as `train_split`, and any other "
            "as `test_split`."
        )
    if size is None and None in shape:
        size = usual_size
    shape = shape if size is None else (size, size, shape[-1] or 3)
    check_size(name, sum(info.splits[key].num_examples for key in keys) * math.prod(shape))

    def read(key: str) -> Split:
        x = np.empty((info.splits[key].num_examples, *shape), np.uint8)
        y = np.empty(len(x), np.int64)
        with progress(len(x), f"Reading {key}", " images", on_terminal()) as bar:
            for row, (pixels, y[row]) in enumerate(splits[key].as_numpy_iterator()):
                if size is not None:
                    picture = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
                    pixels = images.centre(picture, size, size).reshape(size, size, -1)
                x[row] = pixels
                bar.update()
        if y.min() < 0:
            raise UsageError(f"The split {key} of {name} has unlabelled examples. Choose another.")
        return Split(x, y)

    train = read(train_key)
    train, test = (
        (train, read(test_key)) if test_key else census.hold_out(train, 0.2, copies_together)
    )
    tested = f"the split {test_key}" if test_key else "a fifth of each class"
    notes = [f"The test images are {tested}."]
    if unread := [key for key in splits if key not in keys]:
        notes.append(f"Passed over the splits {', '.join(unread)}.")
    return Dataset(train, test, info.features[label].names, info.name in _MIRRORED, tuple(notes))


def _features(tfds: ModuleType, name: str, info: "DatasetInfo") -> tuple[tuple[int, ...], str]:
    """The images' shape, with None for a size that varies, and the key of their label."""
    keys = list(info.supervised_keys or ())
    if len(keys) == 2 and all(isinstance(key, str) for key in keys):
        image, label = (info.features[key] for key in keys)
        is_image = isinstance(image, tfds.features.Image) and image.np_dtype == np.uint8
        if is_image and isinstance(label, tfds.features.ClassLabel):
            return tuple(image.shape), keys[1]
    raise UsageError(f"{name} is not a set of 8-bit images with one class each. Try cifar10.")
