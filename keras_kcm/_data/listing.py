"""The files under a folder, sorted into images and the rest."""

import collections
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from keras_kcm._data.images import is_image

Classes = dict[str, list[Path]]


class Listing:
    """Follows symbolic links, and leaves out what is hidden.

    Attributes:
        images: Every image under `root`, in order.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._files = sorted(_walk(root, (root.resolve(),)))
        self.images = [path for path in self._files if is_image(path)]
        self._within: dict[Path, list[Path]] = collections.defaultdict(list)
        self._children: dict[Path, set[Path]] = collections.defaultdict(set)
        for path in self.images:
            for folder in path.parents[: len(path.parts) - len(root.parts) - 1]:
                self._within[folder].append(path)
                self._children[folder.parent].add(folder)

    def subfolders(self, folder: Path) -> list[Path]:
        """Those that hold images, at any depth, in the order of Keras's own image loader."""
        return sorted(self._children[folder], key=lambda path: path.name)

    def classes(self, folder: Path, without: Path | None = None) -> Classes:
        """The images of each subfolder. Names that differ only in Unicode form are one class."""
        classes: Classes = {}
        for subfolder in self.subfolders(folder):
            if paths := [path for path in self._within[subfolder] if without not in path.parents]:
                classes.setdefault(canonical(subfolder.name), []).extend(paths)
        return classes

    def passed_over(self, used: Sequence[Path]) -> list[str]:
        """A sentence on the images outside `used`, and one on the other files."""
        unused = sorted(set(self.images) - set(used))
        places = [path.parent.relative_to(self.root).parts[:1] or (".",) for path in unused]
        others = set(self._files) - set(self.images)
        groups = {
            "images outside the classes and splits": [f"in {place}/" for (place,) in places],
            "other files": sorted(path.suffix.lower() or "with no extension" for path in others),
        }
        return [f"Passed over {kind}: {_tally(keys)}." for kind, keys in groups.items() if keys]


def canonical(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _tally(keys: list[str]) -> str:
    counts = collections.Counter(keys).most_common()
    parts = [f"{count:,} {key}" for key, count in counts[:8]]
    return ", ".join(parts + [f"{sum(n for _, n in counts[8:]):,} more"] * (len(counts) > 8))


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name in ("__MACOSX", "@eaDir", "lost+found"):
            continue
        if not path.is_dir():
            yield path
        elif not any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors):
            yield from _walk(path, (*ancestors, path.resolve()))
