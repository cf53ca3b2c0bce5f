"""`keras-kcm compare`."""

import argparse

from keras_kcm._compare import report, search
from keras_kcm._compare.sweep import Sweep, stored_runs
from keras_kcm._runs.settings import DEFAULTS
from keras_kcm.cli import parsing, training
from keras_kcm.cli.report import publish


def add_to(subparsers: parsing.Subparsers) -> parsing.Parser:
    summary = "find the best of ERM, KCM, Mixup and Mixup+KCM over several seeds"
    example = "--data digits --noise 0.05 0.2 --alpha 0.2 1 --seeds 3 --out runs/digits"
    parser = parsing.command(subparsers, "compare", summary, example)
    help = f"how many, from --seed on (default: {search.DEFAULT_SEEDS})"
    parsing.Group(parser, "seeds").add("seeds", int, help)
    defaults = DEFAULTS | {"validation": search.DEFAULT_VALIDATION}
    training.add_options(parser, defaults, search.SEARCHED, without="rule")
    return parser


def run(args: argparse.Namespace) -> None:
    given = training.given_options(args) | {"seeds": args.seeds}
    for name in filter(given.get, search.SEARCHED):
        given[name] = [value for part in given[name] for value in part]
    given, out = search.checked(given), training.out(args, "compare")
    stored = {} if args.overwrite else search.stored_options(out, given)
    earlier = stored_runs(out) if stored else []
    options = stored | given
    devices, data, own = training.prepare(args, options, earlier[0].record() if earlier else {})
    if devices.is_chief:
        training.say_kept(stored, given, data)
    if numbers := search.search(Sweep(options, data, out, devices, own), args.overwrite):
        publish(report.page(numbers), out)
