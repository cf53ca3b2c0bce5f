"""What a resume must tell apart, although no config does."""

import keras
import pytest
import tensorflow as tf

from keras_kcm._compare import fitted_trials
from keras_kcm._compare.judge import Judge
from keras_kcm._core import digests
from keras_kcm._runs.copies import Copies
from tests.compare.problems import X
from tests.helpers import dense_net


def stock_schedule(value):
    schedule = keras.optimizers.schedules.ExponentialDecay(value, 1, 0.5)
    return digests.of_code(keras.callbacks.LearningRateScheduler(lambda epoch: schedule(epoch)))


def tensor_and_keyword(value):
    factor = tf.constant(value)

    def by_keyword(epoch, *, rate=value):
        return rate

    return digests.of_code(lambda: factor), digests.of_code(by_keyword)


def own_schedule(value):
    class Schedule(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return value

        def get_config(self):
            return {}

    return fitted_trials._digest(keras.optimizers.SGD(Schedule()), dense_net())


def decay(value):
    optimizer = keras.optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_names=["bias" if value > 0.5 else "kernel"])
    return fitted_trials._digest(optimizer, dense_net())


def constraint(value):
    class Clip(keras.constraints.Constraint):
        def __call__(self, weight):
            return keras.ops.clip(weight, -value, value)

    return Copies(lambda: dense_net(kernel_constraint=Clip())).sample(X[:2])[1]


def judged(loss):
    return Judge({"loss": loss}, dense_net(4, 4), (X[:2], X[:2]), None, "auto").digest


def variable_in_a_loss(value):
    quantile = keras.Variable(value)
    return judged(lambda y, outputs: quantile * abs(y - outputs))


def python_in_a_loss(value):
    def loss(y, outputs):
        scaled = tf.numpy_function(lambda errors: value * errors, [y - outputs], tf.float32)
        return tf.ensure_shape(scaled, outputs.shape)

    return judged(loss)


@pytest.mark.parametrize(
    "digest",
    [
        stock_schedule,
        tensor_and_keyword,
        own_schedule,
        decay,
        constraint,
        variable_in_a_loss,
        python_in_a_loss,
    ],
)
def test_a_digest_changes_with_the_value_alone(digest):
    first, again, other = (keras.tree.flatten(digest(value)) for value in (0.1, 0.1, 0.9))
    assert first == again and all(a != b for a, b in zip(first, other, strict=True))
