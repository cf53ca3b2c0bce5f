"""Checked exports for inference: SavedModel, LiteRT and ONNX."""

import os
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._adapters.portable import for_a_cpu, serving_function
from keras_kcm._adapters.signature import as_predicted, signature
from keras_kcm._adapters.unwrap import needing_a_graph
from keras_kcm._core import arguments
from keras_kcm._core.errors import UsageError
from keras_kcm._core.export_mode import exporting
from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.staging import staged
from keras_kcm._core.types import Specs, Tensors
from keras_kcm.export import litert, onnx, saved_model
from keras_kcm.layers.kernel_convoluted import KernelConvoluted

_WRITERS: dict[str, tuple[Any, str | None]] = {
    "tf_saved_model": (saved_model.write, None),
    "litert": (litert.write, ".tflite"),
    "onnx": (onnx.write, ".onnx"),
}
FORMATS = tuple(_WRITERS)


def export_model(
    model: keras.Model,
    path: str | os.PathLike[str],
    format: str = "tf_saved_model",
    *,
    input_signature: Specs = None,
    class_names: Sequence[str] | None = None,
    examples: Tensors = None,
    verbose: bool | None = None,
    **options: Any,
) -> None:
    """Exports the inference pass of any Keras model, for any batch size that the model takes.

    Unlike `keras.Model.export`, it runs the result in its own runtime and compares it with the
    model before moving it to `path`. A failed export leaves an earlier one whole, and nothing but
    an earlier export is replaced. The result serves on a CPU, and returns float32 for 16-bit
    outputs. LiteRT files use built-in operations only. LiteRT and ONNX files compute in float32,
    also for a mixed-precision model. A KerasHub task keeps its preprocessor, except that those two
    formats take a text task's token ids.

    Args:
        model: A built Keras model.
        path: A local folder for `"tf_saved_model"`, or a `.tflite` or `.onnx` file.
        format: `"tf_saved_model"`, `"litert"` or `"onnx"`.
        input_signature: As in `keras.Model.export`. Default: the model's inputs.
        class_names: One for each output column, or two for a single output. A SavedModel gains the
            signatures `class_names` and `class_name`, a LiteRT file an appended zip with
            `labels.txt`, and an ONNX file a `class_names` metadata entry in JSON.
        examples: A batch of inputs to compare the export on. Default: those of a
            `representative_dataset`, or else made-up ones.
        verbose: Print one line when done, unless False.
        **options: For LiteRT, attributes of `tf.lite.TFLiteConverter` such as `optimizations`.
            For ONNX, `opset_version`.

    Raises:
        ValueError: If the export answers otherwise than the model; and for LiteRT and ONNX, if a
            layer has `inference="random"`.
        RuntimeError: If LiteRT or ONNX cannot convert or run the model.
    """
    arguments.choice("format", format, FORMATS)
    # Only TensorFlow has the operations of a tokenizer.
    specs = signature(model, input_signature, text=format == "tf_saved_model")
    model = as_predicted(model)
    if format != "tf_saved_model":
        _refuse_random(model, format)
    write, suffix = _WRITERS[format]
    serve = serving_function(lambda *inputs: model(*inputs, training=False), specs)
    # LiteRT and ONNX Runtime lack CPU kernels for mixed precision.
    with for_a_cpu(model, float32=format != "tf_saved_model"):
        with exporting(), needing_a_graph(model, specs[0]):
            serve.get_concrete_function()
        names = None if class_names is None else _checked_names(class_names, serve)
        with staged(path, suffix) as scratch:
            write(model, serve, scratch, names, examples, **options)
    if verbose is not False:
        print(f"Exported '{model.name}' to '{path}' as {format}.")


def _refuse_random(model: keras.Model, format: str) -> None:
    for layer in all_layers(model):
        smooths = isinstance(layer, KernelConvoluted) and layer.inference_noise is not None
        if smooths and layer.inference == "random":
            raise UsageError(layer.random_export_error(format))


def _checked_names(class_names: Sequence[str], serve: Any) -> list[str]:
    names = [str(name) for name in class_names]
    outputs = tf.nest.flatten(serve.get_concrete_function().structured_outputs)
    shapes = [output.shape for output in outputs]
    if isinstance(class_names, str) or len(names) not in [max(s[-1] or 0, 2) for s in shapes]:
        raise ValueError(f"Got {len(names)} `class_names` for outputs of shape {shapes}.")
    if any("\n" in name for name in names):
        raise UsageError("`class_names` are stored one to a line, and cannot hold line breaks.")
    return names
