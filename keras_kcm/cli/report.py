"""`keras-kcm report`."""

import argparse
from pathlib import Path

from keras_kcm import _papers
from keras_kcm._compare import report
from keras_kcm._core.errors import UsageError
from keras_kcm._core.progress import say
from keras_kcm._reports.numbers import NUMBERS, PAGE, read_numbers
from keras_kcm._reports.page import Page
from keras_kcm.cli import parsing


def add_to(subparsers: parsing.Subparsers) -> parsing.Parser:
    summary = "redraw a report without training"
    parser = parsing.command(subparsers, "report", summary, "runs/digits")
    parser.add_argument("folder", metavar="DIR", help="written by `compare` or `reproduce`")
    return parser


def run(args: argparse.Namespace) -> None:
    out = Path(args.folder)
    numbers = read_numbers(out)
    try:
        name = numbers["name"]
        page = (report if name == "compare" else _papers.module(name)).page(numbers)
    except (KeyError, IndexError, TypeError) as error:
        raise UsageError(
            f"{out / NUMBERS} is damaged ({error!r}). Run the command that made it again; "
            "finished runs are not repeated."
        ) from error
    publish(page, out)


def publish(page: Page, out: Path) -> None:
    page.save(out)
    say(f"The report is {out / PAGE}.")
    print(f"\n{page}")
