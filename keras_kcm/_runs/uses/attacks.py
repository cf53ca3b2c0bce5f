"""Attacks on finished runs."""

from collections.abc import Callable, Sequence
from pathlib import Path

import keras
import numpy as np

from keras_kcm import robustness
from keras_kcm._core.files import FORMAT_VERSION, Json
from keras_kcm._data.dataset import Split
from keras_kcm._runs.folder.run_folder import RunFolder

NUMBERS = "attack.json"


def choose_source(folders: Sequence[RunFolder]) -> RunFolder | None:
    """The run that black-box examples are made on: the first ERM run, or else the first."""
    erm = [folder for folder in folders if folder.record()["settings"]["rule"] == "erm"]
    return (erm or folders)[0] if len(folders) > 1 else None


class Attacks:
    """Scores runs under every attack. A source's examples are made once, and kept."""

    def __init__(
        self,
        test: Split,
        std: list[float],
        epsilon: float,
        *,
        steps: int,
        pgd_steps: int,
        seed: int,
        norm: str = "inf",
    ) -> None:
        self.norm = norm
        self.x, self.y = test.inputs(), test.y
        self.epsilon, self.steps, self.pgd_steps, self.seed = epsilon, steps, pgd_steps, seed
        self._budgets = {"pixels": epsilon, "normalised": epsilon * np.array(std)}
        self._from_sources: dict[tuple[Path, str], dict[str, np.ndarray]] = {}

    def scores(self, folder: RunFolder, source: RunFolder | None, unit: str) -> dict[str, float]:
        """Accuracy by column. A run has no black-box columns if it is the source itself."""
        model, path = folder.load_model(), folder.path.resolve()
        white = self._from_sources.get((path, unit)) or self._transferable(model, unit)
        inputs = {"clean": self.x, **{f"white_{name}": x for name, x in white.items()}}
        if "pgd" not in white:
            inputs["white_pgd"] = self._pgd(model, unit)
        if source and source.path.resolve() != path:
            key = source.path.resolve(), unit
            if key not in self._from_sources:
                self._from_sources[key] = self._transferable(source.load_model(), unit)
            inputs |= {f"black_{name}": x for name, x in self._from_sources[key].items()}
        return {
            name: robustness.accuracy(model, x, self.y, seed=self.seed)
            for name, x in inputs.items()
        }

    def report(
        self, folders: Sequence[RunFolder], source: RunFolder | None, units: Sequence[str]
    ) -> Json:
        def row(folder: RunFolder, unit: str) -> Json:
            found = {"run": str(folder.path), "rule": folder.record()["settings"]["rule"]}
            with folder.blaming_its_model():
                return found | folder.named_model()[1] | self.scores(folder, source, unit)

        return {
            "format_version": FORMAT_VERSION,
            "examples": len(self.y),
            "epsilon": self.epsilon,
            "norm": self.norm,
            "steps": self.steps,
            "pgd_steps": self.pgd_steps,
            "source": str(source.path) if source else None,
            "tables": {unit: [row(folder, unit) for folder in folders] for unit in units},
        }

    def _pgd(self, model: keras.Model, unit: str) -> np.ndarray:
        return self._attacked(robustness.pgd, model, unit, steps=self.pgd_steps, norm=self.norm)

    def _transferable(self, model: keras.Model, unit: str) -> dict[str, np.ndarray]:
        """The attacks that are also tried on other models."""
        if self.norm != "inf":
            return {"pgd": self._pgd(model, unit)}
        return {
            "fgsm": self._attacked(robustness.fgsm, model, unit),
            "ifgsm": self._attacked(robustness.ifgsm, model, unit, steps=self.steps),
        }

    def _attacked(
        self, attack: Callable[..., np.ndarray], model: keras.Model, unit: str, **options: object
    ) -> np.ndarray:
        clip = (0, 1) if self.x.ndim == 4 else None
        return attack(
            model, self.x, self.y, self._budgets[unit], clip=clip, seed=self.seed, **options
        )
