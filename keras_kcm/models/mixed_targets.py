"""Restates Mixup's objective as labels, predictions and weights for the user's compiled loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._core.keras_internals import get_logits, get_mask, with_logits, with_mask
from keras_kcm.layers.mixup import CLASS_INDEX_ERROR, Pairing, as_float, interpolate, to_rank

_STOCK_HINGES = (keras.losses.hinge, keras.losses.squared_hinge)
_STOCK_HINGE_CLASSES = (keras.losses.Hinge, keras.losses.SquaredHinge)


@dataclass(frozen=True)
class Head:
    """One output of the model, with what `compile` and `fit` were given for it."""

    loss: Any
    y: Any
    y_pred: tf.Tensor
    weight: Any

    @property
    def targets(self) -> tuple[Any, Any, Any]:
        return self.y, self.y_pred, self.weight

    @property
    def reduction(self) -> str | None:
        return getattr(self.loss, "reduction", "mean")

    def unreduced_loss(self) -> tf.Tensor:
        """Only its shape is used, so a graph never computes it."""
        y = keras.tree.map_structure(lambda y: tf.cast(y, tf.float32), self.y)
        y_pred = tf.cast(self.y_pred, tf.float32)
        if isinstance(self.loss, keras.Loss):
            return self.loss.call(y, y_pred)
        if tf.is_tensor(y):  # Keras reconciles a last axis of 1 before it calls a function.
            low, high = sorted((y, y_pred), key=lambda x: len(x.shape))
            if len(high.shape) == len(low.shape) + 1 and high.shape[-1] == 1:
                rank = max(len(low.shape), 2)
                y, y_pred = (
                    x[..., 0] if len(x.shape) > rank else to_rank(x, rank) for x in (y, y_pred)
                )
        return self.loss(y, y_pred)


def split_heads(model: keras.Model, y: Any, y_pred: Any, weight: Any) -> list[Head]:
    """Matches losses, labels and weights to the outputs, by position, key or output name."""
    outputs = keras.tree.flatten_with_path(y_pred)
    names: Sequence[str | None] = getattr(model, "output_names", None) or [None] * len(outputs)
    heads = []
    for index, ((path, output), name) in enumerate(zip(outputs, names, strict=True)):
        loss, labels, weights = (
            _select(given, path, name, index) for given in (getattr(model, "loss", None), y, weight)
        )
        loss = keras.losses.get(loss) if isinstance(loss, str | type) else loss
        heads.append(Head(loss() if isinstance(loss, type) else loss, labels, output, weights))
    return heads


def _select(given: Any, path: tuple[Any, ...], name: str | None, index: int) -> Any:
    if isinstance(given, list | tuple) and path and isinstance(path[0], str):
        path = (index,)  # A list for dict outputs follows the sorted keys.
    for key in path or (0,):
        if isinstance(given, Mapping) and (key in given or name in given or path):
            given = given.get(key, given.get(name))
        elif isinstance(given, list | tuple) and isinstance(key, int) and (path or len(given) == 1):
            given = given[key] if key < len(given) else None
    return given


def mix_losses(head: Head, pairing: Pairing, partner_padding: tf.Tensor | None) -> Head:
    """Doubles the batch: each prediction against its own label, then against its partner's."""

    def twice(x: tf.Tensor) -> tf.Tensor:
        return tf.concat([x, x], 0)

    def own_then_partner(x: tf.Tensor) -> tf.Tensor:
        return tf.concat([x, _partner(x, head, pairing, partner_padding)], 0)

    mask = get_mask(head.y_pred)
    y_pred = with_mask(twice(head.y_pred), None if mask is None else twice(mask))
    if (logits := get_logits(head.y_pred)) is not None:
        y_pred = with_logits(y_pred, twice(logits))
    if head.loss is None or head.y is None:
        return Head(head.loss, None, y_pred, None)

    losses = head.unreduced_loss()
    if not losses.shape.rank:
        return _swap_labels(head, pairing, partner_padding)
    weight = tf.concat([1 - pairing.share, pairing.share], 0)
    weight = to_rank(weight, len(losses.shape))
    if head.weight is not None:
        given = own_then_partner(tf.cast(head.weight, tf.float32))
        rank = max(len(given.shape), len(weight.shape))
        weight = to_rank(weight, rank) * to_rank(given, rank)
    elif head.reduction == "mean_with_sample_weight":
        weight *= twice(tf.ones_like(losses, tf.float32))
    if head.reduction in ("mean", "sum_over_batch_size"):
        weight *= 2  # The mean now divides by twice as many rows.
    return Head(head.loss, keras.tree.map_structure(own_then_partner, head.y), y_pred, weight)


def _swap_labels(head: Head, pairing: Pairing, partner_padding: tf.Tensor | None) -> Head:
    """For a loss that reduces over the batch itself, and so cannot weigh rows.

    A row takes its partner's label with probability lambda. For a mean over rows, that has the
    mixed loss as its expectation.
    """

    def swap(x: tf.Tensor | None) -> tf.Tensor | None:
        if x is None:
            return None
        swapped = to_rank(pairing.swapped(), len(x.shape))
        return tf.where(swapped, _partner(x, head, pairing, partner_padding), x)

    return Head(head.loss, keras.tree.map_structure(swap, head.y), head.y_pred, swap(head.weight))


def mix_labels(head: Head, pairing: Pairing, partner_padding: tf.Tensor | None) -> Head:
    """Blends the labels. Weights pull the blend, so that cross-entropy matches `mix_losses`."""
    if head.loss is None or head.y is None:
        return head
    y = as_float(head.y)
    classes = head.y_pred.shape[-1]
    has_class_axis = len(y.shape) == len(head.y_pred.shape) and y.shape[-1] in (classes, None)
    if len(head.y_pred.shape) > 1 and classes != 1 and not has_class_axis:
        raise ValueError(
            f"`mix='labels'` got labels of shape {y.shape} for outputs of shape "
            f"{head.y_pred.shape}. {CLASS_INDEX_ERROR}"
        )
    if head.loss in _STOCK_HINGES or isinstance(head.loss, _STOCK_HINGE_CLASSES):
        y = tf.where(tf.reduce_all((y == 0) | (y == 1)), 2 * y - 1, y)  # Keras would, if unmixed.

    share, weight = pairing.share, None
    if head.weight is not None:
        own = tf.cast(head.weight, tf.float32)
        other = _partner(own, head, pairing, partner_padding)
        weight = interpolate(own, other, share)
        share = tf.math.divide_no_nan(to_rank(share, len(own.shape)) * other, weight)
        y = to_rank(y, len(share.shape))
    mixed = interpolate(y, _partner(y, head, pairing, partner_padding), share)
    return Head(head.loss, mixed, head.y_pred, weight)


def _partner(x: tf.Tensor, head: Head, pairing: Pairing, padding: tf.Tensor | None) -> tf.Tensor:
    """The partner's labels or weights; one's own at timesteps where the partner is padding."""
    other = pairing.partner_of(x)
    if padding is None or get_mask(head.y_pred) is None or len(x.shape) < len(padding.shape):
        return other
    return tf.where(to_rank(padding, len(x.shape)), x, other)
