"""Writes an export beside its destination, and moves it into place once it is whole."""

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from keras_kcm._core.errors import UsageError

_EXTRA = "assets.extra"
_GRAPH = "saved_model.pb"
_LOCK = "keras-kcm-export.lock"
_SAVED_MODEL_ENTRIES = {
    _GRAPH,
    "fingerprint.pb",
    "keras_metadata.pb",
    "variables",
    "assets",
    _EXTRA,
}


@contextlib.contextmanager
def staged(path: str | os.PathLike[str], suffix: str | None = None) -> Iterator[Path]:
    """Yields a scratch path, which replaces `path` if the block succeeds.

    Args:
        path: The destination. Whatever is there must be an earlier export.
        suffix: That of a one-file format, or None for a SavedModel folder.
    """
    if "://" in os.fspath(path):
        raise UsageError(f"Cannot stage an export at '{path}'. Export locally, then copy it there.")
    if suffix and not os.fspath(path).endswith(suffix):
        raise UsageError(f"The path for this format must end in '{suffix}', got '{path}'.")
    target = Path(path).resolve()
    if target == Path.cwd():
        raise UsageError("An export replaces its folder, so it cannot be the current folder.")
    _clear_abandoned(target)
    _check_replaceable(target, suffix)
    target.parent.mkdir(parents=True, exist_ok=True)
    # TF Serving watches for folders with numeric names, so it passes over this one.
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
    new, old = scratch / f"new{suffix or ''}", scratch / "old"
    try:
        with FileLock(scratch / _LOCK):
            yield new
            _check_replaceable(target, suffix)
            if target.is_dir():
                _carry_over(target, new)
                target.rename(old)
            new.replace(target)
    finally:
        _clear(scratch, target)


def _clear(scratch: Path, target: Path) -> None:
    if (scratch / "old").exists() and not target.exists():
        (scratch / "old").rename(target)
    shutil.rmtree(scratch, ignore_errors=True)


def _clear_abandoned(target: Path) -> None:
    """Removes what a killed export left. One that is still running holds its lock."""
    for lock in list(target.parent.glob(f".{glob.escape(target.name)}.*/{_LOCK}")):
        with contextlib.suppress(Timeout), FileLock(lock, timeout=0):
            _clear(lock.parent, target)


def _carry_over(old: Path, new: Path) -> None:
    """Copies what was added to an earlier export since it was written."""
    if not (old / _GRAPH).exists():
        return
    graph = (old / _GRAPH).read_bytes()
    try:
        graphs = saved_model_pb2.SavedModel.FromString(graph).meta_graphs
    except DecodeError:
        graphs = []
    own = {old / "assets" / asset.filename for each in graphs for asset in each.asset_file_def}
    own |= {*old.glob("variables/variables.index"), *old.glob("variables/variables.data-*-of-*")}
    for path in sorted(old.glob("*/**/*")):
        copy = new / path.relative_to(old)
        if path in own or (path.is_dir() and not path.is_symlink()):
            continue
        if copy.exists():
            raise FileExistsError(
                f"'{path}' is not part of the earlier export, and the new one has a file of that "
                "name. Move it, or export to a new folder."
            )
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, copy, follow_symlinks=False)


def _check_replaceable(target: Path, suffix: str | None) -> None:
    if not target.exists():
        return
    if target.is_dir() == bool(suffix):
        found, needed = ("folder", "file") if suffix else ("file", "folder")
        raise FileExistsError(
            f"'{target}' is a {found}, and this format is a {needed}. Choose another path."
        )
    if suffix:
        return
    entries = {entry.name for entry in target.iterdir()}
    foreign = entries - _SAVED_MODEL_ENTRIES if _GRAPH in entries else entries
    if foreign:
        raise FileExistsError(
            f"'{target}' holds {sorted(foreign)[:3]}, which is not part of an export, and would be "
            "replaced whole. Export to a new or empty folder."
        )
