"""What each command does with its parsed arguments."""

import argparse
import dataclasses
import os
from pathlib import Path

import tensorflow as tf

from keras_kcm import _arguments
from keras_kcm.experiments import comparison, sources, strategy, training
from keras_kcm.experiments.errors import RunError
from keras_kcm.experiments.run_folder import RunFolder
from keras_kcm.experiments.settings import Settings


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
