"""Checked exports for inference: SavedModel, LiteRT and ONNX."""

import contextlib
import importlib
import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._adapters.signature import signature
from keras_kcm._core import arguments
from keras_kcm._core.errors import UsageError
from keras_kcm._core.keras_internals import all_layers, saved_root
from keras_kcm._core.staging import staged
from keras_kcm._core.types import Specs
from keras_kcm.export.annotations import annotate
from keras_kcm.layers.kernel_convoluted import KernelConvoluted

_SUFFIXES = {"tf_saved_model": None, "litert": ".tflite", "onnx": ".onnx"}
FORMATS = tuple(_SUFFIXES)


def export_model(
    model: keras.Model,
    path: str | os.PathLike[str],
    format: str = "tf_saved_model",
    *,
    input_signature: Specs = None,
    class_names: Sequence[str] | None = None,
    verbose: bool | None = None,
    **options: Any,
) -> None:
    """Exports the inference pass of any Keras model, for any batch size that the model takes.

    Unlike `keras.Model.export`, it opens the result before moving it to `path`, so a failed export
    leaves an earlier one whole, and it replaces nothing but an earlier export. LiteRT files use
    built-in operations only. LiteRT and ONNX files compute in float32, also for a mixed-precision
    model, and are run once if their runtime is installed.

    Args:
        model: A built Keras model.
        path: A local folder for `"tf_saved_model"`, or a `.tflite` or `.onnx` file.
        format: `"tf_saved_model"`, `"litert"` or `"onnx"`.
        input_signature: As in `keras.Model.export`. Default: the model's inputs.
        class_names: One for each output column, or two for a single output. A SavedModel gains the
            signatures `class_names` and `class_name`, a LiteRT file an appended zip with
            `labels.txt`, and an ONNX file a `class_names` metadata entry in JSON.
        verbose: Print one line when done, unless False.
        **options: For LiteRT, attributes of `tf.lite.TFLiteConverter` such as `optimizations`.
            For ONNX, `opset_version`.

    Raises:
        ValueError: For LiteRT and ONNX, if a layer has `inference="random"`.
    """
    arguments.choice("format", format, FORMATS)
    specs = signature(model, input_signature)
    if format != "tf_saved_model":
        _refuse_random(model, format)
    names = None if class_names is None else _checked_names(class_names, model, specs)
    write: dict[str, Any] = {
        "tf_saved_model": _write_saved_model,
        "litert": _write_litert,
        "onnx": _write_onnx,
    }
    with staged(path, _SUFFIXES[format]) as scratch:
        write[format](model, scratch, specs, names, **options)
    if verbose is not False:
        print(f"Exported '{model.name}' to '{path}' as {format}.")


def _refuse_random(model: keras.Model, format: str) -> None:
    for layer in all_layers(model):
        smooths = isinstance(layer, KernelConvoluted) and layer.noise is not None
        if smooths and layer.inference == "random":
            raise UsageError(layer.random_export_error(format))


def _checked_names(class_names: Sequence[str], model: keras.Model, specs: list[Specs]) -> list[str]:
    names = [str(name) for name in class_names]
    outputs = tf.nest.flatten(_forward(model, specs).get_concrete_function().structured_outputs)
    shapes = [output.shape for output in outputs]
    if isinstance(class_names, str) or len(names) not in [max(s[-1] or 0, 2) for s in shapes]:
        raise ValueError(f"Got {len(names)} `class_names` for outputs of shape {shapes}.")
    if any("\n" in name for name in names):
        raise UsageError("`class_names` are stored one to a line, and cannot hold line breaks.")
    return names


def _forward(model: keras.Model, specs: list[Specs]) -> Any:
    def serve(*inputs: Any) -> Any:
        return model(*inputs, training=False)

    return tf.function(serve, input_signature=specs, autograph=False)


def _archive(model: keras.Model, specs: list[Specs]) -> keras.export.ExportArchive:
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", lambda *inputs: model(*inputs, training=False), specs)
    return archive


