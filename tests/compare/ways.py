"""Ways in which people work with a model. Each function builds the same `Way` at every call."""

import contextlib
import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.compare.problems import X, Y, stream

TRAIN, HELD_OUT = slice(96), slice(96, None)
WORDS = [f"{'good' if y else 'bad'} film number{i}" for i, y in enumerate(Y)]


@dataclasses.dataclass
class Way:
    """Arrays are one batch, so that their order does not matter.

    Attributes:
        data: From rows to the arguments `x` and `y`.
        fit: Other arguments of both `fit` and `compare`.
        options: Those of `compare` alone.
        extras: Variables outside the model that must also end as they began.
    """

    model: keras.Model
    data: Any = lambda rows: (X[rows], Y[rows])
    fit: dict = dataclasses.field(default_factory=lambda: {"batch_size": 96})
    options: dict = dataclasses.field(default_factory=dict)
    extras: tuple = ()


def network(*front, shape=(4,), dtype=None):
    hidden = [layers.Dense(6, "tanh", name="hidden"), layers.BatchNormalization(momentum=0.5)]
    steps = [*front, *hidden, layers.Dense(2, "softmax", name="head")]
    return keras.Sequential([keras.Input(shape, dtype=dtype), *steps])


def compiled(model, optimizer=None, **options):
    optimizer = optimizer or keras.optimizers.Adam(0.02, epsilon=1e-3)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def with_callback(model, callback):
    return Way(model, fit={"batch_size": 96, "callbacks": [callback]})


def loaded_weights():
    model = compiled(network())
    model.fit(*stream(X[TRAIN], Y[TRAIN], size=96).get_single_element(), epochs=20, verbose=0)
    return Way(compiled(model, keras.optimizers.SGD(1e-3)))


def frozen_parts():
    model = network(keras.Sequential([layers.Dense(4), layers.BatchNormalization()]))
    model.layers[0].trainable = False
    model.get_layer("head").kernel.trainable = False
    return Way(compiled(model))


def lora():
    model = network()
    model.get_layer("hidden").enable_lora(2)
    return Way(compiled(model))


def adapted_layers():
    words = layers.TextVectorization(output_mode="tf_idf", name="words")
    words.adapt(WORDS[TRAIN])
    model = compiled(network(words, shape=(), dtype="string"))
    return Way(model, lambda rows: (tf.constant(WORDS[rows]), Y[rows]), options={"at": "hidden"})


def a_schedule_without_a_config():
    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.5 ** keras.ops.cast(step + 1, "float32")

    optimizer = keras.optimizers.SGD(Halving(), 0.5, weight_decay=0.5, use_ema=True)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return Way(compiled(network(), optimizer))


class Gate(keras.Layer):
    def build(self, _):
        self.opening = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        return self.opening * x


def a_callback_that_holds_a_layer():
    gate = Gate()

    def ramp(epoch, logs):
        gate.opening.assign_add(0.5)

    callback = keras.callbacks.LambdaCallback(on_epoch_begin=ramp)
    return with_callback(compiled(network(gate)), callback)


def a_callback_that_holds_the_optimiser():
    model = compiled(network())

    def slower(epoch, logs):
        model.optimizer.learning_rate = 0.5 * model.optimizer.learning_rate

    return with_callback(model, keras.callbacks.LambdaCallback(on_epoch_end=slower))


def a_callback_that_unfreezes_and_counts():
    class Unfreezing(keras.callbacks.Callback):
        def __init__(self):
            self.losses = []

        def on_epoch_end(self, epoch, logs):
            self.losses.append(logs["val_loss"])
            if len(self.losses) == 1:
                self.model.layers[0].trainable = True
                compiled(self.model, keras.optimizers.SGD(0.1))
                self.model.make_train_function()

    model = network()
    model.layers[0].trainable = False
    return with_callback(compiled(model), Unfreezing())


def callbacks_that_remember():
    class Decay:
        rate = 0.2

        def __call__(self, epoch):
            self.rate /= 2
            return self.rate

    class Once(keras.callbacks.Callback):
        def __init__(self):
            self.state = {"seen": set()}

        def on_epoch_begin(self, epoch, logs):
            self.model.stop_training = epoch in self.state["seen"]
            self.state["seen"].add(epoch)

    callbacks = [keras.callbacks.LearningRateScheduler(Decay()), Once()]
    return Way(compiled(network()), fit={"batch_size": 96, "callbacks": callbacks})


def a_variable_in_the_loss():
    weight, model = keras.Variable(1.0), network()

    def loss(y, outputs):
        return weight * keras.losses.sparse_categorical_crossentropy(y, outputs)

    class Raising(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            weight.assign_add(1.0)

    model.compile("sgd", loss, metrics=["accuracy"])
    return dataclasses.replace(with_callback(model, Raising()), extras=(weight,))


def tf_data_with_dropout():
    model = compiled(network(layers.Dropout(0.3)), steps_per_execution=4)
    fit = {"class_weight": {0: 1.0, 1: 3.0}}
    return Way(model, lambda rows: (stream(X[rows], Y[rows]), None), fit)


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, size):
        super().__init__()
        self.x, self.y, self.size = x, y, size

    def __len__(self):
        return -(-len(self.x) // self.size)

    def __getitem__(self, index):
        rows = slice(index * self.size, (index + 1) * self.size)
        return self.x[rows], self.y[rows]


def a_py_dataset():
    return Way(compiled(network()), lambda rows: (Batches(X[rows], Y[rows], 96), None), {})


def no_targets():
    class Reconstruction(keras.Layer):
        def call(self, x, outputs):
            self.add_loss(keras.ops.mean((x - outputs) ** 2))
            return outputs

    x = keras.Input((4,))
    model = keras.Model(x, Reconstruction()(x, layers.Dense(4)(layers.Dense(2)(x))))
    model.compile(keras.optimizers.SGD(0.1))
    return Way(model, lambda rows: (X[rows], None))


def a_strategy():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(2, "softmax")])
    return Way(compiled(model))


WAYS = [loaded_weights, frozen_parts, lora, adapted_layers, a_schedule_without_a_config]
WAYS += [a_callback_that_holds_a_layer, a_callback_that_holds_the_optimiser]
WAYS += [a_callback_that_unfreezes_and_counts, a_variable_in_the_loss, tf_data_with_dropout]
WAYS += [callbacks_that_remember, a_py_dataset, no_targets, a_strategy]


def built(way, strategy):
    keras.utils.set_random_seed(1)
    with strategy.scope() if way is a_strategy else contextlib.nullcontext():
        return way()


def state(way):
    """All that a user could see of their model and its optimiser."""
    model = way.model
    if not model.optimizer.built:
        with model.distribute_strategy.scope():
            model.optimizer.build(model.trainable_variables)
    variables = [*model.variables, *model.optimizer.variables, *way.extras]
    flags = [part.trainable for part in (*model.layers, *model.weights)]
    return [np.asarray(variable.numpy()).tolist() for variable in variables], flags
