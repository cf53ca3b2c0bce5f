"""Many short fits of one tiny network, for which compiling would cost more than training."""

from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from keras_kcm.models import KCM


class Refitter:
    """Keeps one compiled model, and puts it back to the start of any seed.

    Args:
        build: Returns the compiled `KCM` for a seed. Seeds may differ in their variables only.
    """

    def __init__(self, build: Callable[[int], KCM]) -> None:
        self._build = build
        self._model: KCM
        self._starts: dict[int, list[np.ndarray]] = {}

    def fit(
        self, seed: int, x: np.ndarray, y: np.ndarray, batch_size: int, stages: int, steps: int
    ) -> Iterator[float]:
        """Trains afresh, and yields the mean loss after each of `stages` runs of `steps` steps."""
        self._restart(seed)
        sizes = [min(batch_size, len(x) - start) for start in range(0, len(x), batch_size)]
        rng, epochs = np.random.default_rng(seed), -(-stages * steps // len(sizes))
        order = rng.permuted(np.tile(np.arange(len(x)), (epochs, 1)), axis=1)
        arrays = x[order].astype(np.float32), y[order].astype(np.float32)
        batches = iter(tf.data.Dataset.from_tensor_slices(arrays).rebatch(sizes))
        for _ in range(stages):
            self._model.reset_metrics()
            yield float(self._train(batches, tf.constant(steps)))

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The single output of the model as it now stands."""
        return self._predict(np.asarray(x, np.float32)).numpy()[:, 0].astype(np.float64)

    def _restart(self, seed: int) -> None:
        if seed not in self._starts:
            keras.utils.set_random_seed(seed)
            fresh = self._build(seed)
            fresh.optimizer.build(fresh.trainable_variables)
            self._starts[seed] = [variable.numpy() for variable in _state(fresh)]
            if len(self._starts) == 1:
                self._compile(fresh)
        for variable, value in zip(_state(self._model), self._starts[seed], strict=True):
            variable.assign(value)

    def _compile(self, model: KCM) -> None:
        step = tf.function(model.train_step, jit_compile=True, reduce_retracing=True)

        @tf.function
        def train(batches: tf.data.Iterator, steps: tf.Tensor) -> tf.Tensor:
            loss = step(next(batches))["loss"]
            for _ in tf.range(steps - 1):
                loss = step(next(batches))["loss"]
            return loss

        self._model, self._train = model, train
        self._predict = tf.function(model, input_signature=[tf.TensorSpec(model.input_shape)])


def _state(model: KCM) -> list[keras.Variable]:
    return [*model.variables, *model.optimizer.variables]
