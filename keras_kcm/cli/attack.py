"""`keras-kcm attack`."""

import argparse
from pathlib import Path

from keras_kcm._core import arguments
from keras_kcm._core.errors import UsageError
from keras_kcm._core.store import Store
from keras_kcm._reports.robustness import format_attacks, format_vote_attack
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.reading import held_out_examples
from keras_kcm._runs.settings import UNITS
from keras_kcm._runs.uses import attacks, vote_attack
from keras_kcm.cli import certify, parsing

_OF_THE_VOTE = ("radius", "eot_samples", "num_samples")
_COUNTS = ("steps", "pgd_steps", "examples", "eot_samples", "num_samples")


def add_to(subparsers: parsing.Subparsers) -> parsing.Parser:
    summary = "measure accuracy under FGSM, I-FGSM and PGD, or attack the vote"
    parser = parsing.command(subparsers, "attack", summary, "runs/erm runs/kcm --epsilon 0.031")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="folders that `train` wrote")
    group = parsing.Group(parser, "settings")
    parsing.add_test_examples(group, examples=1000)
    add = group.add
    add("norm", ("inf", "2"), "default: inf. In L2 the only attack is PGD")
    add("epsilon", float, "the budget (default: 0.031; in L2 0.5)")
    add("units", (*UNITS, "both"), "of the budget (default: both; in L2 pixels)")
    add("steps", int, "of I-FGSM (default: 10)")
    add("pgd_steps", int, "default: %(default)s", default=20)
    add("source", str, "make black-box examples on it (default: first ERM run)", metavar="RUN")
    add("out", str, f"also write DIR/{attacks.NUMBERS}; the vote's go to RUN", metavar="DIR")
    add = parsing.Group(parser, "the certified classifier").add
    add("vote", bool, "attack one run's majority vote in L2, and plot that beside its certificate")
    add("radius", float, "the budgets (default: 0.5, 1, 2 and 3 times the noise)", nargs="+")
    add("eot_samples", int, "draws for each gradient (default: 32)")
    add("num_samples", int, "draws for each vote and certificate (default: 1000)")
    return parser


def run(args: argparse.Namespace) -> None:
    is_euclidean = args.vote or args.norm == "2"
    unused = ("epsilon", "units", "source") if args.vote else _OF_THE_VOTE
    for name in (*unused, *["steps"] * is_euclidean):
        if getattr(args, name) is not None:
            raise UsageError(
                f"`{name}` does not apply to this attack. Leave it out, or see --help."
            )
    if args.vote and (args.norm == "inf" or len(args.runs) > 1):
        raise UsageError("`vote` attacks one run, in L2. Give one, and leave `norm` out.")
    defaults = {"epsilon": 0.5 if is_euclidean else 0.031, "steps": 10, "eot_samples": 32}
    defaults |= {"num_samples": 1000}
    for name, default in defaults.items():
        setattr(args, name, default if getattr(args, name) is None else getattr(args, name))
    arguments.counts(**{name: getattr(args, name) for name in _COUNTS})
    seed = arguments.count("seed", args.seed, minimum=0)
    if args.vote:
        _attack_the_vote(args, seed)
    else:
        _attack_what_is_served(args, seed)


def _attack_the_vote(args: argparse.Namespace, seed: int) -> None:
    radii = args.radius and [arguments.positive("radius", radius) for radius in args.radius]
    folder = RunFolder(args.runs[0])
    test, out = held_out_examples([folder], args.data, args.examples), Path(args.out or folder.path)
    draws = {"eot_samples": args.eot_samples, "num_samples": args.num_samples}
    with certify.claimed(out / vote_attack.NUMBERS, out / vote_attack.PLOT):
        report = vote_attack.attack(folder, test, radii, steps=args.pgd_steps, seed=seed, **draws)
        print(format_vote_attack(report))
        certify.publish(report, out / vote_attack.NUMBERS, out / vote_attack.PLOT)


def _attack_what_is_served(args: argparse.Namespace, seed: int) -> None:
    epsilon = arguments.number("epsilon", args.epsilon, "It is how far an input may move.")
    norm = args.norm or "inf"
    units = args.units or ("both" if norm == "inf" else "pixels")
    folders = [RunFolder(path) for path in args.runs]
    source = RunFolder(args.source) if args.source else attacks.choose_source(folders)
    test = held_out_examples([*folders, source or folders[0]], args.data, args.examples)
    if args.out:
        Store(args.out).claim(Path(args.out, attacks.NUMBERS))
    std = folders[0].record()["data"]["std"]
    attacker = attacks.Attacks(
        test, std, epsilon, steps=args.steps, pgd_steps=args.pgd_steps, seed=seed, norm=norm
    )
    report = attacker.report(folders, source, UNITS if units == "both" else [units])
    print(format_attacks(report))
    if args.out:
        Store(args.out).write_json(Path(args.out, attacks.NUMBERS), report)
