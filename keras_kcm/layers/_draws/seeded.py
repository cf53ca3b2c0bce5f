"""A layer's random stream: its own on every replica, and saved with the weights."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core import arguments
from keras_kcm._core.export_mode import is_exporting_inference
from keras_kcm._core.keras_internals import under_xla
from keras_kcm.noise.sampling import fold_in


class SeededLayer(keras.Layer):
    """The base of the layers that draw random numbers."""

    # Traced steps and stored offsets hold on to these, and would not follow an assignment.
    _CONSTANT: tuple[str, ...] = ("seed",)

    def __init__(self, seed: int | None, **kwargs: Any) -> None:
        # Inputs keep their precision until the noise is in.
        super().__init__(**{"autocast": False, **kwargs})
        self.seed = None if seed is None else arguments.count("seed", seed, minimum=0)
        self._generator = keras.random.SeedGenerator(None if seed is None else self.seed)
        self._load_failure = ""

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._CONSTANT and hasattr(self, name):
            raise AttributeError(
                f"`{name}` cannot change once a {type(self).__name__} is made. Make a new one, and "
                "wrap the same base again: its weights are shared."
            )
        super().__setattr__(name, value)

    def _reseed(self, seed: int) -> None:
        object.__setattr__(self, "seed", seed)
        self._generator.state.assign([seed, 0])

    def _next_seed(self) -> tf.Tensor:
        if not tf.executing_eagerly() and is_exporting_inference():
            return self._unstored_seed()
        seed = tf.cast(self._generator.next(), tf.int32)
        # Replicas hold copies of one generator, and would otherwise all draw the same numbers.
        context = tf.distribute.get_replica_context()
        if under_xla() and (context is None or context.num_replicas_in_sync == 1):
            return seed  # XLA takes long to compile each random operation.
        return fold_in(seed, context.replica_id_in_sync_group if context else 0)

    def _unstored_seed(self) -> tf.Tensor:
        """From a stored seed, every process that loads an export would replay the same draws."""
        if under_xla():
            raise ValueError(
                f"Layer '{self.name}' draws fresh noise in an export, which XLA cannot compile. "
                'Wrap the same trained base with `inference="fixed"`, or export without XLA.'
            )
        return tf.raw_ops.NonDeterministicInts(shape=[2], dtype=tf.int32)

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        store["seed_state"] = self._generator.state.numpy()

    def load_own_variables(self, store: Mapping[str, np.ndarray]) -> None:
        if "seed_state" not in set(store.keys()):
            # Keras tries a layer that failed under its other names, and reports the last failure.
            raise ValueError(
                self._load_failure
                or f"The file has nothing for the {type(self).__name__} layer '{self.name}'. Load "
                "it into a model like the one that saved it, and wrap the base afterwards."
            )
        self._load_failure = ""
        self._generator.state.assign(np.asarray(store["seed_state"]))


def reseed(layer: SeededLayer, seed: int) -> None:
    """Makes a built layer what it would be had it been made with `seed`, keeping its traces."""
    layer._reseed(seed)
