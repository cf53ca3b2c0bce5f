"""Mixup's lambda: Beta(alpha, alpha), folded to at most 1/2.

Keras's Beta sampler is wrong at small alpha, and fails under XLA. TFP's is right, but it registers
a gradient that keeps the calling graph and its weights alive for good, and is slow to compile.
"""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import special

# Between two of these the distribution function is taken to be linear.
_KNOTS = np.union1d(np.linspace(0, 0.5, 2049), np.geomspace(1e-30, 0.02, 1024))


def sample(alpha: float, count: int | tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """`count` draws: for a given seed, those of TFP's Beta. XLA lacks the Gamma draws for this."""
    left, right = (_log_gamma(alpha, count, s) for s in tfp.random.split_seed(seed, salt="beta"))
    share = tf.sigmoid(left - right)
    return tf.minimum(share, 1 - share)


def quantile(alpha: float, levels: tf.Tensor) -> tf.Tensor:
    """Turns a vector of uniform numbers in [0, 1) into draws."""
    below = tf.constant(np.append(2 * special.betainc(alpha, alpha, _KNOTS[:-1]), 1), tf.float32)
    cell = tf.searchsorted(below, levels, side="right")
    (low, high), (left, right) = (
        (tf.gather(table, cell - 1), tf.gather(table, cell))
        for table in (below, tf.constant(_KNOTS, tf.float32))
    )
    return left + (right - left) * (levels - low) / (high - low)


def _log_gamma(alpha: float, count: int | tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Below 1, draws underflow; there Gamma(alpha) is Gamma(alpha + 1) * U ** (1 / alpha)."""
    seed, boost = tfp.random.split_seed(tfp.random.sanitize_seed(seed, salt="random_gamma"))
    log = tf.math.log(tf.random.stateless_gamma([count], seed, alpha + (alpha < 1)))
    if alpha >= 1:
        return log
    return log + tf.math.log1p(-tf.random.stateless_uniform([count], boost)) / max(alpha, 1e-30)
