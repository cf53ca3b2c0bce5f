"""A comparison's numbers, as the verdict and the report read them."""

import numpy as np

from keras_kcm._core.files import Json
from keras_kcm._reports.intervals import Interval
from keras_kcm._reports.numbers import Numbers
from keras_kcm._reports.rows import Row

# The measures whose mean a setting is chosen by.
CRITERIA = {"clean": ["score"], "corrupted": ["corrupted"], "both": ["score", "corrupted"]}


def training_cost(draws: int, gradient_samples: int | None) -> float:
    """The work of a step over ERM's. A backward pass is about two forward ones."""
    return (draws + 2 * min(gradient_samples or draws, draws)) / 3


class Outcomes:
    """Reads `numbers.json`, or a table of the same form.

    Attributes:
        split: The examples that are reported on: "test", or "validation" if there are none.
        is_trained: False for a comparison with `epochs=0`.
        measures: The title and the sign of each measure that the rows have on that split.
    """

    def __init__(self, numbers: Numbers) -> None:
        numbers = numbers if "scoring" in numbers else _with_scores(numbers)
        self.rows: list[Row] = numbers["rows"]
        self.scoring: Json = numbers["scoring"]
        self.is_trained = numbers.get("settings", {}).get("epochs") != 0
        self.erm, self.metric = self.rows[0], self.scoring["metric"]
        self.split = "test" if "test" in self.erm else "validation"
        known = {
            "score": (self.metric, self.scoring["sign"]),
            "corrupted": (f"{self.metric} on corrupted inputs", self.scoring["sign"]),
            "log_loss": ("log loss", -1),
            "attacked": ("accuracy under attack", 1),
        }
        found = self.erm["scores"][0][self.split]
        self.measures = {name: entry for name, entry in known.items() if name in found}

    def values(self, row: Row, measure: str, split: str | None = None) -> np.ndarray:
        """A row for each seed, as `Interval.jackknifed` takes them."""
        found = np.array([scores[split or self.split][measure] for scores in row["scores"]])
        # Without training, another seed would give the same, and chance is the examples' alone.
        return found if self.is_trained or len(found) > 1 else np.repeat(found, 2, 0)

    def criterion(self, row: Row) -> np.ndarray:
        """The `values` on validation examples that a setting is chosen by."""
        measures = CRITERIA[self.scoring["choose_by"]]
        return np.mean([self.values(row, measure, "validation") for measure in measures], 0)

    def mean(self, row: Row, measure: str) -> float:
        return float(self.values(row, measure)[:, 0].mean())

    def change(self, row: Row, measure: str, baseline: Row | None = None) -> Interval:
        """By default from ERM's."""
        return Interval.jackknifed(
            self.values(row, measure) - self.values(baseline or self.erm, measure)
        )

    def reading(self, row: Row, measure: str) -> str:
        words = ("better", "worse")[:: self.measures[measure][1]]
        return self.change(row, measure).reading(*words)

    def is_share(self, measure: str) -> bool:
        return (
            self.measures[measure][0].removesuffix(" on corrupted inputs").endswith("accuracy")
            or measure == "attacked"
        )

    def text(self, value: float, measure: str) -> str:
        if self.is_share(measure):
            return f"{value:.2%}"
        return f"{value:.{self._decimals(measure)}f}"

    def change_text(self, row: Row, measure: str, baseline: Row | None = None) -> str:
        """Of a share, in points."""
        change = self.change(row, measure, baseline)
        if self.is_share(measure):
            return change.text(spec="+.2f")
        return change.text(1, f"+.{self._decimals(measure)}f")

    def _decimals(self, measure: str) -> int:
        """For four digits of ERM's value."""
        return int(np.clip(3 - np.floor(np.log10(abs(self.mean(self.erm, measure)) or 1)), 0, 12))


def _with_scores(numbers: Numbers) -> Numbers:
    """Numbers that hold only each seed's accuracy, in the form of those that hold more."""
    settings = numbers["settings"]

    def scored(row: Row) -> Row:
        pairs = zip(row["validation"], row["test"], strict=True)
        scores = [
            {"validation": {"score": [a]}, "test": {"score": [b], "accuracy": [b]}}
            for a, b in pairs
        ]
        cost = training_cost(row["num_samples"] or 1, settings["gradient_samples"])
        units = " sd" if settings["noise_units"] == "normalised" else " input units"
        label = row["label"].replace(", N ", f"{units}, N ")
        return row | {"scores": scores, "training_cost": cost, "label": label}

    scoring = {"metric": "accuracy", "sign": 1, "choose_by": "clean", "corruptions": []}
    return numbers | {
        "scoring": scoring | {"attack": None},
        "rows": list(map(scored, numbers["rows"])),
    }
