"""The Mixup layer."""

from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._core import arguments
from keras_kcm.layers.seeded import SeededLayer
from keras_kcm.noise.sampling import beta, fold_in

CLASS_INDEX_ERROR = (
    "Class indices cannot be mixed as labels: halfway between class 0 and class 2 is not class 1. "
    "One-hot encode them, or train with `kcm.KCM(base, mixup=Mixup(mix='losses'))`, the default."
)


@dataclass(frozen=True)
class Pairing:
    """For each row of a batch, its partner's row and the partner's share, lambda."""

    partner: tf.Tensor
    share: tf.Tensor
    seed: tf.Tensor | tuple[int, int] = (0, 0)

    def swapped(self) -> tf.Tensor:
        """True for each row with probability lambda; the same at every call."""
        return tf.random.stateless_uniform(tf.shape(self.share), self.seed) < self.share

    def partner_of(self, x: tf.Tensor) -> tf.Tensor:
        return tf.gather(x, self.partner)

    def mix(self, x: tf.Tensor) -> tf.Tensor:
        x = as_float(x)
        return interpolate(x, self.partner_of(x), self.share)


def as_float(x: Any) -> tf.Tensor:
    x = tf.convert_to_tensor(x)
    return x if x.dtype == tf.float64 else tf.cast(x, tf.float32)


def to_rank(x: tf.Tensor, rank: int) -> tf.Tensor:
    """Appends axes of size 1, so that `x` broadcasts from the batch axis."""
    return x[(..., *[None] * (rank - len(x.shape)))]


def interpolate(own: tf.Tensor, other: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
    return own + to_rank(tf.cast(share, own.dtype), len(own.shape)) * (other - own)


@keras.saving.register_keras_serializable(package="keras_kcm")
class Mixup(SeededLayer):
    """Blends each example with another of its batch (Zhang et al., ICLR 2018).

    `x` becomes `(1 - lambda) * x + lambda * x'`, with lambda drawn from Beta(alpha, alpha) and
    folded to at most 1/2, as in Algorithm 1 of Kim et al. All inputs and labels of an example
    share one lambda and one partner. A row is its own partner only in a batch of one.

    Give it to `kcm.KCM(base, mixup=...)`, or call it in `tf.data` or a custom loop, where it
    returns mixed inputs and mixed labels. Outside training it changes nothing.

    >>> x, y = Mixup(0.4, seed=0)(tf.eye(2), tf.eye(2), training=True)
    >>> bool(tf.reduce_all(x == y))
    True

    Args:
        alpha: The Beta distribution's parameter. 0 mixes nothing; 1 makes lambda uniform.
        mix: What `kcm.KCM` mixes. `"losses"` weighs the losses against both labels, which suits
            every loss and label form. `"labels"` takes the loss of the mixed label, as the paper
            does, and needs one-hot, real-valued or plus-or-minus-one labels. For cross-entropy
            the two agree.
        per_example: Draw a lambda for each example, not one for the batch.
        probability: The chance that an example (or the batch) is mixed at all.
        seed: Makes the draws repeatable.
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        mix: str = "losses",
        per_example: bool = True,
        probability: float = 1.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, **kwargs)
        self.alpha = arguments.number("alpha", alpha, "Use 0 for no Mixup; 0.2 to 1 is usual.")
        self.mix = arguments.choice("mix", mix, ("losses", "labels"))
        self.per_example = bool(per_example)
        self.probability = arguments.number("probability", probability, maximum=1)
        self.built = True

    def _pair(self, rows: Any) -> Pairing:
        seed = self._next_seed()
        count = rows if self.per_example else 1
        share = beta(self.alpha, count, fold_in(seed, 0)) if self.alpha else tf.zeros([count])
        share = tf.minimum(share, 1 - share)
        if self.probability < 1:
            chosen = tf.random.stateless_uniform([count], fold_in(seed, 1)) < self.probability
            share = tf.where(chosen, share, 0)
        # Rows stand in a ring of random order, and each takes the next. XLA has no shuffle.
        ring = tf.argsort(tf.random.stateless_uniform([rows], fold_in(seed, 2)))
        partner = tf.gather(ring, (tf.argsort(ring) + 1) % tf.maximum(rows, 1))
        return Pairing(partner, tf.broadcast_to(share, [rows]), fold_in(seed, 3))

    def call(self, x: Any, y: Any = None, training: bool | None = None) -> Any:
        batch = x if y is None else (x, y)
        if not training:
            return batch
        leaves = keras.tree.flatten(batch)
        lengths = {leaf.shape[0] for leaf in leaves} - {None}
        if len(lengths) > 1:
            raise ValueError(
                f"`x` and `y` must have one row per example, got the lengths {sorted(lengths)}. "
                "Pass a batch of inputs with its own labels."
            )
        if y is not None:
            keras.tree.map_structure(_refuse_class_indices, y)
        return keras.tree.map_structure(self._pair(tf.shape(leaves[0])[0]).mix, batch)

    def get_config(self) -> dict[str, Any]:
        names = ("alpha", "mix", "per_example", "probability", "seed")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def _refuse_class_indices(y: tf.Tensor) -> None:
    if not y.dtype.is_integer:
        return
    largest = tf.reduce_max(tf.cast(y, tf.int64))
    message = f"`y` holds integers above 1. {CLASS_INDEX_ERROR} Cast counts to float."
    if not tf.executing_eagerly():
        tf.debugging.Assert(largest <= 1, [message])
    elif largest > 1:
        raise ValueError(message)
