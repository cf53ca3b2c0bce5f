"""Trains a classifier's candidates by the recipe, each into a run folder."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_kcm._compare.candidates import Candidate
from keras_kcm._compare.inputs import Inputs
from keras_kcm._compare.judge import Judge
from keras_kcm._compare.sweep import VARIED, Sweep, shared_options, stored_runs
from keras_kcm._compare.trials import Trained
from keras_kcm._core import files
from keras_kcm._core.errors import UsageError, refusals
from keras_kcm._core.files import Json
from keras_kcm._data import pipeline
from keras_kcm._reports.numbers import STUDY
from keras_kcm._runs import trainer
from keras_kcm._runs.options import Options
from keras_kcm._runs.run_folder import RunFolder
from keras_kcm._runs.settings import OPTIONS
from keras_kcm._runs.task import Task
from keras_kcm.models import KCM

_BATCH_SIZE = 256


class RecipeTrials:
    """`Trials`, from a sweep whose options are those of a search."""

    def __init__(self, sweep: Sweep) -> None:
        if not sweep.options["validation"]:
            raise UsageError(
                "The best setting is chosen on held-out examples. Set `validation` above 0."
            )
        shared = {k: v for k, v in sweep.options.items() if k in OPTIONS and k not in VARIED}
        self._sweep = dataclasses.replace(sweep, options=shared)
        self.out, self.is_chief = sweep.out, sweep.devices.is_chief
        self._erm = self._sweep.run(Candidate(), 0)
        self._sample = self._erm.build(for_training=False)
        self._task = dataclasses.replace(self._erm.task, one_hot=False, smoothing=0.0)
        self.task: Task | None = self._task
        train = self._erm.train
        parts = (train.inputs(slice(i, i + 1000)) for i in range(0, len(train), 1000))
        self.inputs = Inputs(self._sample.base, parts)
        self.held_out = {
            name: pipeline.batches(split, _BATCH_SIZE, encode=self._task.encode)
            for name, split in self._erm.held_out.items()
        }

    def filled(self) -> Options:
        settings = dataclasses.asdict(self._erm.settings)
        options = {name: value for name, value in settings.items() if name not in VARIED}
        options["num_samples"] = [settings["num_samples"]]
        is_known = settings["data"] != "arrays" or settings["flip"]
        return options | (
            {"mirrors": settings["flip"] or self._sweep.data.mirrors} if is_known else {}
        )

    def judge(self, monitor: str | None, mode: str) -> Judge:
        compiled = {"loss": self._task.loss(), "metrics": [self._task.metric()]}
        return Judge(compiled, self._sample, next(iter(self.held_out["test"])), monitor, mode)

    def wrap(self, candidate: Candidate) -> KCM:
        model = self._sweep.run(candidate, 0).build(for_training=False)
        with refusals():
            model(np.asarray(self._erm.train.inputs(slice(2))))
        return model

    def begin(
        self, options: Options, runs: Sequence[tuple[Candidate, int]], overwrite: bool
    ) -> None:
        """An overwrite also stores which runs it has yet to replace, so that it can resume."""
        sweep = self._sweep
        file, names = self.out / STUDY, [sweep.name(*run) for run in runs]
        study: Json = {
            "format_version": files.FORMAT_VERSION,
            "name": "compare",
            "options": options,
        }
        study["fingerprints"] = [sweep.data.fingerprint, sweep.own and sweep.own.computation]
        before = files.read_versioned(file) if file.exists() else {}
        pending: list[str] = []
        if overwrite:
            is_same = all(before.get(key) == value for key, value in study.items())
            pending = (is_same and before["to_replace"]) or names
        else:
            for name, run in zip(names, runs, strict=True):
                if (folder := RunFolder(self.out / name)).files() and not folder.successor.finished:
                    folder.check_resumable(sweep.run(*run).identity)
        self._study = study | {"to_replace": list(pending)}
        if self.is_chief:
            self.out.mkdir(parents=True, exist_ok=True)
            files.write_json(file, self._study)

    def train(self, candidate: Candidate, seed: int) -> Trained | None:
        name, run = self._sweep.name(candidate, seed), self._sweep.run(candidate, seed)
        folder, verbose = RunFolder(self.out / name), self._sweep.verbose
        overwrite = name in self._study["to_replace"]
        if not trainer.train(run, folder, overwrite=overwrite, verbose=verbose, log_epochs=False):
            return None
        if overwrite:
            self._study["to_replace"].remove(name)
            files.write_json(self.out / STUDY, self._study)

        def model() -> KCM:
            # A file with custom code would not load, so its weights go into a new copy.
            served = run.build(for_training=False)
            served.load_weights(folder.model_file)
            return served

        return Trained(folder.path, folder.history(), folder.model_file, model)

    def describe(self) -> Json:
        record = self._erm.record
        sizes = {f"{name}_examples": len(split) for name, split in self._erm.held_out.items()}
        hidden = (*VARIED, "noise_units")
        settings = {key: value for key, value in record["settings"].items() if key not in hidden}
        return {"settings": settings, "data": record["data"] | sizes}


def options_of_runs(out: Path) -> Options:
    """The options of a search that has runs but no `study.json`."""
    runs = [folder.stored_options() for folder in stored_runs(out)]
    if not runs:
        return {}
    rules = {"noise": "kcm", "num_samples": "kcm", "alpha": "mixup"}
    found = {
        k: sorted({run[k] for run in runs if rule in run["rule"]}) for k, rule in rules.items()
    }
    found = {
        name: values or [0] for name, values in found.items() if values or name != "num_samples"
    }
    seeds = [run["seed"] for run in runs]
    # Until a second candidate has begun, the runs do not show how many seeds were asked for.
    is_known = len(runs) > len(set(seeds))
    count = {"seeds": max(seeds) - min(seeds) + 1} if is_known else {}
    return shared_options(out) | found | {"seed": min(seeds)} | count
