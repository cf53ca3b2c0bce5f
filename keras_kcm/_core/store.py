"""A folder that commands write in. They replace only what its manifest says that they wrote.

The manifest has a line for each file ever written: its SHA-256 and its name. A line is added before
the file takes its place in one step, so a kill at any moment leaves every file whole and listed.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from keras_kcm._core import digests, earlier_files
from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import FORMAT_VERSION, foreign, read_json
from keras_kcm._core.progress import say

MANIFEST, LOCK = ".keras-kcm-manifest", ".lock"
_Result = TypeVar("_Result")


class Store:
    """Its methods take paths within `path`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder, and keeps a second command from writing in it."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / LOCK).acquire(timeout=0)
        except Timeout:
            raise UsageError(
                f"Another process is writing in {self.path}. Wait for it, or choose another `out`."
            ) from None
        with lock:
            yield

    def foreign(self, paths: Iterable[Path]) -> list[Path]:
        """Those that are there, and not as we wrote them."""
        present = [path for path in paths if path.exists()]
        listed = set(self._lines()) if present else set()
        return [path for path in present if self._line(path, path) not in listed]

    def claim(self, *paths: Path) -> None:
        """Raises if a file of the user's is in the place of one of these."""
        for path in self.foreign(paths):
            raise foreign(path)

    def adopt(self, path: Path, content: Path | None = None) -> None:
        """Lists `path` as ours, with what it holds or is about to."""
        manifest = self.path / MANIFEST
        lines = [*(() if manifest.exists() else self._lines()), self._line(path, content or path)]
        with manifest.open("a", encoding="utf-8") as file:
            file.write("".join(f"\n{line}" for line in lines))  # The last may have been cut short.

    def move_in(self, source: Path, path: Path) -> None:
        self.claim(path)
        self.adopt(path, source)
        path.parent.mkdir(exist_ok=True)
        source.replace(path)

    @contextlib.contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Yields a scratch path, which takes the place of `path` once it is safely on disk."""
        partial = path.with_name(f".partial{''.join(path.suffixes[-2:])}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            self.move_in(partial, path)
        except OSError as error:
            raise UsageError(
                f"Could not write {path}: {error.strerror or error}. What was saved before is "
                "intact; make room or allow writing, and run the same command again."
            ) from error
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def write(self, path: Path, content: bytes) -> None:
        with self.writing(path) as partial:
            partial.write_bytes(content)

    def write_json(self, path: Path, value: object) -> None:
        self.write(path, f"{json.dumps(value, indent=2, allow_nan=False)}\n".encode())

    def step(self, path: Path, compute: Callable[[], _Result], identity: Any = None) -> _Result:
        """The result in that file, which `compute` makes unless it has this identity."""
        stored = read_json(path) if path.exists() else {"identity": ...}
        if not isinstance(stored, dict) or "identity" not in stored:  # As earlier releases wrote.
            stored = {"identity": None, "result": stored}
        if stored["identity"] != identity:
            self.claim(path)
            stored = {"format_version": FORMAT_VERSION, "identity": identity, "result": compute()}
            self.write_json(path, stored)
        return json.loads(json.dumps(stored["result"]))

    def set_aside(self, paths: Iterable[Path], verbose: bool = True) -> None:
        """Moves those that are there to a new subfolder, `earlier-N`."""
        if not (present := [path for path in paths if path.exists()]):
            return
        places = (self.path / f"earlier-{number}" for number in itertools.count(1))
        place = next(itertools.filterfalse(Path.exists, places))
        place.mkdir()
        for path in present:
            path.rename(place / path.name)
        say(f"Moved {', '.join(path.name for path in present)} to {place}.", verbose)

    def _lines(self) -> list[str]:
        if (manifest := self.path / MANIFEST).exists():
            return manifest.read_text("utf-8", "replace").splitlines()
        return [self._line(path, path) for path in earlier_files.recognised(self.path)]

    def _line(self, path: Path, content: Path) -> str:
        # A SavedModel's index has the checksums of its weights. Users may add other files to it.
        parts = [content / "saved_model.pb", content / "variables/variables.index"]
        hashes = [digests.of_file(p) for p in (content, *parts) if p.is_file()]
        return f"{'+'.join(hashes)} {json.dumps(path.relative_to(self.path).as_posix())}"
