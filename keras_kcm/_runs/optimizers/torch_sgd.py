"""The optimiser of the KCM paper's CIFAR recipe."""

import keras
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from keras_kcm._core.keras_internals import variable_index


class TorchSGD(keras.optimizers.Optimizer):
    """SGD with momentum 0.9 as PyTorch has it, which the KCM paper's recipe uses.

    Weight decay is added to every gradient ahead of the momentum, and the learning rate multiplies
    the velocity afterwards. Keras's SGD differs in both.
    """

    def __init__(self, learning_rate: float | LearningRateSchedule, decay: float) -> None:
        super().__init__(learning_rate=learning_rate, name="torch_sgd")
        self.coupled_decay = decay

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(
        self, gradient: tf.Tensor, variable: keras.Variable, learning_rate: tf.Tensor
    ) -> None:
        velocity = self.velocities[variable_index(self, variable)]
        step = 0.9 * velocity + gradient + self.coupled_decay * variable
        self.assign(velocity, step)
        self.assign_sub(variable, keras.ops.cast(learning_rate, variable.dtype) * step)
