"""Certificates for the majority vote under noise (Cohen, Rosenfeld and Kolter 2019)."""

import dataclasses
import math
from typing import Any

import numpy as np
from scipy import special
from tqdm.auto import tqdm

from keras_kcm._adapters.labels import class_indices
from keras_kcm._core import arguments
from keras_kcm._core.errors import UsageError
from keras_kcm._core.progress import progress
from keras_kcm.robustness import radii as bounds
from keras_kcm.robustness.voting import ABSTAIN, Voter

# Between two looks at its votes, an example draws this many, or this share of those so far.
_LEAST_DRAWS, _GROWTH = 16, 1 / 8


@dataclasses.dataclass(frozen=True, eq=False)
class Certificate:
    """What `certify` proves about each example.

    The claim is about the majority vote `g(x) = argmax_c P(base(x + u) = c)` under the noise `u`,
    not about the averaged outputs that a `KCM` serves: `g(z)` is `labels[i]` for every `z` nearer
    than `radii[i]` to `x[i]` that has the same padding, if the model looks for any. Each example's
    claim fails with probability at most `failure_probability`.

    Attributes:
        labels: Shape `(n,)`; -1 where the procedure abstains.
        radii: Shape `(n,)`, in the units of `x`; 0 where it abstains.
        votes: Shape `(n,)`: the estimation draws that voted for the selected class.
        draws: Shape `(n,)`: the estimation draws that each example took.
        num_samples: The most that it could take.
        num_classes: The number of classes that could be voted for.
        failure_probability: One minus the confidence.
        scale: That of the noise behind the radii: the smallest, if features differ.
        norm: `"l2"` or `"l1"`.
        classifier: What is certified, in words.
    """

    labels: np.ndarray
    radii: np.ndarray
    votes: np.ndarray
    draws: np.ndarray
    num_samples: int
    num_classes: int
    failure_probability: float
    scale: float
    norm: str
    classifier: str

    def accuracy(self, y: Any, radius: Any = 0.0) -> Any:
        """The share of examples certified as `y` to at least `radius`; abstaining is an error.

        `radius` is a number or an array, and the result has its shape.
        """
        correct = self.labels == class_indices(y, len(self.labels), self.num_classes)
        return np.mean(correct & (self.radii >= np.asarray(radius)[..., None]), axis=-1)

    def average_radius(self, y: Any) -> float:
        """The average certified radius (ACR): the mean of `radii`, with 0 for each error."""
        correct = self.labels == class_indices(y, len(self.labels), self.num_classes)
        return float(np.mean(correct * self.radii))


def certify(
    model: Any,
    x: Any,
    *,
    noise: Any = None,
    radius: float | None = None,
    norm: int = 2,
    num_samples: int = 100_000,
    selection_samples: int = 100,
    failure_probability: float = 0.001,
    batch_size: int | None = None,
    from_logits: bool | None = None,
    output: str | int | None = None,
    seed: int | None = None,
    verbose: bool = True,
) -> Certificate:
    """Certifies the majority vote of a classifier under noise.

    One set of draws selects a class and an independent set bounds its share of the vote, which
    gives a radius. Votes are counted in the graph, so memory does not grow with
    `num_samples`. The noisy inputs are not clipped.

    Args:
        model: A classifier, as `pgd` takes it. Of a `KCM` or a `KernelConvoluted`, the base is
            what votes.
        x: One array of shape `(n, ...)`.
        noise: A standard deviation in the units of `x`, a `Gaussian` or a centred TFP `Normal`;
            for `norm=1` also a `Uniform` or a `Laplace`. Default: the model's own. If features
            have different scales, the radius follows from the smallest.
        radius: Stop each example as soon as it is settled whether this radius holds, by a test
            that is valid at any stopping time. `num_samples` is then the cap. The radii are still
            true, and at least `radius` where it holds, but smaller than more draws would give.
        norm: 2 or 1.
        num_samples: Estimation draws for each example. They cap the radius: at 3.8 standard
            deviations for 100,000 and 2.5 for 1,000, with the default `failure_probability`.
        selection_samples: Draws for each example that select its class.
        failure_probability: The chance, for each example, that its certificate is wrong.
        batch_size: Noisy inputs in each pass. Default: about half a million values, and fewer
            where the model's layers are much wider than its input.
        from_logits: Whether a single output is a logit, split at 0, or a probability, at 1/2.
        output: The key or index of the output that votes, if there are several.
        seed: Fixes the draws, for a given `batch_size`.
        verbose: Show a progress bar once counting has run for a few seconds.
    """
    arguments.counts(num_samples=num_samples, selection_samples=selection_samples)
    arguments.failure_probability(failure_probability)
    voter = Voter(
        model, x, noise, norm, batch_size=batch_size, from_logits=from_logits, output=output
    )
    smoothing, rng = voter.smoothing, np.random.default_rng(seed)
    if radius is not None:
        _check_radius(radius, smoothing, num_samples, failure_probability)
    count = len(voter.predictor.examples)
    total = count * (selection_samples + num_samples) if radius is None else None
    with voter.predictor.running(rng), progress(total, "Votes", " draws", verbose) as bar:
        selected = voter.count(selection_samples, rng, bar).argmax(axis=1)
        if radius is None:
            draws = np.full(count, num_samples)
            votes = voter.count(draws, rng, bar)[np.arange(count), selected]
            shares = bounds.clopper_pearson(votes, draws, failure_probability)
        else:
            test = _Test(smoothing.share(radius), failure_probability, num_samples)
            votes, draws = test.settle(voter, selected, rng, bar)
            shares = bounds.anytime_bound(votes, draws, failure_probability)
        num_classes = voter.predictor.num_classes
    radii, family = smoothing.radius(shares), smoothing.family.__name__
    apart = " that leaves the padding as it is" * voter.predictor.has_padding
    return Certificate(
        labels=np.where(radii > 0, selected, ABSTAIN),
        radii=radii,
        votes=votes,
        draws=draws,
        num_samples=num_samples,
        num_classes=num_classes,
        failure_probability=failure_probability,
        scale=smoothing.scale,
        norm=bounds.norm_name(norm),
        classifier=f"majority vote under {family} noise{apart}, not the averaged outputs",
    )


