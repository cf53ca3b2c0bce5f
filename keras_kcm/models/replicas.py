"""Makes a step on several replicas equal a step on one, also when their batches differ in size."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None


class ReplicaShare:
    """This replica's part of the global batch. With one replica, every method is the identity."""

    def __init__(self, rows: tf.Tensor) -> None:
        self._context = tf.distribute.get_replica_context()
        self.replicas = self._context.num_replicas_in_sync
        self._has_rows = rows > 0
        self._fraction: tf.Tensor | float = 1.0
        if self.replicas > 1:
            own = tf.cast(rows, tf.float32)
            self._fraction = tf.math.divide_no_nan(own, self._context.all_reduce("sum", own))

    def reweigh(self, mean_loss: tf.Tensor) -> tf.Tensor:
        """Keras gives every replica the same weight; this gives every example the same."""
        if self.replicas == 1:
            return mean_loss
        return mean_loss * tf.cast(self._fraction * self.replicas, mean_loss.dtype)

    def zero_if_empty(self, value: Gradient) -> Gradient:
        """The statistics of an empty batch are NaN, and so are the gradients through them."""
        if self.replicas == 1 or value is None or isinstance(value, tf.IndexedSlices):
            return value
        return tf.where(self._has_rows, value, tf.zeros_like(value))

    def for_optimizer(
        self, gradients: list[Gradient], optimizer: keras.Optimizer
    ) -> list[Gradient]:
        """Gradients with the same sum, on which `optimizer` acts as it would on one device.

        Keras clips each replica's part, and looks for overflow in the first replica's alone.
        """
        if self.replicas == 1:
            return gradients
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        if inner.gradient_accumulation_steps:
            raise ValueError(
                "Keras's optimisers cannot use `gradient_accumulation_steps` on several replicas. "
                "Raise the batch size, or train on one device. To save memory, pass "
                "`gradient_samples=1`."
            )
        found = {i: self.zero_if_empty(g) for i, g in enumerate(gradients) if g is not None}
        if inner.clipnorm or inner.global_clipnorm or inner.clipvalue:
            # The first replica gets the whole sum, and the others zeros, or NaN after an overflow.
            totals = self._context.all_reduce("sum", found)
            is_first = tf.equal(self._context.replica_id_in_sync_group, 0)
            found = {index: _scaled(total, is_first) for index, total in totals.items()}
        elif inner is not optimizer and found:
            zeros = [tf.cast(tf.reduce_sum(0 * _values(g)), tf.float32) for g in found.values()]
            one_or_nan = 1 + self._context.all_reduce("sum", tf.add_n(zeros))
            first = min(found)
            found[first] = _scaled(found[first], one_or_nan)
        return [found.get(index) for index in range(len(gradients))]

    def pool_statistics(self, norms: Sequence[keras.layers.BatchNormalization]) -> None:
        """Averages the moving statistics, which Keras lets drift apart between replicas."""
        variables = [v for norm in norms for v in (norm.moving_mean, norm.moving_variance)]
        if self.replicas == 1 or not variables:
            return
        parts = [self.zero_if_empty(v * tf.cast(self._fraction, v.dtype)) for v in variables]
        for variable, mean in zip(variables, self._context.all_reduce("sum", parts), strict=True):
            variable.assign(mean)


def reducible(logs: dict[str, Any]) -> dict[str, Any]:
    """Across workers Keras averages each log along axis 0, which a scalar lacks."""
    strategy = tf.distribute.get_strategy()
    across_workers = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) and (
        strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)
    )
    return keras.tree.map_structure(lambda log: log[None], logs) if across_workers else logs


def _values(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _scaled(gradient: tf.Tensor | tf.IndexedSlices, factor: tf.Tensor) -> Gradient:
    values = _values(gradient) * tf.cast(factor, gradient.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values