def _write_saved_model(
    model: keras.Model, folder: Path, specs: list[Specs], names: list[str] | None
) -> None:
    archive = _archive(model, specs)
    annotate(saved_root(archive), model, specs)
    if names:
        archive.add_endpoint("class_names", lambda: {"class_names": tf.constant(names)}, [])
        # TF Serving's REST API cannot call a signature that has no inputs.
        archive.add_endpoint(
            "class_name",
            lambda index: {"class_name": tf.gather(tf.constant(names), index)},
            [tf.TensorSpec((None,), tf.int64, "index")],
        )
    archive.write_out(str(folder), verbose=False)
    tf.saved_model.load(str(folder))


def _write_litert(
    model: keras.Model, file: Path, specs: list[Specs], names: list[str] | None, **options: Any
) -> None:
    folder = file.with_name("saved_model")
    with _in_float32(model):
        _archive(model, specs).write_out(str(folder), verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(
        str(folder), signature_keys=["serving_default"]
    )
    _configure(converter, options)
    with _explained("litert", model, specs):
        content = converter.convert()
        if runtime := _optional("ai_edge_litert.interpreter"):
            interpreter = runtime.Interpreter(model_content=content)
            details = interpreter.get_input_details()
            if all(-1 not in entry["shape_signature"][1:] for entry in details):
                interpreter.allocate_tensors()
                for entry in details:
                    interpreter.set_tensor(entry["index"], np.zeros(entry["shape"], entry["dtype"]))
                interpreter.invoke()
    file.write_bytes(content)
    if names:
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(zipfile.ZipInfo("labels.txt"), "\n".join(names) + "\n")


def _configure(target: Any, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if not hasattr(target, name):
            raise ValueError(f"`{name}` is not an option of `tf.lite.{type(target).__name__}`.")
        if isinstance(value, dict):
            _configure(getattr(target, name), value)
        else:
            setattr(target, name, value)


def _write_onnx(
    model: keras.Model,
    file: Path,
    specs: list[Specs],
    names: list[str] | None,
    opset_version: int | None = None,
) -> None:
    tf2onnx = _optional("tf2onnx")
    if tf2onnx is None:
        raise ImportError("ONNX export needs the converter. Run `pip install tf2onnx`.")
    with _explained("onnx", model, specs):
        with _in_float32(model):
            proto, _ = tf2onnx.convert.from_function(_forward(model, specs), specs, opset_version)
        if names:
            proto.metadata_props.add(key="class_names", value=json.dumps(names))
        content = proto.SerializeToString()
        if runtime := _optional("onnxruntime"):
            session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
            flat = tf.nest.flatten(specs)
            if all(spec.shape[1:].is_fully_defined() for spec in flat):
                zeros = [
                    tf.zeros((spec.shape[0] or 1, *spec.shape[1:]), spec.dtype).numpy()
                    for spec in flat
                ]
                feed = zip((entry.name for entry in session.get_inputs()), zeros, strict=True)
                session.run(None, dict(feed))
    file.write_bytes(content)


@contextlib.contextmanager
def _in_float32(model: keras.Model) -> Iterator[None]:
    """Suspends mixed precision, for which the two runtimes lack CPU kernels."""
    mixed = [
        (layer, layer.dtype_policy)
        for layer in all_layers(model)
        if layer.dtype_policy.name.startswith("mixed_")
    ]
    try:
        for layer, _ in mixed:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in mixed:
            layer.dtype_policy = policy


@contextlib.contextmanager
def _explained(format: str, model: keras.Model, specs: list[Specs]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The converters and runtimes share no base class.
        remedy = 'The format may lack an operation; `format="tf_saved_model"` has them all.'
        recurrent = any(isinstance(layer, keras.layers.RNN) for layer in all_layers(model))
        if recurrent and not all(s.shape.is_fully_defined() for s in tf.nest.flatten(specs)):
            shapes = tf.nest.map_structure(lambda s: tuple(n or 1 for n in s.shape), specs)
            remedy = (
                "A recurrent layer needs every size to be known, that of the batch too: pass "
                f"`input_signature`, with a `tf.TensorSpec` for each of the shapes {shapes}."
            )
        raise RuntimeError(
            f"The model could not be converted to {format} and run there, so nothing was written. "
            f"{remedy} Cause: {str(error)[:2000]}"
        ) from error


def _optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None
