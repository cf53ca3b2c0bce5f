"""`keras-kcm reproduce`."""

import argparse
from pathlib import Path

from keras_kcm import _papers
from keras_kcm._core.errors import UsageError
from keras_kcm._core.progress import say
from keras_kcm._papers.study import SCALES, Study, stored_options
from keras_kcm._runs import devices
from keras_kcm.cli import parsing, training
from keras_kcm.cli.report import publish


def add_to(subparsers: parsing.Subparsers) -> parsing.Parser:
    summary = "run one of the papers' experiments; the same command run again resumes it"
    parser = parsing.command(subparsers, "reproduce", summary, "two-moons --scale reduced")
    parser.add_argument("name", type=parsing.word, choices=_papers.NAMES)
    add = parsing.Group(parser, "settings").add
    scales = "reduced (default) suits two cores, full is the paper's, smoke only checks the set-up"
    add("scale", SCALES, scales)
    add("seeds", int, "how many, from --seed on (default: the preset's)")
    add("seed", int, "default: 0")
    add("epochs", int, "default: the preset's")
    add("out", str, "default: runs/NAME-SCALE", metavar="DIR")
    cifar = parsing.Group(parser, "the CIFAR experiments")
    cifar.add("data", str, "CIFAR-10, CIFAR-100 or both, as for `train` (default: TFDS)", nargs="+")
    cifar.add(
        "models",
        str,
        "table2, and trade-off at full scale: the --out of table1, whose runs they share",
        metavar="DIR",
    )
    training.add_devices(cifar, ("auto", "single", "mirrored"))
    return parser


def run(args: argparse.Namespace) -> None:
    on_cifar = args.name in _papers.ON_CIFAR
    for name in ("data", "strategy", "cpu_replicas"):
        if getattr(args, name) and not on_cifar:
            raise UsageError(f"`{name}` is for the CIFAR experiments. Leave it out.")
    if args.models and args.name not in _papers.ON_TABLE1:
        raise UsageError("`models` is for table2 and trade-off. Leave it out.")
    scale = args.scale or SCALES[0]
    out = parsing.out_folder(args.out, args.name, scale)
    stored = stored_options(out, args.name).get("devices", {})
    place = training.choose_devices(args, stored) if on_cifar else devices.choose("single")
    if place.workers > 1:
        raise UsageError("Reproductions run on one machine. Unset TF_CONFIG.")
    given = {name: getattr(args, name) for name in ("scale", "seed", "seeds", "epochs", "data")}
    if args.name in _papers.ON_TABLE1:
        # At the smaller scales, the trade-off trains otherwise than Table 1.
        shares = not args.out and (args.name == "table2" or scale == "full")
        given["models"] = args.models or (Path("runs", f"table1-{scale}") if shares else None)
    paper = _papers.module(args.name)
    study = Study.of(args.name, paper.PRESETS, out, place, given)
    say(place.describe())
    say(f"Reproducing {study.name} at the {study.scale} scale, over {len(study.seeds)} seed(s).")
    publish(paper.page(study.carry_out(paper.run)), out)
