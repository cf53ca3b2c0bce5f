"""How a resume knows a user's model: by what it computes, and by its starting weights."""

import keras
import tensorflow as tf

from keras_kcm._core import digests, graphs
from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.types import Tensors
from keras_kcm.layers._network.inputs import conform, declared_inputs
from keras_kcm.layers._network.network import Network

MODEL, WEIGHTS, DRAWN = "the model", "the starting weights", "the starting weights that it draws"
OPTIMIZER, LOSS = "the optimiser", "the loss or the metrics"
BY_VERSION = MODEL, OPTIMIZER, LOSS, DRAWN  # Each version of Keras may trace and draw its own way.


def of_weights(model: keras.Model) -> str:
    return digests.digest(model.get_weights())


def of_model(model: keras.Model, examples: Tensors) -> tuple[str, bool]:
    """The digest of a pass in both modes, and whether that calls Python code, which it lacks."""
    inputs = keras.tree.map_structure(tf.constant, conform(examples, declared_inputs(model)))
    network = Network(model).function

    def both(x: Tensors) -> Tensors:
        kept = [weight.constraint(weight) for weight in model.weights if weight.constraint]
        return network(x, training=True), network(x, training=False), model.losses, kept

    specs = keras.tree.map_structure(tf.TensorSpec.from_tensor, inputs)
    traced = tf.function(both).get_concrete_function(specs)
    words = [part.get_vocabulary() for part in all_layers(model) if hasattr(part, "get_vocabulary")]
    flags = [weight.trainable for weight in model.weights]
    calls_python = any("PyFunc" in name for name in graphs.operation_types(traced.graph))
    return digests.digest(digests.of_graph(traced), words, flags), calls_python


def of_optimizer(optimizer: keras.Optimizer, model: keras.Model) -> str:
    """Of one update. No config has a schedule's code, or the weights that decay spares."""

    def update() -> None:
        weights = model.trainable_weights
        optimizer.apply(list(map(tf.convert_to_tensor, weights)), weights)

    traced = tf.function(lambda: tf.distribute.get_strategy().run(update)).get_concrete_function()
    scalars = [variable.numpy() for variable in optimizer.variables if variable.ndim == 0]
    return digests.digest(digests.of_graph(traced), scalars)


def has_its_own_schedule(optimizer: keras.Optimizer) -> bool:
    """Whether its rate comes from the user's Python."""
    parts = vars(getattr(optimizer, "inner_optimizer", optimizer)).values()
    modules = (getattr(part, "__module__", None) or "" for part in filter(callable, parts))
    return not all(module.startswith("keras.") for module in modules)
