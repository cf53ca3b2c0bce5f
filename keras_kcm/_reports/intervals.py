"""Means over seeds with their uncertainty."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import stats


@dataclasses.dataclass(frozen=True)
class Interval:
    """A mean, and the half-width of its 95% t interval; None for a single value."""

    mean: float
    margin: float | None

    @classmethod
    def of(cls, values: Sequence[float] | np.ndarray) -> "Interval":
        count, mean = len(values), float(np.mean(values))
        if count < 2:
            return cls(mean, None)
        error = np.std(values, ddof=1) / np.sqrt(count)
        return cls(mean, float(stats.t.ppf(0.975, count - 1) * error))

    @classmethod
    def paired(cls, values: Sequence[float], baseline: Sequence[float]) -> "Interval":
        return cls.of(np.subtract(values, baseline))

    @classmethod
    def jackknifed(cls, values: np.ndarray) -> "Interval":
        """Covers the choice of held-out examples as well as the chance in training.

        Each of the two `variances` gets its own t quantile (Banerjee 1961). By luck a few seeds can
        seem to add nothing, so it is never narrower than their own t interval.
        """
        (seeds, width), mean = values.shape, float(values[:, 0].mean())
        if seeds < 2:
            return cls(mean, None)
        quantiles = stats.t.ppf(0.975, [max(width - 2, 1), seeds - 1])
        margin = float(np.sqrt(quantiles**2 @ np.maximum(variances(values), 0)))
        return cls(mean, max(margin, cls.of(values[:, 0]).margin or 0))

    def text(self, factor: float = 100, spec: str = ".2f") -> str:
        """By default in percentage points. A "+" in `spec` signs the mean."""
        mean = f"{factor * self.mean:{spec}}"
        if self.margin is None:
            return mean
        return f"{mean} +/- {factor * self.margin:{spec.lstrip('+')}}"

    def reading(self, above: str = "better", below: str = "worse") -> str:
        """What a difference with this interval shows."""
        if self.margin is None:
            return "one seed: unknown"
        if abs(self.mean) <= self.margin:
            return "within noise"
        return above if self.mean > 0 else below

    def beside_a_claim(self, claimed: float) -> str:
        """What a gain with this interval shows of one above 0 that a paper reports."""
        if self.margin is None:
            return self.reading()
        is_short = self.mean + self.margin < claimed
        if self.mean > self.margin:
            return "reproduces, but smaller" if is_short else "reproduces"
        return "does not reproduce" if is_short else "too small to resolve"


def variances(values: np.ndarray) -> tuple[float, float]:
    """What the held-out examples and the seeds add to the variance of a mean score.

    They are crossed random effects. The jackknife of the seeds' mean holds the examples' part and
    the interaction. The seeds' part is what is left of their spread, and by chance may be negative.

    Args:
        values: A row for each of two or more seeds: the score on all examples, and then without
            each group of them, if that is known.
    """
    seeds, groups = len(values), values.shape[1] - 1
    spread = float(np.var(values[:, 0], ddof=1)) / seeds
    if not groups:
        return 0.0, spread
    of_the_mean = (groups - 1) * float(np.var(values[:, 1:].mean(0)))
    of_one_seed = (groups - 1) * float(np.var(values[:, 1:], axis=1).mean())
    return of_the_mean, spread - (of_one_seed - of_the_mean) / (seeds - 1)


def beyond_chance(gains: Sequence[np.ndarray], level: float = 0.05) -> list[bool]:
    """Which of several gains are above 0, with a chance of `level` that any is so by luck.

    Each is tested on one side at Bonferroni's share of the level. A few seeds can agree by luck,
    so none is given less of their variance than the mean over all the gains. That mean has about
    half the degrees of freedom of independent gains, since they share their baseline, and fewer
    where a few gains hold most of it (Satterthwaite 1946).
    """
    seeds, width = gains[0].shape
    if seeds < 2:
        return [False] * len(gains)
    of_examples, of_seeds = np.transpose([variances(gain) for gain in gains])
    spreads = np.array([np.var(gain[:, 0]) for gain in gains]) + 1e-100
    pooled = np.clip(spreads.sum() ** 2 / (spreads**2).sum(), 1, max(len(gains) / 2, 1))
    of_seeds = np.maximum(of_seeds, max(of_seeds.mean(), 0))
    total = np.maximum(of_examples + of_seeds, 1e-100)
    shares = np.array([of_examples, of_seeds]) / total
    freedom = np.array([max(width - 2, 1), (seeds - 1) * pooled])
    satterthwaite = 1 / np.maximum((1 / freedom) @ shares**2, 1e-6)
    margins = stats.t.isf(level / len(gains), satterthwaite) * np.sqrt(total)
    return [bool(gain[:, 0].mean() > margin) for gain, margin in zip(gains, margins, strict=True)]
