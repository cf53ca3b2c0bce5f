"""Figures drawn from saved numbers."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from keras_kcm.experiments.run_folder import History, replacing
from keras_kcm.experiments.settings import RULES

_COLOURS = {"erm": "#555555", "kcm": "#0072b2", "mixup": "#e69f00", "mixup+kcm": "#009e73"}


def _save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    with replacing(path) as partial:
        figure.savefig(partial, dpi=130)


def learning_curves(histories: dict[str, list[History]], path: Path) -> None:
    figure = Figure((10, 4), layout="constrained")
    panels = [("loss", 1, "Training loss (Mixup: on mixed data)")]
    panels += [("test_accuracy", 100, "Test accuracy (%)")]
    for axes, (key, factor, label) in zip(figure.subplots(1, 2), panels, strict=True):
        for rule, runs in histories.items():
            values = factor * np.array([[row[key] for row in history] for history in runs])
            epochs = np.arange(1, values.shape[1] + 1)
            axes.plot(epochs, values.mean(0), ".-", color=_COLOURS[rule], label=RULES[rule])
            axes.fill_between(
                epochs, values.min(0), values.max(0), color=_COLOURS[rule], alpha=0.12
            )
        axes.set(xlabel="Epoch", ylabel=label)
        axes.xaxis.get_major_locator().set_params(integer=True)
    figure.axes[0].legend(title="Mean and range over seeds", frameon=False)
    _save(figure, path)


def accuracies(summary: dict[str, Any], path: Path) -> None:
    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    for position, (rule, row) in enumerate(summary["rules"].items()):
        values = 100 * np.array(row["test_accuracies"])
        spread = np.linspace(-0.2, 0.2, len(values) + 2)[1:-1]
        axes.plot(position + spread, values, "o", color=_COLOURS[rule], alpha=0.7)
        axes.hlines(values.mean(), position - 0.3, position + 0.3, color=_COLOURS[rule])
    axes.set_xticks(range(len(summary["rules"])), [RULES[rule] for rule in summary["rules"]])
    axes.set(ylabel="Test accuracy (%)", title="One dot per seed, and the mean")
    _save(figure, path)


def certified_accuracy(report: dict[str, Any], path: Path) -> None:
    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    correct = np.equal(report["labels"], report["true_labels"])
    radii = np.sort(np.array(report["radii"])[correct])
    share = 100 * np.arange(len(radii), -1, -1) / len(correct)
    axes.step(np.append(0, radii), share, where="post", color=_COLOURS["kcm"])
    axes.set(
        xlabel=f"L2 radius ({report['units']})",
        ylabel="Certified accuracy (%)",
        xlim=(0, None),
        ylim=(0, 100),
        title=f"Majority vote, noise {report['scale']:.3g}\n"
        f"{len(correct)} examples, {report['num_samples']:,} draws each",
    )
    _save(figure, path)
