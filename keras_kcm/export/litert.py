"""Writes a LiteRT file, and checks it in an interpreter."""

import dataclasses
import itertools
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._adapters import agreement
from keras_kcm._adapters.probes import Batch
from keras_kcm._core.export_mode import exporting
from keras_kcm._core.keras_internals import input_names
from keras_kcm._core.types import Tensors
from keras_kcm.export import litert_graph
from keras_kcm.export.conversion import MISTRANSLATED, explained
from keras_kcm.export.saved_model import archive

_CALIBRATION_BATCHES = 12
_QUANTISING = {"optimizations", "representative_dataset", "target_spec"}
_QUANTISING |= {"inference_input_type", "inference_output_type"}
_TOO_COARSE = (
    "Quantisation is too coarse for it. Scale its features alike, or leave out `optimizations`."
)


def write(
    model: keras.Model,
    serve: Any,
    file: Path,
    names: list[str] | None,
    examples: Tensors,
    **options: Any,
) -> None:
    interpreter_class, folder = _interpreter_class(), str(file.with_name("saved_model"))
    with exporting():
        traced = serve.get_concrete_function()
        archive(model, serve).write_out(folder, verbose=False)
    litert_graph.rewrite(Path(folder, "saved_model.pb"))

    def converter(options: dict[str, Any]) -> Any:
        made = tf.lite.TFLiteConverter.from_saved_model(folder, signature_keys=["serving_default"])
        _configure(made, options)
        return made

    def checked(content: bytes, remedy: str, tolerance: agreement.Tolerance) -> bytes:
        interpreter, keys = interpreter_class(model_content=content), input_names(traced)
        checks: dict[str, Any] = {"remedy": remedy, "tolerance": tolerance}
        checks["calibration"] = _calibration(wanted.representative_dataset, interpreter, keys)
        agreement.require_agreement(model, traced, _runner(interpreter, keys), examples, **checks)
        return content

    wanted = plain = converter(options)
    if wanted.optimizations:  # Its rounding would hide the converter's mistakes.
        plain = converter({name: options[name] for name in options.keys() - _QUANTISING})
    with explained("litert", model, serve):
        content = checked(plain.convert(), MISTRANSLATED, agreement.FLOAT32)
        if wanted is not plain:
            content = checked(wanted.convert(), _TOO_COARSE, _tolerance(wanted, examples))
    file.write_bytes(content)
    if names:
        with zipfile.ZipFile(file, "a") as appended:
            appended.writestr(zipfile.ZipInfo("labels.txt"), "\n".join(names) + "\n")


def _tolerance(converter: Any, examples: Tensors) -> agreement.Tolerance:
    if list(converter.target_spec.supported_types) == [tf.float16]:
        return agreement.HALF
    if examples is None and not converter.representative_dataset:
        # A trained network's answers to made-up inputs vary less, and are rounded as much.
        return dataclasses.replace(agreement.QUANTISED, of_spread=0.9)
    return agreement.QUANTISED


def _interpreter_class() -> Any:
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError as error:
        if hasattr(tf.lite, "Interpreter"):
            return tf.lite.Interpreter
        raise ImportError(
            "LiteRT export needs an interpreter to check the file in. Run "
            "`pip install ai-edge-litert`."
        ) from error
    return Interpreter


def _configure(target: Any, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if not hasattr(target, name):
            raise ValueError(f"`{name}` is not an option of `tf.lite.{type(target).__name__}`.")
        if isinstance(value, dict):
            _configure(getattr(target, name), value)
        else:
            setattr(target, name, value)


def _calibration(dataset: Any, interpreter: Any, keys: list[str]) -> list[Batch]:
    """The first batches of a representative dataset. Outside their range, the file clips."""
    details = interpreter.get_signature_runner().get_input_details()
    key_of = {entry["index"]: key for key, entry in details.items()}
    order = [key_of[entry["index"]] for entry in interpreter.get_input_details()]

    def batch(sample: Any) -> Batch:
        if isinstance(sample, list):
            sample = dict(zip(order, sample, strict=True))
        named = sample[1] if isinstance(sample, tuple) else sample
        return [np.asarray(named[key]) for key in keys]

    samples = getattr(dataset, "input_gen", dataset)() if dataset else ()
    return list(map(batch, itertools.islice(samples, _CALIBRATION_BATCHES)))


def _runner(interpreter: Any, keys: list[str]) -> Callable[..., Tensors]:
    """The file as a function of real numbers, also if it takes or returns quantised ones."""
    runner = interpreter.get_signature_runner()
    inputs, outputs = runner.get_input_details(), runner.get_output_details()

    def quantised(key: str, x: tf.Tensor) -> np.ndarray:
        (scale, zero), dtype = inputs[key]["quantization"], inputs[key]["dtype"]
        if not scale:
            return np.asarray(x.numpy(), dtype)
        steps = np.round(x.numpy() / scale + zero)
        return np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)

    def real(key: str, y: np.ndarray) -> np.ndarray:
        scale, zero = outputs[key]["quantization"]
        return (y.astype("float32") - zero) * scale if scale else y

    def run(*flat: tf.Tensor) -> Tensors:
        answers = runner(**{key: quantised(key, x) for key, x in zip(keys, flat, strict=True)})
        return {key: real(key, y) for key, y in answers.items()}

    return run
