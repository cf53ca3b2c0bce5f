"""The outcomes of learning rules, as reports store and draw them."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from keras_kcm._core.files import Json

RULES = {"erm": "ERM", "kcm": "KCM", "mixup": "Mixup", "mixup+kcm": "Mixup+KCM"}
# What each rule's gain is measured from.
BASELINES = {"kcm": "erm", "mixup": "erm", "mixup+kcm": "mixup"}
# A candidate's outcome: its fields, "rule", "label", and one entry per seed under "validation",
# "test" and "histories".
Row: TypeAlias = Json


def best(rows: Sequence[Row]) -> Row:
    """The row with the highest mean validation accuracy; of equals, the first."""
    if len(rows) == 1:  # Nothing is chosen, and there may be no validation split.
        return rows[0]
    return max(rows, key=lambda row: round(float(np.mean(row["validation"])), 10))


def best_of_each_rule(rows: Sequence[Row]) -> dict[str, Row]:
    groups = {rule: [row for row in rows if row["rule"] == rule] for rule in RULES}
    return {rule: best(group) for rule, group in groups.items() if group}
