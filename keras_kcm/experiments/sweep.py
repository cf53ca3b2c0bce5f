"""Learning rules and their settings, trained over the same seeds."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_kcm.experiments import run_folder, training
from keras_kcm.experiments.dataset import Dataset
from keras_kcm.experiments.own_model import OwnModel
from keras_kcm.experiments.run_folder import RunFolder
from keras_kcm.experiments.settings import RULES, Settings
from keras_kcm.experiments.strategy import Devices

# A candidate's outcome: its fields, "rule", "label", and one entry per seed under "validation",
# "test" and "histories".
Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Candidate:
    """ERM, unless it has noise or Mixup's alpha."""

    noise: float | None = None
    num_samples: int | None = None
    alpha: float | None = None

    @property
    def rule(self) -> str:
        return "+".join(["mixup"] * bool(self.alpha) + ["kcm"] * bool(self.noise)) or "erm"

    @property
    def label(self) -> str:
        values = ", ".join(f"{symbol} {value:g}" for symbol, value in self._symbols())
        return f"{RULES[self.rule]} ({values})" if values else RULES[self.rule]

    @property
    def folder_name(self) -> str:
        return "-".join([self.rule, *(f"{s.lower()}{v:.15g}" for s, v in self._symbols())])

    def describe(self) -> Row:
        return {"rule": self.rule, "label": self.label, **dataclasses.asdict(self)}

    def applied_to(self, settings: Settings) -> Settings:
        return dataclasses.replace(
            settings,
            rule=self.rule,
            noise=self.noise,
            noise_units=settings.noise_units if self.noise else None,
            num_samples=self.num_samples,
            alpha=self.alpha or 1.0,
        )

    def _symbols(self) -> list[tuple[str, float]]:
        values = {"h": self.noise, "N": self.num_samples, "alpha": self.alpha}
        return [(symbol, value) for symbol, value in values.items() if value]


def grid(
    noises: Sequence[float], counts: Sequence[int], alphas: Sequence[float]
) -> list[Candidate]:
    """ERM, then KCM, Mixup and Mixup+KCM at every combination, simplest first."""
    smoothings = list(itertools.product(sorted(set(noises) - {0}), sorted(set(counts))))
    alphas = sorted(set(alphas) - {0})
    return [
        Candidate(),
        *(Candidate(*smoothing) for smoothing in smoothings),
        *(Candidate(alpha=alpha) for alpha in alphas),
        *(Candidate(*smoothing, alpha) for smoothing in smoothings for alpha in alphas),
    ]


def best(rows: Sequence[Row]) -> Row:
    """The row with the highest mean validation accuracy; of equals, the first."""
    if len(rows) == 1:  # Nothing is chosen, and there may be no validation split.
        return rows[0]
    return max(rows, key=lambda row: round(float(np.mean(row["validation"])), 10))


def best_of_each_rule(rows: Sequence[Row]) -> dict[str, Row]:
    groups = {rule: [row for row in rows if row["rule"] == rule] for rule in RULES}
    return {rule: best(group) for rule, group in groups.items() if group}


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Trains candidates into `out/CANDIDATE/seed-K`, passing over the runs that are finished."""

    settings: Settings
    data: Dataset
    out: Path
    devices: Devices
    own: OwnModel | None = None
    overwrite: bool = False
    verbose: bool = True

    def run(self, candidate: Candidate, seeds: Sequence[int]) -> Row:
        """Only the chief gets the scores."""
        row: Row = {**candidate.describe(), "runs": [], "validation": [], "test": []}
        row["histories"] = []
        for seed in seeds:
            name = f"{candidate.folder_name}/seed-{seed}"
            folder = RunFolder(self.out / name)
            is_new = self.overwrite or not folder.finished
            settings = dataclasses.replace(candidate.applied_to(self.settings), seed=seed)
            options: dict[str, Any] = {"own": self.own, "overwrite": self.overwrite}
            result = training.train(
                settings, self.data, folder, self.devices, log_epochs=False, **options
            )
            if not (result and self.devices.is_chief):
                continue
            row["runs"].append(name)
            row["validation"].append(result.get("validation_accuracy"))
            row["test"].append(result["test_accuracy"])
            row["histories"].append(run_folder.read_json(folder.history_file))
            if is_new and self.verbose:
                print(f"{candidate.label}, seed {seed}: {result['test_accuracy']:.2%}", flush=True)
        return row

    def record(self, row: Row) -> dict[str, Any]:
        """The `run.json` of the row's first seed."""
        return RunFolder(self.out / row["runs"][0]).record()
