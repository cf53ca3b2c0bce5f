"""Reads the data and the model that `train` and `compare` name, and says what it found."""

import argparse
import math
import reprlib
from collections.abc import Iterator
from pathlib import Path

import keras

from keras_kcm._adapters.unwrap import base_and_noise
from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.progress import say
from keras_kcm._data.dataset import Dataset
from keras_kcm._data.listing import canonical
from keras_kcm._runs import defaults, pretrained, reading, settings, start
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.options import Options
from keras_kcm._runs.presets import Preset
from keras_kcm._runs.problem import Problem
from keras_kcm._runs.settings import MODELS, OPTIONS
from keras_kcm.cli import messages, training
from keras_kcm.layers._network.inputs import declared_inputs
from keras_kcm.layers._network.preprocessor import has_preprocessor

_FEW_IMAGES = 10_000


def prepare(args: argparse.Namespace, options: Options, record: Json) -> Problem:
    """Says what it found. `record` is that of a run that is being resumed, or empty."""
    place = training.choose_devices(args, record.get("devices", {}).get("options", {}))
    model = options.get("model", MODELS[0])
    preset = Preset.named(model) if settings.is_a_preset(model) else None
    size = options.get("image_size") or (preset and preset.size)
    like: Json = {"example_shape": (size, size, 3)} if preset else {}
    earlier, keeps = RunFolder.around(Path(model)), options.get("keep_weights", True)
    if earlier:  # It has that run's image size, and with its weights its order of classes.
        like = {k: v for k, v in earlier.record()["data"].items() if keeps or k != "class_names"}
    share = _rate_share(Path(model)) if keeps and not (preset or model in MODELS) else None
    if share:
        options = {"learning_rate": defaults.HEAD_RATE * share} | options
    data = reading.load_data(options, record.get("data"), like)
    if "class_names" in like and not record:
        _require_its_classes(like["class_names"], data.class_names, every=bool(share))
    for line in data.describe():
        say(line, place.is_chief)
    say(place.describe())
    for line in _advice(options, data):
        say(line, place.is_chief)
    problem = Problem.of(options, data, place, preset)
    if (used := problem.examples.rows("train")) != len(data.train):
        say(f"Training on {used:,} of the {len(data.train):,} training examples.", place.is_chief)
    if preset:
        say(_what_trains(problem, preset), place.is_chief)
    if problem.is_own and len(data.example_shape) == 3:
        _require_known_pixels(problem.serving_base, bool(options.get("pixel_max") or earlier))
        say(f"The model gets pixels from 0 to {problem.settings.pixel_max}; --pixel-max sets that.")
    if problem.is_own:
        base, trains = problem.serving_base, _num_trainable(problem.serving_base)
        origin = "the file's values" if problem.settings.keep_weights else "fresh values"
        say(f"{trains:,} of the model's {base.count_params():,} weights train, from {origin}.")
        say(f"The learning rate is {problem.settings.learning_rate:g}; --learning-rate sets that.")
    return problem


def _rate_share(file: Path) -> float | None:
    """None unless a run on a pretrained backbone saved that model."""
    base = base_and_noise(start.load(file, compile=False))[0]
    return pretrained.rate_share(base) if base.name == pretrained.NAME else None


def _require_its_classes(before: list[str], now: list[str], every: bool) -> None:
    """No output may stand for another of its classes. A slow head cannot learn new ones either."""
    old, new = ([canonical(name).casefold() for name in names] for names in (before, now))
    has_moved = any(name in old and old[i : i + 1] != [name] for i, name in enumerate(new))
    if has_moved or (every and old != new):
        remedy = "start again from its backbone's name" if every else "pass `keep_weights=False`"
        raise UsageError(
            f"The model's outputs are the classes {reprlib.repr(before)}, but the data has "
            f"{reprlib.repr(now)}. Give them those names and that order, or {remedy}."
        )


def _advice(options: Options, data: Dataset) -> Iterator[str]:
    if len(data.example_shape) != 3:
        return
    is_from_scratch = options.get("model", MODELS[0]) in MODELS
    may_differ = not data.mirrors and "flip" not in options
    if may_differ and options.get("views"):
        yield "--views mirrors images. Leave it out if a mirror changes a class."
    elif may_differ and is_from_scratch and data.example_shape[2] == 3:
        yield "Images are not mirrored. If a mirror keeps their class, --flip helps."
    is_a_folder = "data" in options and Path(options["data"]).is_dir()
    if is_from_scratch and is_a_folder and len(data.train) < _FEW_IMAGES:
        yield (
            "This trains from scratch. On so few photographs a pretrained model is usually far "
            "more accurate: add --model hf://facebook/dinov2-small."
        )


def _what_trains(problem: Problem, preset: Preset) -> str:
    full, base = problem.settings, problem.start.base
    line = (
        f"The backbone sees images of {full.image_size or preset.size} pixels a side. "
        f"{base.get_layer(pretrained.LOGITS).count_params():,} of the model's "
        f"{base.count_params():,} weights train, at a rate of {full.learning_rate:g}"
    )
    if not full.unfreeze_epochs:
        return f"{line}."
    rate = full.learning_rate * problem.rate_share
    return f"{line}; after epoch {full.epochs}, {_num_trainable(base):,} train at {rate:g}."


def _num_trainable(model: keras.Model) -> int:
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


def say_kept(stored: Options, given: Options, problem: Problem) -> None:
    """Names the stored values that were not given, and are not the defaults for this data."""
    data, rows = problem.examples.dataset, problem.examples.rows("train")
    assert data
    named = {"model": problem.settings.model} if problem.preset else {}
    usual = vars(defaults.resolve(named, data.example_shape, rows, data.mirrors))
    usual |= {"model": None} if problem.preset else {"keep_weights": problem.is_own}
    if "noise" in given:
        usual["noise_units"] = "pixels"
    kept = [
        messages.as_typed(name, stored[name])
        for name, option in OPTIONS.items()
        if option.group and name not in given
        if stored.get(name) not in (None, usual[name], [usual[name]])
    ]
    say(f"Kept from what is stored: {' '.join(kept)}", bool(kept))


def _require_known_pixels(model: keras.Model, is_stated: bool) -> None:
    """Images are read as floats in [0, 1], which a model made for bytes would misread."""
    inputs = keras.tree.flatten([declared_inputs(part) for part in all_layers(model)])
    if any(x is not None and x.dtype == "uint8" for x in inputs):
        raise UsageError(
            "The model's input is uint8, and the command line gives it floats. Declare it as "
            "float32 and add `pixel_max=255`, or pass your own arrays to `kcm.compare`."
        )
    rescales = any(isinstance(part, keras.layers.Rescaling) for part in all_layers(model))
    if (rescales or has_preprocessor(model)) and not is_stated:
        raise UsageError(
            f"The model has a {'Rescaling layer' if rescales else 'preprocessor'}. Add "
            "`pixel_max=255` if it takes pixels from 0 to 255, or `pixel_max=1` if it takes them "
            "in [0, 1]."
        )
