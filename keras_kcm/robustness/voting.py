"""A classifier's votes under noise, counted in a graph."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tqdm.auto import tqdm

from keras_kcm._adapters.predictor import Predictor
from keras_kcm._core import arguments
from keras_kcm._core.graphs import compiled
from keras_kcm._core.keras_internals import all_layers
from keras_kcm.layers import KernelConvoluted
from keras_kcm.layers.unwrap import base_and_input_noise
from keras_kcm.noise import Empirical
from keras_kcm.robustness.radii import Smoothing

ABSTAIN = -1
_VALUES_PER_BATCH = 2**19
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
        model, noise = base_and_input_noise(model, noise)
        self.smoothing = Smoothing.of(noise, norm)
        self.predictor = Predictor(model, x, output, from_logits)
        examples = self.predictor.examples
        if len(examples.shapes) > 1:
            raise ValueError("A certificate covers one input array. Join the inputs into one.")
        self.predictor.require_quantities()
        self._scales = examples.per_feature([self.smoothing.scales], "noise")
        rounding = np.abs(examples.rows - examples.rows.astype(self.predictor.dtype.name))
        if (rounding > _MOST_ROUNDING * self._scales).any():
            raise ValueError(
                f"The model computes in float32, which moves `x` by up to {rounding.max():.3g}, "
                "and that matters beside this noise. Subtract an offset, or use float64."
            )
        parts = all_layers(model) if isinstance(model, keras.Layer) else []
        if any("16" in part.compute_dtype for part in parts):
            # As in training, its first layers must not round the noise away. This one adds none.
            model = KernelConvoluted(model, Empirical([0.0]), inference_samples=1)
            model(
                keras.tree.map_structure(
                    tf.constant, examples.nest(examples.split(examples.rows[:1]))
                )
            )
            self.predictor = Predictor(model, x, output, from_logits)
        default = int(np.clip(_VALUES_PER_BATCH // len(self._scales), 16, 8192))
        self.batch_size = arguments.count(
            "batch_size", default if batch_size is None else batch_size
        )
        self._count: Callable[..., tf.Tensor] | None = None

    def noisy(self, rows: tf.Tensor, seed: tf.Tensor) -> list[tf.Tensor]:
        """Packed rows, each under a draw of its own, as the model's inputs."""
        shape = [tf.shape(rows)[0], len(self._scales)]
        unit = self.smoothing.family(1.0).sample(shape, seed, rows.dtype.name)
        return self.predictor.examples.split(rows + self.predictor.tensor(self._scales) * unit)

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
