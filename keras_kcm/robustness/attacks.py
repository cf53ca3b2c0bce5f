"""Untargeted gradient attacks: FGSM, I-FGSM and PGD."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_kcm._adapters.labels import class_indices
from keras_kcm._adapters.predictor import Predictor
from keras_kcm._core import arguments
from keras_kcm._core.graphs import compiled
from keras_kcm._core.progress import progress
from keras_kcm.robustness.budget import Budget
from keras_kcm.robustness.voting import Voter

_EOT_SAMPLES, _VOTE_SAMPLES = 8, 32


def fgsm(
    model: Any,
    x: Any,
    y: Any,
    epsilon: Any,
    *,
    clip: Any = None,
    eot_samples: int = 1,
    batch_size: int = 128,
    from_logits: bool | None = None,
    output: str | int | None = None,
    seed: int | None = None,
    verbose: bool = True,
) -> Any:
    """The fast gradient sign method, `x + epsilon * sign(gradient of the cross-entropy)`.

    From Goodfellow, Shlens and Szegedy (2015). The arguments and the result are those of `pgd`.

    >>> def logit(x):
    ...     return x @ tf.constant([[1.0], [-2.0]])
    >>> fgsm(logit, [[0.5, 0.5]], [1], epsilon=0.25).tolist()
    [[0.25, 0.75]]
    """
    predictor = Predictor(model, x, output, from_logits)
    budget = Budget(predictor, epsilon, "inf", clip)
    method = _Method("FGSM", 1, budget.epsilon, eot_samples)
    return _attack(predictor, y, budget, method, batch_size, seed, verbose)


def ifgsm(
    model: Any,
    x: Any,
    y: Any,
    epsilon: Any,
    *,
    steps: int = 10,
    step_size: Any = None,
    clip: Any = None,
    eot_samples: int = 1,
    batch_size: int = 128,
    from_logits: bool | None = None,
    output: str | int | None = None,
    seed: int | None = None,
    verbose: bool = True,
) -> Any:
    """Iterated FGSM: `steps` signed steps from `x`, of which the last is returned.

    `step_size` defaults to `epsilon / steps`. Kim et al. (2021) use 10 steps and do not give their
    size. The other arguments and the result are those of `pgd`.
    """
    predictor = Predictor(model, x, output, from_logits)
    budget = Budget(predictor, epsilon, "inf", clip)
    step = _step(predictor, step_size, budget.epsilon, steps)
    method = _Method("I-FGSM", steps, step, eot_samples)
    return _attack(predictor, y, budget, method, batch_size, seed, verbose)


def pgd(
    model: Any,
    x: Any,
    y: Any,
    epsilon: Any,
    *,
    steps: int = 20,
    step_size: Any = None,
    norm: str | float = "inf",
    clip: Any = None,
    restarts: int = 1,
    random_start: bool = True,
    vote: bool = False,
    noise: Any = None,
    eot_samples: int | None = None,
    batch_size: int = 128,
    from_logits: bool | None = None,
    output: str | int | None = None,
    seed: int | None = None,
    verbose: bool = True,
) -> Any:
    """Projected gradient ascent on the cross-entropy, within `epsilon` of each example.

    The ascent follows the log-odds against the label, `log((1 - p_y) / p_y)`. Cross-entropy is an
    increasing function of it, so the direction is the same, but it does not vanish when the model
    is confident. Unlike textbook PGD, which returns its last point, this returns the best one
    visited, `x` included: a misclassified one if there is any, and then the highest loss.

    The model runs in inference mode, as it is served, and is left unchanged. For a black-box
    attack, make the examples on one model and pass them to `accuracy` with another.

    Args:
        model: A Keras model, a loaded SavedModel or a function of tensors. It returns logits or
            probabilities of shape `(n, classes)`, or one binary output.
        x: Shape `(n, ...)`. For several inputs, a dict or list of arrays; `epsilon`, `step_size`
            and `clip` may then be nested in the same way, and inputs without a gradient stay.
            So do padding and columns of indices.
        y: Class indices, one-hot rows or, for two classes, -1 and +1.
        epsilon: The budget in the units of `x`: a number, or an array that broadcasts against one
            example. The result `z` has `norm((z - x) / epsilon) <= 1`.
        steps: Gradient steps in each run.
        step_size: In the units of `x`. Default: `2.5 * epsilon / steps`.
        norm: `"inf"` or 2.
        clip: `(low, high)`, the valid range of `x`; each side is like `epsilon`, or None.
        restarts: The number of runs. Later runs skip examples that are already misclassified,
            unless the model is random.
        random_start: Start each run from a uniform draw from the ball, rather than from `x`.
        vote: Attack the majority vote that `certify` speaks of, through the mean of the base's
            softmax over fresh draws (Salman et al. 2019). Score the result with `predict`.
        noise: That of the vote, as for `certify`.
        eot_samples: Calls of a random model over which each gradient is averaged (expectation over
            transformation). Default: 8, and for the vote 32 draws. A deterministic model is always
            called once.
        batch_size: Examples attacked at a time; for the vote, noisy copies.
        from_logits: Whether the model returns logits. Default: read from Keras, or from outputs
            that leave no doubt.
        output: The key or index of the output to attack, if there are several.
        seed: Fixes the random starts, and the draws of a random model during the attack.
        verbose: Show a progress bar once the attack has run for a few seconds.

    Returns:
        An array shaped like `x`: float64 if `x` is, otherwise float32.
    """
    default = _VOTE_SAMPLES if vote else _EOT_SAMPLES
    draws = arguments.count("eot_samples", default if eot_samples is None else eot_samples)
    if vote:
        voter = Voter(
            model, x, noise, None, batch_size=batch_size, from_logits=from_logits, output=output
        )
        with voter.predictor.running(np.random.default_rng(seed)):
            voter.predictor.require_gradients(voter.predictor.examples.rows[:batch_size])
        model, output, from_logits = voter.soft_vote(draws), None, True
        draws, batch_size = 1, max(batch_size // draws, 1)
    elif noise is not None:
        raise ValueError("`noise` is that of the vote. Add `vote=True`, or leave it out.")
    predictor = Predictor(model, x, output, from_logits)
    budget = Budget(voter.predictor if vote else predictor, epsilon, norm, clip)
    step = _step(predictor, step_size, 2.5 * budget.epsilon, steps)
    method = _Method("PGD", steps, step, draws, restarts, random_start, keep_best=True)
    return _attack(predictor, y, budget, method, batch_size, seed, verbose)


def repeatable_pgd(
    model: Any, x: Any, y: Any, epsilon: Any, clip: Any, steps: int, batch_size: int, logits: bool
) -> Callable[[], Any]:
    """`pgd` with seed 0, as a function that can be called again when the weights have changed."""
    predictor = Predictor(model, x, None, logits)
    budget = Budget(predictor, epsilon, "inf", clip)
    method = _Method("PGD", steps, 2.5 * budget.epsilon / steps, _EOT_SAMPLES, 1, True, True)
    search = functools.cache(lambda: _Search(predictor, budget, method))
    return functools.partial(_attack, predictor, y, budget, method, batch_size, 0, False, search)


def accuracy(
    model: Any,
    x: Any,
    y: Any,
    *,
    batch_size: int = 128,
    from_logits: bool | None = None,
    output: str | int | None = None,
    seed: int | None = None,
) -> float:
    """The share of `x` that `model` classifies as `y`. The arguments are those of `pgd`."""
    arguments.counts(batch_size=batch_size)
    predictor = Predictor(model, x, output, from_logits)
    rows = predictor.examples.rows
    with predictor.running(np.random.default_rng(seed)):
        labels = class_indices(y, len(rows), predictor.num_classes)
        classes = [
            predictor.classes(predictor(rows[start : start + batch_size]))
            for start in range(0, len(rows), batch_size)
        ]
    return float(np.mean(np.concatenate(classes) == labels))


class _Method(NamedTuple):
    name: str
    steps: int
    step: np.ndarray
    eot_samples: int
    restarts: int = 1
    random_start: bool = False
    keep_best: bool = False


def _step(predictor: Predictor, step_size: Any, distance: np.ndarray, steps: int) -> np.ndarray:
    arguments.counts(steps=steps)
    if step_size is None:
        return distance / steps
    examples = predictor.examples
    step = examples.per_feature(examples.per_input(step_size, "step_size"), "step_size")
    if not (np.isfinite(step) & (step >= 0)).all():
        raise ValueError(f"`step_size` must be finite and not negative, got {step_size!r}.")
    return step


def _attack(
    predictor: Predictor,
    y: Any,
    budget: Budget,
    method: _Method,
    batch_size: int,
    seed: int | None,
    verbose: bool,
    traced: "Callable[[], _Search] | None" = None,
) -> Any:
    arguments.counts(
        eot_samples=method.eot_samples, restarts=method.restarts, batch_size=batch_size
    )
    examples, rng = predictor.examples, np.random.default_rng(seed)
    result = np.empty_like(examples.rows)
    with predictor.running(rng), progress(len(examples), method.name, " examples", verbose) as bar:
        labels = class_indices(y, len(examples), predictor.num_classes)
        search = traced() if traced else _Search(predictor, budget, method)
        search.num_flat, search.saw_slope = 0, False
        for start in range(0, len(examples), batch_size):
            batch = slice(start, start + batch_size)
            rows = examples.rows[batch]
            predictor.require_gradients(rows)
            result[batch] = budget.confine(rows, search(rows, labels[batch], rng))
            bar.update(len(rows))
    if search.num_flat and not search.saw_slope:
        raise ValueError(
            "The gradient was zero or NaN for every example at every step, so the attack would "
            "report the clean accuracy. Remove rounding or thresholds, or attack a smooth copy of "
            "the model and pass the result to `accuracy`."
        )
    if search.num_flat:
        warnings.warn(
            f"The gradient was zero or NaN at every step for {search.num_flat} of {len(examples)} "
            "correctly classified examples, as where every ReLU is off. The attack could not move "
            "them, so its accuracy is a looser upper bound than usual.",
            stacklevel=3,
        )
    return examples.nest(examples.split(result))


class _Search:
    """The runs of one attack on a batch, over a compiled gradient and a compiled step."""

    def __init__(self, predictor: Predictor, budget: Budget, method: _Method) -> None:
        self._predictor, self._budget, self._method = predictor, budget, method
        self._draws = method.eot_samples if predictor.is_random else 1
        self.num_flat, self.saw_slope = 0, False
        rows, labels = predictor.spec, tf.TensorSpec((None,), tf.int64)
        split = predictor.examples.split
        self._gradient = compiled(self._loss_and_gradient, rows, labels)
        if method.keep_best:
            self._loss = compiled(lambda point, y: self._loss_of(split(point), y), rows, labels)
        self._ascend = compiled(
            lambda x, z, g: budget.ascend(x, z, g, method.step), rows, rows, rows
        )

    def __call__(
        self, rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        method, tensor = self._method, self._predictor.tensor
        best = _Best(rows)
        has_slope = np.zeros(len(rows), bool)
        active = np.arange(len(rows))
        for run in range(method.restarts if method.random_start else 1):
            origin, targets = tensor(rows[active]), tf.constant(labels[active])
            point = origin
            if method.random_start:
                if run == 0:
                    best.offer(active, origin, *self._evaluate(origin, targets))
                point = tensor(self._budget.start(rows[active], rng))
            for _ in range(method.steps):
                gradient, steep, loss, wrong = self._estimate(point, targets)
                has_slope[active] |= steep
                self.saw_slope |= bool(steep.any())
                if method.keep_best:
                    best.offer(active, point, loss, wrong)
                point = self._ascend(origin, point, gradient)
            if not method.keep_best:
                self.num_flat += int(np.sum(~has_slope & ~wrong))
                return point.numpy()
            best.offer(active, point, *self._evaluate(point, targets))
            active = np.flatnonzero(~best.wrong)
            if not active.size:
                break
        self.num_flat += int(np.sum(~has_slope & ~best.wrong))
        return best.points

    def _estimate(self, point: tf.Tensor, labels: tf.Tensor) -> tuple[Any, ...]:
        """The summed gradient, where it is not zero, the mean loss, and what is misclassified."""
        gradient, steep, loss, wrong = self._gradient(point, labels)
        for _ in range(self._draws - 1):
            draw = self._gradient(point, labels)
            gradient, steep, loss = gradient + draw[0], steep | draw[1], loss + draw[2]
        return gradient, steep.numpy(), loss.numpy() / self._draws, wrong.numpy()

    def _evaluate(self, point: tf.Tensor, labels: tf.Tensor) -> tuple[np.ndarray, np.ndarray]:
        draws = [self._loss(point, labels) for _ in range(self._draws)]
        return np.mean([loss for loss, _ in draws], axis=0), draws[0][1].numpy()

    def _loss_of(self, parts: list[tf.Tensor], labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        scores = self._predictor.scores(parts)
        own = tf.one_hot(labels, self._predictor.num_classes, True, False)
        others = tf.reduce_logsumexp(tf.where(own, scores.dtype.min, scores), axis=1)
        loss = others - tf.reduce_sum(tf.where(own, scores, tf.zeros_like(scores)), axis=1)
        # One unlucky draw of a random model is no evidence that the example is beaten.
        wrong = (tf.argmax(scores, axis=1) != labels) & (not self._predictor.is_random)
        return loss, wrong

    def _loss_and_gradient(self, rows: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, ...]:
        parts = self._predictor.examples.split(rows)
        loss, wrong = self._loss_of(parts, labels)
        gradient, reached = self._predictor.gradient(loss, parts)
        # Runs once, at tracing: an input without a gradient gets no random start either.
        self._budget.epsilon = self._budget.epsilon * reached
        gradient = tf.where(tf.math.is_nan(gradient), tf.zeros_like(gradient), gradient)
        return gradient, tf.reduce_any(gradient != 0, axis=1), loss, wrong


class _Best:
    """For each example, the most harmful point seen so far."""

    def __init__(self, rows: np.ndarray) -> None:
        self.points = rows.copy()
        self.wrong = np.zeros(len(rows), bool)
        self._loss = np.full(len(rows), -np.inf)

    def offer(self, at: np.ndarray, points: tf.Tensor, loss: np.ndarray, wrong: np.ndarray) -> None:
        better = np.where(wrong == self.wrong[at], loss > self._loss[at], wrong)
        at = at[better]
        self.points[at] = np.asarray(points)[better]
        self._loss[at], self.wrong[at] = loss[better], wrong[better]
