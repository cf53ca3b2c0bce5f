"""Attacks on finished runs, and their certificates."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_kcm import robustness
from keras_kcm.experiments import sources
from keras_kcm.experiments.dataset import Split
from keras_kcm.experiments.errors import RunError
from keras_kcm.experiments.reports.tables import format_table, printable
from keras_kcm.experiments.run_folder import FORMAT_VERSION, RunFolder
from keras_kcm.experiments.settings import RULES

UNIT_NAMES = {"pixels": "pixels", "normalised": "normalised units (standard deviations)"}
COLUMNS = {
    "clean": "Clean",
    "white_fgsm": "White FGSM",
    "white_ifgsm": "White I-FGSM",
    "white_pgd": "White PGD",
    "black_fgsm": "Black FGSM",
    "black_ifgsm": "Black I-FGSM",
}


def held_out_examples(folders: Sequence[RunFolder], source: str | None, count: int) -> Split:
    """Up to `count` test examples, evenly spaced, of the data that all the runs trained on."""
    settings = folders[0].record()["settings"]
    data = sources.load(source or settings["data"], settings["image_size"])
    for folder in folders:
        if folder.record()["data"]["fingerprint"] != data.fingerprint:
            raise RunError(
                f"{folder.path} was not trained on what {source or settings['data']} holds. Give "
                "runs on one data set, and --data if it has moved."
            )
    size = len(data.test)
    return data.test.take(np.arange(min(count, size)) * size // min(count, size))


def choose_source(folders: Sequence[RunFolder]) -> RunFolder | None:
    """The run that black-box examples are made on: the first ERM run, or else the first."""
    erm = [folder for folder in folders if folder.record()["settings"]["rule"] == "erm"]
    return (erm or folders)[0] if len(folders) > 1 else None


class Attacks:
    """Scores runs under every attack. A source's examples are made once, and kept."""

    def __init__(
        self, test: Split, std: Any, epsilon: float, *, steps: int, pgd_steps: int, seed: int
    ) -> None:
        self.x, self.y = test.inputs(), test.y
        self.epsilon, self.steps, self.pgd_steps, self.seed = epsilon, steps, pgd_steps, seed
        self._budgets = {"pixels": epsilon, "normalised": epsilon * np.array(std)}
        self._from_sources: dict[tuple[Path, str], dict[str, np.ndarray]] = {}

    def scores(self, folder: RunFolder, source: RunFolder | None, unit: str) -> dict[str, float]:
        """Accuracy by column. A run has no black-box columns if it is the source itself."""
        model, path = folder.load_model(), folder.path.resolve()
        white = self._from_sources.get((path, unit)) or self._signs(model, unit)
        inputs = {"clean": self.x, **{f"white_{name}": x for name, x in white.items()}}
        inputs["white_pgd"] = self._run(robustness.pgd, model, unit, steps=self.pgd_steps)
        if source and source.path.resolve() != path:
            key = source.path.resolve(), unit
            if key not in self._from_sources:
                self._from_sources[key] = self._signs(source.load_model(), unit)
            inputs |= {f"black_{name}": x for name, x in self._from_sources[key].items()}
        return {
            name: robustness.accuracy(model, x, self.y, seed=self.seed)
            for name, x in inputs.items()
        }

    def report(
        self, folders: Sequence[RunFolder], source: RunFolder | None, units: Sequence[str]
    ) -> dict[str, Any]:
        def row(folder: RunFolder, unit: str) -> dict[str, Any]:
            rule = folder.record()["settings"]["rule"]
            return {"run": str(folder.path), "rule": rule, **self.scores(folder, source, unit)}

        return {
            "format_version": FORMAT_VERSION,
            "examples": len(self.y),
            "epsilon": self.epsilon,
            "steps": self.steps,
            "pgd_steps": self.pgd_steps,
            "source": str(source.path) if source else None,
            "tables": {unit: [row(folder, unit) for folder in folders] for unit in units},
        }

    def _signs(self, model: Any, unit: str) -> dict[str, np.ndarray]:
        return {
            "fgsm": self._run(robustness.fgsm, model, unit),
            "ifgsm": self._run(robustness.ifgsm, model, unit, steps=self.steps),
        }

    def _run(self, attack: Any, model: Any, unit: str, **options: Any) -> np.ndarray:
        clip = (0, 1) if self.x.ndim == 4 else None
        return attack(
            model, self.x, self.y, self._budgets[unit], clip=clip, seed=self.seed, **options
        )


def format_attacks(report: dict[str, Any]) -> str:
    parts = []
    for unit, rows in report["tables"].items():
        cells = [
            [row["run"], RULES[row["rule"]]]
            + [f"{100 * row[key]:.1f}" if key in row else "-" for key in COLUMNS]
            for row in rows
        ]
        parts.append(
            f"Accuracy (%) on {report['examples']} test examples, L-infinity budget "
            f"{report['epsilon']:g} in {UNIT_NAMES[unit]}\n"
            + format_table(["Run", "Rule", *COLUMNS.values()], cells, labels=2)
        )
    black = "Black-box columns need a second run, or --source."
    if report["source"]:
        black = f"Black-box examples are made on {printable(report['source'])}."
    steps = f"White-box I-FGSM takes {report['steps']} steps and PGD {report['pgd_steps']}."
    return "\n\n".join([*parts, f"{steps} {black}"])


def certify(folder: RunFolder, test: Split, noise: float | None, **options: Any) -> dict[str, Any]:
    """The certificate of every example, and certified accuracy at multiples of the noise."""
    model, x = folder.load_model(), test.inputs()
    if noise is None and model.noise is None:
        raise RunError(
            f"{folder.path} was trained without noise. Give a Gaussian scale as --noise."
        )
    found = robustness.certify(model, x, noise=noise, **options)
    radii = [found.scale * multiple for multiple in (0, 0.5, 1, 2, 3)]
    return {
        "format_version": FORMAT_VERSION,
        "classifier": found.classifier,
        "units": "pixels in [0, 1]" if x.ndim == 4 else "the features' units",
        "scale": found.scale,
        "num_samples": found.num_samples,
        "failure_probability": found.failure_probability,
        "certified_accuracy": [[radius, float(found.accuracy(test.y, radius))] for radius in radii],
        "true_labels": test.y.tolist(),
        "labels": found.labels.tolist(),
        "radii": found.radii.tolist(),
    }


def format_certificates(report: dict[str, Any]) -> str:
    rows = [
        [f"{radius:.4g}", f"{100 * share:.1f}"] for radius, share in report["certified_accuracy"]
    ]
    draws = report["num_samples"]
    limit = robustness.certified_radius(
        draws, draws, report["scale"], report["failure_probability"]
    )
    return (
        format_table([f"L2 radius ({report['units']})", "Certified accuracy (%)"], rows)
        + f"\n{len(report['labels'])} test examples, {draws:,} draws each, failure "
        f"probability {report['failure_probability']:g}; {report['labels'].count(-1)} abstained "
        f"and count as errors.\nA radius above {limit:.3g} needs a larger --num-samples.\n"
        f"The certificate is for the {report['classifier']}."
    )
