"""`keras-kcm compare`."""

import argparse
import contextlib

from keras_kcm._compare import report, search, study
from keras_kcm._compare.outcomes import CRITERIA
from keras_kcm._core.errors import UsageError
from keras_kcm._core.store import Store
from keras_kcm._runs.folder.run_folder import stored_runs
from keras_kcm._runs.settings import DEFAULTS, FROM_PYTHON
from keras_kcm.cli import parsing, preparing, training
from keras_kcm.cli.report import publish
from keras_kcm.robustness import corruptions

_OWN = ("seeds", "monitor", "choose_by", "corruptions", "epsilon")


def add_to(subparsers: parsing.Subparsers) -> parsing.Parser:
    summary = "find out what noise, views and mixing buy a classifier, over several seeds"
    example = "--data digits --noise 0.05 0.2 --alpha 0.2 1 --seeds 3 --out runs/digits"
    parser = parsing.command(subparsers, "compare", summary, example)
    add = parsing.Group(parser, "the choice").add
    add("seeds", int, f"how many, from --seed on (default: {study.DEFAULTS['seeds']})")
    add("monitor", ("accuracy", "loss"), "default: accuracy")
    add("choose_by", CRITERIA, "the inputs on which it is measured (default: clean)")
    kinds = dict.fromkeys([*corruptions.IMAGES, *corruptions.FEATURES])
    add(
        "corruptions",
        kinds,
        "default: those that suit the data; no name leaves them out",
        nargs="*",
    )
    add("epsilon", float, "the attack's budget (default: 2/255; tables 0.1 normalised); 0 for none")
    training.add_options(parser, DEFAULTS | study.DEFAULTS, study.SEARCHED, without="rule")
    return parser


def run(args: argparse.Namespace) -> None:
    given = training.given_options(args) | {name: getattr(args, name) for name in _OWN}
    for name in filter(given.get, study.SEARCHED):
        given[name] = [value for part in given[name] for value in part]
    given, out = study.checked(given), training.out(args, "compare")
    stored = study.stored_options(out, given, args.overwrite)
    if stored.get("model") == FROM_PYTHON:
        raise UsageError(f"{out} holds a comparison from `kcm.compare`. Choose another `out`.")
    earlier, options = stored_runs(out) if stored else [], study.merged(stored, given)
    problem = preparing.prepare(args, options, earlier[0].record() if earlier else {})
    if problem.devices.is_chief:
        preparing.say_kept(stored, given, problem)
    comparison = search.Search(problem, options, out)
    with Store(out).locked() if problem.devices.is_chief else contextlib.nullcontext():
        if numbers := comparison.carry_out(overwrite=args.overwrite):
            publish(report.page(numbers), out)
