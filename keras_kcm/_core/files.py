"""Files that are replaced in one step, so that a kill at any moment leaves them whole."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from filelock import FileLock, Timeout

from keras_kcm._core.errors import UsageError

FORMAT_VERSION = 1
Json: TypeAlias = dict[str, Any]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` once it is safely on disk."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UsageError(
            f"Could not write {path}: {error.strerror or error}. What was saved before is intact; "
            "make room or allow writing, and run the same command again."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_json(path: Path, value: object) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", "utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is damaged ({error}). Restore it, or move it away.") from None


def read_versioned(path: Path) -> Json:
    """A JSON file that this package wrote."""
    content = read_json(path)
    if not isinstance(content, dict) or "format_version" not in content:
        raise foreign(path)
    if content["format_version"] != FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {content['format_version']}, and this keras-kcm reads "
            f"{FORMAT_VERSION}. Upgrade keras-kcm."
        )
    return content


def foreign(path: Path) -> UsageError:
    """The refusal to replace a file of the user's."""
    return UsageError(f"keras-kcm did not write {path}. Move it away, or choose another `out`.")


def claim_json(path: Path) -> None:
    """Makes the file's folder, and raises if a file of the user's is in its place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        read_versioned(path)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps a second process from training into it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UsageError(
            f"Another process is training in {folder}. Choose another `out`."
        ) from None
    with lock:
        yield
