"""What a network is trained to do: its labels, loss and metric, and how its outputs are read."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf

from keras_kcm import losses


@dataclasses.dataclass(frozen=True)
class Task:
    """One output per class, or a single one for two classes.

    Attributes:
        logits: False if the network ends in a softmax or a sigmoid.
        hinge: A single output is a margin, trained on the labels -1 and +1.
        one_hot: Several outputs are trained on one-hot labels, which Mixup can blend.
        smoothing: The share of each label that is spread over all classes.
    """

    outputs: int
    logits: bool = True
    hinge: bool = False
    one_hot: bool = False
    smoothing: float = 0.0

    def encode(self, y: tf.Tensor) -> tf.Tensor:
        """From class indices to what the loss takes."""
        if self.outputs > 1:
            return tf.one_hot(y, self.outputs) if self.one_hot else y
        labels = tf.cast(y, tf.float32)[:, None]
        return 2 * labels - 1 if self.hinge else labels

    def loss(self) -> keras.Loss:
        if self.hinge:
            return losses.Hinge()
        if self.outputs == 1:
            return keras.losses.BinaryCrossentropy(self.logits, self.smoothing)
        if self.one_hot:
            return keras.losses.CategoricalCrossentropy(self.logits, self.smoothing)
        return keras.losses.SparseCategoricalCrossentropy(from_logits=self.logits)

    def metric(self) -> keras.Metric | str:
        """Keras's own "accuracy" would cut a single logit at 1/2."""
        if self.outputs > 1:
            return "accuracy"
        return keras.metrics.MeanMetricWrapper(
            lambda y, outputs: tf.cast((y > 0) == self._is_second_class(outputs), tf.float32),
            name="accuracy",
        )

    def classes(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(-1) if self.outputs > 1 else self._is_second_class(outputs[:, 0])

    def _is_second_class(self, outputs: np.ndarray | tf.Tensor) -> np.ndarray | tf.Tensor:
        return outputs > (0 if self.logits else 0.5)
