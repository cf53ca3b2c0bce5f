"""The `keras-kcm` command. Only this package knows a flag's name.

Each command is a module with `add_to(subparsers)` and `run(args)`.
"""

import logging
import os
import sys
from collections.abc import Sequence

import tensorflow as tf

from keras_kcm._core.errors import UsageError
from keras_kcm._version import __version__
from keras_kcm.cli import (
    attack,
    certify,
    compare,
    export,
    messages,
    predict,
    report,
    reproduce,
    train,
)
from keras_kcm.cli.parsing import Parser

__all__ = ["main"]

COMMANDS = (train, predict, compare, attack, certify, export, reproduce, report)


def parser() -> Parser:
    result = Parser(
        prog="keras-kcm",
        description="Kernel-convoluted models and Mixup.",
        epilog="example: keras-kcm compare --data digits",
    )
    result.add_argument("--version", action="version", version=f"keras-kcm {__version__}")
    subparsers = result.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_to(subparsers).set_defaults(command=command)
    return result


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status.

    What the user can put right gets one line, unless KERAS_KCM_DEBUG is set. Anything else is a
    bug, and keeps its traceback.
    """
    args = parser().parse_args(argv)
    tf.get_logger().setLevel(logging.ERROR)
    logging.getLogger("absl").setLevel(logging.ERROR)
    try:
        args.command.run(args)
    except KeyboardInterrupt:
        print("keras-kcm: interrupted. Training resumes with the same command.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, OSError, MemoryError, tf.errors.ResourceExhaustedError) as error:
        if os.environ.get("KERAS_KCM_DEBUG"):
            raise
        print(f"keras-kcm: error: {messages.explain(error, vars(args))}", file=sys.stderr)
        return 1
    return 0
