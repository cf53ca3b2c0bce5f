"""A classifier's votes under noise, counted in a graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tqdm.auto import tqdm

from keras_kcm._adapters.predictor import Predictor
from keras_kcm._adapters.unwrap import base_and_input_noise
from keras_kcm._core import arguments
from keras_kcm._core.graphs import compiled
from keras_kcm.layers._network import tf32
from keras_kcm.layers._network.rows import Rows
from keras_kcm.robustness.radii import Smoothing

ABSTAIN = -1
_VALUES_PER_BATCH, _HIDDEN_VALUES_PER_BATCH = 2**19, 2**25  # In the input; in any one tensor.
_BATCHES_PER_CALL = 32
_MOST_ROUNDING = 1e-3  # Of the noise's scale.


class Voter:
    """The base of `model` under its noise, or under `noise`. Use it in `predictor.running`.

    The draws of all examples form one sequence, cut into batches regardless of where an example
    ends, so that every pass is full however few draws each has.
    """

    def __init__(
        self,
        model: Any,
        x: Any,
        noise: Any,
        norm: Any,
        *,
        batch_size: int | None,
        from_logits: bool | None,
        output: str | int | None,
    ) -> None:
        _, noise = base_and_input_noise(model, noise)
        self.predictor = Predictor(model, x, output, from_logits, under_noise=True)
        examples = self.predictor.examples
        if len(examples.shapes) > 1:
            raise ValueError(
                "A certificate covers one input array. Join the quantities into one, and hold any "
                "other input constant inside the model."
            )
        self.smoothing = Smoothing.of(noise, norm)
        self.predictor.require_quantities()
        self.predictor.require_batches_of(None)
        self._scales = examples.per_feature([self.smoothing.scales], "noise")
        rounding = np.abs(examples.rows - examples.rows.astype(self.predictor.dtype.name))
        if (rounding > _MOST_ROUNDING * self._scales).any():
            raise ValueError(
                f"The model computes in float32, which moves `x` by up to {rounding.max():.3g}, "
                "and that matters beside this noise. Subtract an offset, or use float64."
            )
        facts = self.predictor.facts
        if tf32.is_on() and facts.uncentred[0] and self.predictor.dtype == tf.float32:
            rows = self.predictor.tensor(examples.rows)
            tf32.check(tf.where(self.predictor.fixed(rows), 0.0, rows), self._scales)
        default = int(np.clip(_VALUES_PER_BATCH // len(self._scales), 16, 8192))
        default = min(default, max(_HIDDEN_VALUES_PER_BATCH // facts.width, 1))
        self.batch_size = arguments.count(
            "batch_size", default if batch_size is None else batch_size
        )
        self._count: Callable[..., tf.Tensor] | None = None
        if self.batch_size > 1 and facts.rows is not Rows.ALONE and self._reads_other_rows():
            raise ValueError(
                f"What '{self.predictor.network.name}' answers for an example depends on the other "
                "rows of its batch, so the draws would vote for one another. Pass `batch_size=1`, "
                "or compute its statistics for each example."
            )

    def _reads_other_rows(self) -> bool:
        """Whether a noisy row's scores change when its neighbours are copies of it, or absent."""
        predictor, rng = self.predictor, np.random.default_rng(0)
        rows, count = predictor.examples.rows, min(self.batch_size, 8)
        with predictor.running(rng):
            if predictor.is_random:
                return predictor.facts.rows is Rows.MIXED
            split = predictor.examples.split
            scores = compiled(
                lambda x: tf.nn.log_softmax(predictor.scores(split(x))), predictor.spec
            )
            chosen = predictor.tensor(rows[rng.integers(len(rows), size=count)])
            noisy = tf.reshape(self.noisy(chosen, tf.constant([0, 0]))[0], chosen.shape)
            together = scores(noisy).numpy()
            apart = np.stack([scores(tf.tile(row[None], [count, 1]))[0] for row in noisy])
            alone = scores(noisy[:1])[0]  # Other kernels may compute it, and round otherwise.
        is_narrow = any("16" in layer.compute_dtype for layer in predictor.network.layers)
        size = np.abs(np.clip(together, -100, 100)).max()  # A masked logit is no measure.
        tolerance = 0.02 if is_narrow else 1e-4
        pairs = (together, apart, tolerance), (together[0], alone, 0.03)
        return not all(np.allclose(a, b, t, t * size, equal_nan=True) for a, b, t in pairs)

    def noisy(self, rows: tf.Tensor, seed: tf.Tensor) -> list[tf.Tensor]:
        """Packed rows, each under a draw of its own, as the model's inputs."""
        shape = [tf.shape(rows)[0], len(self._scales)]
        unit = self.smoothing.family(1.0).sample(shape, seed, rows.dtype.name)
        moved = rows + self.predictor.tensor(self._scales) * unit
        if self.predictor.has_padding:
            moved = tf.where(self.predictor.fixed(rows), rows, moved)
        return self.predictor.examples.split(moved)

    def tally(self, rows: tf.Tensor, ends: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """The votes `(rows, classes)` in a graph.

        Row i has the draws from `ends[i - 1]` to `ends[i]`. A draw that gives NaN does not vote.
        """
        predictor, total = self.predictor, tf.maximum(tf.reduce_max(ends), 0)

        def add_batch(first: tf.Tensor, counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            last = tf.minimum(first + self.batch_size, total)
            owners = tf.searchsorted(ends, tf.range(first, last), "right")
            own_seed = seed + tf.stack([0, tf.cast(first // self.batch_size, tf.int32)])
            outputs = predictor.outputs(self.noisy(tf.gather(rows, owners), own_seed))
            votes = tf.one_hot(predictor.classes(outputs), predictor.num_classes, dtype=tf.int64)
            return last, tf.tensor_scatter_nd_add(counts, owners[:, None], votes)

        start = (
            tf.zeros((), tf.int64),
            tf.zeros((tf.shape(rows)[0], predictor.num_classes), tf.int64),
        )
        return tf.while_loop(
            lambda first, _: first < total, add_batch, start, parallel_iterations=2
        )[1]

    def count(self, draws: Any, rng: np.random.Generator, bar: tqdm) -> np.ndarray:
        """The votes `(examples, classes)` of new draws: one number of them, or one for each."""
        predictor = self.predictor
        if self._count is None:
            specs = tf.TensorSpec([None], tf.int64), tf.TensorSpec([2], tf.int32)
            self._count = compiled(self.tally, predictor.spec, *specs)
        rows = predictor.examples.rows
        draws = np.broadcast_to(draws, len(rows))
        voting = np.flatnonzero(draws)
        ends, span = np.cumsum(draws[voting], dtype=np.int64), _BATCHES_PER_CALL * self.batch_size
        counts = np.zeros((len(rows), predictor.num_classes), np.int64)
        for start in range(0, ends[-1], span):
            size = min(span, ends[-1] - start)
            first, last = np.searchsorted(ends, [start, start + size - 1], "right")
            covered, own_ends = (
                voting[first : last + 1],
                np.minimum(ends[first : last + 1] - start, size),
            )
            seed = tf.constant(rng.integers(2**30, size=2), tf.int32)
            votes = self._count(
                predictor.tensor(rows[covered]), tf.constant(own_ends), seed
            ).numpy()
            if votes.sum() != size:
                raise ValueError("The model returned NaN on a noisy input. Check its weights.")
            counts[covered] += votes
            bar.update(int(size))
        return counts

    def soft_vote(self, draws: int) -> Callable[[Any], tf.Tensor]:
        """The log of the mean softmax over fresh draws. Unlike the vote, it has a gradient."""
        state = tf.Variable([0, 0], trainable=False)

        def scores(x: Any) -> tf.Tensor:
            rows = tf.reshape(tf.nest.flatten(x)[0], [-1, len(self._scales)])
            copies = tf.repeat(tf.cast(rows, self.predictor.dtype), draws, axis=0)
            logs = tf.nn.log_softmax(
                self.predictor.scores(self.noisy(copies, state.assign_add([0, 1])))
            )
            by_draw = tf.reshape(logs, [-1, draws, self.predictor.num_classes])
            return tf.reduce_logsumexp(by_draw, 1) - np.log(draws)

        return scores
