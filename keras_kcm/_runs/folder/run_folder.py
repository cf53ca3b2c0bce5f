"""The files of a run."""

import contextlib
import importlib.metadata
import json
import platform
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core import digests
from keras_kcm._core.errors import UsageError, refusals
from keras_kcm._core.files import Json, foreign, read_json, read_versioned
from keras_kcm._core.store import Store
from keras_kcm._runs import identity, presets
from keras_kcm._runs.options import Options
from keras_kcm._runs.settings import MODELS, READING, VARIED, as_stored
from keras_kcm._runs.snapshot import values_of
from keras_kcm._version import __version__

Epoch: TypeAlias = dict[str, float]
History: TypeAlias = list[Epoch]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "keras-kcm": __version__}
    for name in ("tensorflow", "keras", "tensorflow-probability", "tensorflow-datasets", "numpy"):
        found[name] = importlib.metadata.version(name)
    return found


class RunFolder(Store):
    """`run.json` marks a run as begun, and `result.json` as finished."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.record_file = self.path / "run.json"
        self.history_file = self.path / "history.json"
        self.checkpoint_file = self.path / "checkpoint.npz"
        self.model_file = self.path / "model.keras"
        self.weights_file = self.path / "model.weights.h5"
        self.result_file = self.path / "result.json"
        self.callbacks_folder = self.path / "callbacks"
        self.tensorboard_folder = self.path / "tensorboard"
        self._loaded: tuple[keras.Model, Json] | None = None

    @classmethod
    def around(cls, model: Path) -> "RunFolder | None":
        """The run that saved this model, if any did."""
        beside = cls(model.parent)
        return beside if model == beside.model_file and beside.begun and beside.finished else None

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
        names = self.model_file, self.weights_file, self.checkpoint_file, self.history_file
        return [file for file in (*names, self.record_file, self.result_file) if file.exists()]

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
        known = record.setdefault("identity", {})
        began = record.get("versions", {})
        if (began.get("keras"), began.get("tensorflow")) != (keras.__version__, tf.__version__):
            record["identity"] = {k: v for k, v in known.items() if k not in identity.BY_VERSION}
        return record | {"settings": as_stored(record["settings"])}

    def stored_options(self) -> Options:
        """The value of every option in the run here; none if there is no run."""
        return self.record()["settings"] if self.begun else {}

    def differences(self, now: Json) -> list[str]:
        """How a run with this `Run.identity` differs from the one here."""
        before = self.record()
        settings = before["settings"]
        if before.get("compiled", False) != now["compiled"]:
            return [
                "it used the recipe, which naming its `optimizer` continues"
                if now["compiled"]
                else "it did not use the recipe"
            ]
        is_own = settings["model"] not in MODELS and now["settings"]["model"] not in MODELS
        changes = [
            f"`{name}` was {settings[name]}, now {value}"
            for name, value in now["settings"].items()
            if name not in (*READING, *["model"] * is_own) and settings.get(name, value) != value
        ]
        others = [k for k, v in now["identity"].items() if before["identity"].get(k, v) != v]
        changes += [f"it differs in {', '.join(others)}"] * bool(others)
        fingerprint = before["data"].get("fingerprint")
        if fingerprint and fingerprint != now["data"].get("fingerprint"):
            changes.append(f"the data is no longer what {settings['data']} held")
        if not self.finished and before["replicas"] != now["replicas"]:
            changes.append(f"it had {before['replicas']} replica(s), now {now['replicas']}")
        return changes

    def check_resumable(self, now: Json) -> None:
        """Raises unless the folder is free, or holds a run with this `Run.identity`."""
        if not self.begun:
            if taken := [file.name for file in self.foreign(self.files())]:
                raise UsageError(
                    f"{self.path} holds {', '.join(taken)} but no run. Choose another `out`, or "
                    "pass `overwrite=True` to have them moved to a subfolder."
                )
        elif changes := self.differences(now):
            state = "a finished" if self.finished else "an unfinished"
            is_stored = "the examples" in now["identity"] and now["settings"]["epochs"] > 0
            hint = " `resume=True` goes on from the stored weights."
            raise UsageError(
                f"{self.path} holds {state} run with other settings: {'; '.join(changes)}. "
                "Repeat its settings, choose another `out`, or pass `overwrite=True`."
                + hint
                * (is_stored and changes == [f"it differs in {identity.WEIGHTS}"])
            )

    def save_checkpoint(self, variables: Sequence[keras.Variable], history: History) -> None:
        with self.writing(self.checkpoint_file) as partial, partial.open("wb") as file:
            np.savez(file, *values_of(variables), history=json.dumps(history))
        self.write_json(self.history_file, history)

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

    def finish(self, model: keras.Model, files: list[Path], history: History, result: Json) -> None:
        """Saves the model as `model_file`, `weights_file` or both. The result names the first."""
        for file in files:
            with self.writing(file) as partial:
                (model.save if file == self.model_file else model.save_weights)(partial)
        self.write_json(self.history_file, history)
        named = {"model_file": files[0].name, "model_sha256": digests.of_file(files[0])}
        self.write_json(self.result_file, result | named)

    def result(self) -> Json:
        """Of a finished run. Raises if its model has been replaced since."""
        result = {"model_file": self.model_file.name} | read_versioned(self.result_file)
        file = self.path / Path(result["model_file"]).name
        digest = digests.of_file(file) if file.exists() else None
        if digest and result.setdefault("model_sha256", digest) != digest:
            raise UsageError(
                f"{file} is not the model that this run trained. Restore that, choose "
                "another `out`, or pass `overwrite=True` to have it moved to a subfolder."
            )
        return result

    @property
    def trained_file(self) -> Path:
        """The one that holds a finished run's weights."""
        return self.path / Path(self.result()["model_file"]).name

    def history(self) -> History:
        history = read_json(self.history_file)
        if not isinstance(history, list) or not all(isinstance(row, dict) for row in history):
            raise foreign(self.history_file)
        return history

    def blaming_its_model(self, *kinds: type[Exception]) -> contextlib.AbstractContextManager[None]:
        """If the model is a user's own, what the library refuses to do with it is no bug."""
        is_own = self.record()["settings"]["model"] not in MODELS
        return refusals(*kinds) if is_own else contextlib.nullcontext()

    def load_model(self) -> keras.Model:
        return self.named_model()[0]

    def named_model(self) -> tuple[keras.Model, Json]:
        """The model, and the entry by which a result names it. Both are of one moment."""
        if self._loaded:
            return self._loaded
        if self.successor.finished or (self.record() and not self.finished):
            raise UsageError(f"The run in {self.path} is unfinished. Run its command again.")
        if self.weights_file.exists() and not self.model_file.exists():
            raise UsageError(
                f"{self.path} holds the weights of a model from Python. Load them there, into the "
                "model that the verdict's line builds."
            )
        is_zip = zipfile.is_zipfile(self.model_file)
        if not is_zip or not zipfile.Path(self.model_file, "config.json").exists():
            raise UsageError(
                f"{self.model_file} is missing or truncated. Restore it, or train again."
            )
        presets.require_for(self.model_file)
        digest = digests.of_file(self.model_file)
        model = keras.saving.load_model(self.model_file, compile=False)
        if digest != digests.of_file(self.model_file):
            raise UsageError(f"{self.model_file} was replaced just now. Run the command again.")
        self._loaded = model, {"model_sha256": digest}
        return self._loaded


def stored_runs(out: Path) -> list[RunFolder]:
    """Those with noise come first."""
    records = sorted(out.glob("*/seed-*/run.json"))
    return [RunFolder(f.parent) for f in sorted(records, key=lambda f: "kcm" not in f.parts[-3])]


def shared_options(out: Path) -> Options:
    """What the runs in `out` have in common."""
    runs = stored_runs(out)
    stored = runs[0].stored_options() if runs else {}
    if "kcm" not in stored.get("rule", ""):
        stored.pop("noise_units", None)
    return {name: value for name, value in stored.items() if name not in VARIED}
