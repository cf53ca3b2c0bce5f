"""Attacks on finished runs, and their certificates."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_kcm import robustness
from keras_kcm.experiments import sources
from keras_kcm.experiments.dataset import Split
from keras_kcm.experiments.errors import RunError
from keras_kcm.experiments.run_folder import FORMAT_VERSION, RunFolder
from keras_kcm.experiments.settings import RULES
from keras_kcm.experiments.tables import format_table, printable

_COLUMNS = {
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


def attack(
    folders: Sequence[RunFolder],
    source: RunFolder | None,
    test: Split,
    *,
    epsilon: float,
    units: Sequence[str],
    steps: int,
    pgd_steps: int,
    seed: int,
) -> dict[str, Any]:
    """Accuracy under each attack, for each run and each reading of the budget."""
    x, y = test.inputs(), test.y
    std = np.array(folders[0].record()["data"]["std"])
    models = {f.path.resolve(): f.load_model() for f in [*folders, *([source] if source else [])]}
    tables = {}
    for unit in units:
        options: dict[str, Any] = {
            "epsilon": epsilon * std if unit == "normalised" else epsilon,
            "clip": (0, 1) if x.ndim == 4 else None,
            "from_logits": True,
            "seed": seed,
        }
        examples = {
            path: {
                "fgsm": robustness.fgsm(model, x, y, **options),
                "ifgsm": robustness.ifgsm(model, x, y, steps=steps, **options),
            }
            for path, model in models.items()
        }
        rows = []
        for folder in folders:
            path = folder.path.resolve()
            inputs = {"clean": x, **{f"white_{k}": v for k, v in examples[path].items()}}
            inputs["white_pgd"] = robustness.pgd(models[path], x, y, steps=pgd_steps, **options)
            if source and source.path.resolve() != path:
                inputs |= {f"black_{k}": v for k, v in examples[source.path.resolve()].items()}
            scores = {
                name: robustness.accuracy(models[path], value, y, from_logits=True, seed=seed)
                for name, value in inputs.items()
            }
            rule = folder.record()["settings"]["rule"]
            rows.append({"run": str(folder.path), "rule": rule, **scores})
        tables[unit] = rows
    return {
        "format_version": FORMAT_VERSION,
        "examples": len(y),
        "epsilon": epsilon,
        "steps": steps,
        "pgd_steps": pgd_steps,
        "source": str(source.path) if source else None,
        "tables": tables,
    }


def format_attacks(report: dict[str, Any]) -> str:
    parts = []
    for unit, rows in report["tables"].items():
        cells = [
            [row["run"], RULES[row["rule"]]]
            + [f"{100 * row[key]:.1f}" if key in row else "-" for key in _COLUMNS]
            for row in rows
        ]
        meaning = "pixels" if unit == "pixels" else "normalised units (standard deviations)"
        parts.append(
            f"Accuracy (%) on {report['examples']} test examples, L-infinity budget "
            f"{report['epsilon']:g} in {meaning}\n"
            + format_table(["Run", "Rule", *_COLUMNS.values()], cells, labels=2)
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
    found = robustness.certify(model, x, noise=noise, from_logits=True, **options)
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
    return (
        format_table([f"L2 radius ({report['units']})", "Certified accuracy (%)"], rows)
        + f"\n{len(report['labels'])} test examples, {report['num_samples']:,} draws each, failure "
        f"probability {report['failure_probability']:g}; {report['labels'].count(-1)} abstained "
        f"and count as errors.\nThe certificate is for the {report['classifier']}."
    )
