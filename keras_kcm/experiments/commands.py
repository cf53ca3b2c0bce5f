"""What each command does with its parsed arguments."""

import argparse
import dataclasses
import os
from pathlib import Path

import tensorflow as tf

from keras_kcm import _arguments
from keras_kcm.experiments import (
    assessment,
    comparison,
    exporting,
    plots,
    sources,
    strategy,
    training,
)
from keras_kcm.experiments.errors import RunError
from keras_kcm.experiments.run_folder import RunFolder, write_json
from keras_kcm.experiments.settings import UNITS, Settings


def _settings(args: argparse.Namespace) -> Settings:
    names = {field.name for field in dataclasses.fields(Settings)}
    given = {key: value for key, value in vars(args).items() if key in names and value is not None}
    return Settings(**{**given, "data": sources.locate(args.data)})


def _out(args: argparse.Namespace, name: str) -> Path:
    out = Path(args.out or Path("runs", f"{Path(args.data).stem}-{name}"))
    if out.exists() and not out.is_dir():
        raise RunError(f"--out {out} is a file. Give a folder.")
    return out


def train(args: argparse.Namespace) -> None:
    settings = _settings(args)
    folder = RunFolder(_out(args, f"{settings.rule}-seed-{settings.seed}"))
    devices = strategy.choose(args.strategy, args.cpu_replicas)
    data = sources.load(args.data, settings.image_size)
    numbers = [str(index) for index in range(len(data.class_names))]
    if data.class_names != numbers and all(name.lstrip("-").isdigit() for name in data.class_names):
        print(f"The model's outputs are, in order, the labels {', '.join(data.class_names)}.")
    for name, used in ("noise", settings.smooths), ("alpha", settings.mixes):
        if getattr(args, name) is not None and not used:
            print(f"--{name} has no effect with --rule {settings.rule}.")
    if folder.finished and not args.overwrite:
        print(f"{folder.path} already holds a finished run; --overwrite would replace it.")
    result = training.train(settings, data, folder, devices, overwrite=args.overwrite)
    if result and devices.is_chief:
        print(f"Test accuracy {result['test_accuracy']:.2%}. The model is {folder.model_file}.")


def compare(args: argparse.Namespace) -> None:
    settings, out = _settings(args), _out(args, "compare")
    seeds = [settings.seed + index for index in range(_arguments.count("--seeds", args.seeds))]
    devices = strategy.choose(args.strategy, args.cpu_replicas)
    data = sources.load(args.data, settings.image_size)
    if summary := comparison.compare(settings, seeds, data, out, devices, args.overwrite):
        print(f"\n{comparison.format_summary(summary)}\nRuns, numbers and plots are in {out}.")


def attack(args: argparse.Namespace) -> None:
    epsilon = _arguments.number("--epsilon", args.epsilon, "It is the most that a pixel may move.")
    steps = _arguments.count("--steps", args.steps)
    pgd_steps = _arguments.count("--pgd-steps", args.pgd_steps)
    folders = [RunFolder(path) for path in args.runs]
    source = RunFolder(args.source) if args.source else assessment.choose_source(folders)
    count = _arguments.count("--examples", args.examples)
    test = assessment.held_out_examples([*folders, source or folders[0]], args.data, count)
    out = _made(args.out) if args.out else None
    report = assessment.attack(
        folders,
        source,
        test,
        epsilon=epsilon,
        units=UNITS if args.units == "both" else [args.units],
        steps=steps,
        pgd_steps=pgd_steps,
        seed=args.seed,
    )
    print(assessment.format_attacks(report))
    if out:
        write_json(out / "attack.json", report)


def certify(args: argparse.Namespace) -> None:
    folder, count = RunFolder(args.run), _arguments.count("--examples", args.examples)
    test = assessment.held_out_examples([folder], args.data, count)
    out = _made(args.out or folder.path)
    report = assessment.certify(
        folder,
        test,
        args.noise,
        num_samples=_arguments.count("--num-samples", args.num_samples),
        failure_probability=args.failure_probability,
        seed=args.seed,
    )
    print(assessment.format_certificates(report))
    write_json(out / "certificates.json", report)
    plots.certified_accuracy(report, out / "certified-accuracy.png")
    print(f"The plot is {out / 'certified-accuracy.png'}.")


def export(args: argparse.Namespace) -> None:
    folder = RunFolder(args.run)
    out = Path(args.out or folder.path / exporting.FORMATS[args.format])
    exporting.export(folder, args.format, out, uint8=args.uint8, backbone=args.backbone)
    print(f"Exported to {out}.")


def _made(folder: str | Path) -> Path:
    Path(folder).mkdir(parents=True, exist_ok=True)
    return Path(folder)


def explain(error: BaseException) -> str:
    """One line on why a command stopped."""
    if isinstance(error, MemoryError | tf.errors.ResourceExhaustedError):
        return "Out of memory. Lower --batch-size, or set --gradient-samples 1 and --chunk-size."
    if isinstance(error, tf.errors.OpError) and os.environ.get("TF_CONFIG"):
        return (
            f"Lost contact with another worker ({type(error).__name__}). The last checkpoint is "
            "kept: start all workers again with the same command."
        )
    return " ".join(str(error).split())
