"""Who is mixed with whom in one batch, and by how much."""

from dataclasses import dataclass

import tensorflow as tf

from keras_kcm._core.types import Tensors


@dataclass(frozen=True)
class Pairing:
    """For each row of a batch, its partner's row and the partner's share, lambda.

    Attributes:
        swapped: True for each row with probability lambda.
        unmixed: `(rows, steps)`, true at timesteps where either row is padding. There a row stands
            in for its partner.
    """

    partner: tf.Tensor
    share: tf.Tensor
    swapped: tf.Tensor
    unmixed: tf.Tensor | None = None

    def partner_of(self, x: tf.Tensor) -> tf.Tensor:
        other = tf.gather(x, self.partner)
        if self.unmixed is None or len(x.shape) < len(self.unmixed.shape):
            return other
        if x.shape[1] == 1 and self.unmixed.shape[1] != 1:  # One value for all the timesteps.
            return other
        return tf.where(to_rank(self.unmixed, len(x.shape)), x, other)

    def is_pasted(self, x: tf.Tensor) -> bool:
        """Whether each entry of `mix(x)` and `swap(x)` comes from where the image's pixel does."""
        return False

    def check_labels(self, y: Tensors, weight: Tensors, on_pixels: bool = True) -> None:
        """Raises if they cannot follow the inputs, or else the feature maps, that are mixed."""

    def mix(self, x: tf.Tensor) -> tf.Tensor:
        x = as_float(x)
        return _interpolate(x, self.partner_of(x), self.share)

    def swap(self, x: tf.Tensor | None) -> tf.Tensor | None:
        """Each row is its partner's with probability lambda."""
        if x is None:
            return None
        swapped = self.swapped
        if self.unmixed is None:
            return tf.gather(x, tf.where(swapped, self.partner, tf.range(tf.size(swapped))))
        return tf.where(to_rank(swapped, len(x.shape)), self.partner_of(x), x)

    def blend(self, y: tf.Tensor, weight: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Blended labels and weights.

        Weights pull the blend, so that cross-entropy is the same as when its values are mixed.
        """
        if weight is None:
            return self.mix(y), None
        y, weight = as_float(y), tf.cast(weight, tf.float32)
        mixed = self.mix(weight)
        pull = to_rank(self.share, len(weight.shape)) * self.partner_of(weight)
        share = tf.math.divide_no_nan(pull, mixed)
        y = to_rank(y, len(share.shape))
        return _interpolate(y, self.partner_of(y), share), mixed


def as_float(x: tf.Tensor) -> tf.Tensor:
    x = tf.convert_to_tensor(x)
    return x if x.dtype == tf.float64 else tf.cast(x, tf.float32)


def to_rank(x: tf.Tensor, rank: int) -> tf.Tensor:
    """Appends axes of size 1, so that `x` broadcasts from the batch axis."""
    return x[(..., *[None] * (rank - len(x.shape)))]


def _interpolate(own: tf.Tensor, other: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
    return own + to_rank(tf.cast(share, own.dtype), len(own.shape)) * (other - own)
