"""The mean of a layer's outputs over N draws, in as few passes as memory and correctness allow.

Draw 0 is an ordinary call of the layer. It alone moves the layer's state, adds its `add_loss`
terms and supplies the output masks, so each of these happens once, whatever N is. The other draws
run in a scope that discards such effects.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._core.keras_internals import (
    get_logits,
    get_mask,
    throwaway_scope,
    with_logits,
    with_mask,
)
from keras_kcm.layers.inspection import batch_norms
from keras_kcm.noise.sampling import fold_in

# The gradient of a graph loop copies activations to and from a stack, so short ones are unrolled.
_MAX_UNROLLED = 8

# (first draw, number of draws) -> the inputs under those draws, stacked along the batch axis
Perturb = Callable[[Any, int], Any]


@dataclass(frozen=True)
class Run:
    """`count` consecutive draws from `start`, evaluated `size` at a time."""

    start: int
    count: int
    size: int
    unroll: bool
    gradient: bool

    @classmethod
    def split(cls, start: int, stop: int, limit: int | None, unroll: bool, gradient: bool) -> "Run":
        count = stop - start
        passes = math.ceil(count / limit) if limit and count else 1
        return cls(start, count, math.ceil(count / passes), unroll or passes == 1, gradient)


def plan(
    layer: keras.Layer, training: bool, total: int, with_gradient: int, chunk_size: int | None
) -> tuple[Run, Run]:
    """Divides draws 1 to `total - 1` into those that carry a gradient and those that do not."""
    norms = batch_norms(layer) if training else []
    # Draws that shared a pass would share batch statistics. The result would then depend on how
    # they were grouped, and a subsampled gradient would be biased.
    tracked_limit = 1 if norms else None if training else chunk_size
    free_limit = 1 if norms else chunk_size
    synchronized = any(norm.synchronized for norm in norms)  # Cannot communicate inside a loop.
    unroll = synchronized or (training and with_gradient <= _MAX_UNROLLED)
    return (
        Run.split(1, with_gradient, tracked_limit, unroll, gradient=True),
        Run.split(with_gradient, total, free_limit, synchronized, gradient=False),
    )


def average(
    layer: keras.Layer,
    perturb: Perturb,
    runs: tuple[Run, Run],
    training: bool,
    seed: tf.Tensor | None,
) -> Any:
    """The mean over all draws. Its gradient is that of the mean over the first run and draw 0."""
    tracked, free = runs
    # The draws without a gradient go first, and have freed their memory when the others start.
    free_sums = _sum_run(layer, perturb, free, training, seed)
    with tf.control_dependencies(free_sums):
        outputs = layer(perturb(0, 1), training=training)
        if not tracked.count and not free.count:
            return outputs
        tracked_sums = _sum_run(layer, perturb, tracked, training, seed)

    means = []
    for index, first in enumerate(_terms(outputs)):
        total = _widen(first) + tracked_sums[index] if tracked_sums else _widen(first)
        mean = total / free.start
        if free_sums:
            value = (total + free_sums[index]) / (free.start + free.count)
            mean += tf.stop_gradient(tf.where(tf.math.is_finite(mean), value - mean, 0))
        mean.set_shape(first.shape)
        means.append(mean)
    return _as_outputs(outputs, means)


def _activation(output: tf.Tensor) -> str | None:
    return output.op.type if tf.is_symbolic_tensor(output) else None


def _terms(outputs: Any) -> list[tf.Tensor]:
    """What is averaged: the outputs, then each sigmoid's complement, which rounds less near 1."""
    flat = keras.tree.flatten(outputs)
    return flat + [tf.sigmoid(-get_logits(y)) for y in flat if _activation(y) == "Sigmoid"]


def _as_outputs(outputs: Any, means: list[tf.Tensor]) -> Any:
    """The means of `_terms`, with the dtypes, masks and stable logits of one draw's outputs."""
    flat, results = keras.tree.flatten(outputs), []
    complements = iter(means[len(flat) :])
    for first, mean in zip(flat, means, strict=False):
        result = tf.cast(mean, first.dtype) if first.dtype.is_floating else mean
        if _activation(first) in ("Sigmoid", "Softmax"):
            other = next(complements) if _activation(first) == "Sigmoid" else tf.ones_like(mean)
            result = with_logits(result, tf.math.log(mean + 1e-37) - tf.math.log(other + 1e-37))
        results.append(with_mask(result, get_mask(first)))
    return keras.tree.pack_sequence_as(outputs, results)


def _widen(tensor: tf.Tensor) -> tf.Tensor:
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


def _sum_run(
    layer: keras.Layer, perturb: Perturb, run: Run, training: bool, seed: tf.Tensor | None
) -> list[tf.Tensor]:
    """The flat outputs, summed over the draws of `run`; nothing if it has none."""
    if not run.count:
        return []
    weights = {id(weight) for weight in layer.weights}
    seed_states = [v for v in layer.variables if id(v) not in weights and v.shape == (2,)]
    stop = run.start + run.count

    def one_pass(start: Any) -> list[tf.Tensor]:
        reseeded = []
        if seed is not None:  # Each pass gets its own Dropout masks.
            for index, state in enumerate(seed_states):
                fresh = fold_in(fold_in(seed, start), index)
                reseeded.append((state, tf.cast(fresh, state.dtype)))
        with throwaway_scope(reseeded):
            outputs = layer(perturb(start, run.size), training=training)
        sums = [_sum_draws(_widen(y), run, stop - start) for y in _terms(outputs)]
        return sums if run.gradient else [tf.stop_gradient(y) for y in sums]

    starts = range(run.start, stop, run.size)
    if run.unroll or tf.executing_eagerly():
        totals = one_pass(run.start)
        for start in starts[1:]:
            with tf.control_dependencies(totals):
                totals = [a + b for a, b in zip(totals, one_pass(start), strict=True)]
        return totals
    totals = _loop(one_pass, starts)
    return totals if run.gradient else [tf.stop_gradient(y) for y in totals]


def _sum_draws(stacked: tf.Tensor, run: Run, remaining: Any) -> tf.Tensor:
    if run.size == 1:
        return stacked
    shape = tf.shape(stacked)
    by_draw = tf.reshape(stacked, [run.size, -1])
    if run.count % run.size:  # XLA needs passes of one size, so the last one runs past the end.
        by_draw = tf.where(tf.range(run.size)[:, None] < remaining, by_draw, 0)
    return tf.reshape(tf.reduce_sum(by_draw, 0), tf.concat([[shape[0] // run.size], shape[1:]], 0))


def _loop(one_pass: Callable[[Any], list[tf.Tensor]], starts: range) -> list[tf.Tensor]:
    """Sums `one_pass` over `starts` in a graph loop."""
    # The loop needs zeros of the outputs' shapes, which only a pass reveals; so one runs before it.
    first = one_pass(starts[0])

    def body(start: tf.Tensor, totals: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        with tf.control_dependencies(totals):
            start = tf.identity(start)
        added = zip(totals, one_pass(start), strict=True)
        return start + starts.step, [tf.ensure_shape(a + b, a.shape) for a, b in added]

    return tf.while_loop(
        lambda start, _: start < starts.stop,
        body,
        (tf.constant(starts[1]), first),
        parallel_iterations=1,
        maximum_iterations=len(starts) - 1,
    )[1]