def _check_radius(radius: float, smoothing: bounds.Smoothing, cap: int, level: float) -> None:
    limit = float(smoothing.radius(bounds.anytime_bound(cap, cap, level)))
    if arguments.number("radius", radius) >= limit:
        raise UsageError(
            f"`radius` is {radius:g}, but even {cap:,} unanimous draws settle no more than "
            f"{limit:.3g}. Lower it, raise `num_samples`, or use more noise."
        )


@dataclasses.dataclass(frozen=True)
class _Test:
    """Whether a class's share is above or below `threshold`."""

    threshold: float
    failure_probability: float
    cap: int

    def settle(
        self, voter: Voter, selected: np.ndarray, rng: np.random.Generator, bar: tqdm
    ) -> tuple[np.ndarray, np.ndarray]:
        """The votes for the selected classes, and the draws that they took."""
        votes, draws = np.zeros((2, len(selected)), np.int64)
        is_open = np.ones(len(selected), bool)
        while is_open.any():
            wanted = is_open * np.maximum(_LEAST_DRAWS, _GROWTH * draws).astype(np.int64)
            # What would leave the last pass short is shared out.
            spare, count = -int(wanted.sum()) % voter.batch_size, int(is_open.sum())
            wanted[is_open] += spare // count + (np.arange(count) < spare % count)
            wanted = np.minimum(wanted, self.cap - draws)
            votes += voter.count(wanted, rng, bar)[np.arange(len(selected)), selected]
            draws += wanted
            wealth = bounds.log_wealth(votes, draws, self.threshold)
            is_open = (wealth <= -math.log(self.failure_probability)) & (draws < self.cap)
        return votes, draws


def predict(
    model: Any,
    x: Any,
    *,
    noise: Any = None,
    num_samples: int = 1000,
    failure_probability: float = 0.001,
    batch_size: int | None = None,
    from_logits: bool | None = None,
    output: str | int | None = None,
    seed: int | None = None,
    verbose: bool = True,
) -> np.ndarray:
    """The class of the majority vote that `certify` speaks of, with shape `(n,)`; -1 abstains.

    It abstains unless a two-sided binomial test separates the two leading classes, so it returns
    another class than the vote's with probability at most `failure_probability`. The arguments are
    those of `certify`.
    """
    arguments.counts(num_samples=num_samples)
    arguments.failure_probability(failure_probability)
    voter = Voter(
        model, x, noise, None, batch_size=batch_size, from_logits=from_logits, output=output
    )
    rng, total = np.random.default_rng(seed), len(voter.predictor.examples) * num_samples
    with voter.predictor.running(rng), progress(total, "Votes", " draws", verbose) as bar:
        counts = voter.count(num_samples, rng, bar)
    second, first = np.sort(counts, axis=1)[:, -2:].T
    p_value = 2 * special.betainc(first, second + 1, 0.5)
    return np.where(p_value <= failure_probability, counts.argmax(axis=1), ABSTAIN)
