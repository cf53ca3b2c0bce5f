"""What a comparison concludes."""

import dataclasses
from typing import Any

import numpy as np

from keras_kcm._compare.outcomes import Outcomes
from keras_kcm._core.files import Json
from keras_kcm._reports.intervals import beyond_chance
from keras_kcm._reports.numbers import Numbers
from keras_kcm._reports.rows import Row
from keras_kcm.noise import config as noise_config

_BY = {"clean": "", "corrupted": " on corrupted inputs", "both": ", clean and corrupted"}


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What `kcm.compare` advises. `print` gives it in words.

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
        inference_passes: Passes through the network for one prediction.
        code: The line of Python that builds it from `base`.
        summary: What is gained, what is lost and what it costs.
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
    inference_passes: int
    code: str
    summary: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return f"{self.summary}\n\n    {self.code}"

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
    words = _for_erm(found, leader) if chosen is found.erm else _for_a_setting(found, chosen)
    if found.split == "validation":
        words.append("There are no test examples, so these figures flatter the setting that led.")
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
        summary=" ".join(words),
    )


def _choose(found: Outcomes) -> tuple[Row, Row]:
    """The best of those that beat ERM by more than chance, and the best of all. Ties go first."""
    merits = [found.scoring["sign"] * found.criterion(row) for row in found.rows]
    gains = [np.round(merit - merits[0], 12) for merit in merits]
    means = np.array([gain[:, 0].mean() for gain in gains])
    wins = np.array([True, *beyond_chance(gains[1:])])
    return found.rows[np.argmax(np.where(wins, means, -np.inf))], found.rows[np.argmax(means)]


def _criterion(found: Outcomes) -> str:
    return f"validation {found.metric}{_BY[found.scoring['choose_by']]}"


def _for_erm(found: Outcomes, leader: Row) -> list[str]:
    score = found.text(found.mean(found.erm, "score"), "score")
    words = [
        f"Keep the model as it is: no setting beat ERM by more than chance in {_criterion(found)}.",
        f"Its {found.split} {found.metric} is {score}.",
    ]
    if len(found.erm["scores"]) < 2:
        words.append("One seed cannot tell any gain from chance; use three or more.")
    if leader is not found.erm:
        words.append(
            f"{leader['label']} came first of {len(found.rows)}; more seeds or validation examples "
            "could show whether its lead is real."
        )
    return words


def _for_a_setting(found: Outcomes, row: Row) -> list[str]:
    words = [
        f"Use {row['label']}: it beat ERM by more than chance in {_criterion(found)}, allowing for "
        f"the {len(found.rows) - 1} setting(s) tried."
    ]
    openings = {"better": "gains in", "worse": "loses in", "within noise": "is within noise in"}
    for reading, opening in openings.items():
        changes = [
            f"{title} ({found.text(found.mean(row, name), name)} against "
            f"{found.text(found.mean(found.erm, name), name)}, {found.change_text(row, name)}"
            f"{' points' * found.is_share(name)})"
            for name, (title, _) in found.measures.items()
            if found.reading(row, name) == reading
        ]
        if changes:
            subject = f"On the {found.split} examples it" if len(words) == 1 else "It"
            words.append(f"{subject} {opening} {', in '.join(changes)}.")
    passes, cost = row["inference_passes"], row["training_cost"]
    work = "as much work as ERM's" if cost == 1 else f"{cost:.3g} times ERM's work"
    words.append(
        f"A training step takes {work}, and a prediction {passes} pass{'es' * (passes > 1)}."
    )
    return words
