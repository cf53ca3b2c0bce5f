"""A layer's random stream: its own on every replica, and saved with the weights."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core import arguments
from keras_kcm.noise.sampling import fold_in


class SeededLayer(keras.Layer):
    """The base of the layers that draw random numbers."""

    def __init__(self, seed: int | None, **kwargs: Any) -> None:
        # Inputs keep their precision until the noise is in.
        super().__init__(**{"autocast": False, **kwargs})
        self.seed = None if seed is None else arguments.count("seed", seed, minimum=0)
        self._generator = keras.random.SeedGenerator(None if seed is None else self.seed)

    def _next_seed(self) -> tf.Tensor:
        seed = tf.cast(self._generator.next(), tf.int32)
        # Replicas hold copies of one generator, and would otherwise all draw the same numbers.
        context = tf.distribute.get_replica_context()
        return fold_in(seed, context.replica_id_in_sync_group if context else 0)

    def _stored_variables(self) -> dict[str, keras.Variable]:
        return {"seed_state": self._generator.state}

    def save_own_variables(self, store: Any) -> None:
        for name, variable in self._stored_variables().items():
            store[name] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        variables = self._stored_variables()
        expected = {name: tuple(variable.shape) for name, variable in variables.items()}
        found = {name: store[name].shape for name in store.keys()}  # noqa: SIM118 (not a dict)
        if found != expected:
            raise ValueError(
                f"Layer '{self.name}' holds {expected}, but the file holds {found}. Build it with "
                "the noise, `inference` and `inference_samples` that it was saved with."
            )
        for name, variable in variables.items():
            variable.assign(np.asarray(store[name]))
