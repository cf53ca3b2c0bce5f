"""The mean of a network's outputs over N draws, in as few passes as memory and correctness allow.

Only the noise differs between draws. All but draw 0 run first, in a scope that discards their
effects, so each starts from the same state and the same seeds. Draw 0 comes last, as an ordinary
call. It alone moves the state, adds `add_loss` terms and supplies the output masks.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import keras
import tensorflow as tf

from keras_kcm._core.keras_internals import (
    ThrowawayScope,
    all_layers,
    get_logits,
    get_mask,
    with_logits,
    with_mask,
)
from keras_kcm._core.types import Tensors
from keras_kcm.layers._draws import probabilities
from keras_kcm.layers._draws.alignment import get_seen, with_seen

# The gradient of a graph loop copies activations to and from a stack, so short ones are unrolled.
_MAX_UNROLLED = 8
_VALUES_PER_PASS = 2**25  # In its largest tensor, unless `chunk_size` is given: 128 MiB.

# (first draw, number of draws) -> the outputs under those draws, stacked along the batch axis
Evaluate = Callable[[int | tf.Tensor, int], Tensors]
# By the position of each output: its sum over some draws and, if it has logits, the logarithms of
# the sums of the exponentials of its two `probabilities.log_terms`. By `~position`, how many of
# those draws saw each place of an aligned output.
Sums = dict[int, list[tf.Tensor]]


@dataclass(frozen=True)
class Passes:
    """`count` consecutive draws from `start`, evaluated `size` at a time."""

    start: int
    count: int
    size: int
    unroll: bool

    @classmethod
    def split(cls, start: int, stop: int, limit: int | None, unroll: bool) -> "Passes":
        count = stop - start
        passes = math.ceil(count / limit) if limit and count else 1
        return cls(start, count, math.ceil(count / passes), unroll or passes == 1)


def batch_norms(layer: keras.Layer) -> list[keras.layers.BatchNormalization]:
    """The BatchNormalization layers that use the batch's statistics in training."""
    parts = all_layers(layer)
    return [p for p in parts if isinstance(p, keras.layers.BatchNormalization) and p.trainable]


