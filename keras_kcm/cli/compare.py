"""`keras-kcm compare`."""

import argparse

from keras_kcm._compare import report, search
from keras_kcm._compare.outcomes import CRITERIA
from keras_kcm._compare.recipe_trials import RecipeTrials
from keras_kcm._compare.sweep import Sweep, stored_runs
from keras_kcm._core.errors import UsageError
from keras_kcm._runs.settings import DEFAULTS
from keras_kcm.cli import parsing, training
from keras_kcm.cli.report import publish
from keras_kcm.robustness import corruptions

_OWN = ("seeds", "monitor", "choose_by", "corruptions", "epsilon")


def add_to(subparsers: parsing.Subparsers) -> parsing.Parser:
    summary = "find out what noise, views and mixing buy a classifier, over several seeds"
    example = "--data digits --noise 0.05 0.2 --alpha 0.2 1 --seeds 3 --out runs/digits"
    parser = parsing.command(subparsers, "compare", summary, example)
    add = parsing.Group(parser, "the choice").add
    add("seeds", int, f"how many, from --seed on (default: {search.DEFAULTS['seeds']})")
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
    training.add_options(parser, DEFAULTS | search.DEFAULTS, search.SEARCHED, without="rule")
    return parser


def run(args: argparse.Namespace) -> None:
    given = training.given_options(args) | {name: getattr(args, name) for name in _OWN}
    for name in filter(given.get, search.SEARCHED):
        given[name] = [value for part in given[name] for value in part]
    given, out = search.checked(given), training.out(args, "compare")
    stored = {} if args.overwrite else search.stored_options(out, given)
    if stored.get("model") == "your own":
        raise UsageError(f"{out} holds a comparison from `kcm.compare`. Choose another `out`.")
    earlier = stored_runs(out) if stored else []
    options = search.DEFAULTS | stored | given
    devices, data, own = training.prepare(args, options, earlier[0].record() if earlier else {})
    if devices.is_chief:
        training.say_kept(stored, given, data)
    trials = RecipeTrials(Sweep(options, data, out, devices, own))
    if numbers := search.search(trials, options, args.overwrite, verbose=True):
        publish(report.page(numbers), out)
