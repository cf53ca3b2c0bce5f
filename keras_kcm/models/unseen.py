"""Gives no weight to the places of an aligned output that no draw of a training step saw."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._core.keras_internals import get_mask, with_mask
from keras_kcm._core.types import Tensors
from keras_kcm.layers._draws.alignment import get_seen
from keras_kcm.layers._draws.pairing import to_rank
from keras_kcm.layers._draws.probabilities import chosen
from keras_kcm.models import loss_traits


def places(output: Tensors) -> tf.Tensor | None:
    """True where it was seen, in its shape without the channels; None if that is everywhere."""
    if (seen := get_seen(output)) is None:
        return None
    found = tf.broadcast_to(seen[..., 0], tf.shape(output)[:-1])
    return tf.ensure_shape(found, output.shape[:-1])


def masked(
    loss: keras.Loss, y: Tensors, y_pred: Tensors, weight: tf.Tensor | None
) -> tuple[Tensors, Tensors, tf.Tensor | None]:
    """The arguments for a `loss` that is to count only what was seen."""
    if (seen := places(y_pred)) is None:
        return y, y_pred, weight
    rank, values = len(seen.shape), loss_traits.unreduced(loss, y, y_pred)
    # Keras drops a last axis of 1 that the labels lack, and then takes the mean along each row.
    lacks_channels = y_pred.shape[-1] == 1 and len(y.shape) == rank and loss.reduction != "sum"
    if lacks_channels and values is not None and len(values.shape) < rank:
        values = loss_traits.unreduced(loss, y := y[..., None], y_pred)
    has_each = values is not None and values.shape[:rank].is_compatible_with(seen.shape)
    if values is None or not has_each or loss_traits.compares_places(loss, y, y_pred):
        raise ValueError(
            f"`Shift` hides a border of each aligned output, and the loss '{loss.name}' has no "
            "value for each place, so it cannot leave that out. Use one that has, such as "
            "cross-entropy, with labels of the output's rank; or keep `Shift` to `inference_noise`."
        )
    if (mask := get_mask(y_pred)) is not None:
        seen &= tf.reshape(mask, tf.shape(seen))
    rank, copy = len(values.shape), chosen(get_seen(y_pred), y_pred, y_pred)
    weight = None if weight is None else to_rank(weight, rank)
    return y, with_mask(copy, to_rank(seen, rank)), weight  # The metrics must not meet that mask.


def loss(own: keras.Loss, y: Tensors, y_pred: Tensors, weight: tf.Tensor | None) -> tf.Tensor:
    return own(*masked(own, y, y_pred, weight))


def score_each_place(metrics: Any) -> bool:
    """Whether all of `compile`'s are Keras's own metrics. Any other may need whole examples."""

    def is_stock(metric: Any) -> bool:
        is_from_keras = getattr(keras.metrics, type(metric).__name__, None) is type(metric)
        return is_from_keras and type(metric) is not keras.metrics.MeanMetricWrapper

    return all(m is None or isinstance(m, str) or is_stock(m) for m in keras.tree.flatten(metrics))


def for_metrics(
    y: Tensors, y_pred: Tensors, weight: Tensors, names: Sequence[str]
) -> tuple[Tensors, Tensors, Tensors]:
    """With the places that were seen as one long example, since few metrics read a mask.

    `names` are those of the outputs, for labels and weights in a dict.
    """
    outputs = keras.tree.flatten(y_pred)
    by_name = dict(
        zip(sorted(y_pred) if isinstance(y_pred, dict) else names, outputs, strict=False)
    )

    def only(is_weight: bool, x: tf.Tensor | None, output: tf.Tensor | None) -> tf.Tensor | None:
        if x is None or output is None or (seen := places(output)) is None:
            return x
        rank = len(seen.shape)
        if is_weight:
            x = tf.broadcast_to(
                to_rank(x, rank)[(..., *[0] * (len(x.shape) - rank))], tf.shape(seen)
            )
        elif output.shape[-1] == 1:
            x = to_rank(x, rank + 1)
        return tf.boolean_mask(x, seen)[(None, slice(None), *[None] * (rank - 2))]

    def each(part: Tensors, is_weight: bool = False) -> Tensors:
        if isinstance(part, dict):
            single = outputs[0] if len(outputs) == 1 else None
            return {key: only(is_weight, x, by_name.get(key, single)) for key, x in part.items()}
        flat = keras.tree.flatten(part)
        if is_weight and part is not None and len(flat) < len(outputs):  # One for all outputs.
            part, flat = y_pred, flat * len(outputs)
        found = [only(is_weight, *pair) for pair in zip(flat, outputs, strict=False)]
        return keras.tree.pack_sequence_as(part, found)

    return each(y), each(y_pred), each(weight, is_weight=True)
