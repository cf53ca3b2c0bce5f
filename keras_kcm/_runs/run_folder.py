"""The files of a run."""

import contextlib
import hashlib
import importlib.metadata
import json
import platform
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import keras
import numpy as np

from keras_kcm._core.errors import UsageError, refusals
from keras_kcm._core.files import Json, foreign, read_json, read_versioned, replacing, write_json
from keras_kcm._runs.options import Options
from keras_kcm._runs.settings import READING, as_stored
from keras_kcm._version import __version__

Epoch: TypeAlias = dict[str, float]
History: TypeAlias = list[Epoch]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "keras-kcm": __version__}
    for name in ("tensorflow", "keras", "tensorflow-probability", "tensorflow-datasets", "numpy"):
        found[name] = importlib.metadata.version(name)
    return found


def _other_keras(record: Json) -> str | None:
    """The version of Keras that began a run, unless it is this one."""
    version = record.get("versions", {}).get("keras")
    return None if version == keras.__version__ else version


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
    def begun(self) -> bool:
        return self.record_file.is_file()

    @property
    def finished(self) -> bool:
        return self.result_file.exists()

    @property
    def successor(self) -> "RunFolder":
        """Where a run that is to overwrite this one trains, until it is whole."""
        return RunFolder(self.path / ".replacement")

    def files(self) -> list[Path]:
        """Those with a run's names that are there, whoever wrote them."""
        names = self.model_file, self.checkpoint_file, self.history_file, self.record_file
        return [file for file in (*names, self.result_file) if file.exists()]

    def record(self) -> Json:
        """The settings, data, devices and versions of the run."""
        if not self.begun:
            raise UsageError(
                f"{self.path} is not a run folder: it has no run.json. Give a folder that "
                "`keras-kcm train` wrote."
            )
        record = read_versioned(self.record_file)
        if not all(isinstance(record.get(key), dict) for key in ("settings", "data")):
            raise UsageError(f"{self.record_file} is damaged. Restore it, or move it away.")
        if _other_keras(record):
            # Each version traces a model to its own graph, so the stored loss must identify it.
            record.pop("model_computation", None)
        return record | {"settings": as_stored(record["settings"])}

    def stored_options(self) -> Options:
        """The value of every option in the run here; none if there is no run."""
        return self.record()["settings"] if self.begun else {}

    def differences(self, identity: Json) -> list[str]:
        """How a run with this `Run.identity` differs from the one here."""
        before = self.record()
        settings = before["settings"]
        movable = (*READING, "model") if identity["model_fingerprint"] else READING
        changes = [
            f"`{name}` was {settings[name]}, now {value}"
            for name, value in identity["settings"].items()
            if name not in movable and settings[name] != value
        ]
        computation = before.get("model_computation", identity["model_computation"])
        stored = before.get("model_fingerprint"), computation
        if stored != (identity["model_fingerprint"], identity["model_computation"]):
            other = _other_keras(before)
            doubt = f", or only looks so without Keras {other}, which began it" if other else ""
            changes.append(f"`model` is no longer what {settings['model']} was{doubt}")
        if before["data"]["fingerprint"] != identity["data"]["fingerprint"]:
            changes.append(f"the data is no longer what {settings['data']} held")
        if not self.finished and before["replicas"] != identity["replicas"]:
            changes.append(f"it had {before['replicas']} replica(s), now {identity['replicas']}")
        return changes

    def check_resumable(self, identity: Json) -> None:
        """Raises unless the folder is free, or holds a run that `identity` continues."""
        if not self.begun:
            if taken := [file.name for file in self.files()]:
                raise UsageError(
                    f"{self.path} holds {', '.join(taken)} but no run. Choose another `out`, or "
                    "pass `overwrite=True` to have them moved to a subfolder."
                )
        elif changes := self.differences(identity):
            state = "a finished" if self.finished else "an unfinished"
            raise UsageError(
                f"{self.path} holds {state} run with other settings: {'; '.join(changes)}. "
                "Repeat its settings, choose another `out`, or pass `overwrite=True`."
            )

    def save_checkpoint(self, variables: Sequence[keras.Variable], history: History) -> None:
        with replacing(self.checkpoint_file) as partial, partial.open("wb") as file:
            np.savez(file, *(v.numpy() for v in variables), history=json.dumps(history))
        write_json(self.history_file, history)

    def read_checkpoint(self) -> tuple[list[np.ndarray], History]:
        """The variables' values in order, and the history; both empty if there is no checkpoint."""
        if not self.checkpoint_file.exists():
            return [], []
        try:
            with np.load(self.checkpoint_file, allow_pickle=False) as file:
                values = [file[f"arr_{index}"] for index in range(len(file.files) - 1)]
                return values, json.loads(str(file["history"]))
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            raise UsageError(
                f"{self.checkpoint_file} is damaged ({type(error).__name__}). Restore it, or pass "
                "`overwrite=True` to start again."
            ) from None

    def load_checkpoint(self, variables: Sequence[keras.Variable]) -> History:
        """Restores `variables`, and returns the history so far."""
        values, history = self.read_checkpoint()
        if history and [v.shape for v in values] != [tuple(v.shape) for v in variables]:
            raise UsageError(
                f"{self.checkpoint_file} does not fit the model. Resume with the versions in "
                "run.json, or remove the file to start again."
            )
        for variable, value in zip(variables, values, strict=False):
            variable.assign(value)
        return history

    def finish(self, model: keras.Model, history: History, result: Json) -> None:
        with replacing(self.model_file) as partial:
            model.save(partial)
        write_json(self.history_file, history)
        write_json(self.result_file, result | {"model_sha256": self._model_digest()})

    def _model_digest(self) -> str:
        with self.model_file.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def result(self) -> Json:
        """Of a finished run. Raises if its model has been replaced since."""
        result = read_versioned(self.result_file)
        digest = result.get("model_sha256")
        if digest and self.model_file.exists() and digest != self._model_digest():
            raise UsageError(
                f"{self.model_file} is not the model that this run trained. Restore that, choose "
                "another `out`, or pass `overwrite=True` to have it moved to a subfolder."
            )
        return result

    def history(self) -> History:
        history = read_json(self.history_file)
        is_rows = isinstance(history, list) and all(isinstance(row, dict) for row in history)
        if not is_rows or not all("train_seconds" in row for row in history):
            raise foreign(self.history_file)
        return history

    def doubtful_files(self) -> list[Path]:
        """Those with a run's names that the run here cannot be shown to have written."""
        checks = {
            self.model_file: lambda: self.finished and "model_sha256" in self.result(),
            self.history_file: lambda: self.history() is not None,
            self.result_file: lambda: read_versioned(self.result_file),
        }
        doubtful = [file for file in checks if file.exists()]
        for file in list(doubtful):
            with contextlib.suppress(UsageError):
                if checks[file]():
                    doubtful.remove(file)
        return doubtful

    def blaming_its_model(self, *kinds: type[Exception]) -> contextlib.AbstractContextManager[None]:
        """If the model is a user's own, what the library refuses to do with it is no bug."""
        is_own = self.record().get("model_fingerprint")
        return refusals(*kinds) if is_own else contextlib.nullcontext()

    def load_model(self) -> keras.Model:
        if self.successor.finished or (self.record() and not self.finished):
            raise UsageError(f"The run in {self.path} is unfinished. Run its command again.")
        is_zip = zipfile.is_zipfile(self.model_file)
        if not is_zip or not zipfile.Path(self.model_file, "config.json").exists():
            raise UsageError(
                f"{self.model_file} is missing or truncated. Restore it, or train again."
            )
        return keras.saving.load_model(self.model_file, compile=False)
