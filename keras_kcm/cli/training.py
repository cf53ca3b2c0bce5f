"""What `train` and `compare` share: their flags, and the data, model and devices they name."""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path

from keras_kcm._core.files import Json
from keras_kcm._core.progress import say
from keras_kcm._data import sources
from keras_kcm._data.dataset import Dataset
from keras_kcm._runs import devices, settings
from keras_kcm._runs.copies import Copies
from keras_kcm._runs.devices import Devices
from keras_kcm._runs.options import Options
from keras_kcm._runs.own_model import OwnModel
from keras_kcm._runs.run_folder import RunFolder
from keras_kcm._runs.settings import DEFAULTS, MODELS, OPTIONS
from keras_kcm.cli import messages
from keras_kcm.cli.parsing import Group, Parser, out_folder


def add_options(
    parser: Parser, defaults: Options, searched: Collection[str] = (), without: str = ""
) -> None:
    """A flag for each option. Those in `searched` take several values, apart or joined by commas.

    `defaults` are for the help alone, so that what was given can be told from what was not.
    """
    groups: dict[str, Group] = {}
    for name, option in OPTIONS.items():
        if option.group is None or name == without:
            continue
        if option.group not in groups:
            groups[option.group] = Group(parser, option.group)
        add, kind, help = groups[option.group].add, option.kind, option.help
        if defaults.get(name) is not None and kind is not bool:
            help = f"{help} (default: {defaults[name]})" if help else f"default: {defaults[name]}"
        if name in searched and isinstance(kind, type):
            more = {"nargs": "+", "action": "extend", "metavar": "N" if kind is int else "X"}
            add(name, _several(kind), f"values to try: {help}", **more)
        elif kind is bool and name not in DEFAULTS:
            add(name, bool, help, action=argparse.BooleanOptionalAction)
        else:
            add(name, _model if name == "model" else kind, help, default=None)
    add_devices(Group(parser, "devices"), devices.STRATEGIES)
    output = Group(parser, "output")
    output.add("out", str, "default: a folder under runs/", metavar="DIR")
    output.add("overwrite", bool, "replace what is in DIR, instead of resuming it")


def add_devices(group: Group, strategies: Collection[str]) -> None:
    group.add("strategy", strategies, "default: auto, which looks at TF_CONFIG and the GPUs")
    group.add("cpu_replicas", int, "mirror over N logical CPU devices, for trying things out")


def given_options(args: argparse.Namespace) -> Options:
    given = {name: value for name, value in vars(args).items() if name in OPTIONS}
    return given | {"data": args.data and sources.locate(args.data)}


def out(args: argparse.Namespace, name: str) -> Path:
    return out_folder(args.out, Path(args.data or DEFAULTS["data"]).stem, name)


def choose_devices(args: argparse.Namespace, stored: Options) -> Devices:
    given = {"strategy": args.strategy, "cpu_replicas": args.cpu_replicas}
    return devices.choose(**given if any(v is not None for v in given.values()) else stored)


def prepare(
    args: argparse.Namespace, options: Options, record: Json
) -> tuple[Devices, Dataset, OwnModel | None]:
    """Says what it found. `record` is that of a run that is being resumed, or empty."""
    place = choose_devices(args, record.get("devices", {}).get("options", {}))
    # A model that goes on from a run has that run's order of classes.
    earlier = _run_of(Path(options.get("model", ""))) if options.get("keep_weights") else None
    data = settings.load_data(
        options, (record or (earlier.record() if earlier else {})).get("data")
    )
    for line in data.describe():
        say(line, place.is_chief)
    say(place.describe())
    is_own = options.get("model", MODELS[0]) not in MODELS
    may_differ = len(data.example_shape) == 3 and not data.mirrors and "flip" not in options
    if may_differ and options.get("views"):
        say("--views mirrors images. Leave it out if a mirror changes a class.", place.is_chief)
    elif may_differ and not is_own and data.example_shape[2] == 3:
        say("Images are not mirrored. If a mirror keeps their class, --flip helps.", place.is_chief)
    return place, data, _own_model(options, data) if is_own else None


def say_kept(stored: Options, given: Options, data: Dataset) -> None:
    """Names the stored values that were not given, and are not the defaults for this data."""
    rows = (stored.get("train_size") or len(data.train)) * (1 - stored.get("validation", 0))
    defaults = vars(settings.resolve({}, data.example_shape, int(rows), data.mirrors))
    if "noise" in given:
        defaults["noise_units"] = "pixels"
    kept = [
        messages.as_typed(name, stored[name])
        for name, option in OPTIONS.items()
        if option.group and name not in given
        if stored.get(name) not in (None, defaults[name], [defaults[name]])
    ]
    say(f"Kept from what is stored: {' '.join(kept)}", bool(kept))


def _run_of(model: Path) -> RunFolder | None:
    beside = RunFolder(model.parent)
    return beside if model == beside.model_file and beside.begun and beside.finished else None


def _own_model(options: Options, data: Dataset) -> OwnModel:
    path, pixel_max = Path(options["model"]), options.get("pixel_max")
    keep_weights = options.get("keep_weights", False)
    own = OwnModel(Copies(path, keep_weights), data, takes_bytes=pixel_max == "255")
    if len(data.example_shape) == 3:
        own.require_known_pixels(is_stated=bool(pixel_max or _run_of(path)))
        say(f"The model gets pixels from 0 to {pixel_max or 1}; --pixel-max sets that.")
    if not keep_weights:
        say("The model's trainable layers start afresh; --keep-weights would fine-tune them.")
    return own


def _several(kind: type) -> Callable[[str], list[object]]:
    def values(text: str) -> list[object]:
        return [kind(part) for part in text.split(",") if part]

    values.__name__ = kind.__name__  # For argparse's message.
    return values


def _model(text: str) -> str:
    if text.lower().endswith(".keras"):
        return str(Path(text).expanduser().absolute())
    if text.lower() not in MODELS:
        names = ", ".join(MODELS)
        raise argparse.ArgumentTypeError(f"{text!r} is neither a .keras file nor one of {names}")
    return text.lower()
