"""Trains candidates over the same seeds."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from keras_kcm._compare.candidates import Candidate
from keras_kcm._core.files import Json, read_json
from keras_kcm._core.progress import say
from keras_kcm._data.dataset import Dataset
from keras_kcm._reports.rows import Row
from keras_kcm._runs import settings, trainer
from keras_kcm._runs.devices import Devices
from keras_kcm._runs.options import Options
from keras_kcm._runs.own_model import OwnModel
from keras_kcm._runs.run import Run
from keras_kcm._runs.run_folder import RunFolder

# These differ between the runs of a sweep.
VARIED = ("rule", "seed", "noise", "num_samples", "alpha", "custom_noise", "custom_mixup")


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


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Trains candidates into `out/CANDIDATE/seed-K`, passing over the runs that are finished."""

    options: Options
    data: Dataset
    out: Path
    devices: Devices
    own: OwnModel | None = None
    verbose: bool = True

    @classmethod
    def resuming(cls, options: Options, data: Dataset, out: Path, devices: Devices) -> "Sweep":
        """What `options` leave open is as in the runs that `out` already holds."""
        return cls(shared_options(out) | settings.checked(options), data, out, devices)

    def name(self, candidate: Candidate, seed: int) -> str:
        return f"{candidate.folder_name}/seed-{seed}"

    def run(self, candidate: Candidate, seed: int) -> Run:
        options = candidate.applied_to(self.options) | {"seed": seed}
        return Run(options, self.data, self.devices, self.own)

    def train(self, candidate: Candidate, seeds: Sequence[int]) -> Row:
        """Only the chief gets the scores."""
        row: Row = {**candidate.describe(), "runs": [], "validation": [], "test": []}
        row["histories"] = []
        for seed in seeds:
            name = self.name(candidate, seed)
            folder, run = RunFolder(self.out / name), self.run(candidate, seed)
            is_new = not folder.finished
            result = trainer.train(run, folder, verbose=self.verbose, log_epochs=False)
            if result is None:
                continue
            row["runs"].append(name)
            row["validation"].append(result.get("validation_accuracy"))
            row["test"].append(result["test_accuracy"])
            row["histories"].append(read_json(folder.history_file))
            line = f"{candidate.label}, seed {seed}: {result['test_accuracy']:.2%}"
            say(line, is_new and self.verbose)
        return row

    def record(self, row: Row) -> Json:
        """The `run.json` of the row's first seed."""
        return RunFolder(self.out / row["runs"][0]).record()
