"""The four learning rules on the same data, paired by seed."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy import stats

from keras_kcm.experiments import plots, run_folder, training
from keras_kcm.experiments.dataset import Dataset
from keras_kcm.experiments.run_folder import RunFolder
from keras_kcm.experiments.settings import RULES, Settings
from keras_kcm.experiments.strategy import Devices
from keras_kcm.experiments.tables import format_table


def compare(
    settings: Settings,
    seeds: list[int],
    data: Dataset,
    out: Path,
    devices: Devices,
    overwrite: bool,
) -> dict[str, Any] | None:
    """Trains what is not yet finished, then writes `comparison.json` and the plots."""
    folders = {
        (rule, seed): RunFolder(out / rule / f"seed-{seed}") for seed in seeds for rule in RULES
    }
    # The rule with the most settings goes first, so that a mistake in them shows at once.
    for index, ((rule, seed), folder) in enumerate(reversed(folders.items()), 1):
        run = dataclasses.replace(settings, rule=rule, seed=seed)
        result = training.train(run, data, folder, devices, overwrite=overwrite, log_epochs=False)
        keras.backend.clear_session()
        if result and devices.is_chief:
            score = f"{result['test_accuracy']:.2%}"
            print(f"[{index}/{len(folders)}] {RULES[rule]}, seed {seed}: {score}", flush=True)
    if not devices.is_chief:
        return None
    results = {key: run_folder.read_json(folder.result_file) for key, folder in folders.items()}
    summary = summarize({rule: [results[rule, seed] for seed in seeds] for rule in RULES})
    run_folder.write_json(out / "comparison.json", summary)
    histories = {
        rule: [run_folder.read_json(folders[rule, seed].history_file) for seed in seeds]
        for rule in RULES
    }
    plots.learning_curves(histories, out / "learning-curves.png")
    plots.accuracies(summary, out / "accuracy.png")
    return summary


def summarize(results: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """Means over seeds, and each rule's gain over ERM with the half-width of its 95% interval."""
    scores = {rule: np.array([r["test_accuracy"] for r in runs]) for rule, runs in results.items()}
    count, rules = len(scores["erm"]), {}
    for rule, values in scores.items():
        gains = values - scores["erm"]
        rules[rule] = {
            "test_accuracies": values.tolist(),
            "mean": values.mean(),
            "std": values.std(ddof=1) if count > 1 else None,
            "gain": gains.mean(),
            "gain_margin": stats.t.ppf(0.975, count - 1) * stats.sem(gains) if count > 1 else None,
            "train_seconds": np.mean([result["train_seconds"] for result in results[rule]]),
        }
    seeds = [result["seed"] for result in results["erm"]]
    return {"format_version": run_folder.FORMAT_VERSION, "seeds": seeds, "rules": rules}


def format_summary(summary: dict[str, Any]) -> str:
    def points(value: float, spread: float | None, sign: str = "") -> str:
        return f"{100 * value:{sign}.2f}" + ("" if spread is None else f" +/- {100 * spread:.2f}")

    rows = [
        [
            RULES[rule],
            points(row["mean"], row["std"]),
            "" if rule == "erm" else points(row["gain"], row["gain_margin"], "+"),
            f"{row['train_seconds']:.1f}",
        ]
        for rule, row in summary["rules"].items()
    ]
    table = format_table(["Rule", "Test accuracy (%)", "Gain over ERM", "Training (s)"], rows)
    if len(summary["seeds"]) == 1:
        return f"{table}\nOne seed cannot tell a gain from chance; use --seeds 3 or more."
    return (
        f"{table}\nAccuracy: mean and standard deviation over {len(summary['seeds'])} seeds. "
        "Gain: paired by seed, with its 95% interval."
    )
