"""The report of a comparison."""

from pathlib import PurePath

import numpy as np
from matplotlib.figure import Figure

from keras_kcm._compare.outcomes import Outcomes
from keras_kcm._compare.verdict import criterion, reach_verdict
from keras_kcm._reports import plots
from keras_kcm._reports.intervals import Interval
from keras_kcm._reports.numbers import Numbers
from keras_kcm._reports.page import Page
from keras_kcm._reports.rows import Row

_COLUMNS = {
    "score": "Clean",
    "corrupted": "Corrupted",
    "log_loss": "Log loss",
    "attacked": "Attacked",
}


def page(numbers: Numbers) -> Page:
    settings, data, found = numbers["settings"], numbers["data"], Outcomes(numbers)
    model, source = (PurePath(settings[key]).name for key in ("model", "data"))
    result, verdict = Page("What smoothing and mixing buy"), reach_verdict(numbers)
    names = ["train"] * found.is_trained + ["validation", "test"]
    splits = [name for name in names if f"{name}_examples" in data]
    sizes = ", ".join(f"{data[f'{name}_examples']:,} {name}" for name in splits)
    epochs, more = f"{settings['epochs']} epochs", settings.get("unfreeze_epochs")
    epochs += f" frozen and {more} unfrozen" * bool(more)
    result.text(
        f"Model: {model}. Data: {source}, with {sizes} examples. {epochs}, "
        f"{len(numbers['seeds'])} seed(s)."
    )
    result.heading("Verdict")
    verdict.add_to(result)
    caption = "What chose: a dot for each seed, and the mean with its 95% interval."
    result.figure("gains", _gains(found), caption)
    add_scores(result, found, verdict.label)
    if found.is_trained:
        _add_learning_curves(result, found)
    result.appendix(numbers)
    return result


def _add_learning_curves(result: Page, found: Outcomes) -> None:
    rows = [row for row in found.rows if not row.get("inference_only")]
    order = sorted(rows, key=lambda row: found.scoring["sign"] * found.criterion(row)[:, 0].mean())
    best = {row["rule"]: row for row in order}
    shown = [row for row in rows if row is best[row["rule"]]]
    result.heading("Learning curves")
    keys = [f"validation_{found.metric}", f"test_{found.metric}"]
    keys = ["loss", *(key for key in keys if key in found.erm["histories"][0][-1])]
    caption = "The best setting of each rule: the mean and the range over seeds."
    result.figure("learning-curves", plots.learning_curves(shown, keys), caption)


def add_scores(result: Page, found: Outcomes, chosen: str | None, prefix: str = "") -> None:
    """The tables of scores, changes and corruptions, and the plot of the trade-off."""
    rows, measures, kinds = found.rows, list(found.measures), found.scoring["corruptions"]
    columns = [_COLUMNS[name] for name in measures]

    def scores(row: Row) -> list[str]:
        cells = [found.text(found.mean(row, name), name) for name in measures]
        if is_selected:
            cells.insert(0, found.text(found.criterion(row)[:, 0].mean(), "score"))
        costs = f"{row['training_cost']:.3g}x", f"{row['inference_passes']:.3g}"
        return [row["label"], *cells, *costs]

    is_selected = found.split == "test" and "validation" in found.erm
    start = f"{prefix}: " * bool(prefix)
    result.heading(f"{start}{found.split.capitalize()} {found.metric}, and cost")
    header = ["Setting", *["Validation"] * is_selected, *columns, "Training", "Passes"]
    result.table(header, list(map(scores, rows)))
    notes = ["Validation is what the setting was chosen by."] * is_selected
    notes += [f"Corrupted is the mean under {', '.join(kinds)}."] * bool(kinds)
    notes += [f"Attacked is the accuracy after {found.scoring['attack']}."] * (
        "attacked" in measures
    )
    notes += ["sd is a standard deviation of each feature or channel."] * any(
        " sd" in r["label"] for r in rows
    )
    result.text(
        " ".join([*notes, "Training is the work of a step, and passes are for a prediction."])
    )
    if kinds:
        caption = "Each setting's mean, and a dot for each seed. A larger mark takes more passes."
        name = f"{prefix.replace('-', '').lower()}-trade-off".lstrip("-")
        result.figure(name, trade_off(found, chosen), caption)

    def change(row: Row, name: str) -> str:
        reading = found.reading(row, name)
        return (
            f"{found.change_text(row, name)} {reading * (reading in ('better', 'worse'))}".strip()
        )

    result.heading(f"{start}Change from ERM")
    changes = [[row["label"], *(change(row, name) for name in measures)] for row in rows[1:]]
    result.table(["Setting", *columns], changes)
    covered = ["the choice of examples"] * (found.values(found.erm, "score").shape[1] > 1)
    covered += ["the chance in training"] * found.is_trained
    result.text(
        f"Each +/- is a paired 95% interval for {' and '.join(covered)}. It does not allow "
        "for the number of settings, so picking from this table would overstate a gain."
    )
    if kinds:
        result.heading(f"{start}By corruption")
        result.table(["Setting", *kinds], [[row["label"], *_by_kind(found, row)] for row in rows])


