"""Mixup's objective, from the user's own loss on batches of the size that `fit` gave."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.keras_internals import ThrowawayScope, get_mask, with_mask
from keras_kcm._core.types import Tensors
from keras_kcm.layers import Mixup
from keras_kcm.layers._draws.alignment import get_seen
from keras_kcm.layers._draws.pairing import Pairing, as_float, to_rank
from keras_kcm.layers._draws.placement import Placement
from keras_kcm.layers._network.padding import marked_by, on_steps
from keras_kcm.models import loss_traits, unseen


class MixedBatch:
    """Mixes one batch: first its inputs, then the loss of each output.

    `compute_loss` is handed `stand_ins` for the labels and weights. They are right on average for
    any code that reads them. The compiled losses, which `loss` intercepts, get the exact objective.
    """

    def __init__(self, mixup: Mixup, placement: Placement) -> None:
        self._mixup, self._placement = mixup, placement
        self._swaps_tokens = False
        self._padded: list[tf.Tensor] = []  # For each padded input, `(rows, steps)`.
        self._originals: list[tuple[tf.Tensor, tf.Tensor]] = []

    def inputs(self, x: Tensors) -> Tensors:
        """Mixes what the noise goes on. Masks stay, as do steps that either row pads."""
        placed = self._placement
        self._pairing = pairing = self._mixup.pair(placed.continuous(x))
        flat, facts = keras.tree.flatten(x), placed.facts(x, training=True)
        hidden = [
            {i: steps for i in masks if (steps := marked_by(flat[i], part)) is not None}
            for part, masks in zip(flat, facts.masks, strict=True)
        ]
        staying = {i: flat[i] for found in hidden for i in found}
        for index, (part, padding) in enumerate(zip(flat, facts.padding, strict=True)):
            if part is None or index in staying:
                continue
            discrete, mask = facts.discrete[index], get_mask(part)
            if np.all(discrete):
                swapped = pairing.swap(part)
                for steps in (marked_by(given, part) for given in staying.values()):
                    if steps is not None:  # Tokens that share a mask with quantities.
                        kept = to_rank(self._in_either(steps), len(part.shape))
                        swapped = tf.where(kept, part, swapped)
                flat[index] = with_mask(swapped, pairing.swap(mask))
                self._swaps_tokens |= len(part.shape) > 1 and part.shape[1] != 1
                continue
            own = as_float(part)
            mixed = pairing.mix(own)
            if np.any(discrete):
                mixed = tf.where(discrete, pairing.swap(own), mixed)
            marks = [] if padding is None else [padding.of(own)]
            marks += [] if mask is None else [to_rank(~tf.cast(mask, tf.bool), len(own.shape))]
            marks += [to_rank(steps, len(own.shape)) for steps in hidden[index].values()]
            for padded in marks:
                if len(padded.shape) > 2:
                    self._padded.append(tf.reduce_all(padded, range(2, len(padded.shape))))
                mixed = tf.where(self._in_either(padded), own, mixed)
            flat[index] = with_mask(mixed, mask)
        return keras.tree.pack_sequence_as(x, flat)

    def stand_ins(
        self, y: Tensors, y_pred: Tensors, weight: Tensors, has_loss: bool
    ) -> tuple[Tensors, Tensors]:
        """Labels and weights that are blended, or the partner's with probability lambda."""
        labels, outputs = keras.tree.flatten(y), keras.tree.flatten(y_pred)
        # The few places of a feature map would often divide the number of classes.
        on_pixels = not self._placement.is_cut
        self._pairing.check_labels(y, weight, on_pixels)
        self._pairing.check_labels(outputs * (len(labels) == len(outputs)), None, on_pixels)
        alike = len(labels) == len(outputs) and all(map(_has_shape_of, labels, outputs))
        blends = alike and (self._mode == "labels" or (self._mode == "auto" and not has_loss))
        if self._mode == "labels" and not (alike or has_loss):
            raise ValueError(_not_blendable(y, y_pred))

        def stand_in(x: tf.Tensor | None) -> tf.Tensor | None:
            if x is None:
                return None
            if self._pairing.is_pasted(x):  # That is exact already.
                return self._pairing.swap(x)
            mixed = self._pairing.mix(x) if blends else self._pairing.swap(x)
            self._originals.append((mixed, x))
            return mixed

        return keras.tree.map_structure(stand_in, (y, weight))

    def pasted(self, labels: Tensors) -> Tensors:
        """What the metrics compare with: a label for each pixel follows that pixel."""

        def own(x: tf.Tensor | None) -> tf.Tensor | None:
            return self._pairing.swap(x) if x is not None and self._pairing.is_pasted(x) else x

        return keras.tree.map_structure(own, labels)

    def loss(
        self, loss: keras.Loss, y: Tensors, y_pred: Tensors, weight: tf.Tensor | None
    ) -> tf.Tensor:
        """The mixed loss of one output."""
        known = {id(mixed): original for mixed, original in self._originals}
        given = [x for x in keras.tree.flatten((y, weight)) if x is not None]
        if not all(id(x) in known for x in given):  # `compute_loss` made these from the stand-ins.
            return unseen.loss(loss, y, y_pred, weight)
        y, weight = keras.tree.map_structure(lambda x: known.get(id(x)), (y, weight))
        y, y_pred, weight = unseen.masked(loss, y, y_pred, weight)

        values = loss_traits.unreduced(loss, y, y_pred)
        pairing = dataclasses.replace(self._pairing, unmixed=self._unmixed(y, y_pred, values))
        if self._blends(loss, y, y_pred):
            y = as_float(y)
            if loss_traits.guesses_signs(loss):
                y = tf.where(tf.reduce_all((y == 0) | (y == 1)), 2 * y - 1, y)
            y, weight = pairing.blend(y, weight)
            return loss(y, y_pred, weight)
        if values is None:  # It cannot weigh rows. For a mean over rows, this is right on average.
            return loss(keras.tree.map_structure(pairing.swap, y), y_pred, pairing.swap(weight))
        return _weighted_losses(loss, y, y_pred, weight, values, pairing)

    @property
    def _mode(self) -> str:
        return (
            "losses" if self._mixup.num_classes and self._mixup.mix == "auto" else self._mixup.mix
        )

    def _blends(self, loss: keras.Loss, y: Tensors, y_pred: Tensors) -> bool:
        if self._mode == "losses":
            return False
        fits = _has_shape_of(y, y_pred)
        indices = loss_traits.is_sparse(loss) or self._mixup.num_classes
        if self._mode == "auto":
            return fits and not (
                indices
                or loss_traits.compares_rows(loss, y, y_pred)
                or loss_traits.needs_exact_labels(loss, y, y_pred)
            )
        # A head may be wider than its label, as for several quantiles.
        are_floats = all(isinstance(x, tf.Tensor) and x.dtype.is_floating for x in (y, y_pred))
        is_real = not fits and are_floats and not loss_traits.needs_exact_labels(loss, y, y_pred)
        if indices or not (fits or is_real):
            raise ValueError(_not_blendable(y, y_pred))
        return True

    def _in_either(self, padded: tf.Tensor) -> tf.Tensor:
        return padded | self._pairing.partner_of(padded)

    def _unmixed(self, y: Tensors, y_pred: Tensors, values: tf.Tensor | None) -> tf.Tensor | None:
        """For an output with a label at each timestep, where either row is padding."""
        dense = isinstance(y, tf.Tensor) and isinstance(y_pred, tf.Tensor)
        dense = dense and get_seen(y_pred) is None  # Its mask is not of padding.
        if not dense or (values is not None and len(values.shape) < 2) or len(y.shape) < 2:
            return None
        layers = self._placement.network.layers
        pads_tokens = self._swaps_tokens and any(getattr(p, "mask_zero", False) for p in layers)
        if pads_tokens and len(y_pred.shape) > 2:
            raise ValueError(
                "`mixup` would give a row its partner's padded tokens, and labels for each step "
                "cannot follow. Pass the embedding's name as `at`."
            )
        if (mask := get_mask(y_pred)) is not None:
            fits = len(mask.shape) > 1 and y.shape[: len(mask.shape)].is_compatible_with(mask.shape)
            return self._in_either(~tf.cast(mask, tf.bool)) if fits else None
        # Some versions of Keras drop the mask after an RNN, so the inputs of that length decide.
        steps, found = tf.shape(y)[1], []
        for padded in self._padded if len(y_pred.shape) > 2 else ():
            if padded.shape[1:].is_compatible_with(y.shape[1:2]):
                found.append(on_steps(padded, steps))
        return self._in_either(tf.reduce_any(found, 0)) if found else None


