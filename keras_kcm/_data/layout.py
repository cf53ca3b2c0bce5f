"""Which subfolders are splits and which are classes. Where that is open, the user must say."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from keras_kcm._core.errors import UsageError
from keras_kcm._data.listing import Listing, canonical

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")  # In order of preference.
# Names that may be a split's. They are reason to ask, and never settle anything.
_MAYBE_TRAIN = re.compile(r"train(ing)?(val|set|data|images)?")
_MAYBE_TEST = re.compile(
    r"(test(ing)?|val(id(ation)?)?|eval(uation)?|dev|holdout)(set|data|images)?"
)


class Layout(NamedTuple):
    """The folders whose subfolders are classes. Without `test`, a part is held out."""

    train: Path
    test: Path | None


def find_layout(
    listing: Listing, train_split: str | None, test_split: str | None, known: Sequence[str] = ()
) -> Layout:
    """From the splits that the user named, else the `known` classes, else the usual layouts."""
    test = _named(listing, "test_split", test_split) if test_split else None
    if train_split:
        return Layout(_named(listing, "train_split", train_split), test)
    top = [folder for folder in listing.subfolders(listing.root) if folder != test]
    nested = [folder for folder in top if listing.subfolders(folder)]
    trains = _called(nested, _TRAIN)
    for folder in (*trains, listing.root) if known else ():
        if set(listing.classes(folder, test)) == set(map(canonical, known)):
            tests = _called([other for other in nested if other != folder], _TEST)
            return Layout(folder, test or (tests[0] if tests and folder in trains else None))
    if trains:
        return _with_splits(listing, top, trains, test)
    if _may_be_splits(listing, top):
        raise _ambiguous(listing)
    return Layout(listing.root, test)


def _with_splits(
    listing: Listing, top: list[Path], trains: list[Path], test: Path | None
) -> Layout:
    train = _only(listing, trains, _TRAIN)
    others = [folder for folder in top if folder != train]
    tests = _called([f for f in others if listing.subfolders(f) and f not in trains], _TEST)
    if tests and not test:
        test = _only(listing, tests, _TEST)
    rest = [folder for folder in others if not _called([folder], _TEST)]
    # Beside a lone `freight_train`, the rest are classes. Beside two splits, they are not.
    classes = listing.classes(train).keys()
    is_plain = train.name.lower() in _TRAIN
    rivals = [
        folder for folder in rest if not is_plain and classes & listing.classes(folder).keys()
    ]
    if (rivals if test else rest) or len(classes) < 2:
        raise _ambiguous(listing)
    return Layout(train, test)


def _may_be_splits(listing: Listing, top: list[Path]) -> bool:
    def suspects(pattern: re.Pattern[str]) -> list[Path]:
        return [folder for folder in top if any(map(pattern.fullmatch, _words(folder)))]

    trains, tests = suspects(_MAYBE_TRAIN), suspects(_MAYBE_TEST)
    names = [set(listing.classes(folder)) for folder in top]
    return bool(
        (trains and tests)
        or any(map(listing.subfolders, trains + tests))
        or any(_MAYBE_TEST.fullmatch("".join(_words(folder))) for folder in tests)
        or (names and len(set.intersection(*names)) > 1)  # The classes may be one level down.
        or any(len(inner & {canonical(folder.name) for folder in top}) > 1 for inner in names)
    )


def _words(folder: Path) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", folder.name)]


def _called(folders: list[Path], words: tuple[str, ...]) -> list[Path]:
    """The folders, such as `Train` or `seg_train`, with the first of `words` that any has."""
    matches = ([folder for folder in folders if word in _words(folder)] for word in words)
    return next(filter(None, matches), [])


def _only(listing: Listing, folders: list[Path], words: tuple[str, ...]) -> Path:
    found = [folder for folder in folders if folder.name.lower() in words] or folders
    if len(found) > 1:
        raise _ambiguous(listing)
    return found[0]


def _named(listing: Listing, option: str, name: str) -> Path:
    if not listing.subfolders(listing.root / name):
        raise UsageError(
            f"`{option}` {name} is not a folder within {listing.root} that has one subfolder of "
            "images for each class. Give its path from there, with the same capitals."
        )
    return listing.root / name


def _ambiguous(listing: Listing) -> UsageError:
    def shown(folders: list[Path], depth: int) -> str:
        names = [
            folder.name + (f"/{{{shown(inner, depth - 1)}}}" if depth and inner else "")
            for folder in folders[:4]
            for inner in [listing.subfolders(folder)]
        ]
        return ", ".join(names + ["..."] * (len(folders) > 4))

    return UsageError(
        f"{listing.root} holds {shown(listing.subfolders(listing.root), 2)}, which leaves open "
        "what is a split and what is a class. Give the folder that has a subfolder for each class "
        "as `train_split` (. for the top one), and any such folder of test images as `test_split`."
    )
