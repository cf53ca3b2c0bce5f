"""Writes a SavedModel, and what one of ours tells about itself beside its signatures."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._adapters.agreement import require_agreement
from keras_kcm._adapters.logits import with_candidates
from keras_kcm._adapters.portable import signature_runner
from keras_kcm._core.export_mode import exporting
from keras_kcm._core.graphs import operation_types
from keras_kcm._core.keras_internals import all_layers, saved_root
from keras_kcm._core.types import Tensors


def write(
    model: keras.Model, serve: Any, folder: Path, names: list[str] | None, examples: Tensors
) -> None:
    with exporting():
        traced, saved = serve.get_concrete_function(), archive(model, serve)
        annotate(saved_root(saved), model, serve)
        if names:
            saved.add_endpoint("class_names", lambda: {"class_names": tf.constant(names)}, [])
            # TF Serving's REST API cannot call a signature that has no inputs.
            saved.add_endpoint(
                "class_name",
                lambda index: {"class_name": tf.gather(tf.constant(names), index)},
                [tf.TensorSpec((None,), tf.int64, "index")],
            )
        saved.write_out(str(folder), verbose=False)
    require_agreement(model, traced, signature_runner(folder, traced), examples)


def archive(model: keras.Model, serve: Any) -> keras.export.ExportArchive:
    saved = keras.export.ExportArchive()
    saved.track(model)
    saved.add_endpoint("serve", serve)
    return saved


def annotate(root: tf.Module, model: keras.Layer, serve: Any) -> None:
    """Adds `supports_jit()` for `Reusable`, and `with_logits(inputs)` for the attacks.

    A saved graph no longer shows which layers XLA cannot compile, and its softmax rounds to 0 and
    1, where there is no gradient.
    """
    compiles = all(layer.supports_jit for layer in all_layers(model))
    compiles &= "NonDeterministicInts" not in operation_types(serve.get_concrete_function().graph)
    root.supports_jit = tf.function(
        lambda: tf.constant(compiles), input_signature=[], autograph=False
    )
    forward = with_candidates(lambda *inputs: model(*inputs, training=False))
    with_logits = tf.function(forward, input_signature=serve.input_signature, autograph=False)
    if with_logits.get_concrete_function().structured_outputs[1]:
        root.with_logits = with_logits
