"""What each command does with its parsed arguments."""

import argparse
import dataclasses
import os
from pathlib import Path

import tensorflow as tf

from keras_kcm._core import arguments
from keras_kcm.experiments import (
    assessment,
    comparison,
    exporting,
    reproductions,
    sources,
    strategy,
    training,
)
from keras_kcm.experiments.dataset import Dataset
from keras_kcm.experiments.errors import RunError
from keras_kcm.experiments.own_model import OwnModel
from keras_kcm.experiments.reports import comparison as comparison_report
from keras_kcm.experiments.reports import plots
from keras_kcm.experiments.run_folder import RunFolder, replacing, write_json
from keras_kcm.experiments.settings import MODELS, UNITS, Settings, flag
from keras_kcm.experiments.study import NUMBERS, Numbers, read_numbers
from keras_kcm.experiments.sweep import Sweep


def _settings(args: argparse.Namespace) -> Settings:
    names = {field.name for field in dataclasses.fields(Settings)}
    given = {key: value for key, value in vars(args).items() if key in names and value is not None}
    return Settings(**{**given, "data": sources.locate(args.data)})


def _own_model(settings: Settings, data: Dataset) -> OwnModel | None:
    if settings.model is None or settings.model in MODELS:
        return None
    own = OwnModel(settings.model, data, settings.keep_weights)
    if len(data.example_shape) == 3:
        own.require_unit_pixels()
    if not settings.keep_weights:
        print("The model's trainable layers start afresh; --keep-weights would fine-tune them.")
    return own


def _out(args: argparse.Namespace, *name: str) -> Path:
    out = Path(args.out or Path("runs", "-".join(name)))
    if out.exists() and not out.is_dir():
        raise RunError(f"--out {out} is a file. Give a folder.")
    return out


def train(args: argparse.Namespace) -> None:
    settings = _settings(args)
    folder = RunFolder(_out(args, Path(args.data).stem, f"{settings.rule}-seed-{settings.seed}"))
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
    own = _own_model(settings, data)
    result = training.train(settings, data, folder, devices, own=own, overwrite=args.overwrite)
    if result and devices.is_chief:
        print(f"Test accuracy {result['test_accuracy']:.2%}. The model is {folder.model_file}.")


def compare(args: argparse.Namespace) -> None:
    lists = [vars(args).pop(name) for name in ("noise", "num_samples", "alpha")]
    lists = [values and [value for part in values for value in part] for values in lists]
    settings, out = _settings(args), _out(args, Path(args.data).stem, "compare")
    devices = strategy.choose(args.strategy, args.cpu_replicas)
    data = sources.load(args.data, settings.image_size)
    runs = Sweep(settings, data, out, devices, _own_model(settings, data), args.overwrite)
    if numbers := comparison.search(runs, args.seeds, *lists):
        _publish(numbers, out)


def reproduce(args: argparse.Namespace) -> None:
    uses_cifar = args.name in ("cat-dog", "table1", "table2")
    for name in ("data", "strategy", "cpu_replicas"):
        if getattr(args, name) and not uses_cifar:
            raise RunError(f"{flag(name)} is for the CIFAR experiments. Leave it out.")
    if args.models and args.name != "table2":
        raise RunError("--models is for table2. Leave it out.")
    devices = strategy.choose(
        args.strategy or ("auto" if uses_cifar else "single"), args.cpu_replicas
    )
    if devices.workers > 1:
        raise RunError("Reproductions run on one machine. Unset TF_CONFIG.")
    out = _out(args, args.name, args.scale)
    models = args.models or (None if args.out else Path("runs", f"table1-{args.scale}"))
    study = reproductions.plan(
        args.name,
        args.scale,
        out,
        args.seed,
        args.seeds,
        args.epochs,
        devices=devices,
        sources=args.data or (),
        models=models and Path(models),
    )
    _publish(reproductions.reproduce(study), out)


def report(args: argparse.Namespace) -> None:
    try:
        _publish(read_numbers(Path(args.folder)), Path(args.folder))
    except (KeyError, IndexError, TypeError) as error:
        raise RunError(
            f"{Path(args.folder, NUMBERS)} is damaged ({error!r}). Run the command that made it "
            "again; finished runs are not repeated."
        ) from error


def _publish(numbers: Numbers, out: Path) -> None:
    name = numbers["name"]
    page = (comparison_report if name == "compare" else reproductions.module(name)).page(numbers)
    page.save(out)
    print(f"The report is {out / 'report.html'}.\n\n{page}")


def attack(args: argparse.Namespace) -> None:
    epsilon = arguments.number("--epsilon", args.epsilon, "It is the most that a pixel may move.")
    steps = arguments.count("--steps", args.steps)
    pgd_steps = arguments.count("--pgd-steps", args.pgd_steps)
    folders = [RunFolder(path) for path in args.runs]
    source = RunFolder(args.source) if args.source else assessment.choose_source(folders)
    count = arguments.count("--examples", args.examples)
    test = assessment.held_out_examples([*folders, source or folders[0]], args.data, count)
    out = _made(args.out) if args.out else None
    std = folders[0].record()["data"]["std"]
    attacks = assessment.Attacks(
        test, std, epsilon, steps=steps, pgd_steps=pgd_steps, seed=args.seed
    )
    report = attacks.report(folders, source, UNITS if args.units == "both" else [args.units])
    print(assessment.format_attacks(report))
    if out:
        write_json(out / "attack.json", report)


def certify(args: argparse.Namespace) -> None:
    folder, count = RunFolder(args.run), arguments.count("--examples", args.examples)
    test = assessment.held_out_examples([folder], args.data, count)
    out = _made(args.out or folder.path)
    report = assessment.certify(
        folder,
        test,
        args.noise,
        num_samples=arguments.count("--num-samples", args.num_samples),
        failure_probability=args.failure_probability,
        seed=args.seed,
    )
    print(assessment.format_certificates(report))
    write_json(out / "certificates.json", report)
    with replacing(out / "certified-accuracy.png") as partial:
        plots.certified_accuracy(report).savefig(partial, dpi=130)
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
