"""What a comparison concludes."""

import dataclasses
from typing import Any

import numpy as np

from keras_kcm._compare.outcomes import Outcomes
from keras_kcm._core.files import Json
from keras_kcm._reports.intervals import beyond_chance
from keras_kcm._reports.numbers import Numbers
from keras_kcm._reports.page import Page
from keras_kcm._reports.rows import Row
from keras_kcm.noise import config as noise_config

_BY = {"clean": "", "corrupted": " on corrupted inputs", "both": ", clean and corrupted"}
_STARTS = {
    "weights": "the model's own weights, so the intervals are for those",
    "stored": "the weights stored when the comparison began, not the model's present ones",
    "function": "a model built under its seed",
    "fresh": "fresh trainable layers",
}


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What `kcm.compare` advises. `print` shows it, and so does a notebook.

    It is ERM, the model as it is, unless a setting beat that on the validation examples by more
    than chance. Scores are means over the seeds on the test examples, or without those on the
    validation examples.

    Attributes:
        label: The setting's name in the report.
        rule: `"erm"`, `"kcm"`, `"mixup"` or `"mixup+kcm"`.
        noise, num_samples, alpha: Its values, or None where the rule has none. `noise` is a number
            in the units that `label` names, or a noise object.
        metric: The name of the monitored metric.
        score: Its value.
        gain: That less ERM's, so below 0 where an error has fallen.
        interval: The gain's 95% interval, over seeds and examples; None for one seed.
        accuracy: From 0 to 1, for a classifier; otherwise None.
        scores, erm_scores: Of the setting and of ERM: `"score"`, and as far as they apply
            `"corrupted"`, `"log_loss"` and `"attacked"`.
        training_cost: The work of a training step over ERM's, counted in passes.
        inference_passes: Passes through the network for a prediction, on average.
        code: The line of Python that builds it from `base`.
        summary: The recommendation, in a sentence.
        table: ERM beside the choice, or else beside the best other setting: a header and rows.
        notes: Sentences on where the runs started, and on what limits the verdict.
    """

    label: str
    rule: str
    noise: Any
    num_samples: int | None
    alpha: float | None
    metric: str
    score: float
    gain: float
    interval: tuple[float, float] | None
    accuracy: float | None
    scores: dict[str, float]
    erm_scores: dict[str, float]
    training_cost: float
    inference_passes: float
    code: str
    summary: str = dataclasses.field(repr=False)

    table: list[list[str]] = dataclasses.field(repr=False)
    notes: list[str] = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return str(self.add_to(Page("Verdict")))

    def _repr_html_(self) -> str:
        return self.add_to(Page("Verdict")).html

    def add_to(self, page: Page) -> Page:
        page.text(self.summary)
        page.table(self.table[0], self.table[1:])
        page.text(*self.notes)
        page.code(self.code)
        return page

    def as_json(self) -> Json:
        """As it is in `numbers.json`."""
        is_plain = self.noise is None or isinstance(self.noise, int | float)
        return vars(self) | {
            "noise": self.noise if is_plain else noise_config.serialize(self.noise)
        }


def reach_verdict(numbers: Numbers) -> Verdict:
    found = Outcomes(numbers)
    chosen, leader = _choose(found)
    gain, config = found.change(chosen, "score"), chosen.get("noise_config")
    names = ("label", "rule", "num_samples", "alpha", "training_cost", "inference_passes", "code")
    is_classifier = "accuracy" in chosen["scores"][0][found.split]
    other, tried = (leader if chosen is found.erm else chosen), len(found.rows) - 1
    summary = f"Use {chosen['label']}: it beat ERM by more than chance in {criterion(found)}."
    if chosen is found.erm:
        summary = "Keep the model as it is: no setting beat it by more than chance"
        summary += f" in {criterion(found)}."
    seeds, is_kept = len(found.erm["scores"]), numbers.get("settings", {}).get("keep_weights")
    start = _STARTS[numbers.get("start", "weights" if is_kept else "fresh")]
    notes = [f"{tried} setting(s) were tried over {seeds} seed(s). Each run started from {start}."]
    if not found.is_trained:
        notes = [f"{tried} setting(s) were tried on the model's weights, with no training."]
    elif seeds < 2:
        notes.append("One seed cannot tell any gain from chance; use three or more.")
    if chosen is found.erm and (_merit(found, leader) - _merit(found, chosen))[:, 0].mean() > 1e-12:
        notes.append(
            f"{leader['label']} came first of {tried + 1}; more seeds or validation examples could "
            "show whether its lead is real."
        )
    if found.split == "validation":
        notes.append("There are no test examples, so these figures flatter the setting that led.")
    return Verdict(
        **{name: chosen[name] for name in names},
        noise=noise_config.deserialize(config) if config else chosen["noise"],
        metric=found.metric,
        score=found.mean(chosen, "score"),
        gain=gain.mean,
        interval=None
        if gain.margin is None
        else (gain.mean - gain.margin, gain.mean + gain.margin),
        accuracy=found.mean(chosen, "accuracy") if is_classifier else None,
        scores={name: found.mean(chosen, name) for name in found.measures},
        erm_scores={name: found.mean(found.erm, name) for name in found.measures},
        summary=summary,
        table=_table(found, other),
        notes=[*notes, *numbers.get("notes", ())],
    )


def _choose(found: Outcomes) -> tuple[Row, Row]:
    """The best of those that beat ERM by more than chance, and the best other. Ties go first."""
    merits = [_merit(found, row) for row in found.rows]
    gains = [np.round(merit - merits[0], 12) for merit in merits]
    means = np.array([gain[:, 0].mean() for gain in gains])
    wins = np.array([True, *beyond_chance(gains[1:])])
    return found.rows[np.argmax(np.where(wins, means, -np.inf))], found.rows[
        1 + np.argmax(means[1:])
    ]


def criterion(found: Outcomes) -> str:
    return f"validation {found.metric}{_BY[found.scoring['choose_by']]}"


def _merit(found: Outcomes, row: Row) -> np.ndarray:
    return found.scoring["sign"] * found.criterion(row)


def _table(found: Outcomes, row: Row) -> list[list[str]]:
    lines = [[f"On the {found.split} examples", "ERM", row["label"], "Change", ""]]
    for name, (title, _) in found.measures.items():
        scores = (found.text(found.mean(own, name), name) for own in (found.erm, row))
        lines.append([title, *scores, found.change_text(row, name), found.reading(row, name)])
    costs = {"work of a training step": "training_cost"} if found.is_trained else {}
    for title, name in (costs | {"passes for a prediction": "inference_passes"}).items():
        lines.append([title, f"{found.erm[name]:.3g}", f"{row[name]:.3g}", "", ""])
    return lines
