"""The files of a run. Each is replaced in one step, so a kill at any moment leaves them whole."""

import contextlib
import importlib.metadata
import json
import os
import platform
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from filelock import FileLock, Timeout

from keras_kcm._version import __version__
from keras_kcm.experiments.errors import RunError
from keras_kcm.experiments.settings import flag

FORMAT_VERSION = 1
History = list[dict[str, float]]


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
        raise RunError(
            f"Could not write {path}: {error.strerror or error}. What was saved before is intact; "
            "make room or allow writing, and run the same command again."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", "utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise RunError(f"{path} is damaged ({error}). Restore it, or use --overwrite.") from None


def read_versioned(path: Path) -> dict[str, Any]:
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    if version != FORMAT_VERSION:
        raise RunError(
            f"{path} has format version {version}, and this keras-kcm reads {FORMAT_VERSION}. "
            "Upgrade keras-kcm."
        )
    return content


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps a second process from training into it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise RunError(f"Another process is training in {folder}. Choose another --out.") from None
    with lock:
        yield


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "keras-kcm": __version__}
    for name in ("tensorflow", "keras", "tensorflow-probability", "tensorflow-datasets", "numpy"):
        found[name] = importlib.metadata.version(name)
    return found


class RunFolder:
    """`run.json` marks a run as begun, and `result.json` as finished."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.record_file = self.path / "run.json"
        self.history_file = self.path / "history.json"
        self.checkpoint_file = self.path / "checkpoint.npz"
        self.model_file = self.path / "model.keras"
        self.result_file = self.path / "result.json"
        self.tensorboard_folder = self.path / "tensorboard"

    @property
    def finished(self) -> bool:
        return self.result_file.exists()

    def record(self) -> dict[str, Any]:
        """The settings, data and versions of the run."""
        if not self.record_file.is_file():
            raise RunError(
                f"{self.path} is not a run folder: it has no run.json. Give the --out folder of "
                "`keras-kcm train`."
            )
        return read_versioned(self.record_file)

    def check_resumable(self, record: dict[str, Any]) -> None:
        """Raises unless the folder is free, or holds a run that `record` continues."""
        if not self.record_file.exists():
            if taken := [file.name for file in self._files() if file.exists()]:
                raise RunError(
                    f"{self.path} holds {', '.join(taken)} but no run. Choose another --out, or "
                    "pass --overwrite to replace them."
                )
            return
        before = self.record()
        movable = ("data", "model") if record["model_fingerprint"] else ("data",)
        changes = [
            f"{flag(name)} was {before['settings'][name]}, now {value}"
            for name, value in record["settings"].items()
            if name not in movable and before["settings"].get(name, value) != value
        ]
        if before.get("model_fingerprint") != record["model_fingerprint"]:
            changes.append(f"--model is no longer what {before['settings']['model']} was")
        if before["data"]["fingerprint"] != record["data"]["fingerprint"]:
            changes.append(f"--data no longer holds what {before['settings']['data']} held")
        if not self.finished and before["replicas"] != record["replicas"]:
            changes.append(
                f"--strategy gave {before['replicas']} replica(s), now {record['replicas']}"
            )
        if changes:
            state = "a finished" if self.finished else "an unfinished"
            raise RunError(
                f"{self.path} holds {state} run with other settings: {'; '.join(changes)}. "
                "Repeat its settings, choose another --out, or pass --overwrite."
            )

    def clear(self) -> None:
        """Removes the run's own files, and nothing else."""
        for file in self._files():
            file.unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        outcomes = [self.result_file, self.checkpoint_file, self.model_file, self.history_file]
        return [*outcomes, self.record_file]

    def save_checkpoint(self, variables: Sequence[keras.Variable], history: History) -> None:
        with replacing(self.checkpoint_file) as partial, partial.open("wb") as file:
            np.savez(file, *(v.numpy() for v in variables), history=json.dumps(history))
        write_json(self.history_file, history)

    def load_checkpoint(self, variables: Sequence[keras.Variable]) -> History:
        """Restores `variables` and returns the history so far; empty if there is no checkpoint."""
        if not self.checkpoint_file.exists():
            return []
        try:
            with np.load(self.checkpoint_file, allow_pickle=False) as file:
                values = [file[f"arr_{index}"] for index in range(len(file.files) - 1)]
                for variable, value in zip(variables, values, strict=True):
                    variable.assign(value)
                return json.loads(str(file["history"]))
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            raise RunError(
                f"{self.checkpoint_file} is damaged ({type(error).__name__}). Restore it, or pass "
                "--overwrite to start again."
            ) from None

    def finish(self, model: keras.Model, history: History, result: dict[str, Any]) -> None:
        with replacing(self.model_file) as partial:
            model.save(partial)
        write_json(self.history_file, history)
        write_json(self.result_file, result)
        self.checkpoint_file.unlink(missing_ok=True)

    def load_model(self) -> keras.Model:
        self.record()
        if not self.finished:
            raise RunError(f"The run in {self.path} is unfinished. Run its `train` command again.")
        if not zipfile.is_zipfile(self.model_file):
            raise RunError(
                f"{self.model_file} is missing or truncated. Restore it, or train again."
            )
        return keras.saving.load_model(self.model_file, compile=False)