def schedule(
    network: keras.Layer,
    *,
    training: bool,
    stackable: bool,
    total: int,
    with_gradient: int,
    chunk_size: int | None,
    values_per_draw: int,
    resizes: bool,
) -> tuple[Passes, Passes]:
    """Divides draws 1 to `total - 1` into those that carry a gradient and those that do not."""
    limit = (chunk_size or max(_VALUES_PER_PASS // values_per_draw, 1)) if stackable else 1
    # Replicas cannot communicate inside a loop, and its passes have one size.
    no_loop = resizes or (training and any(norm.synchronized for norm in batch_norms(network)))
    unroll = no_loop or ((training or not chunk_size) and with_gradient <= _MAX_UNROLLED)
    return (
        Passes.split(1, with_gradient, None if training and stackable else limit, unroll),
        Passes.split(with_gradient, total, limit, no_loop),
    )


def average(
    evaluate: Evaluate,
    passes: tuple[Passes, Passes],
    class_axes: Mapping[int, probabilities.ClassAxes],
) -> Tensors:
    """The mean over all draws. Its gradient is estimated from the first passes and draw 0.

    A place of an aligned output is the mean of the draws that saw it, and has draw 0's value if
    there are none.
    """
    tracked, free = passes
    if not tracked.count and not free.count:
        return evaluate(0, 1)

    def axes(index: int, output: tf.Tensor) -> probabilities.ClassAxes:
        return class_axes[index] if index in class_axes else probabilities.class_axes(output)

    def terms(outputs: Tensors) -> Sums:
        found = {}
        for index, y in enumerate(keras.tree.flatten(outputs)):
            if y is not None:
                found[index] = [_averageable(y, index)]
                if (logits := get_logits(y)) is not None:
                    found[index] += probabilities.log_terms(_widen(logits), axes(index, y))
            if (seen := get_seen(y)) is not None:
                nothing = 0.0, *[probabilities.LOG_OF_ZERO] * 2
                found[index] = list(map(functools.partial(tf.where, seen), found[index], nothing))
                found[~index] = [tf.cast(seen, found[index][0].dtype)]
        return found

    def discarded(start: int | tf.Tensor, size: int) -> Sums:
        with ThrowawayScope():
            return terms(evaluate(start, size))

    # The draws without a gradient go first, and have freed their memory when the others start.
    free_sums = _sum_passes(lambda start, size: _detached(discarded(start, size)), free)
    free_sums = _detached(free_sums)
    with tf.control_dependencies(tf.nest.flatten(free_sums)):
        tracked_sums = _sum_passes(discarded, tracked)
        outputs = evaluate(0, 1)
    tracked_sums = _add(terms(outputs), tracked_sums)
    all_sums = _add(tracked_sums, free_sums)

    results, total = keras.tree.flatten(outputs), free.start + free.count
    for index in (index for index in tracked_sums if index >= 0):
        first, seen = results[index], None
        mean, *logs = _means(tracked_sums[index], free.start, all_sums[index], total)
        if ~index in all_sums:  # The logits are a ratio of two means, and need no such factor.
            seen = (counts := all_sums[~index][0]) > 0
            mean *= total / tf.maximum(counts, 1)
        # A logit that is masked with the least float overflows the sum, and ONNX makes that NaN.
        mean = tf.clip_by_value(mean, mean.dtype.min, mean.dtype.max)
        mean = tf.where(tf.abs(_widen(first)) > 1e-8 * mean.dtype.max, _widen(first), mean)
        mean.set_shape(first.shape)
        mean = tf.cast(mean, first.dtype) if first.dtype.is_floating else mean
        if logs:
            logits = tf.cast(logs[0] - logs[1], first.dtype)
            logits.set_shape(first.shape)
            mean = probabilities.averaged(mean, logits, axes(index, first))
        mean = with_mask(mean, get_mask(first))
        if seen is not None:
            mean = with_seen(probabilities.chosen(seen, mean, first), seen)
        results[index] = mean
    return keras.tree.pack_sequence_as(outputs, results)


def each_draw(evaluate: Evaluate, total: int, size: int) -> Tensors:
    """The outputs of all draws along a new first axis, from passes of up to `size` draws.

    Where a draw did not see a place of an aligned output, it has the mean of those that did.
    """
    passes = []
    for start in range(1, total, size):
        with ThrowawayScope():
            passes.append((count := min(size, total - start), evaluate(start, count)))
    passes.insert(0, (1, evaluate(0, 1)))

    def stacked(*parts: tf.Tensor) -> tf.Tensor:
        shape = tf.shape(parts[0])
        rows = [
            tf.reshape(y, tf.concat([[n], shape], 0))
            for (n, _), y in zip(passes, parts, strict=True)
        ]
        return tf.ensure_shape(tf.concat(rows, 0), [total, *parts[0].shape])

    def joined(*parts: tf.Tensor) -> tf.Tensor:
        values, logits = stacked(*parts), list(map(get_logits, parts))
        if get_seen(parts[0]) is None:
            return values if logits[0] is None else with_logits(values, stacked(*logits))
        seen = stacked(*map(get_seen, parts))
        counts = tf.reduce_sum(tf.cast(seen, values.dtype), 0)
        mean = tf.reduce_sum(tf.where(seen, values, 0), 0) / tf.maximum(counts, 1)
        return with_seen(tf.where(seen, values, mean), counts > 0)

    return keras.tree.map_structure(joined, *(outputs for _, outputs in passes))


def _averageable(output: tf.Tensor, index: int) -> tf.Tensor:
    if not isinstance(output, tf.Tensor) or not (output.dtype.is_floating or output.dtype.is_bool):
        raise ValueError(
            f"Output {index} is a {type(output).__name__} of {output.dtype.name}, and only dense "
            "floats and flags can be averaged: the mean of two classes is not a class. Return "
            "scores and decode them afterwards, or cast a count to float32."
        )
    return _widen(output)


def _widen(tensor: tf.Tensor) -> tf.Tensor:
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


def _detached(sums: Sums) -> Sums:
    return tf.nest.map_structure(tf.stop_gradient, sums)


def _add(left: Sums, right: Sums) -> Sums:
    def add(a: list[tf.Tensor], b: list[tf.Tensor]) -> list[tf.Tensor]:
        logs = zip(a[1:], b[1:], strict=True)
        # TensorFlow would fuse a plain sum into a Dense layer before it, and may lack that kernel.
        total = tf.reduce_sum(tf.stack([a[0], b[0]]), 0)
        return [total, *(probabilities.log_sum(tf.stack(pair), (0,))[0] for pair in logs)]

    return {index: add(sums, right[index]) for index, sums in left.items()} if right else left


def _means(some: list[tf.Tensor], k: int, every: list[tf.Tensor], n: int) -> list[tf.Tensor]:
    """Means with the value of all `n` draws, and an unbiased gradient from `k` of them."""
    mean, logs = some[0] / k, [log - math.log(k) for log in some[1:]]
    if k == n:
        return [mean, *logs]
    results = [mean + tf.stop_gradient(tf.where(tf.math.is_finite(mean), every[0] / n - mean, 0))]
    for log, total in zip(logs, every[1:], strict=True):
        # The gradient of log(mean) is that of the mean, divided by the mean of all draws.
        value = tf.stop_gradient(total) - math.log(n)
        ratio = tf.exp(log - value)
        results.append(value + (ratio - tf.stop_gradient(ratio)))
    return results


def _sum_passes(terms: Callable[[int | tf.Tensor, int], Sums], passes: Passes) -> Sums:
    if not passes.count:
        return {}
    stop = passes.start + passes.count

    def one_pass(start: int | tf.Tensor) -> Sums:
        return {
            index: [_sum_draws(x, passes, stop - start, in_logs=i > 0) for i, x in enumerate(parts)]
            for index, parts in terms(start, passes.size).items()
        }

    starts = range(passes.start, stop, passes.size)
    # A loop needs tensors of the outputs' shapes, which only a pass reveals; so one runs before it.
    totals = one_pass(passes.start)
    if not (passes.unroll or tf.executing_eagerly()):
        return _loop(one_pass, starts[1:], totals)
    for start in starts[1:]:
        with tf.control_dependencies(tf.nest.flatten(totals)):
            totals = _add(totals, one_pass(start))
    return totals


def _sum_draws(
    stacked: tf.Tensor, passes: Passes, remaining: int | tf.Tensor, in_logs: bool
) -> tf.Tensor:
    if passes.size == 1:
        return stacked
    shape = tf.shape(stacked)
    by_draw = tf.reshape(stacked, [passes.size, -1])
    if passes.count % passes.size:  # XLA needs passes of one size, so the last runs past the end.
        unused = -math.inf if in_logs else 0
        by_draw = tf.where(tf.range(passes.size)[:, None] < remaining, by_draw, unused)
    total = probabilities.log_sum(by_draw, (0,)) if in_logs else tf.reduce_sum(by_draw, 0)
    return tf.reshape(total, tf.concat([[shape[0] // passes.size], shape[1:]], 0))


def _loop(one_pass: Callable[[tf.Tensor], Sums], starts: range, first: Sums) -> Sums:
    def body(start: tf.Tensor, totals: Sums) -> tuple[tf.Tensor, Sums]:
        with tf.control_dependencies(tf.nest.flatten(totals)):
            start = tf.identity(start)
        added = _add(totals, one_pass(start))
        shaped = tf.nest.map_structure(lambda a, b: tf.ensure_shape(a, b.shape), added, totals)
        return start + starts.step, shaped

    return tf.while_loop(
        lambda start, _: start < starts.stop,
        body,
        (tf.constant(starts.start), first),
        parallel_iterations=1,
        maximum_iterations=len(starts),
    )[1]
