"""Exports the model of a finished run."""

import importlib.util
from pathlib import Path

import keras

from keras_kcm._core.errors import UsageError
from keras_kcm._runs.run_folder import RunFolder
from keras_kcm.export import export_model, export_reusable

# Each format's default name in the run folder.
FORMATS = {
    "saved-model": "saved_model",
    "litert": "model.tflite",
    "onnx": "model.onnx",
    "reusable": "reusable",
}


def export(folder: RunFolder, format: str, out: Path, *, uint8: bool, backbone: bool) -> None:
    """Normalisation is part of the model, so every export takes plain pixels."""
    if backbone and format != "reusable":
        raise UsageError("`backbone` is for fine-tuning. Add `format=reusable`.")
    model, data = folder.load_model(), folder.record()["data"]
    if uint8 and (format == "reusable" or len(data["example_shape"]) != 3):
        raise UsageError("`uint8` is for serving a model of images. Leave it out.")
    if format == "reusable":
        with folder.blaming_its_model():
            export_reusable(model, out, output_layer="features" if backbone else None)
        return
    if uint8:
        pixels = keras.Input(data["example_shape"], dtype="uint8", name="image")
        model = keras.Model(pixels, model(keras.layers.Rescaling(1 / 255)(pixels)))
    name = "tf_saved_model" if format == "saved-model" else format
    if format == "onnx" and importlib.util.find_spec("tf2onnx") is None:
        raise UsageError("ONNX export needs the converter. Run `pip install tf2onnx`.")
    with folder.blaming_its_model(RuntimeError):
        export_model(model, out, name, class_names=data["class_names"], verbose=False)
