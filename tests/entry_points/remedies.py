"""What a user does about each refusal of an entry point, as its message advises."""

from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_kcm._core.keras_internals import all_layers
from tests.models.zoo import BATCH, InNumPy


def with_options(**options):
    return lambda base, given: (base, given | options)


def in_a_saved_model(base, options):
    return base, options | {"format": "tf_saved_model"}


def with_known_sizes(base, options):
    specs = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), base.x)
    if len(flat := keras.tree.flatten(specs)) == 1:
        specs = tf.TensorSpec(flat[0].shape, base.model.inputs[0].dtype)
    return base, options | {"input_signature": [specs]}


def frozen(base, options):
    base.model.trainable = False
    return base, options


def of_the_first_step(base, options):
    first = layers.Lambda(lambda y: y[:, 0] if len(y.shape) == 3 else ops.mean(y, (1, 2)))
    model = keras.Sequential([keras.Input(base.x.shape[1:]), base.model, first])
    own = {"noise": lambda scale: scale, "options": {}} if base.options else {}
    return replace(base, model=model, **own), options


def with_one_input(base, options):
    """The quantities side by side, and the other inputs of the first example as constants."""
    flat = [np.asarray(x) for x in keras.tree.flatten(base.x)]
    quantities = [x.reshape(BATCH, -1) for x in flat if x.dtype.kind == "f"]
    ends = np.cumsum([x.shape[1] for x in quantities])

    class Joined(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = base.model

        def call(self, rows):
            columns = iter(ops.split(rows, ends[:-1].tolist(), 1) if len(ends) > 1 else [rows])
            parts = [
                ops.reshape(next(columns), (-1, *x.shape[1:]))
                if x.dtype.kind == "f"
                else tf.tile(x[:1], [tf.shape(rows)[0], 1])
                for x in flat
            ]
            return self.inner(keras.tree.pack_sequence_as(base.x, parts))

    model, x = Joined(), np.hstack(quantities)
    model(x)
    return replace(base, model=model, x=x, noisy=None, at=None), options


def after_the_embedding(base, options):
    embedding, *rest = base.model.layers
    x = embedding(base.x).numpy()
    model = keras.Sequential([keras.Input(x.shape[1:]), *rest])
    return replace(base, model=model, x=x, at=None), options


def rebuilt(change):
    """A copy with the same weights, whose layers are what `change` makes of them, if anything."""

    def remedy(base, options):
        steps = [change(layer) or layer for layer in base.model.layers]
        model = keras.Sequential([keras.Input(base.x.shape[1:]), *steps])
        model.set_weights(base.model.get_weights())
        return replace(base, model=model), options

    return remedy


def _stateless(layer):
    if isinstance(layer, layers.RNN):
        return type(layer).from_config(layer.get_config() | {"stateful": False})
    return None


def _in_a_graph(layer):
    return isinstance(layer, InNumPy) and layers.Lambda(lambda x: x * ops.round(ops.max(x)))


def _of_any_batch(layer):
    return isinstance(layer, layers.Lambda) and layers.Lambda(lambda x: ops.reshape(x, (-1, 2, 2)))


def deterministic(base, options):
    steps = [p for p in all_layers(base.model) if isinstance(p, layers.Dense)]
    return replace(base, model=keras.Sequential([keras.Input(base.x.shape[1:]), *steps])), options


def as_a_model_of_its_own(base, options):
    model = keras.Sequential([keras.Input(base.x.shape[1:]), base.model.left, layers.Identity()])
    return replace(base, model=model), options


# By the words of the advice.
REMEDIES = {
    "pass `input_signature`": with_known_sizes,
    "shape in `input_signature`": with_known_sizes,
    '`format="tf_saved_model"`': in_a_saved_model,
    "`trainable = False`": frozen,
    "Export `model.base`": with_options(unwrapped=True),
    "returns `(n, classes)`": of_the_first_step,
    "constant inside the model": with_one_input,
    "Pass `noise=`": with_options(noise=1e-7),
    "the part after": after_the_embedding,
    "`stateful=False`": rebuilt(_stateless),
    "with `keras.ops`": rebuilt(_in_a_graph),
    "any number of rows": rebuilt(_of_any_batch),
    "`batch_size=1`": with_options(batch_size=1),
    "a deterministic base": deterministic,
    "as a model of their own": as_a_model_of_its_own,
}
