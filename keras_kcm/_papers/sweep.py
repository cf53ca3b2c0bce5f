"""Trains candidates over the same seeds."""

import functools
from collections.abc import Sequence
from pathlib import Path

from keras_kcm._compare.candidates import Candidate
from keras_kcm._core.files import Json
from keras_kcm._core.progress import on_terminal, say, share_done
from keras_kcm._data.dataset import Dataset
from keras_kcm._reports.rows import Row
from keras_kcm._runs import settings, trainer
from keras_kcm._runs.devices import Devices
from keras_kcm._runs.folder.run_folder import RunFolder, shared_options
from keras_kcm._runs.options import Options
from keras_kcm._runs.problem import Problem
from keras_kcm._runs.run import Run


class Sweep:
    """Trains candidates into `out/CANDIDATE/seed-K`, passing over the runs that are finished."""

    def __init__(self, options: Options, data: Dataset, out: Path, devices: Devices) -> None:
        self.data, self.out, self._options, self._devices = data, out, options, devices

    @classmethod
    def resuming(cls, options: Options, data: Dataset, out: Path, devices: Devices) -> "Sweep":
        """What `options` leave open is as in the runs that `out` already holds."""
        return cls(shared_options(out) | settings.checked(options), data, out, devices)

    @functools.cached_property
    def problem(self) -> Problem:
        earlier = {"copies_together": shared_options(self.out).get("copies_together", True)}
        return Problem.of(earlier | self._options, self.data, self._devices)

    def run(self, candidate: Candidate, seed: int) -> Run:
        return Run(self.problem, candidate.applied_to(self._options) | {"seed": seed})

    def train(self, candidate: Candidate, seeds: Sequence[int]) -> Row:
        row: Row = {**candidate.describe(), "runs": [], "validation": [], "test": []}
        row["histories"] = []
        for seed in seeds:
            name = f"{candidate.folder_name}/seed-{seed}"
            folder, run = RunFolder(self.out / name), self.run(candidate, seed)
            is_new = not folder.finished
            with share_done(f"{candidate.label}, seed {seed}", on_terminal()) as bar:
                result = trainer.train(run, folder, advance=bar.update) or {}
            row["runs"].append(name)
            row["validation"].append(result.get("validation_accuracy"))
            row["test"].append(result["test_accuracy"])
            row["histories"].append(folder.history())
            say(f"{candidate.label}, seed {seed}: {result['test_accuracy']:.2%}", is_new)
        run.forget()
        return row

    def record(self, row: Row) -> Json:
        """The `run.json` of the row's first seed."""
        return RunFolder(self.out / row["runs"][0]).record()
