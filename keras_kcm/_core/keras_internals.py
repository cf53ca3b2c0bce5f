"""Every use of Keras's private API. `tests/test_keras_internals.py` notices when one breaks."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


def get_mask(tensor: Any) -> Any:
    """The mask on a tensor. A model's `compute_mask` does not report its output's mask."""
    return getattr(tensor, "_keras_mask", None)


def with_mask(tensor: Any, mask: Any) -> Any:
    """Attaches a mask, which is the only way to hand one to a compiled loss."""
    if mask is not None:
        tensor._keras_mask = mask
    return tensor


def get_logits(probabilities: Any) -> Any:
    """The logits that softmax and sigmoid leave on their output, for a stable cross-entropy."""
    if tf.is_symbolic_tensor(probabilities) and probabilities.op.type in ("Softmax", "Sigmoid"):
        return probabilities.op.inputs[0]
    return getattr(probabilities, "_keras_logits", None)


def with_logits(probabilities: Any, logits: Any) -> Any:
    """Attaches logits. Without them cross-entropy clips, and confident errors get no gradient."""
    probabilities._keras_logits = logits
    return probabilities


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and all layers within it. Only models list theirs in public."""
    return layer._flatten_layers()


def enclosing_scope() -> keras.StatelessScope | None:
    """The `StatelessScope` in force, if any. Keras tells only a new scope which that is."""
    with keras.StatelessScope(initialize_variables=False) as scope:
        return scope.original_scope


def variable_index(optimizer: keras.Optimizer, variable: Any) -> int:
    """Where an optimiser keeps a variable's state. Keras's own optimisers look it up this way."""
    return optimizer._get_variable_index(variable)


def throwaway_scope(values: Sequence[tuple[keras.Variable, Any]]) -> keras.StatelessScope:
    """A scope that discards updates and `add_loss` terms.

    `StatelessScope` hides the values set by an enclosing scope, so they are copied in.
    """
    scope = keras.StatelessScope(values, initialize_variables=False)
    if (enclosing := enclosing_scope()) is not None:
        scope.state_mapping = {**enclosing.state_mapping, **scope.state_mapping}
    return scope


class BuildFromLocalBatch(keras.Model):
    """Lets `fit` and `evaluate` start under any `tf.distribute` strategy.

    To find the input shapes, Keras averages the first batch over the replicas. That fails across
    workers, and when the replicas' batches differ in size. One local batch serves as well.
    """

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        if self.distribute_strategy.num_replicas_in_sync > 1 and iterator is not None:
            for _, _, batches in iterator:
                data_batch = keras.tree.map_structure(self._first_local, next(batches))
                break
            iterator = None
        super()._maybe_symbolic_build(iterator=iterator, data_batch=data_batch)

    def _first_local(self, value: Any) -> Any:
        if isinstance(value, tf.distribute.DistributedValues):
            return self.distribute_strategy.experimental_local_results(value)[0]
        return value
