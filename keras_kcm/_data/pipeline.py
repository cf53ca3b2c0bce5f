"""The batches of any examples, with pad, crop and flip for images in memory.

Order and augmentation are functions of the seed and the epoch alone. A resumed run therefore sees
the same batches, and so does a run on any number of replicas, each of which reads only its part.
"""

import functools
import math
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.types import Tensors
from keras_kcm._data.dataset import Split
from keras_kcm._data.streams import Stream

Source: TypeAlias = Split | Stream
_VALUES_AT_ONCE = 2**21


def num_steps(source: Source, batch_size: int) -> int | None:
    """Those of one epoch; None where `fit` is to read a set to its end."""
    return source.steps if isinstance(source, Stream) else math.ceil(len(source) / batch_size)


def in_blocks(source: Source) -> tf.data.Dataset:
    """For a pass that runs no model: batches as large as is cheap."""
    if isinstance(source, Stream):
        return source.batches()
    size = sum(part.size for part in keras.tree.flatten(source.batch(slice(1))))
    return batches(source, max(_VALUES_AT_ONCE // max(size, 1), 1))


def batches(
    source: Source,
    batch_size: int,
    *,
    seed: int | None = None,
    epochs: range = range(1),
    pad: int = 0,
    flip: bool = False,
    reflect: bool = False,
    alternate: bool = False,
    context: tf.distribute.InputContext | None = None,
) -> tf.data.Dataset:
    """A batch for each of this worker's replicas in turn, step after step and epoch after epoch.

    Args:
        seed: None keeps the source's order.
        reflect: Pad with the image's reflection, not with black.
        alternate: Flip each image in every other epoch, not at random.
    """
    if isinstance(source, Stream):
        return source.batches(seed, epochs)
    context = context or tf.distribute.InputContext()
    size, replicas = len(source), context.num_replicas_in_sync
    steps, local = math.ceil(size / batch_size), replicas // context.num_input_pipelines
    specs = keras.tree.map_structure(_spec, source.batch(slice(1)))
    specs = specs, tf.TensorSpec([None, 2], tf.int32), tf.TensorSpec([None], tf.bool)

    @functools.lru_cache(2)
    def plan(epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rng = np.random.default_rng((seed or 0, epoch))
        order = np.arange(size) if seed is None else rng.permutation(size)
        corners = rng.integers(0, 2 * pad + 1, (size, 2), np.int32)
        flips = (rng.random(size) < 0.5) & flip
        if flip and alternate:
            flips = (np.random.default_rng(seed).integers(0, 2, size) + epoch) % 2 == 1
        return order, corners, flips

    def fetch(index: np.ndarray) -> list[np.ndarray]:
        epoch, step, replica = np.unravel_index(index, (epochs.stop, steps, local))
        order, corners, flips = plan(int(epoch))
        batch = order[step * batch_size : (step + 1) * batch_size]
        rows = np.array_split(batch, replicas)[context.input_pipeline_id * local + replica]
        flat = keras.tree.flatten((source.batch(rows), corners[rows], flips[rows]))
        return [part.astype(object) if part.dtype.kind in "SU" else part for part in flat]

    def prepare(index: tf.Tensor) -> Tensors:
        flat = keras.tree.flatten(specs)
        parts = tf.numpy_function(fetch, [index], [spec.dtype for spec in flat], stateful=False)
        parts = [tf.ensure_shape(part, spec.shape) for part, spec in zip(parts, flat, strict=True)]
        (x, *rest), corner, flipped = keras.tree.pack_sequence_as(specs, parts)
        if pad or flip:
            x = _crop_and_flip(x, pad, "REFLECT" if reflect else "CONSTANT", corner, flipped)
        return x, *rest

    # There is nothing to tune, and the end of a pass can wait for the tuner, whose sleeps double.
    options = tf.data.Options()
    options.autotune.enabled = False
    indices = tf.data.Dataset.range(epochs.start * steps * local, epochs.stop * steps * local)
    # One thread would have to feed every replica. Each batch depends on its index alone.
    made = indices.map(
        tf.autograph.experimental.do_not_convert(prepare),
        num_parallel_calls=2 * local,
        deterministic=True,
    )
    return made.prefetch(4 * local).with_options(options)


def _spec(part: np.ndarray) -> tf.TensorSpec:
    dtype = tf.string if part.dtype.kind in "OSU" else part.dtype
    return tf.TensorSpec((None, *part.shape[1:]), dtype)


def _crop_and_flip(
    x: tf.Tensor, pad: int, mode: str, corner: tf.Tensor, flipped: tf.Tensor
) -> tf.Tensor:
    _, height, width, _ = x.shape
    padded = tf.pad(x, [[0, 0], [pad, pad], [pad, pad], [0, 0]], mode)
    across = tf.where(flipped[:, None], tf.range(width)[::-1], tf.range(width))
    rows = tf.gather(padded, corner[:, :1] + tf.range(height), axis=1, batch_dims=1)
    return tf.gather(rows, corner[:, 1:] + across, axis=2, batch_dims=1)
