"""The learning rules and settings that are set against each other."""

import dataclasses
import itertools
from collections.abc import Sequence

from keras_kcm._reports.rows import RULES, Row
from keras_kcm._runs.options import Options


@dataclasses.dataclass(frozen=True)
class Candidate:
    """ERM, unless it has noise or Mixup's alpha."""

    noise: float | None = None
    num_samples: int | None = None
    alpha: float | None = None

    @property
    def rule(self) -> str:
        return "+".join(["mixup"] * bool(self.alpha) + ["kcm"] * bool(self.noise)) or "erm"

    @property
    def label(self) -> str:
        values = ", ".join(f"{symbol} {value:g}" for symbol, value in self._symbols())
        return f"{RULES[self.rule]} ({values})" if values else RULES[self.rule]

    @property
    def folder_name(self) -> str:
        return "-".join([self.rule, *(f"{s.lower()}{v:.15g}" for s, v in self._symbols())])

    def describe(self) -> Row:
        return {"rule": self.rule, "label": self.label, **dataclasses.asdict(self)}

    def applied_to(self, options: Options) -> Options:
        """The options of its runs. What its rule does not use has the default."""
        units = options.get("noise_units") if self.noise else None
        return options | dataclasses.asdict(self) | {"rule": self.rule, "noise_units": units}

    def _symbols(self) -> list[tuple[str, float]]:
        values = {"h": self.noise, "N": self.num_samples, "alpha": self.alpha}
        return [(symbol, value) for symbol, value in values.items() if value]


def grid(
    noises: Sequence[float], counts: Sequence[int], alphas: Sequence[float]
) -> list[Candidate]:
    """ERM, then KCM, Mixup and Mixup+KCM at every combination, simplest first."""
    smoothings = list(itertools.product(sorted(set(noises) - {0}), sorted(set(counts))))
    alphas = sorted(set(alphas) - {0})
    return [
        Candidate(),
        *(Candidate(*smoothing) for smoothing in smoothings),
        *(Candidate(alpha=alpha) for alpha in alphas),
        *(Candidate(*smoothing, alpha) for smoothing in smoothings for alpha in alphas),
    ]
