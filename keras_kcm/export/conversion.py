"""What to tell a user whose model a converter fails on, or gets wrong."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._core.errors import UsageError
from keras_kcm._core.keras_internals import all_layers
from keras_kcm.layers._network.preprocessor import Preprocessed, has_preprocessor

MISTRANSLATED = (
    "The converter changes what a layer does; ONNX's does so for resizing by area and for a "
    'stateful RNN. Replace that layer, or export with `format="tf_saved_model"`.'
)


@contextlib.contextmanager
def explained(format: str, model: keras.Model, serve: Any) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # The converters and runtimes share no base class.
        specs = list(serve.input_signature)
        remedy = 'The format may lack an operation; `format="tf_saved_model"` has them all.'
        recurrent = any(isinstance(layer, keras.layers.RNN) for layer in all_layers(model))
        if recurrent and not all(s.shape.is_fully_defined() for s in tf.nest.flatten(specs)):
            shapes = tf.nest.map_structure(lambda s: tuple(n or 1 for n in s.shape), specs)
            remedy = (
                "A recurrent layer needs every size to be known, that of the batch too: pass "
                f"`input_signature`, with a `tf.TensorSpec` for each of the shapes {shapes}."
            )
        elif any(map(has_preprocessor, all_layers(model))) or isinstance(model, Preprocessed):
            remedy += (
                " If the operation is the preprocessor's, as a bicubic resize is, set "
                "`task.preprocessor = None` and preprocess in the client."
            )
        raise RuntimeError(
            f"The model could not be converted to {format} and run there, so nothing was written. "
            f"{remedy} Cause: {str(error)[:2000]}"
        ) from error
