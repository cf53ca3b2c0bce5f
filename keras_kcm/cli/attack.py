"""`keras-kcm attack`."""

import argparse
from pathlib import Path

from keras_kcm._core import arguments, files
from keras_kcm._reports.robustness import format_attacks
from keras_kcm._runs import attacks
from keras_kcm._runs.examples import held_out_examples
from keras_kcm._runs.run_folder import RunFolder
from keras_kcm._runs.settings import UNITS
from keras_kcm.cli import parsing


def add_to(subparsers: parsing.Subparsers) -> parsing.Parser:
    summary = "measure accuracy under FGSM, I-FGSM and PGD"
    parser = parsing.command(subparsers, "attack", summary, "runs/erm runs/kcm --epsilon 0.031")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="folders that `train` wrote")
    group = parsing.Group(parser, "settings")
    parsing.add_test_examples(group, examples=1000)
    add = group.add
    add("epsilon", float, "the L-infinity budget (default: %(default)s)", default=0.031)
    add("units", (*UNITS, "both"), "of the budget (default: both)", default="both")
    add("steps", int, "of I-FGSM (default: %(default)s)", default=10)
    add("pgd_steps", int, "default: %(default)s", default=20)
    add("source", str, "make black-box examples on it (default: first ERM run)", metavar="RUN")
    add("out", str, f"also write DIR/{attacks.NUMBERS}", metavar="DIR")
    return parser


def run(args: argparse.Namespace) -> None:
    epsilon = arguments.number("epsilon", args.epsilon, "It is the most that a pixel may move.")
    arguments.counts(steps=args.steps, pgd_steps=args.pgd_steps, examples=args.examples)
    seed = arguments.count("seed", args.seed, minimum=0)
    folders = [RunFolder(path) for path in args.runs]
    source = RunFolder(args.source) if args.source else attacks.choose_source(folders)
    test = held_out_examples([*folders, source or folders[0]], args.data, args.examples)
    if args.out:
        files.claim_json(Path(args.out, attacks.NUMBERS))
    std = folders[0].record()["data"]["std"]
    attacker = attacks.Attacks(
        test, std, epsilon, steps=args.steps, pgd_steps=args.pgd_steps, seed=seed
    )
    report = attacker.report(folders, source, UNITS if args.units == "both" else [args.units])
    print(format_attacks(report))
    if args.out:
        files.write_json(Path(args.out, attacks.NUMBERS), report)
