"""Reads a folder with one subfolder of images per class."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_kcm._core.errors import UsageError
from keras_kcm._data import census
from keras_kcm._data.dataset import Dataset, Split, check_size
from keras_kcm._data.images import read_images
from keras_kcm._data.layout import find_layout
from keras_kcm._data.listing import Classes, Listing, canonical


def load_folder(
    root: Path,
    size: int,
    train_split: str | None,
    test_split: str | None,
    known_classes: Sequence[str] = (),
    copies_together: bool = True,
    is_stored: bool = False,
) -> Dataset:
    """Without a test folder, it holds out a fifth of each class."""
    listing = Listing(root)
    layout = find_layout(listing, train_split, test_split, known_classes)
    if layout.train == layout.test:
        raise UsageError("`train_split` and `test_split` are one folder. Leave the second out.")
    train = listing.classes(layout.train, without=layout.test)
    test = listing.classes(layout.test, without=_if_within(*layout)) if layout.test else {}
    if len(train) < 2:
        raise UsageError(
            f"{layout.train} has {len(train)} subfolder(s) with images. Put each class's images in "
            "a subfolder of its own; at least two are needed."
        )
    names = list(map(canonical, known_classes))  # A stored run keeps its order.
    names = names if set(names) == set(train) else list(train)
    (train_paths, train_labels), (test_paths, test_labels) = (
        _labelled(classes, names) for classes in (train, test)
    )
    _require_disjoint(train_paths, test_paths)
    paths = train_paths + test_paths
    check_size(str(root), len(paths) * size * size * 3)
    images, whites, notes = read_images(paths, size, is_stored)
    everything = Split(images[: len(train_paths)], train_labels)
    if test:
        order = np.random.default_rng(0).permutation(len(everything))
        splits = everything.take(order), Split(images[len(train_paths) :].copy(), test_labels)
    else:
        splits = census.hold_out(everything, 0.2, copies_together)
    tested = f"those in {layout.test}" if test else "a fifth of each class"
    origin = f"The classes are the subfolders of {layout.train}, and the test images are {tested}."
    notes = [origin, *notes, *listing.passed_over(paths)]
    return Dataset(*splits, names, notes=tuple(notes), whites=whites)


def _if_within(inner: Path, outer: Path | None) -> Path | None:
    return inner if outer in inner.parents else None


def _labelled(classes: Classes, names: list[str]) -> tuple[list[Path], np.ndarray]:
    index = {name.casefold(): label for label, name in enumerate(names)}
    index |= {name: label for label, name in enumerate(names)}
    paths, labels = [], []
    for name, members in sorted(classes.items(), key=lambda item: index.get(item[0].casefold(), 0)):
        label = index.get(name, index.get(name.casefold()))
        if label is None:
            raise UsageError(
                f"The test class {name!r} has no training images. Add some or remove it, or name "
                "other folders as `train_split` and `test_split`."
            )
        paths += members
        labels += [label] * len(members)
    return paths, np.array(labels, np.int64)


def _require_disjoint(train: list[Path], test: list[Path]) -> None:
    """Links from a content store may share a few files, but not the whole test split."""
    files = {path.resolve() for path in train} if test else set()
    if test and all(path.resolve() in files for path in test):
        raise UsageError(
            f"Every test image, such as {test[0]}, is the same file as a training image. Remove "
            "the links, or give only `train_split`, and a fifth is held out."
        )
