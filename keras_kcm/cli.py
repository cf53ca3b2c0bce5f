"""The `keras-kcm` command: argument parsing only."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import tensorflow as tf

from keras_kcm._version import __version__
from keras_kcm.experiments import commands, comparison, exporting, reproductions, settings
from keras_kcm.experiments.reports.tables import printable
from keras_kcm.experiments.strategy import STRATEGIES
from keras_kcm.noise.sampling import SCHEMES

__all__ = ["main"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see --help)\n")


def _command(subparsers: Any, name: str, summary: str, example: str) -> argparse.ArgumentParser:
    parser = subparsers.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"example:\n  keras-kcm {name} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(command=getattr(commands, name))
    return parser


def _options(parser: argparse.ArgumentParser, title: str) -> Any:
    """Returns `add(flag, kind, help)`, where `kind` is a type or the choices."""
    group = parser.add_argument_group(title)

    def add(flag: str, kind: Any, help: str, **more: Any) -> None:
        if kind is bool:
            more = {"action": "store_true", **more}
        elif callable(kind):
            more = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind), **more}
        else:
            more = {"type": _word, "choices": list(kind), **more}
        group.add_argument(flag, help=help, **more)

    return add


def _word(text: str) -> str:
    return text.lower().replace("normalized", "normalised")


def _model(text: str) -> str:
    if text.lower().endswith(".keras"):
        return os.path.expanduser(text)
    if text.lower() not in settings.MODELS:
        names = ", ".join(settings.MODELS)
        raise argparse.ArgumentTypeError(f"{text!r} is neither a .keras file nor one of {names}")
    return text.lower()


def _add_training_options(parser: argparse.ArgumentParser, search: bool = False) -> None:
    """With `search`, the noise, N and alpha take several values, apart or joined by commas."""

    def add_values(flag: str, kind: Any, help: str) -> None:
        def values(text: str) -> list[Any]:
            return [kind(part) for part in text.split(",") if part]

        values.__name__ = kind.__name__  # For argparse's message.
        if search:
            more = {"nargs": "+", "action": "extend", "metavar": "N" if kind is int else "X"}
            add(flag, values, f"values to try: {help}", **more)
        else:
            add(flag, kind, help)

    add = _options(parser, "data")
    sources = "digits (default), moons, a TFDS name, an .npz file or a folder of images by class"
    add("--data", str, sources, default="digits")
    add("--train-size", int, "use only the first N training examples")
    held_out = comparison.DEFAULT_VALIDATION if search else 0.0
    add("--validation", float, "hold out this fraction (default: %(default)s)", default=held_out)
    add("--image-size", int, "resize a folder's or a TFDS set's images to N x N (folders: 32)")
    add("--pad", int, "pad by N and crop at random (at 32 pixels: 2 for small, else 4)")
    add(
        "--flip",
        bool,
        "mirror at random (colour images: on)",
        action=argparse.BooleanOptionalAction,
    )

    add = _options(parser, "training")
    models = ", ".join(settings.MODELS)
    add("--model", _model, f"{models} or a .keras file (default: small; tables mlp)")
    add("--keep-weights", bool, "start from a .keras file's weights, not from fresh ones")
    add("--epochs", int, "default: 10 for images, 100 for tables")
    add("--seed", int, "default: 0")
    add("--batch-size", int, "over all replicas (default: 128; 32 below 2,000 examples)")
    add("--optimizer", settings.OPTIMIZERS, "default: adamw, with a cosine; sgd is the paper's")
    add("--learning-rate", float, "the peak rate (default: 0.005; tables 0.02; sgd 0.1)")
    add("--weight-decay", float, "default: 0.05; tables 0; sgd 0.0001")
    add("--precision", settings.PRECISIONS, "of training; the saved model is float32")

    add = _options(parser, "smoothing, for the rules with KCM")
    add_values(
        "--noise", float, "the bandwidth h (default: 0.01 normalised; tables 0.1 normalised)"
    )
    add("--noise-units", settings.UNITS, "of --noise: pixels in [0, 1] (default) or normalised")
    add("--noise-family", settings.NOISE_FAMILIES, "default: gaussian")
    add_values("--num-samples", int, "draws per step (default: 1; tables 16)")
    add("--gradient-samples", int, "back-propagate through only N of them")
    add("--inference-samples", int, "draws at inference (default: --num-samples, made even)")
    add("--sampling", SCHEMES, "default: iid")
    add("--share-noise", bool, "one set of draws for the whole batch")
    add("--inference", ("fixed", "random"), "stored offsets (default) or fresh draws")
    add("--chunk-size", int, "draws per pass where no gradient is needed")

    add = _options(parser, "mixing, for the rules with Mixup")
    add_values("--alpha", float, "the Beta distribution's parameter (default: 1)")
    add("--mix", ("losses", "labels"), "default: losses")

    add = _options(parser, "devices")
    add("--strategy", STRATEGIES, "auto looks at TF_CONFIG and the GPUs", default="auto")
    add("--cpu-replicas", int, "mirror over N logical CPU devices, for trying things out")
    add("--sync-batch-norm", bool, "pool batch statistics over the replicas")

    add = _options(parser, "output")
    add("--out", str, "default: a folder under runs/", metavar="DIR")
    add("--overwrite", bool, "replace what is in DIR, instead of resuming it")


def _test_options(parser: argparse.ArgumentParser, examples: int) -> Any:
    add = _options(parser, "settings")
    add("--examples", int, "test examples, evenly spaced (default: %(default)s)", default=examples)
    add("--data", str, "where the run's data is now, if it has moved")
    add("--seed", int, "default: 0", default=0)
    return add


def _add_attack(subparsers: Any) -> None:
    summary = "measure accuracy under FGSM, I-FGSM and PGD"
    parser = _command(subparsers, "attack", summary, "runs/erm runs/kcm --epsilon 0.031")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="folders that `train` wrote")
    add = _test_options(parser, examples=1000)
    add("--epsilon", float, "the L-infinity budget (default: %(default)s)", default=0.031)
    add("--units", (*settings.UNITS, "both"), "of the budget (default: both)", default="both")
    add("--steps", int, "of I-FGSM (default: %(default)s)", default=10)
    add("--pgd-steps", int, "default: %(default)s", default=20)
    add("--source", str, "make black-box examples on it (default: first ERM run)", metavar="RUN")
    add("--out", str, "also write DIR/attack.json", metavar="DIR")


def _add_certify(subparsers: Any) -> None:
    summary = "certify L2 robustness, and plot accuracy against radius"
    parser = _command(subparsers, "certify", summary, "runs/kcm --examples 500 --num-samples 10000")
    parser.add_argument("run", metavar="RUN", help="a folder that `train` wrote")
    add = _test_options(parser, examples=200)
    add("--num-samples", int, "draws per example (default: %(default)s)", default=1000)
    add("--failure-probability", float, "per example (default: %(default)s)", default=0.001)
    add("--noise", float, "a Gaussian scale in pixels (default: the run's noise)")
    add("--out", str, "for the plot and certificates.json (default: RUN)", metavar="DIR")


def _add_export(subparsers: Any) -> None:
    summary = "export a run's model for serving or fine-tuning"
    parser = _command(subparsers, "export", summary, "runs/kcm --out serving/1")
    parser.add_argument("run", metavar="RUN", help="a folder that `train` wrote")
    add = _options(parser, "settings")
    add("--format", exporting.FORMATS, "default: %(default)s", default="saved-model")
    add("--uint8", bool, "take pixels as bytes from 0 to 255, not as floats in [0, 1]")
    add("--backbone", bool, "leave out the classifier head of a reusable export")
    add("--out", str, "default: inside RUN", metavar="PATH")


def _add_reproduce(subparsers: Any) -> None:
    summary = "run one of the papers' experiments; the same command run again resumes it"
    parser = _command(subparsers, "reproduce", summary, "two-moons --scale reduced")
    parser.add_argument("name", type=_word, choices=reproductions.NAMES)
    add = _options(parser, "settings")
    scales = "reduced (default) suits two cores, full is the paper's, smoke only checks the set-up"
    add("--scale", reproductions.SCALES, scales, default="reduced")
    add("--seeds", int, "how many, from --seed on (default: the preset's)")
    add("--seed", int, "default: 0", default=0)
    add("--epochs", int, "default: the preset's")
    add("--out", str, "default: runs/NAME-SCALE", metavar="DIR")
    add = _options(parser, "the CIFAR experiments")
    add("--data", str, "CIFAR-10, CIFAR-100 or both, as for `train` (default: TFDS)", nargs="+")
    add("--models", str, "table2: the --out of table1, trained if need be", metavar="DIR")
    add("--strategy", ("auto", "single", "mirrored"), "default: auto")
    add("--cpu-replicas", int, "mirror over N logical CPU devices, for trying things out")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="keras-kcm",
        description="Kernel-convoluted models and Mixup.",
        epilog="example: keras-kcm compare --data digits",
    )
    parser.add_argument("--version", action="version", version=f"keras-kcm {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    train = _command(
        subparsers,
        "train",
        "train one model; the same command run again resumes it",
        "--data cifar10 --model small --rule kcm --epochs 10 --out runs/kcm",
    )
    _options(train, "rule")("--rule", settings.RULES, "default: mixup+kcm")
    _add_training_options(train)

    compare = _command(
        subparsers,
        "compare",
        "find the best of ERM, KCM, Mixup and Mixup+KCM over several seeds",
        "--data digits --noise 0.05 0.2 --alpha 0.2 1 --seeds 3 --out runs/digits",
    )
    _options(compare, "seeds")("--seeds", int, "how many, from --seed on (default: 3)", default=3)
    _add_training_options(compare, search=True)

    _add_attack(subparsers)
    _add_certify(subparsers)
    _add_export(subparsers)
    _add_reproduce(subparsers)
    report = _command(subparsers, "report", "redraw a report without training", "runs/digits")
    report.add_argument("folder", metavar="DIR", help="written by `compare` or `reproduce`")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. KERAS_KCM_DEBUG=1 shows tracebacks."""
    args = _parser().parse_args(argv)
    tf.get_logger().setLevel(logging.ERROR)
    logging.getLogger("absl").setLevel(logging.ERROR)
    try:
        args.command(args)
    except KeyboardInterrupt:
        print("keras-kcm: interrupted. Training resumes with the same command.", file=sys.stderr)
        return 130
    except (ValueError, OSError, MemoryError, tf.errors.OpError) as error:
        if os.environ.get("KERAS_KCM_DEBUG"):
            raise
        print(f"keras-kcm: error: {printable(commands.explain(error))}", file=sys.stderr)
        return 1
    return 0
