"""Reads an image classification set through TensorFlow Datasets."""

import os
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from keras_kcm.experiments import image_folder
from keras_kcm.experiments.dataset import Dataset, Split, check_size
from keras_kcm.experiments.errors import RunError

_LOCAL_DATA = (
    "To use local data, pass an .npz file or a folder of images by class as --data, or point "
    "TFDS_DATA_DIR at a prepared copy."
)


def fail_fast(tfds: Any) -> None:
    """Offline, TFDS spends minutes on its cloud bucket, its community index and retries."""
    from tensorflow_datasets.core.download import downloader

    downloader.MAX_RETRIES = 2
    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # It has no public switch.
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])


def load_tfds(name: str, size: int | None) -> Dataset:
    """Loads a prepared set from TFDS_DATA_DIR, and downloads it first if it is not there."""
    os.environ.setdefault("NO_GCE_CHECK", "true")
    import tensorflow_datasets as tfds

    fail_fast(tfds)
    local = {"try_gcs": False, "data_dir": os.environ.get("TFDS_DATA_DIR")}
    try:
        builder = tfds.builder(name, **local)
    except (tfds.core.DatasetNotFoundError, AssertionError, ValueError):
        raise RunError(
            f"--data {name} is not a file, a folder, digits, moons or a TFDS name. {_LOCAL_DATA}"
        ) from None
    image, label = _features(tfds, name, builder.info)
    try:
        splits, info = tfds.load(
            name,
            as_supervised=True,
            with_info=True,
            **local,
            download=not builder.is_prepared(),
        )
    except Exception as error:  # The downloader passes on errors of several libraries.
        raise RunError(
            f"TFDS could not download or read {name} ({type(error).__name__}). {_LOCAL_DATA}"
        ) from error

    if "train" not in splits:
        raise RunError(f"{name} has the splits {list(splits)}, and no 'train'. {_LOCAL_DATA}")
    if size is None and None in image.shape:
        size = image_folder.DEFAULT_SIZE
    shape = image.shape if size is None else (size, size, image.shape[-1] or 3)
    check_size(name, info.splits.total_num_examples * int(np.prod(shape)))

    def read(key: str) -> Split:
        x = np.empty((info.splits[key].num_examples, *shape), np.uint8)
        y = np.empty(len(x), np.int64)
        rows = tqdm(splits[key].as_numpy_iterator(), f"Reading {key}", len(x), False, delay=2)
        for row, (pixels, y[row]) in enumerate(rows):
            if size is not None:
                picture = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
                pixels = image_folder.fit_square(picture, size).reshape(size, size, -1)
            x[row] = pixels
        return Split(x, y)

    train, names = read("train"), list(info.features[label].names)
    for key in ("test", "validation"):
        if key in splits and (test := read(key)).y.min() >= 0:  # Withheld labels are -1.
            return Dataset(train, test, names)
    return Dataset(*train.hold_out(0.2), names)


def _features(tfds: Any, name: str, info: Any) -> tuple[Any, str]:
    keys = list(info.supervised_keys or ())
    if len(keys) == 2 and all(isinstance(key, str) for key in keys):
        image, label = (info.features[key] for key in keys)
        if isinstance(image, tfds.features.Image) and isinstance(label, tfds.features.ClassLabel):
            return image, keys[1]
    raise RunError(f"{name} is not a set of images with one class each. Try cifar10.")
