"""Writes an export beside its destination, and moves it into place once it is whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_EXTRA = "assets.extra"
_SAVED_MODEL_ENTRIES = {
    "saved_model.pb",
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
        raise ValueError(f"Cannot stage an export at '{path}'. Export locally, then copy it there.")
    if suffix and not os.fspath(path).endswith(suffix):
        raise ValueError(f"The path for this format must end in '{suffix}', got '{path}'.")
    target = Path(path).resolve()
    if target == Path.cwd():
        raise ValueError("An export replaces its folder, so it cannot be the current folder.")
    _check_replaceable(target, suffix)
    target.parent.mkdir(parents=True, exist_ok=True)
    # TF Serving watches for folders with numeric names, so it passes over this one.
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
    new, old = scratch / f"new{suffix or ''}", scratch / "old"
    try:
        yield new
        _check_replaceable(target, suffix)
        if target.is_dir():
            if (target / _EXTRA).is_dir():
                shutil.copytree(target / _EXTRA, new / _EXTRA)
            target.rename(old)
        new.replace(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(scratch, ignore_errors=True)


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
    foreign = entries - _SAVED_MODEL_ENTRIES if "saved_model.pb" in entries else entries
    if foreign:
        raise FileExistsError(
            f"'{target}' holds {sorted(foreign)[:3]}, which is not part of an export, and would be "
            "replaced whole. Export to a new or empty folder."
        )
