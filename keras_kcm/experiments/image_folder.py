"""Reads a folder with one subfolder of images per class."""

import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm

from keras_kcm.experiments.dataset import Dataset, Split, check_size
from keras_kcm.experiments.errors import RunError

DEFAULT_SIZE = 32
_EXTENSIONS = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm"}
_EXTENSIONS |= {".heic", ".tif", ".tiff", ".webp"}
_TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")


def load_folder(root: Path, size: int | None) -> Dataset:
    """Uses `train/` and `test/` if the folder has them, and otherwise holds out a fifth."""
    train_root = _split_folder(root, ("train", "training")) or root
    test_root = _split_folder(root, _TEST_FOLDERS)
    train = _list_classes(train_root)
    if len(train) < 2:
        raise RunError(
            f"{train_root} has {len(train)} subfolder(s) with images. Put each class's images in a "
            "subfolder of its own; at least two are needed."
        )
    names, size = list(train), size or DEFAULT_SIZE
    test = _list_classes(test_root) if test_root and train_root != root else {}
    check_size(str(root), sum(map(len, [*train.values(), *test.values()])) * size * size * 3)
    if not test:
        return Dataset(*_read(train, names, size).hold_out(0.2), names)
    everything = _read(train, names, size)
    shuffled = everything.take(np.random.default_rng(0).permutation(len(everything)))
    return Dataset(shuffled, _read(test, names, size), names)


def _split_folder(root: Path, words: tuple[str, ...]) -> Path | None:
    """A folder such as `Train` or `seg_train`. One without subfolders is a class, or unlabelled."""
    for word in words:
        for folder in _subfolders(root):
            if word in re.split("[^a-z]+", folder.name.lower()) and _subfolders(folder):
                return folder
    return None


def fit_square(image: Image.Image, size: int) -> np.ndarray:
    """The image's centre at `size` x `size`."""
    return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC))


def _is_stray(path: Path) -> bool:
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in path.parts)


def _subfolders(root: Path) -> list[Path]:
    visible = (p for p in root.iterdir() if p.is_dir() and not _is_stray(Path(p.name)))
    return sorted(visible, key=lambda path: (path.name.casefold(), path.name))


def _list_classes(root: Path) -> dict[str, list[Path]]:
    classes = {
        folder.name: sorted(
            path
            for path in folder.rglob("*")
            if path.suffix.lower() in _EXTENSIONS
            and not path.is_dir()
            and not _is_stray(path.relative_to(folder))
        )
        for folder in _subfolders(root)
    }
    return {name: paths for name, paths in classes.items() if paths}


def _read(classes: dict[str, list[Path]], names: list[str], size: int) -> Split:
    index = {name.casefold(): label for label, name in enumerate(names)}
    index |= {name: label for label, name in enumerate(names)}
    paths, labels = [], []
    for name, members in classes.items():
        label = index.get(name, index.get(name.casefold()))
        if label is None:
            raise RunError(
                f"The test class {name!r} has no training images. Add some, or remove it."
            )
        paths += members
        labels += [label] * len(members)
    images = np.empty((len(paths), size, size, 3), np.uint8)
    for row, path in enumerate(tqdm(paths, "Reading images", delay=2, leave=False)):
        images[row] = _decode(path, size)
    return Split(images, np.array(labels))


def _decode(path: Path, size: int) -> np.ndarray:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # `convert` would clip 16-bit grey, not scale it.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGBA")  # What is transparent shows white, as in a viewer.
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
            return fit_square(image.convert("RGB"), size)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise RunError(
            f"The image {path} cannot be read ({error}). Replace or remove it."
        ) from None
