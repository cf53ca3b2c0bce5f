"""How the N draws of one call relate to each other: independent, antithetic or Sobol.

A scheme hands out any run of consecutive draws on request, so that a loop over the draws never
holds all of them. Under every scheme the first k draws are distributed like any other k.
"""

import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.stats import qmc

from keras_kcm.noise.base import Noise

SCHEMES = ("iid", "antithetic", "sobol")
_SOBOL_BITS = 23  # Cell centres on this grid are exact in float32, so none rounds to 0 or 1.

# (first draw, number of draws) -> (number of draws, rows, *draw_shape)
Draws = Callable[[Any, int], tf.Tensor]


def fold_in(seed: tf.Tensor, index: Any) -> tf.Tensor:
    """An independent seed for each `index`."""
    return tf.random.experimental.stateless_fold_in(seed, tf.cast(index, tf.int32))


def streams(noise: Noise, input_index: int) -> list[int]:
    """For each part of one input's noise, a number that tells its draws from all others.

    Only a transformation's is the same on every input, so that images of one scene stay aligned.
    """
    seen: Counter[str] = Counter()
    found = []
    for part in noise.parts:
        kind = "" if part.additive else type(part).__name__
        shared = 2**29 + zlib.crc32(kind.encode()) % 2**29
        found.append((shared if kind else input_index) + 2**12 * seen[kind])
        seen[kind] += 1
    return found


def make_draws(
    scheme: str,
    noise: Noise,
    shape: Sequence[Any],
    *,
    total: int,
    longest_run: int,
    seed: tf.Tensor,
    dtype: str,
) -> Draws:
    """Prepares `total` draws of a noise of one part, for a batch `(rows, *example_shape)`."""
    rows, *example_shape = shape

    def independent(key: Any, count: int) -> tf.Tensor:
        flat = noise.sample([count * rows, *example_shape], fold_in(seed, key), dtype)
        return tf.reshape(flat, [count, rows, *noise.draw_shape(example_shape)])

    if scheme == "antithetic":
        return _antithetic(noise, independent, total, longest_run)
    if scheme == "sobol":
        return _sobol(noise, rows, example_shape, total, seed, dtype)
    return independent


def fixed_offsets(
    scheme: str, noise: Noise, example_shape: Sequence[int], count: int, seed: int, dtype: str
) -> np.ndarray:
    """The `(count, *example_shape)` offsets of inference, in mirrored pairs where that is valid."""
    drawn = (count + 1) // 2 if noise.symmetric else count
    with tf.init_scope():  # A layer may be built while a training step is being traced.
        draws = make_draws(
            "sobol" if scheme == "sobol" else "iid",
            noise,
            [1, *example_shape],
            total=drawn,
            longest_run=drawn,
            seed=tf.constant([seed % 2**31, -1]),
            dtype=dtype,
        )(0, drawn)[:, 0]
        return (_with_mirrors(noise, draws)[:count] if noise.symmetric else draws).numpy()


def _with_mirrors(noise: Noise, draws: tf.Tensor) -> tf.Tensor:
    """u0, -u0, u1, -u1, ..."""
    shape = tf.concat([[2 * draws.shape[0]], tf.shape(draws)[1:]], 0)
    return tf.reshape(tf.stack([draws, noise.mirror(draws)], axis=1), shape)


def _antithetic(noise: Noise, independent: Draws, total: int, longest_run: int) -> Draws:
    # A pair may be split between two runs. Blocks of pairs are therefore seeded by their
    # position, and a run is cut from the one or two blocks that it overlaps.
    pairs = longest_run // 2 + 1

    def draws(start: Any, count: int) -> tf.Tensor:
        block, first = start // (2 * pairs), start % (2 * pairs)
        overlapped = 1 if count == 1 or total <= 2 * pairs else 2
        blocks = [_with_mirrors(noise, independent(block + i, pairs)) for i in range(overlapped)]
        # A last pass may run beyond the last draw; what it gets there is not used.
        rows = tf.minimum(first + tf.range(count), 2 * pairs * overlapped - 1)
        return tf.gather(tf.concat(blocks, 0), rows)

    return draws


def _sobol(
    noise: Noise, rows: Any, example_shape: list[Any], total: int, seed: tf.Tensor, dtype: str
) -> Draws:
    draw_shape = noise.draw_shape(example_shape)
    known = all(isinstance(size, int) for size in draw_shape)
    size = noise.uniform_size(example_shape) if known else None
    if size is None or size > qmc.Sobol.MAXDIM:
        raise ValueError(
            f"`sampling='sobol'` needs examples of a known size, at most {qmc.Sobol.MAXDIM} "
            f"dimensions; got {size}. Use `sampling='antithetic'`."
        )
    with warnings.catch_warnings(action="ignore"):  # SciPy warns unless `total` is a power of 2.
        net = qmc.Sobol(size, bits=_SOBOL_BITS, rng=0).random(total)
    cells = tf.constant(net * 2**_SOBOL_BITS, tf.int32)
    # A fresh digital shift of the scrambled net makes every point exactly uniform.
    shift = tf.random.stateless_uniform([rows, size], fold_in(seed, 0), 0, 2**_SOBOL_BITS, tf.int32)
    rotation = tf.random.stateless_uniform([], fold_in(seed, 1), 0, total, tf.int32)

    def draws(start: Any, count: int) -> tf.Tensor:
        chosen = tf.gather(cells, (rotation + start + tf.range(count)) % total)
        shifted = tf.reshape(tf.bitwise.bitwise_xor(chosen[:, None], shift), [-1, size])
        points = (tf.cast(shifted, dtype) + 0.5) / 2**_SOBOL_BITS
        return tf.reshape(noise.from_uniform(points, example_shape), [count, rows, *draw_shape])

    return draws
