"""The flags that `train` and `compare` share."""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path

from keras_kcm._core import arguments
from keras_kcm._data import sources
from keras_kcm._runs import devices, presets
from keras_kcm._runs.devices import Devices
from keras_kcm._runs.options import Options
from keras_kcm._runs.settings import DEFAULTS, MODELS, OPTIONS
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
    arguments.counts(epochs=1 if args.epochs is None else args.epochs)
    return given | {"data": args.data and sources.locate(args.data)}


def out(args: argparse.Namespace, name: str) -> Path:
    return out_folder(args.out, Path(args.data or DEFAULTS["data"]).stem, name)


def choose_devices(args: argparse.Namespace, stored: Options) -> Devices:
    given = {"strategy": args.strategy, "cpu_replicas": args.cpu_replicas}
    return devices.choose(**given if any(v is not None for v in given.values()) else stored)


def _several(kind: type) -> Callable[[str], list[object]]:
    def values(text: str) -> list[object]:
        return [kind(part) for part in text.split(",") if part]

    values.__name__ = kind.__name__  # For argparse's message.
    return values


def _model(text: str) -> str:
    scheme, is_remote, name = text.partition("://")
    if is_remote:
        return f"{scheme.lower()}://{name.rstrip('/')}"
    if text.lower() in MODELS:
        return text.lower()
    if text.lower().endswith(".keras") or Path(text).expanduser().is_dir():
        return str(Path(text).expanduser().absolute())
    if not presets.is_built_in(text.lower()):
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither a .keras file nor one of {', '.join(MODELS)}. A pretrained "
            "backbone is hf://OWNER/NAME, a folder or a KerasHub preset, and needs the hub extra"
        )
    return text.lower()
