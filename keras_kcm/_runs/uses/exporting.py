"""Exports the model of a finished run."""

import importlib.util
from pathlib import Path
from typing import Any

import keras

from keras_kcm._adapters.unwrap import network_of
from keras_kcm._core.errors import UsageError, refusals
from keras_kcm._core.progress import say
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.uses import certificates
from keras_kcm.export import export_model, export_reusable
from keras_kcm.robustness import export_vote

# Each format's default name in the run folder.
FORMATS = {
    "saved-model": "saved_model",
    "litert": "model.tflite",
    "onnx": "model.onnx",
    "reusable": "reusable",
    "vote": "vote",
}


def export(
    folder: RunFolder, format: str, out: Path, *, uint8: bool, backbone: bool, **voting: Any
) -> None:
    """Normalisation is part of the model, so every export takes plain pixels.

    `voting` has the options that were given for the vote.
    """
    if voting and format != "vote":
        raise UsageError(f"`{min(voting)}` is for the certified classifier. Add `format=vote`.")
    if backbone and format != "reusable":
        raise UsageError("`backbone` is for fine-tuning. Add `format=reusable`.")
    model, data = folder.load_model(), folder.record()["data"]
    if uint8 and (format in ("reusable", "vote") or len(data.get("example_shape", ())) != 3):
        raise UsageError(
            "`uint8` is for serving a model of images, and not its vote. Leave it out."
        )
    if format == "vote":
        noise = certificates.voting_noise(folder, model, None)
        voting |= {"noise": noise, "norm": certificates.default_norm(noise), "verbose": False}
        with refusals():
            export_vote(model, out, class_names=data["class_names"], **voting)
        return
    if format == "reusable":
        with folder.blaming_its_model():
            export_reusable(model, out, output_layer=_features(model) if backbone else None)
        return
    if uint8:
        pixels = keras.Input(data["example_shape"], dtype="uint8", name="image")
        model = keras.Model(pixels, model(keras.layers.Rescaling(1 / 255)(pixels)))
    name = "tf_saved_model" if format == "saved-model" else format
    if format == "onnx" and not all(map(importlib.util.find_spec, ("tf2onnx", "onnxruntime"))):
        raise UsageError("ONNX export needs two packages. Run `pip install tf2onnx onnxruntime`.")
    with folder.blaming_its_model(RuntimeError):
        export_model(model, out, name, class_names=data["class_names"], verbose=False)


def _features(model: keras.Model) -> str:
    if (path := network_of(model).features()) is None:
        raise UsageError("The model shows no layer before its head. Leave `backbone` out.")
    say(f"The backbone ends with the layer '{path}'.")
    return path
