"""The Mixup layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._core import arguments
from keras_kcm._core.keras_internals import under_xla
from keras_kcm._core.types import Config, Tensors
from keras_kcm.layers._draws.pairing import Pairing, as_float
from keras_kcm.layers._draws.seeded import SeededLayer
from keras_kcm.noise import beta
from keras_kcm.noise.sampling import fold_in


@keras.saving.register_keras_serializable(package="keras_kcm")
class Mixup(SeededLayer):
    """Blends each example with another of its batch (Zhang et al., ICLR 2018).

    `x` becomes `(1 - lambda) * x + lambda * x'`, with lambda drawn from Beta(alpha, alpha) and
    folded to at most 1/2, as in Algorithm 1 of Kim et al. All inputs and labels of an example
    share one lambda and one partner. A row is its own partner only in a batch of one.

    Give it to `kcm.KCM(base, mixup=...)`, or use it alone, as in `dataset.map(Mixup())`. Given
    labels, it returns blended inputs, labels and sample weights, unless `training=False`. Given
    inputs alone, it mixes only with `training=True`. It never blends an index: alone it takes float
    labels with a class axis, and others once `num_classes` or `mix="labels"` says what they are.

    >>> x, y = Mixup(0.4, num_classes=2, seed=0)(tf.eye(2), tf.constant([0, 1]))
    >>> bool(tf.reduce_all(x == y))
    True

    Args:
        alpha: The Beta distribution's parameter. 0 mixes nothing; 1 makes lambda uniform.
        mix: What `kcm.KCM` mixes. `"labels"` takes the loss of the blended label, as the paper
            does. `"losses"` weighs the losses against both labels, which suits every loss and label
            form. `"auto"` blends labels that have the output's shape, and mixes losses otherwise,
            and always under a loss that is sparse, compares rows or needs labels of exactly 0 or 1.
            For cross-entropy all agree.
        num_classes: Says that the labels are class indices. Alone, the layer returns them one-hot.
        per_example: Draw a lambda for each example, not one for the batch.
        probability: The chance that an example (or the batch) is mixed at all. It is the one
            attribute that can be assigned, as by a callback, and takes effect at the next step.
        seed: Makes the draws repeatable.
    """

    _CONSTANT: tuple[str, ...] = ("alpha", "mix", "num_classes", "per_example", "seed")

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        mix: str = "auto",
        num_classes: int | None = None,
        per_example: bool = True,
        probability: float = 1.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, **kwargs)
        self.alpha = arguments.number("alpha", alpha, "Use 0 for no Mixup; 0.2 to 1 is usual.")
        self.mix = arguments.choice("mix", mix, ("auto", "losses", "labels"))
        self.num_classes = (
            None
            if num_classes is None
            else arguments.count("num_classes", num_classes, "Or leave it out.", minimum=2)
        )
        self.per_example = bool(per_example)
        # A traced step reads it. As a Keras variable it would join the stored weights.
        with tf.init_scope():
            self._chance = tf.Variable(1.0, trainable=False, name="probability")
        self.probability = probability
        self.built = True

    @property
    def probability(self) -> float:
        return self._probability

    @probability.setter
    def probability(self, value: float) -> None:
        self._probability = arguments.number("probability", value, maximum=1)
        with tf.init_scope():
            self._chance.assign(self._probability if self.alpha else 0)

    def check_inputs(self, quantities: Sequence[Tensors]) -> None:
        """Raises unless it can mix a batch with these continuous inputs, real or symbolic."""

    def pair(self, quantities: Sequence[tf.Tensor]) -> Pairing:
        rows = tf.shape(quantities[0])[0]
        seed, count = self._next_seed(), rows if self.per_example else 1
        if under_xla():  # It takes long over each random operation, so there is only one.
            levels, chance, order, swap = tf.unstack(tf.random.stateless_uniform([4, rows], seed))
            share = beta.quantile(self.alpha or 1, levels[:count])
        else:
            chance, order, swap = (
                tf.random.stateless_uniform([rows], fold_in(seed, i)) for i in (1, 2, 3)
            )
            share = beta.sample(self.alpha or 1, count, fold_in(seed, 0))
        share = tf.where(chance[:count] < self._chance, share, 0)
        share = tf.broadcast_to(share, [rows])
        # Rows stand in a ring of random order, and each takes the next. XLA has no shuffle.
        ring = tf.argsort(order)
        partner = tf.gather(ring, (tf.argsort(ring) + 1) % tf.maximum(rows, 1))
        # A row that is not mixed must not meet a NaN or an infinite loss of its partner's.
        return Pairing(tf.where(share > 0, partner, tf.range(rows)), share, swap < share)

    def call(
        self,
        x: Tensors,
        y: Tensors = None,
        sample_weight: Tensors = None,
        training: bool | None = None,
    ) -> Tensors:
        if y is None and isinstance(x, Mapping) and "labels" in x:  # As Keras's `MixUp` takes them.
            inputs = {key: value for key, value in x.items() if key != "labels"}
            given = inputs.pop("sample_weight", None)
            inputs, labels, *weight = self.call(inputs, x["labels"], given, training)
            return {
                **inputs,
                "labels": labels,
                **dict(zip(["sample_weight"], weight, strict=False)),
            }
        if y is None and sample_weight is not None:
            raise ValueError("`sample_weight` weighs labels. Pass `y` too, or leave it out.")
        if y is not None and self.num_classes:
            y = keras.tree.map_structure(self._one_hot, y)
        if not (y is not None if training is None else training):
            return x if y is None else keras.utils.pack_x_y_sample_weight(x, y, sample_weight)

        self._check(x, y, sample_weight)
        pairing = self.pair(keras.tree.flatten(x))
        pairing.check_labels(y, sample_weight)
        x = keras.tree.map_structure(pairing.mix, x)
        if y is None:
            return x
        if not keras.tree.is_nested(sample_weight):
            weights = [sample_weight] * len(keras.tree.flatten(y))
        else:
            weights = keras.tree.flatten(sample_weight)
        blends = [
            pairing.blend(*pair)[0] for pair in zip(keras.tree.flatten(y), weights, strict=True)
        ]
        y = keras.tree.pack_sequence_as(y, blends)
        if sample_weight is None:
            return x, y
        return x, y, keras.tree.map_structure(pairing.mix, sample_weight)

    def _one_hot(self, y: tf.Tensor) -> tf.Tensor:
        if len(y.shape) > 1 and y.shape[-1] == self.num_classes:
            raise ValueError(
                f"`num_classes={self.num_classes}` says that the labels are indices, but their "
                f"shape {y.shape} is also that of one-hot rows. For those, cast them to float32 "
                "and leave out `num_classes`; otherwise add a last axis of 1."
            )
        y = as_float(y[..., 0] if len(y.shape) > 1 and y.shape[-1] == 1 else y)
        rows = tf.cast(y[..., None] == tf.range(self.num_classes, dtype=y.dtype), tf.float32)
        found = tf.reduce_sum(rows, -1, keepdims=True)
        message = f"With `num_classes`, labels must be indices from 0 to {rows.shape[-1] - 1}."
        if not tf.executing_eagerly():
            tf.debugging.Assert(tf.reduce_all(found > 0), [message])
        elif not tf.reduce_all(found > 0):
            raise ValueError(message)
        return rows / found  # XLA drops the assertion; there such a label becomes NaN.

    def _check(self, x: Tensors, y: Tensors, sample_weight: Tensors) -> None:
        leaves = [leaf for leaf in keras.tree.flatten((x, y, sample_weight)) if leaf is not None]
        if y is not None and self.mix == "losses":
            raise ValueError(
                "`mix='losses'` needs the loss, and the layer alone can only blend labels. Give it "
                "to `kcm.KCM(base, mixup=...)`, or leave `mix` out."
            )
        lengths = {leaf.shape[0] if len(leaf.shape) else 0 for leaf in leaves} - {None}
        if len(lengths) > 1 or not all(len(leaf.shape) for leaf in leaves):
            raise ValueError(
                f"`x` and `y` must have one row per example, got the lengths {sorted(lengths)}. "
                "Pass a batch of inputs with its own labels; in `tf.data`, call `batch` first."
            )
        for part in keras.tree.flatten(x):
            if not part.dtype.is_floating and part.dtype != tf.uint8:
                raise ValueError(
                    f"`x` holds {part.dtype.name}, which could be indices or text, and those "
                    "cannot be blended. If it holds quantities, cast it to float32."
                )
        for part in [] if y is None else keras.tree.flatten(y):
            has_class_axis = len(part.shape) > 1 and (part.shape[-1] or 0) > 1
            if not (part.dtype.is_floating and (has_class_axis or self.mix == "labels")):
                raise ValueError(
                    f"Labels of dtype {part.dtype.name} and shape {part.shape} could be class "
                    "indices, and halfway between class 0 and class 2 is not class 1. For indices, "
                    "pass `num_classes=` and train on the one-hot rows that come back. Pass "
                    "one-hot rows as floats, and other targets as floats with `mix='labels'`."
                )

    def get_config(self) -> Config:
        names = ("alpha", "mix", "num_classes", "per_example", "probability", "seed")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
