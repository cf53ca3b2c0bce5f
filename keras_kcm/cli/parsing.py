"""What the commands' parsers share."""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from keras_kcm._core.errors import UsageError
from keras_kcm._core.text import printable
from keras_kcm.cli.messages import flag

Subparsers: TypeAlias = "argparse._SubParsersAction[Parser]"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see --help)\n")


def command(subparsers: Subparsers, name: str, summary: str, example: str) -> Parser:
    return subparsers.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"example:\n  keras-kcm {name} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


class Group:
    """The options under one heading of the help."""

    def __init__(self, parser: Parser, title: str) -> None:
        self._group = parser.add_argument_group(title)

    def add(
        self, name: str, kind: Callable[[str], object] | Collection[str], help: str, **more: Any
    ) -> None:
        """`kind` is `bool` for a switch, a function that reads the value, or the choices."""
        if kind is bool:
            more = {"action": "store_true", **more}
        elif callable(kind):
            metavar = "N" if kind is int else "X" if kind is float else None
            more = {"type": kind, "metavar": metavar, **more}
        else:
            more = {"type": word, "choices": list(kind), **more}
        self._group.add_argument(flag(name), help=help, **more)


def word(text: str) -> str:
    return text.lower().replace("normalized", "normalised")


def add_test_examples(group: Group, examples: int) -> None:
    help = "test examples, evenly spaced (default: %(default)s)"
    group.add("examples", int, help, default=examples)
    group.add("data", str, "where the run's data is now, if it has moved")
    group.add("seed", int, "default: 0", default=0)


def out_folder(given: str | None, *name: str) -> Path:
    """The folder that was given, or one of that name under `runs/`."""
    out = Path(given or Path("runs", "-".join(name)))
    if out.exists() and not out.is_dir():
        raise UsageError(f"`out` {out} is a file. Give a folder.")
    return out
