"""The optimiser of the `quick` recipe."""

import keras
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from keras_kcm._core.keras_internals import variable_index

_MOMENTUM = 0.6
_QUINTIC = 3.4445, -4.7750, 2.0315  # Lifts small singular values towards 1 in few steps.
_ADAM_SHARE = 1 / 8  # Of the learning rate.


class Muon(keras.optimizers.Adam):
    """Muon (Jordan et al. 2024) for the convolutions, and AdamW for the other weights.

    A convolution steps along its orthogonalised momentum. Each is followed by a
    BatchNormalization, so its scale is free and is held at a norm of 1 for each filter on average.
    That takes the place of weight decay, and is what `keras.optimizers.Muon` lacks.
    """

    def __init__(self, learning_rate: float | LearningRateSchedule, decay: float) -> None:
        super().__init__(learning_rate=learning_rate, beta_2=0.99, name="muon")
        self.decoupled_decay = decay

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.directions = self.add_optimizer_variables(variables, "direction")

    def update_step(
        self, gradient: tf.Tensor, variable: keras.Variable, learning_rate: tf.Tensor
    ) -> None:
        if len(variable.shape) != 4:
            rate = _ADAM_SHARE * learning_rate
            if len(variable.shape) > 1 and self.decoupled_decay:
                self.assign_sub(variable, rate * self.decoupled_decay * variable)
            super().update_step(gradient, variable, rate)
            return
        direction = self.directions[variable_index(self, variable)]
        momentum = _MOMENTUM * direction + gradient
        self.assign(direction, momentum)
        filters = variable.shape[-1]
        step = _orthogonalised(tf.reshape(gradient + _MOMENTUM * momentum, [-1, filters]))
        held = filters**0.5 * tf.math.l2_normalize(variable)
        self.assign(variable, held - learning_rate * tf.reshape(step, variable.shape))


def _orthogonalised(matrix: tf.Tensor) -> tf.Tensor:
    """Three Newton-Schulz steps. Each multiplies by a polynomial in the small Gram matrix."""
    a, b, c = _QUINTIC
    matrix = tf.math.l2_normalize(matrix, epsilon=1e-30)
    gram, identity = tf.matmul(matrix, matrix, transpose_a=True), tf.eye(matrix.shape[1])
    product = None
    for _ in range(3):
        factor = a * identity + b * gram + c * gram @ gram
        product = factor if product is None else product @ factor
        gram = factor @ gram @ factor
    return matrix @ product