def _weighted_losses(
    loss: keras.Loss,
    y: Tensors,
    y_pred: Tensors,
    weight: tf.Tensor | None,
    values: tf.Tensor,
    pairing: Pairing,
) -> tf.Tensor:
    """`(1 - lambda) w loss(y) + lambda w' loss(y')`, with one call of the loss for each term."""
    divides_by_weight = loss.reduction == "mean_with_sample_weight"
    if weight is None:
        weight = tf.ones_like(values if divides_by_weight else pairing.share)
        other = weight = tf.cast(weight, tf.float32)
    else:
        weight = tf.cast(weight, tf.float32)
        other = pairing.partner_of(weight)
    rank = max(len(values.shape), len(weight.shape))
    share = to_rank(pairing.share, rank)
    weight, other = (1 - share) * to_rank(weight, rank), share * to_rank(other, rank)

    with ThrowawayScope():  # A loss with a state of its own moves it once.
        partners = loss(keras.tree.map_structure(pairing.partner_of, y), y_pred, other)
    own = loss(y, y_pred, weight)
    if not divides_by_weight:
        return own + partners
    part = tf.math.divide_no_nan(tf.reduce_sum(other), tf.reduce_sum(weight + other))
    return own + tf.cast(part, own.dtype) * (partners - own)


def _has_shape_of(y: Tensors, y_pred: Tensors) -> bool:
    """Whether `y` is numbers in the shape of `y_pred`, up to a last axis of 1."""
    if not (isinstance(y, tf.Tensor) and isinstance(y_pred, tf.Tensor)) or y.dtype == tf.string:
        return False
    low, high = sorted((y.shape[1:], y_pred.shape[1:]), key=len)
    return low.is_compatible_with(high[:-1] if len(high) > len(low) and high[-1] == 1 else high)


def _not_blendable(y: Tensors, y_pred: Tensors) -> str:
    labels, outputs = ([x.shape for x in keras.tree.flatten(part)] for part in (y, y_pred))
    return (
        f"`mix='labels'` got class indices, or labels of shape {labels} for outputs of shape "
        f"{outputs}. Halfway between class 0 and class 2 is not class 1. One-hot encode them, or "
        "leave `mix` at 'auto'."
    )
