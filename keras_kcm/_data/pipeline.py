"""Batches for one pass over a split, with pad, crop and flip.

Order and augmentation are functions of the seed and the epoch alone. A resumed run therefore sees
the same batches, and so does a run on any number of replicas, each of which reads only its part.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_kcm._data.dataset import Split


def num_steps(split: Split, batch_size: int) -> int:
    return math.ceil(len(split) / batch_size)


def batches(
    split: Split,
    batch_size: int,
    *,
    seed: tuple[int, int] | None = None,
    pad: int = 0,
    flip: bool = False,
    reflect: bool = False,
    alternate: bool = False,
    encode: Callable[[tf.Tensor], tf.Tensor] = tf.identity,
    context: tf.distribute.InputContext | None = None,
) -> tf.data.Dataset:
    """`(inputs, labels)` for each of this worker's replicas in turn, step after step.

    Args:
        seed: `(run seed, epoch)`, or None to keep the split's order.
        reflect: Pad with the image's reflection, not with black.
        alternate: Flip each image in every other epoch, not at random.
        encode: Turns class indices into the labels that the loss takes.
    """
    context = context or tf.distribute.InputContext()
    rng = np.random.default_rng(seed)
    order = np.arange(len(split)) if seed is None else rng.permutation(len(split))
    corners = rng.integers(0, 2 * pad + 1, (len(split), 2), np.int32)
    flips = (rng.random(len(split)) < 0.5) & flip
    if flip and alternate and seed is not None:
        flips = (np.random.default_rng(seed[0]).integers(0, 2, len(split)) + seed[1]) % 2 == 1
    replicas = context.num_replicas_in_sync
    local = replicas // context.num_input_pipelines

    def fetch(index: np.ndarray) -> tuple[np.ndarray, ...]:
        step, replica = divmod(int(index), local)
        batch = order[step * batch_size : (step + 1) * batch_size]
        rows = np.array_split(batch, replicas)[context.input_pipeline_id * local + replica]
        return split.inputs(rows), split.y[rows].astype(np.int64), corners[rows], flips[rows]

    def prepare(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        dtypes = [tf.float32, tf.int64, tf.int32, tf.bool]
        x, y, corner, flipped = tf.numpy_function(fetch, [index], dtypes, stateful=False)
        x, y = tf.ensure_shape(x, (None, *split.x.shape[1:])), tf.ensure_shape(y, [None])
        if pad or flip:
            corner, flipped = tf.ensure_shape(corner, [None, 2]), tf.ensure_shape(flipped, [None])
            x = _crop_and_flip(x, pad, "REFLECT" if reflect else "CONSTANT", corner, flipped)
        return x, encode(y)

    # There is nothing to tune, and the end of a pass can wait for the tuner, whose sleeps double.
    options = tf.data.Options()
    options.autotune.enabled = False
    indices = tf.data.Dataset.range(num_steps(split, batch_size) * local)
    # One thread would have to feed every replica. Each batch depends on its index alone.
    made = indices.map(prepare, num_parallel_calls=2 * local, deterministic=True)
    return made.prefetch(4 * local).with_options(options)


def _crop_and_flip(
    x: tf.Tensor, pad: int, mode: str, corner: tf.Tensor, flipped: tf.Tensor
) -> tf.Tensor:
    _, height, width, _ = x.shape
    padded = tf.pad(x, [[0, 0], [pad, pad], [pad, pad], [0, 0]], mode)
    across = tf.where(flipped[:, None], tf.range(width)[::-1], tf.range(width))
    rows = tf.gather(padded, corner[:, :1] + tf.range(height), axis=1, batch_dims=1)
    return tf.gather(rows, corner[:, 1:] + across, axis=2, batch_dims=1)
