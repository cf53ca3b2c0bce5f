"""L2 certificates for the majority vote under Gaussian noise (Cohen, Rosenfeld and Kolter 2019)."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special
from tqdm.auto import tqdm

from keras_kcm._adapters.labels import class_indices
from keras_kcm._adapters.predictor import Predictor
from keras_kcm._core import arguments
from keras_kcm._core.graphs import compiled
from keras_kcm._core.progress import progress
from keras_kcm.layers.unwrap import base_and_input_noise
from keras_kcm.noise import Gaussian
from keras_kcm.noise.adapter import normal_scale
from keras_kcm.noise.config import as_additive

_ABSTAIN = -1
_VALUES_PER_BATCH = 2**19
_BATCHES_PER_CALL = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Certificate:
    """What `certify` proves about each example.

    The claim is about the majority vote `g(x) = argmax_c P(base(x + u) = c)` under Gaussian `u`,
    not about the averaged outputs that a `KCM` serves: `g(z)` is `labels[i]` for every `z` nearer
    than `radii[i]` to `x[i]`. Each example's claim fails with probability at most
    `failure_probability`.

    Attributes:
        labels: Shape `(n,)`; -1 where the procedure abstains.
        radii: Shape `(n,)`, in the units of `x`; 0 where it abstains.
        votes: Shape `(n,)`: the estimation draws that voted for the selected class.
        num_samples: Estimation draws for each example.
        num_classes: The number of classes that could be voted for.
        failure_probability: One minus the confidence.
        scale: The standard deviation behind the radii: the smallest, if features differ.
        norm: Always `"l2"`.
        classifier: What is certified, in words.
    """

    labels: np.ndarray
    radii: np.ndarray
    votes: np.ndarray
    num_samples: int
    num_classes: int
    failure_probability: float
    scale: float
    norm: str = "l2"
    classifier: str = "majority vote under Gaussian noise, not the averaged outputs"

    def accuracy(self, y: Any, radius: Any = 0.0) -> Any:
        """The share of examples certified as `y` to at least `radius`; abstaining is an error.

        `radius` is a number or an array, and the result has its shape.
        """
        correct = self.labels == class_indices(y, len(self.labels), self.num_classes)
        return np.mean(correct & (self.radii >= np.asarray(radius)[..., None]), axis=-1)


def certified_radius(
    votes: Any, num_samples: int, scale: float, failure_probability: float = 0.001
) -> Any:
    """`scale * inverse_normal_cdf(p)`, where `p` is the Clopper-Pearson bound on the vote share.

    `p` is the one-sided lower bound. The radius is 0 unless it exceeds 1/2.

    >>> certified_radius([1000, 990, 510], 1000, scale=0.25).round(5).tolist()
    [0.61582, 0.4945, 0.0]
    """
    arguments.counts(num_samples=num_samples)
    arguments.failure_probability(failure_probability)
    votes = np.asarray(votes, np.float64)
    if not ((votes >= 0) & (votes <= num_samples)).all():
        raise ValueError(f"`votes` must be counts from 0 to {num_samples}, got {votes}.")
    if not 0 < scale < np.inf:
        raise ValueError(f"`scale` must be a positive standard deviation, got {scale!r}.")
    bound = special.betaincinv(votes, num_samples - votes + 1, failure_probability)
    return scale * special.ndtri(np.maximum(np.where(votes > 0, bound, 0), 0.5))


def certify(
    model: Any,
    x: Any,
    *,
    noise: Any = None,
    num_samples: int = 100_000,
    selection_samples: int = 100,
    failure_probability: float = 0.001,
    batch_size: int | None = None,
    from_logits: bool | None = None,
    output: str | int | None = None,
    seed: int | None = None,
    verbose: bool = True,
) -> Certificate:
    """Certifies the majority vote of a classifier under Gaussian noise, in the L2 norm.

    One set of draws selects a class and an independent set bounds its share of the vote, which
    gives `certified_radius`. Votes are counted in the graph, so memory does not grow with
    `num_samples`. The noisy inputs are not clipped.

    Args:
        model: A classifier, as `pgd` takes it. Of a `KCM` or a `KernelConvoluted`, the base is
            what votes.
        x: One array of shape `(n, ...)`.
        noise: A standard deviation in the units of `x`, a `Gaussian` or a centred TFP `Normal`.
            Default: the model's own. If features have different scales, the radius is that of the
            largest ball inside the certified ellipsoid.
        num_samples: Estimation draws for each example. They cap the radius: at 3.8 standard
            deviations for 100,000 and 2.5 for 1,000, with the default `failure_probability`.
        selection_samples: Draws for each example that select its class.
        failure_probability: The chance, for each example, that its certificate is wrong.
        batch_size: Noisy inputs in each pass. Default: about half a million values.
        from_logits: Whether a single output is a logit, split at 0, or a probability, at 1/2.
        output: The key or index of the output that votes, if there are several.
        seed: Fixes the draws, for a given `batch_size`.
        verbose: Show a progress bar once counting has run for a few seconds.
    """
    arguments.counts(num_samples=num_samples, selection_samples=selection_samples)
    arguments.failure_probability(failure_probability)
    (selection, counts), scale = _vote(
        model,
        x,
        noise,
        [selection_samples, num_samples],
        batch_size,
        from_logits,
        output,
        seed,
        verbose,
    )
    selected = selection.argmax(axis=1)
    votes = counts[np.arange(len(counts)), selected]
    radii = certified_radius(votes, num_samples, scale, failure_probability)
    labels = np.where(radii > 0, selected, _ABSTAIN)
    return Certificate(
        labels, radii, votes, num_samples, counts.shape[1], failure_probability, scale
    )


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
    (counts,), _ = _vote(
        model, x, noise, [num_samples], batch_size, from_logits, output, seed, verbose
    )
    second, first = np.sort(counts, axis=1)[:, -2:].T
    p_value = 2 * special.betainc(first, second + 1, 0.5)
    return np.where(p_value <= failure_probability, counts.argmax(axis=1), _ABSTAIN)


def _vote(
    model: Any,
    x: Any,
    noise: Any,
    rounds: list[int],
    batch_size: int | None,
    from_logits: bool | None,
    output: str | int | None,
    seed: int | None,
    verbose: bool,
) -> tuple[list[np.ndarray], float]:
    """The votes `(n, classes)` of independent rounds of draws, and the smallest noise scale."""
    model, noise = base_and_input_noise(model, noise)
    scale = _gaussian_scale(noise)
    predictor = Predictor(model, x, output, from_logits)
    examples, rng = predictor.examples, np.random.default_rng(seed)
    if len(examples.shapes) > 1:
        raise ValueError("A certificate covers one input array. Join the inputs into one.")
    predictor.require_quantities()
    scale = examples.per_feature([scale], "noise")
    if batch_size is None:
        batch_size = int(np.clip(_VALUES_PER_BATCH // len(scale), 16, 8192))
    arguments.counts(batch_size=batch_size)
    total = len(examples) * sum(rounds)
    with predictor.running(rng), progress(total, "Votes", " draws", verbose) as bar:
        counter = _Counter(predictor, scale, batch_size)
        counts = [counter(draws, int(rng.integers(2**63)), bar) for draws in rounds]
    return counts, float(scale.min())


def _gaussian_scale(noise: Any) -> np.ndarray:
    noise = noise if isinstance(noise, (dict, list)) else as_additive(noise, "A certificate")
    if noise is None:
        raise ValueError(
            "A certificate needs noise, and the model has none of its own. Pass `noise=`, the "
            "standard deviation that the model was trained with, in the units of `x`."
        )
    given = noise.scale if type(noise) is Gaussian else normal_scale(noise)
    if given is None:
        raise ValueError(
            f"The certificate holds for centred Gaussian noise only, got {noise!r}. To certify "
            "the same network under Gaussian noise, pass its standard deviation as `noise=`."
        )
    scale = np.asarray(given, np.float64)
    if not (scale > 0).all():
        raise ValueError("A feature without noise has no certificate. Give each a positive scale.")
    return scale


class _Counter:
    """Counts votes in a graph loop.

    The draws of all examples form one sequence, cut into batches regardless of where an example
    ends, so that every pass is full however few draws there are.
    """

    def __init__(self, predictor: Predictor, scale: np.ndarray, batch_size: int) -> None:
        self._predictor, self._scale, self._batch_size = predictor, scale, batch_size
        number = tf.TensorSpec((), tf.int64)
        self._count = compiled(self._count_span, predictor.spec, number, number, number, number)

    def __call__(self, draws: int, key: int, bar: tqdm) -> np.ndarray:
        rows = self._predictor.examples.rows
        counts = np.zeros((len(rows), self._predictor.num_classes), np.int64)
        total, span = len(rows) * draws, _BATCHES_PER_CALL * self._batch_size
        for start in range(0, total, span):
            stop = min(start + span, total)
            covered = slice(start // draws, (stop - 1) // draws + 1)
            numbers = (tf.constant(number, tf.int64) for number in (start, stop, draws, key))
            votes = self._count(self._predictor.tensor(rows[covered]), *numbers).numpy()
            if votes.sum() != stop - start:
                raise ValueError("The model returned NaN on a noisy input. Check its weights.")
            counts[covered] += votes
            bar.update(stop - start)
        return counts

    def _count_span(
        self, rows: tf.Tensor, start: tf.Tensor, stop: tf.Tensor, draws: tf.Tensor, key: tf.Tensor
    ) -> tf.Tensor:
        predictor = self._predictor
        scale = predictor.tensor(self._scale)

        def add_batch(first: tf.Tensor, counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            last = tf.minimum(first + self._batch_size, stop)
            owners = tf.range(first, last) // draws - start // draws
            clean = tf.gather(rows, owners)
            unit = tf.random.stateless_normal(tf.shape(clean), [key, first], dtype=rows.dtype)
            outputs = predictor.outputs(predictor.examples.split(clean + scale * unit))
            votes = tf.one_hot(predictor.classes(outputs), predictor.num_classes, dtype=tf.int64)
            return last, tf.tensor_scatter_nd_add(counts, owners[:, None], votes)

        counts = tf.zeros((tf.shape(rows)[0], predictor.num_classes), tf.int64)
        return tf.while_loop(
            lambda first, _: first < stop, add_batch, (start, counts), parallel_iterations=2
        )[1]
