"""Makes a step on several replicas equal a step on one, also when their batches differ in size."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


class ReplicaShare:
    """This replica's part of the global batch. With one replica, every method is the identity."""

    def __init__(self, rows: tf.Tensor) -> None:
        self._context = tf.distribute.get_replica_context()
        self.replicas = self._context.num_replicas_in_sync
        self._has_rows = rows > 0
        self._fraction: Any = 1.0
        if self.replicas > 1:
            own = tf.cast(rows, tf.float32)
            self._fraction = tf.math.divide_no_nan(own, self._context.all_reduce("sum", own))

    def reweigh(self, mean_loss: tf.Tensor) -> tf.Tensor:
        """Keras gives every replica the same weight; this gives every example the same."""
        if self.replicas == 1:
            return mean_loss
        return mean_loss * tf.cast(self._fraction * self.replicas, mean_loss.dtype)

    def zero_if_empty(self, value: Any) -> Any:
        """The statistics of an empty batch are NaN, and so are the gradients through them."""
        if self.replicas == 1 or value is None or isinstance(value, tf.IndexedSlices):
            return value
        return tf.where(self._has_rows, value, tf.zeros_like(value))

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
