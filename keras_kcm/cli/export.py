"""`keras-kcm export`."""

import argparse
from contextlib import nullcontext
from pathlib import Path

from keras_kcm._core.errors import UsageError
from keras_kcm._core.progress import say
from keras_kcm._core.store import Store
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.uses import exporting
from keras_kcm.cli import parsing


def add_to(subparsers: parsing.Subparsers) -> parsing.Parser:
    summary = "export a run's model for serving or fine-tuning"
    parser = parsing.command(subparsers, "export", summary, "runs/kcm --out serving/1")
    parser.add_argument("run", metavar="RUN", help="a folder that `train` wrote")
    add = parsing.Group(parser, "settings").add
    add("format", exporting.FORMATS, "default: %(default)s", default="saved-model")
    add("uint8", bool, "take pixels as bytes from 0 to 255, not as floats in [0, 1]")
    add("backbone", bool, "leave out the classifier head of a reusable export")
    add("num_samples", int, "the vote's draws per example (default: 1000)")
    add("failure_probability", float, "the vote's, per example (default: 0.001)")
    add("out", str, "default: inside RUN", metavar="PATH")
    add("overwrite", bool, "replace an export at PATH that keras-kcm did not write")
    return parser


def run(args: argparse.Namespace) -> None:
    folder = RunFolder(args.run)
    out = Path(args.out or folder.path / exporting.FORMATS[args.format])
    voting = {name: getattr(args, name) for name in ("num_samples", "failure_probability")}
    voting = {name: value for name, value in voting.items() if value is not None}
    place = out.resolve()
    store, is_taken = Store(place.parent), place.is_file() or any(place.glob("*"))
    if is_taken and store.foreign([place]) and not args.overwrite:
        raise UsageError(
            f"{out} is not listed as an export of keras-kcm's. Choose another `out`, or pass "
            "`overwrite=True`."
        )
    # While the run is being overwritten, this would file the old model under the new.
    with folder.locked() if store.path == folder.path.resolve() and folder.begun else nullcontext():
        options = {"uint8": args.uint8, "backbone": args.backbone}
        exporting.export(folder, args.format, out, **options, **voting)
        store.adopt(place)
    say(f"Exported to {out}.")
