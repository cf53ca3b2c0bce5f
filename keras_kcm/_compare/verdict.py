"""What a comparison concludes."""

import dataclasses

import numpy as np

from keras_kcm._reports.intervals import Interval
from keras_kcm._reports.numbers import Numbers
from keras_kcm._reports.rows import Row, best


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The setting that `kcm.compare` chose on validation examples. `print` gives it in words.

    Attributes:
        label: The setting's name in the report.
        rule: `"erm"`, `"kcm"`, `"mixup"` or `"mixup+kcm"`.
        noise, num_samples, alpha: Its values, or None where the rule has none.
        accuracy: Its mean test accuracy, from 0 to 1.
        gain: That less ERM's.
        interval: The gain's 95% t interval, paired by seed; None for one seed.
        training_cost: Its time for an epoch over ERM's.
        inference_passes: Passes through the network for one prediction.
        code: The line of Python that builds it from `base`.
    """

    label: str
    rule: str
    noise: float | None
    num_samples: int | None
    alpha: float | None
    accuracy: float
    gain: float
    interval: tuple[float, float] | None
    training_cost: float
    inference_passes: int
    code: str

    def __str__(self) -> str:
        return f"{in_words(self)}\n\n    {self.code}"


def reach_verdict(numbers: Numbers) -> Verdict:
    erm, chosen = numbers["rows"][0], best(numbers["rows"])
    gain = Interval.paired(chosen["test"], erm["test"])
    names = ("label", "rule", "noise", "num_samples", "alpha", "inference_passes", "code")
    return Verdict(
        **{name: chosen[name] for name in names},
        accuracy=float(np.mean(chosen["test"])),
        gain=gain.mean,
        interval=None
        if gain.margin is None
        else (gain.mean - gain.margin, gain.mean + gain.margin),
        training_cost=training_cost(chosen, erm),
    )


def training_cost(row: Row, erm: Row) -> float:
    """From the median epoch, which leaves out the first one's tracing."""
    times = [[e["train_seconds"] for run in r["histories"] for e in run] for r in (row, erm)]
    return float(np.median(times[0]) / np.median(times[1]))


def in_words(verdict: Verdict) -> str:
    if verdict.rule == "erm":
        return (
            "No setting beat ERM on the validation examples, so keep the model as it is. Its test "
            f"accuracy is {verdict.accuracy:.2%}."
        )
    if verdict.interval is None:
        evidence = "One seed cannot tell that from chance; use three or more."
    else:
        low, high = verdict.interval
        reading = "it helps" if low > 0 else "it hurts" if high < 0 else "that is within noise"
        evidence = f"The 95% interval is {100 * low:+.2f} to {100 * high:+.2f}: {reading}."
    return (
        f"The best setting on the validation examples is {verdict.label}. Its test accuracy is "
        f"{verdict.accuracy:.2%}, {100 * verdict.gain:+.2f} points from ERM's. {evidence} An "
        f"epoch takes {verdict.training_cost:.1f} times as long, and a prediction takes "
        f"{verdict.inference_passes} pass{'es' * (verdict.inference_passes > 1)}."
    )
