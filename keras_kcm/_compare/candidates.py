"""The learning rules and settings that are set against each other."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_kcm._core import digests
from keras_kcm._reports.rows import RULES, Row
from keras_kcm._runs.options import Options
from keras_kcm.noise import Noise, Resize, Shift, stored_views
from keras_kcm.noise import config as noise_config

_UNITS = {None: "", "normalised": " sd", "pixels": " input units"}


@dataclasses.dataclass(frozen=True)
class Candidate:
    """ERM, unless it has noise or Mixup's alpha. Its fields are JSON values.

    Attributes:
        noise_units: Those of `noise`; None leaves them to the options of its runs.
        custom_noise: The config of a noise, which acts before `noise`.
        custom_mixup: That of a mixing layer, which has `alpha` in it.
        inference_only: The noise acts on ERM's weights, and `num_samples` counts its draws.
        outputs, early_exit: As `KCM` takes them.
    """

    noise: float | None = None
    num_samples: int | None = None
    alpha: float | None = None
    noise_units: str | None = None
    custom_noise: Any = None
    custom_mixup: Any = None
    inference_only: bool = False
    outputs: Any = None
    early_exit: float | None = None

    @property
    def rule(self) -> str:
        smooths = bool(self.noise or self.custom_noise)
        return "+".join(["mixup"] * bool(self.alpha) + ["kcm"] * smooths) or "erm"

    @property
    def label(self) -> str:
        name = RULES[self.rule] + " at inference" * self.inference_only
        if self.custom_mixup:
            name = name.replace("Mixup", self.custom_mixup["class_name"])
        values = [_in_brief(noise_config.deserialize(self.custom_noise))] * bool(self.custom_noise)
        values += [f"{s} {v:g}{_UNITS[self.noise_units] * (s == 'h')}" for s, v in self._symbols()]
        values += [f"exit at {self.early_exit:g}"] if self.early_exit is not None else []
        return f"{name} ({', '.join(values)})" if values else name

    @property
    def folder_name(self) -> str:
        words = [self.rule, *["inference"] * self.inference_only]
        words += [f"{s.lower()}{v:.15g}" for s, v in self._symbols()]
        if self.custom_noise or self.custom_mixup:
            stated = [self.outputs] * bool(self.outputs)
            words.append(digests.digest(self.custom_noise, self.custom_mixup, *stated)[:8])
        words += [f"exit{self.early_exit:.15g}"] if self.early_exit is not None else []
        return "-".join(words)

    @property
    def num_views(self) -> int:
        """The draws that cover its views; 0 without any."""
        noises = filter(None, keras.tree.flatten(noise_config.deserialize(self.custom_noise)))
        return max((_covering(noise) for noise in noises if not noise.additive), default=0)

    def describe(self) -> Row:
        return {"rule": self.rule, "label": self.label, **dataclasses.asdict(self)}

    def applied_to(self, options: Options) -> Options:
        """What sets its runs apart, given those that all share."""
        own = dataclasses.asdict(self) | {"rule": self.rule}
        own["noise_units"] = self.noise_units or (
            options.get("noise_units") if self.noise else None
        )
        if self.custom_noise:
            own["noise"], views = self.noise or 0.0, self.num_views
            if views > max(self.num_samples or 1, 2) and not options.get("inference_samples"):
                own["inference_samples"] = views
        return own

    def _symbols(self) -> list[tuple[str, float]]:
        values = {"h": self.noise, "N": self.num_samples, "alpha": self.alpha}
        return [(symbol, value) for symbol, value in values.items() if value]


def _covering(noise: Noise) -> int:
    """A shift adds an image's four diagonals: to `Flip()`'s two views, or in place of the plain."""
    kinds = {type(part) for part in noise.parts if not part.additive}
    return stored_views.covering(noise, shifts=True) * (2 if kinds - {Resize} == {Shift} else 1)


def _in_brief(noise: Any) -> str:
    if not isinstance(noise, Noise):
        return " and ".join(_in_brief(own) for own in keras.tree.flatten(noise) if own)

    def listed(values: Sequence[float]) -> str:
        return "/".join(f"{value:g}" for value in values)

    def brief(part: Noise) -> str:
        name = type(getattr(part, "distribution", part)).__name__
        if (scale := getattr(part, "scale", None)) is None:
            size = getattr(part, "pixels", listed(getattr(part, "factors", ())))
            axes = listed(getattr(part, "axes", None) or ())
            return f"{name} {size}".strip() + f" along {axes}" * bool(axes)
        low, high = np.min(scale), np.max(scale)
        return f"{name} {low:.3g}{f' to {high:.3g}' * bool(high > low)} input units"

    return " + ".join(map(brief, noise.parts))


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
