"""`keras-kcm certify`."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

from keras_kcm._core import arguments, files
from keras_kcm._core.progress import say
from keras_kcm._core.store import Store
from keras_kcm._reports import plots
from keras_kcm._reports.robustness import format_certificates
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.reading import held_out_examples
from keras_kcm._runs.uses import certificates
from keras_kcm._runs.uses.certificates import NUMBERS, PARTIAL, PLOT
from keras_kcm.cli import parsing


def add_to(subparsers: parsing.Subparsers) -> parsing.Parser:
    summary = "certify robustness, and plot accuracy against radius; the same command resumes"
    example = "runs/kcm --examples 500 --num-samples 10000"
    parser = parsing.command(subparsers, "certify", summary, example)
    parser.add_argument("run", metavar="RUN", help="a folder that `train` wrote")
    group = parsing.Group(parser, "settings")
    parsing.add_test_examples(group, examples=200)
    add = group.add
    add("radius", float, "stop each example once it is settled whether this radius holds")
    add("norm", ("1", "2"), "default: 2, or 1 for a run with uniform or Laplace noise")
    add("num_samples", int, "draws per example (default: 1000; with --radius, up to 100000)")
    add("failure_probability", float, "per example (default: %(default)s)", default=0.001)
    add("noise", float, "a Gaussian scale in pixels (default: the run's noise)")
    add("out", str, f"for the plot and {NUMBERS} (default: RUN)", metavar="DIR")
    return parser


def run(args: argparse.Namespace) -> None:
    default = 1000 if args.radius is None else 100_000
    num_samples = default if args.num_samples is None else args.num_samples
    arguments.counts(examples=args.examples, num_samples=num_samples)
    arguments.failure_probability(args.failure_probability)
    seed = arguments.count("seed", args.seed, minimum=0)
    noise = None if args.noise is None else arguments.positive("noise", args.noise)
    folder = RunFolder(args.run)
    test = held_out_examples([folder], args.data, args.examples)
    out = Path(args.out or folder.path)
    numbers, plot, partial = (out / name for name in (NUMBERS, PLOT, PARTIAL))
    with claimed(numbers, plot) as store:
        store.claim(partial)
        report = certificates.certify(
            folder,
            test,
            partial,
            noise=noise,
            radius=args.radius,
            norm=args.norm and int(args.norm),
            num_samples=num_samples,
            failure_probability=args.failure_probability,
            seed=seed,
        )
        print(format_certificates(report))
        if numbers.exists() and _draws(files.read_versioned(numbers)) > 2 * _draws(report):
            store.set_aside([numbers, plot])
        publish(report, numbers, plot)
        partial.unlink()


def _draws(report: files.Json) -> int:
    """What it cost, so that a quick look does not replace a long job."""
    return sum(
        report.get("draws") or [report.get("num_samples", 0)] * len(report.get("labels", ()))
    )


@contextlib.contextmanager
def claimed(numbers: Path, plot: Path) -> Iterator[Store]:
    """Keeps other commands out of their folder, and so from replacing a run's model meanwhile."""
    store = Store(numbers.parent)
    with store.locked():
        store.claim(numbers, *[plot] * (not numbers.exists()))
        yield store


def publish(report: files.Json, numbers: Path, plot: Path) -> None:
    store = Store(numbers.parent)
    store.set_aside(store.foreign([plot]))
    store.write_json(numbers, report)
    store.write(plot, plots.png(plots.certified_accuracy(report), dpi=130))
    say(f"The plot is {plot}.")
