"""The parts of a report that set learning rules beside each other."""

from collections.abc import Sequence

import numpy as np

from keras_kcm._reports import plots
from keras_kcm._reports.intervals import Interval
from keras_kcm._reports.page import Page
from keras_kcm._reports.rows import BASELINES, Row, best_of_each_rule

INTERVALS = (
    "Each +/- is a 95% t interval over the seeds, and differences are paired by seed. It covers "
    "the chance in training, not that in the choice of test examples."
)
HEADER = ["Setting", "Validation (%)", "Test (%)", "Gain over ERM", "Reading"]


def cells(row: Row, erm: Row) -> list[str]:
    """One line of a table under `HEADER`."""
    gain = Interval.paired(row["test"], erm["test"])
    versus = ["", ""] if row is erm else [gain.text(spec="+.2f"), gain.reading()]
    validation = "" if None in row["validation"] else f"{100 * np.mean(row['validation']):.2f}"
    return [row["label"], validation, Interval.of(row["test"]).text(), *versus]


def add_findings(page: Page, rows: Sequence[Row]) -> None:
    """What KCM adds, alone and on top of Mixup, with each rule at its best validation setting."""
    chosen = best_of_each_rule(rows)
    for rule, baseline in BASELINES.items():
        gain = Interval.paired(chosen[rule]["test"], chosen[baseline]["test"])
        page.text(
            f"{chosen[rule]['label']} against {chosen[baseline]['label']}: "
            f"{gain.text(spec='+.2f')} points, {gain.reading()}."
        )


def add_figures(
    page: Page,
    rows: Sequence[Row],
    keys: Sequence[str],
    prefix: str = "",
    chosen: dict[str, Row] | None = None,
) -> None:
    """The gains over the first row, and the learning curves of each rule's chosen or best one."""
    caption = "A dot for each seed, and the mean with its 95% interval."
    page.figure(f"{prefix}gains", plots.gains(rows, rows[0]), caption)
    curves = plots.learning_curves(list((chosen or best_of_each_rule(rows)).values()), keys)
    page.figure(f"{prefix}learning-curves", curves, "The mean and the range over seeds.")
