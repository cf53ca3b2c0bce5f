"""`keras-kcm train`."""

import argparse

from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._core.progress import say
from keras_kcm._runs import defaults, settings, trainer
from keras_kcm._runs.folder import replacement
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.options import Options
from keras_kcm._runs.run import Run
from keras_kcm._runs.settings import DEFAULTS, MIXING, OPTIONS, SMOOTHING
from keras_kcm.cli import messages, parsing, preparing, training


def add_to(subparsers: parsing.Subparsers) -> parsing.Parser:
    summary = "train one model; the same command run again resumes it"
    example = "--data cifar10 --model small --rule kcm --epochs 10 --out runs/kcm"
    parser = parsing.command(subparsers, "train", summary, example)
    training.add_options(parser, DEFAULTS)
    return parser


def run(args: argparse.Namespace) -> None:
    given = settings.checked(training.given_options(args))
    named = DEFAULTS | {"rule": defaults.default_rule(given)} | given
    folder = RunFolder(training.out(args, "{rule}-seed-{seed}".format(**named)))
    if folder.successor.finished:  # Before the model is read, which may be the one it replaces.
        with folder.locked():
            replacement.complete(folder, verbose=True)
        say(f"Put the replacement that had finished training in place, in {folder.path}.")
        if _asks_for(given, folder):
            _conclude(folder, folder.result())
            return
    record = folder.record() if folder.begun and not args.overwrite else {}
    if args.overwrite and args.out and not given and folder.begun and not folder.successor.begun:
        raise UsageError(
            f"No replacement for {folder.path} has begun, so there is none to resume. To begin "
            "one, give the whole command, with its --data."
        )
    if folder.successor.begun and args.overwrite and not given:
        record = folder.successor.record()
    elif folder.successor.begun and not args.overwrite:
        waiting = f"A replacement for {folder.path} is unfinished."
        waiting += " --out and --overwrite, with no other option, resume it."
        if not folder.begun:
            raise UsageError(waiting)
        say(waiting)
    stored = record.get("settings", {})
    if stored and folder.finished and not args.overwrite:
        say(f"{folder.path} already holds a finished run; --overwrite would replace it.")
        if _asks_for(given, folder) and not given.keys() & {"data", "model"}:
            _conclude(folder, folder.result())
            return
        record.pop("devices", None)  # It will not train.
    options = settings.checked(stored) | given
    this = Run(preparing.prepare(args, options, record))
    if this.problem.devices.is_chief:
        if stored and not args.overwrite:
            folder.check_resumable(this.identity)
        if stored:
            preparing.say_kept(stored, given, this.problem)
        _say_what_is_unused(given, this.settings)
    if result := trainer.train(this, folder, overwrite=args.overwrite):
        _conclude(folder, result)


def _asks_for(given: Options, folder: RunFolder) -> bool:
    return given.items() <= folder.stored_options().items()


def _say_what_is_unused(given: Options, full: settings.Settings) -> None:
    unused = [SMOOTHING] * (not full.smooths) + [MIXING] * (not full.mixes)
    for name in given:
        if OPTIONS[name].group in unused:
            say(f"{messages.flag(name)} has no effect with --rule {full.rule}.")


def _conclude(folder: RunFolder, result: Json) -> None:
    say(f"Test accuracy {result['test_accuracy']:.2%}. The model is {folder.model_file}.")
