"""`keras-kcm predict`."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path

from keras_kcm._core import arguments
from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._core.text import printable
from keras_kcm._data.listing import Listing
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.uses.predictions import Predictions
from keras_kcm.cli import parsing


def add_to(subparsers: parsing.Subparsers) -> parsing.Parser:
    summary = "classify image files: one line for each, with its path, class and probability"
    parser = parsing.command(subparsers, "predict", summary, "runs/photos new-photos/")
    parser.add_argument("run", metavar="RUN", help="a folder that `train` wrote")
    parser.add_argument("paths", metavar="PATH", nargs="+", help="an image, or a folder to search")
    add = parsing.Group(parser, "settings").add
    add("json", bool, "print a JSON object on each line, in place of columns")
    add("certify", bool, "add the vote under the run's noise, and the radius in which it holds")
    add("num_samples", int, "the vote's draws per image (default: 1000)")
    add("failure_probability", float, "the vote's, per image (default: 0.001)")
    return parser


def run(args: argparse.Namespace) -> None:
    given = {name: getattr(args, name) for name in ("num_samples", "failure_probability")}
    given = {name: value for name, value in given.items() if value is not None}
    if given and not args.certify:
        raise UsageError(f"`{min(given)}` is for the vote. Add `certify=True`.")
    voting = {"num_samples": 1000, "failure_probability": 0.001} | given
    arguments.counts(num_samples=voting["num_samples"])
    arguments.failure_probability(voting["failure_probability"])
    predictions = Predictions(RunFolder(args.run), voting if args.certify else None)
    failures = 0

    def failed(error: Exception) -> None:
        nonlocal failures
        failures += 1
        _remark(str(error))

    def files() -> Iterator[Path]:
        for path in map(Path, args.paths):
            try:
                yield from _images_in(path) if path.is_dir() else [path]
            except (UsageError, OSError) as error:
                failed(error)

    for answer in predictions.of(files(), failed):
        print(json.dumps(answer) if args.json else _columns(answer), flush=True)
    if failures:
        raise UsageError(f"{failures:,} path(s), named above, got no answer.")


def _images_in(folder: Path) -> list[Path]:
    listing = Listing(folder)
    for line in listing.passed_over(listing.images):
        _remark(f"{folder}: {line}")
    if not listing.images:
        raise UsageError(f"{folder} holds no image. Check the path.")
    return listing.images


def _remark(line: str) -> None:
    """Standard output is for the answers alone."""
    print(f"keras-kcm: {printable(line)}", file=sys.stderr)


def _columns(answer: Json) -> str:
    cells = [answer["path"], answer["class"], f"{answer['probability']:.4f}"]
    if "vote" in answer:  # A radius that is rounded up would not be proved.
        cells += [answer["vote"] or "", f"{math.floor(answer['radius'] * 1e4) / 1e4:.4f}"]
    return "\t".join(map(printable, cells))