def _by_kind(found: Outcomes, row: Row) -> list[str]:
    seeds = [scores[found.split]["kinds"] for scores in row["scores"]]
    means = [np.mean([seed[kind] for seed in seeds]) for kind in found.scoring["corruptions"]]
    return [found.text(float(mean), "corrupted") for mean in means]


def _axis(found: Outcomes, measure: str) -> tuple[int, str]:
    title, sign = found.measures[measure]
    title = f"{found.split.capitalize()} {title}{' (%)' * found.is_share(measure)}"
    return 100 if found.is_share(measure) else 1, title + ", lower is better" * (sign < 0)


def trade_off(found: Outcomes, chosen: str | None) -> Figure:
    """Clean against corrupted score. Better is up and to the right."""
    figure, ((axes,),) = plots.panels(1, 1, (10, min(max(4.2, 0.3 * len(found.rows)), 40)))
    (factor, across), (_, up) = _axis(found, "score"), _axis(found, "corrupted")
    for index, row in enumerate(found.rows):
        x, y = (factor * found.values(row, name)[:, 0] for name in ("score", "corrupted"))
        colour, passes = f"C{(index - 1) % 10}" if index else "black", row["inference_passes"]
        label = f"{row['label']}: {passes:.3g} pass{'es' * (passes > 1)}"
        label += ", chosen" * (row["label"] == chosen)
        axes.plot(x, y, ".", color=colour, alpha=0.35)
        marker = "*" if row["label"] == chosen else "os^Dv"[max(index - 1, 0) // 10 % 5]
        size = min(9 * passes**0.35, 22) * (1.6 if marker == "*" else 1)
        style = {"color": colour, "markersize": size, "markeredgecolor": "white", "alpha": 0.85}
        axes.plot(x.mean(), y.mean(), marker, label=plots.literal(label), **style)
    axes.margins(0.08)
    axes.set(xlabel=plots.literal(across), ylabel=plots.literal(up))
    if found.scoring["sign"] < 0:
        axes.invert_xaxis()
        axes.invert_yaxis()
    figure.legend(
        loc="outside right upper", frameon=False, fontsize=9, labelspacing=1, markerscale=0.6
    )
    return figure


def _gains(found: Outcomes) -> Figure:
    """In the measure that chose."""
    factor, rows = _axis(found, "score")[0], found.rows[1:]
    gains = [factor * (found.criterion(row) - found.criterion(found.erm)) for row in rows]
    margins = [Interval.jackknifed(gain).margin or 0 for gain in gains]
    title = f"Change from ERM in {criterion(found)}{' (points)' * (factor > 1)}"
    title += ", lower is better" * (found.scoring["sign"] < 0)
    return plots.changes(rows, [gain[:, 0] for gain in gains], margins, title)
