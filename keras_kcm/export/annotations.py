"""What a SavedModel of ours tells about itself, beside its signatures."""

import keras
import tensorflow as tf

from keras_kcm._adapters.logits import with_candidates
from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.types import Specs


def annotate(root: tf.Module, model: keras.Layer, specs: list[Specs]) -> None:
    """Adds `supports_jit()` for `Reusable`, and `with_logits(inputs)` for the attacks.

    A saved graph no longer shows which layers XLA cannot compile, and its softmax rounds to 0 and
    1, where there is no gradient.
    """
    compiles = all(layer.supports_jit for layer in all_layers(model))
    root.supports_jit = tf.function(
        lambda: tf.constant(compiles), input_signature=[], autograph=False
    )
    forward = with_candidates(lambda *inputs: model(*inputs, training=False))
    with_logits = tf.function(forward, input_signature=specs, autograph=False)
    if with_logits.get_concrete_function().structured_outputs[1]:
        root.with_logits = with_logits
