"""Kim et al.'s Table 2: white-box and black-box attacks on the models of Table 1."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from keras_kcm._core.files import Json
from keras_kcm._core.progress import counted
from keras_kcm._papers import table1
from keras_kcm._papers.study import Study
from keras_kcm._reports import plots, sweeps
from keras_kcm._reports.intervals import Interval
from keras_kcm._reports.numbers import Numbers
from keras_kcm._reports.page import Page
from keras_kcm._reports.robustness import COLUMNS, UNIT_NAMES
from keras_kcm._reports.rows import BASELINES, RULES, Row
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.reading import held_out_examples
from keras_kcm._runs.settings import UNITS
from keras_kcm._runs.uses.attacks import Attacks

_EPSILON = {"CIFAR-10": 0.031, "CIFAR-100": 0.03}
_PAPER_COLUMNS = ("white_fgsm", "white_ifgsm", "black_fgsm", "black_ifgsm")
_PAPER = {
    "CIFAR-10": {"mixup": (75.63, 51.82, 85.31, 88.87), "mixup+kcm": (78.24, 56.07, 85.79, 89.11)},
    "CIFAR-100": {"mixup": (38.79, 22.99, 63.62, 67.97), "mixup+kcm": (39.65, 25.17, 63.79, 68.06)},
}


@dataclasses.dataclass(frozen=True)
class Preset:
    seeds: int
    epochs: int
    examples: int
    steps: int = 10
    pgd_steps: int = 20


PRESETS = {
    scale: Preset(table1.PRESETS[scale].seeds, table1.PRESETS[scale].epochs, *attack)
    for scale, attack in {"full": (10_000,), "reduced": (1000, 10, 10), "smoke": (8, 2, 2)}.items()
}


def run(study: Study) -> Json:
    preset, seeds = study.preset, study.seeds
    models = Path(study.options.get("models") or study.out / "table1")
    options = {"scale": study.scale, "seed": seeds[0], "seeds": len(seeds), "epochs": preset.epochs}
    options |= {"data": study.options.get("data")}
    first = Study.of("table1", table1.PRESETS, models, study.devices, options)
    trained = first.carry_out(table1.run)
    table1.page(trained).save(models)

    tables = {}
    for name, table in trained["tables"].items():
        folder, rows = models / table["folder"], []
        erm = [folder / run for run in table["rows"][0]["runs"]]
        attacker = _Attacker(preset, _EPSILON[name], table["source"], RunFolder(erm[0]))
        # Another seed's ERM model is the source, since one seed's models share their first weights.
        sources = erm[1:] + erm[:1]
        for row in counted(table["rows"], name, " rules"):
            scores = []
            for run, source in zip(row["runs"], sources, strict=True):
                key = f"{table['folder']}-{attacker.fingerprint}/{run}-from-{source.name}"
                scores.append(study.step(key, attacker.scores, folder / run, source))
            setting = {key: row[key] for key in ("rule", "label", "noise", "num_samples")}
            rows.append(setting | {"scores": scores})
        tables[name] = {"epsilon": _EPSILON[name], "examples": len(attacker.test), "rows": rows}
    return {"tables": tables, "model": trained["settings"]["model"]}


class _Attacker:
    def __init__(self, preset: Preset, epsilon: float, source: str, first: RunFolder) -> None:
        self.test = held_out_examples([first], source, preset.examples)
        self.fingerprint = first.record()["data"]["fingerprint"]
        steps: Json = {"steps": preset.steps, "pgd_steps": preset.pgd_steps}
        std = first.record()["data"]["std"]
        self.attacks = Attacks(self.test, std, epsilon, seed=0, **steps)

    def scores(self, run: Path, source: Path) -> dict[str, dict[str, float]]:
        score = functools.partial(self.attacks.scores, RunFolder(run), RunFolder(source))
        return {unit: score(unit) for unit in UNITS}


def page(numbers: Numbers) -> Page:
    settings = numbers["settings"]
    result = Page("Table 2: accuracy under attack")
    result.text(
        f"Accuracy (%) of Table 1's {numbers['model']} models, over {len(numbers['seeds'])} "
        f"seed(s). I-FGSM takes {settings['steps']} steps and PGD {settings['pgd_steps']}. The "
        "authors released no attack code, so these are our assumptions: I-FGSM divides the budget "
        "evenly among its steps, and black-box examples are made on the next seed's ERM model. The "
        f"paper does not name the budget's units, so both are given. {sweeps.INTERVALS}"
    )
    for name, table in numbers["tables"].items():
        for unit in UNITS:
            budget = f"budget {table['epsilon']:g} in {UNIT_NAMES[unit]}"
            result.heading(f"{name}, {table['examples']:,} images, {budget}")
            result.table(["Setting", *COLUMNS.values()], _cells(table["rows"], unit))
        caption = "The mean over seeds, with its 95% interval."
        result.figure(f"{name.replace('-', '').lower()}-attacks", _bars(table["rows"]), caption)

    result.heading("The paper's figures")
    result.text(
        "Kim et al.'s own, for ResNet-34 on 50,000 images."
        + ("" if settings["scale"] == "full" else " They are not reproduced at full scale here.")
    )
    paper = [
        [name, RULES[rule], *(f"{value:.2f}" for value in values)]
        for name in numbers["tables"]
        for rule, values in _PAPER[name].items()
    ]
    result.table(["Data", "Rule", *(COLUMNS[key] for key in _PAPER_COLUMNS)], paper, 2)
    result.text("What KCM adds to Mixup, in points, at the settings nearest to the paper's:")
    header = [
        "Data",
        "Attack",
        "The paper's",
        *(x for unit in UNITS for x in (f"Ours, {unit}", "")),
    ]
    result.table(header, [c for entry in numbers["tables"].items() for c in _claims(*entry)], 2)
    result.appendix(numbers)
    return result


def _column(row: Row, unit: str, key: str) -> list[float]:
    """Empty for the black-box attack on an ERM model that is its own source."""
    return [scores[unit][key] for scores in row["scores"] if key in scores[unit]]


def _cells(rows: list[Row], unit: str) -> list[list[str]]:
    def means(row: Row) -> list[str]:
        columns = (_column(row, unit, key) for key in COLUMNS)
        return [row["label"], *(f"{100 * np.mean(v):.1f}" if v else "-" for v in columns)]

    def gains(row: Row) -> list[str]:
        baseline = next(other for other in rows if other["rule"] == BASELINES[row["rule"]])
        pairs = ((_column(row, unit, key), _column(baseline, unit, key)) for key in COLUMNS)
        found = (Interval.paired(a, b).text(spec="+.1f") if b else "-" for a, b in pairs)
        return [f"{row['label']} less {RULES[baseline['rule']]}", *found]

    return [*map(means, rows), *map(gains, rows[1:])]


def _claims(name: str, table: Json) -> Iterator[list[str]]:
    rows, rules = table1.as_in_the_paper(name, table["rows"]), ("mixup+kcm", "mixup")
    for index, key in enumerate(_PAPER_COLUMNS):
        claimed = _PAPER[name]["mixup+kcm"][index] - _PAPER[name]["mixup"][index]
        cells = [name, COLUMNS[key], f"{claimed:+.2f}"]
        for unit in UNITS:
            gain = Interval.paired(*(_column(rows[rule], unit, key) for rule in rules))
            cells += [gain.text(spec="+.1f"), gain.beside_a_claim(claimed / 100)]
        yield cells


def _bars(rows: list[Row]) -> Figure:
    figure, (line,) = plots.panels(1, 2, (10, 3.8), sharey=True)
    width = 0.8 / len(rows)
    for axes, unit in zip(line, UNITS, strict=True):
        for index, row in enumerate(rows):
            columns = [_column(row, unit, key) or [np.nan] for key in COLUMNS]
            means = [Interval.of(100 * np.array(column)) for column in columns]
            axes.bar(
                np.arange(len(means)) + width * (index + 0.5) - 0.4,
                [mean.mean for mean in means],
                width,
                yerr=[mean.margin or 0 for mean in means],
                color=plots.COLOURS[row["rule"]],
                alpha=0.6 ** max(index - 3, 0),  # The rows after the fourth are of its rule.
                label=row["label"],
                error_kw={"linewidth": 0.8},
            )
        labels = [label.replace(" ", "\n") for label in COLUMNS.values()]
        axes.set_xticks(range(len(labels)), labels)
        axes.set_title(f"Budget in {UNIT_NAMES[unit]}", fontsize=10)
    line[0].set(ylabel="Accuracy (%)", ylim=(0, None))
    figure.legend(*line[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure
