"""The figures that several reports share."""

import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from keras_kcm._core.files import Json
from keras_kcm._reports.intervals import Interval
from keras_kcm._reports.rows import Row

COLOURS = {"erm": "#555555", "kcm": "#0072b2", "mixup": "#e69f00", "mixup+kcm": "#009e73"}
_CURVES = {
    "loss": (1, "Training loss (Mixup: on mixed data)"),
    "accuracy": (100, "Training accuracy (%)"),
}


def panels(
    rows: int, columns: int, size: tuple[float, float], **options: Any
) -> tuple[Figure, np.ndarray]:
    """A figure in the reports' style, and its axes as a two-dimensional array."""
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **options)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    return figure, grid


def png(figure: Figure, dpi: int) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=dpi, metadata={"Software": "keras-kcm"})
    return image.getvalue()


def literal(text: str) -> str:
    """Matplotlib would read dollar signs as mathematics."""
    return text.replace("$", r"\$")


def learning_curves(rows: Sequence[Row], keys: Sequence[str]) -> Figure:
    """The mean and the range over seeds. Runs may differ in length, and may skip epochs."""
    figure, (line,) = panels(1, len(keys), (10, 3.8))
    for axes, key in zip(line, keys, strict=True):
        is_share = key.endswith("accuracy")
        title = literal(key.replace("_", " ", 1).capitalize()) + " (%)" * is_share
        factor, label = _CURVES.get(key, (100 if is_share else 1, title))
        for row in rows:
            by_epoch = defaultdict(list)
            for entry in (entry for history in row["histories"] for entry in history):
                if key in entry:
                    by_epoch[entry["epoch"]].append(factor * entry[key])
            epochs, colour = sorted(by_epoch), COLOURS[row["rule"]]
            mean, low, high = ([f(by_epoch[e]) for e in epochs] for f in (np.mean, min, max))
            style = ".-" if len(epochs) < 30 else "-"
            axes.plot(epochs, mean, style, color=colour, label=literal(row["label"]))
            axes.fill_between(epochs, low, high, color=colour, alpha=0.12, linewidth=0)
        axes.set(xlabel="Epoch", ylabel=label)
        axes.xaxis.get_major_locator().set_params(integer=True)
    columns = 4 if sum(len(row["label"]) for row in rows) < 90 else 2
    figure.legend(handles=line[0].lines, loc="outside upper center", ncols=columns, frameon=False)
    return figure


def gains(rows: Sequence[Row], baseline: Row) -> Figure:
    """Each row's test accuracy less the baseline's: a dot per seed, and the 95% interval."""
    rows = [row for row in rows if row is not baseline]
    points = [100 * np.subtract(row["test"], baseline["test"]) for row in rows]
    margins = [Interval.of(values).margin or 0 for values in points]
    return changes(rows, points, margins, "Gain in test accuracy over ERM (points)")


def changes(
    rows: Sequence[Row], points: Sequence[np.ndarray], margins: Sequence[float], title: str
) -> Figure:
    """For each row, a dot for each of its points, and their mean with its margin."""
    figure, ((axes,),) = panels(1, 1, (8, min(1.2 + 0.35 * len(rows), 60)))
    for position, (row, values, margin) in enumerate(zip(rows, points, margins, strict=True)):
        colour = COLOURS[row["rule"]]
        axes.plot(values, [position + 0.22] * len(values), ".", color=colour, alpha=0.45)
        axes.errorbar(values.mean(), position, xerr=margin, fmt="D", color=colour, capsize=3)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [literal(row["label"]) for row in rows])
    axes.set(xlabel=literal(title), ylim=(len(rows) - 0.4, -0.6))
    return figure


def certified_accuracy(report: Json) -> Figure:
    figure, ((axes,),) = panels(1, 1, (6, 4))
    correct = np.equal(report["labels"], report["true_labels"])
    radii = np.sort(np.array(report["radii"])[correct])
    share = 100 * np.arange(len(radii), -1, -1) / len(correct)
    axes.step(
        np.append(0, radii), share, where="post", color=COLOURS["kcm"], label="Certified: at least"
    )
    if attacked := report.get("attacked_accuracy"):
        budgets, left = np.transpose(attacked)
        axes.step(
            budgets,
            100 * left,
            "o-",
            where="post",
            color=COLOURS["mixup"],
            label="Attacked: at most",
        )
        axes.legend(frameon=False)
    draws = f"{report['num_samples']:,} draws each"
    if report.get("radius") is not None:
        draws = f"stopped at a radius of {report['radius']:g}"
    axes.set(
        xlabel=f"{report['norm'].upper()} radius ({report['units']})",
        ylabel="Accuracy (%)" if attacked else "Certified accuracy (%)",
        xlim=(0, None),
        ylim=(0, 100),
        title=f"Majority vote, noise {report['scale']:.3g}\n{len(correct)} examples, {draws}",
    )
    return figure
