"""The search for the best learning rule on a user's data, and its verdict."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_kcm._core import arguments
from keras_kcm.experiments import dataset, recipe, run_folder, strategy, sweep, training
from keras_kcm.experiments.errors import RunError
from keras_kcm.experiments.own_model import OwnModel, Source
from keras_kcm.experiments.reports import comparison as report
from keras_kcm.experiments.reports.verdict import Verdict, reach_verdict
from keras_kcm.experiments.settings import Settings
from keras_kcm.experiments.study import NUMBERS, Numbers, claim

DEFAULT_VALIDATION = 0.2
_MAX_RUNS = 10_000
_OPTIONS = ["batch_size", "optimizer", "learning_rate", "weight_decay", "pad", "flip"]
_OPTIONS += ["noise_units", "noise_family", "gradient_samples", "inference_samples", "sampling"]
_OPTIONS += ["share_noise", "inference", "chunk_size", "mix"]


def compare(
    model: Source,
    x_train: Any,
    y_train: Any,
    x_test: Any,
    y_test: Any,
    *,
    noise: float | Sequence[float] | None = None,
    num_samples: int | Sequence[int] | None = None,
    alpha: float | Sequence[float] | None = None,
    epochs: int | None = None,
    seeds: int = 3,
    seed: int = 0,
    validation: float = DEFAULT_VALIDATION,
    keep_weights: bool = False,
    out: str | Path | None = None,
    overwrite: bool = False,
    verbose: bool = True,
    **options: Any,
) -> Verdict:
    """Finds out whether KCM and Mixup help a classifier, as `keras-kcm compare` does.

    It trains copies of `model` with ERM and with every combination of `noise`, `num_samples` and
    `alpha`, over the same seeds. The setting is chosen on a validation split of the training
    examples, and its gain over ERM is measured on the test examples. `model` is left unchanged;
    Keras's global seed is set for each run.

    Args:
        model: A Keras model, a function that builds one, or the path of a `.keras` file. It has
            one input, and returns logits or probabilities: one per class, or one for two classes.
        x_train, x_test: Arrays, which the model gets as they are, in float32.
        y_train, y_test: Class indices, names or one-hot rows. Outputs follow the sorted labels.
        noise: Scales to try, in the units of `x`. Default: 0.01 standard deviations of each
            channel for images, and 0.1 otherwise. 0 leaves KCM out.
        num_samples: Values of N to try. Default: 1 for images, and 16 otherwise.
        alpha: Values of Mixup's alpha to try. Default: 1. 0 leaves Mixup out.
        epochs: Default: 10 for images, and 100 otherwise.
        seeds: How many seeds, from `seed` on.
        validation: The fraction of the training examples that the choice is made on.
        keep_weights: Start from the model's weights. By default only frozen layers keep theirs.
        out: A folder for the runs and `report.html`; the same call then resumes. By default
            nothing is kept.
        overwrite: Train again, in place of resuming.
        verbose: Print a line for each run.
        **options: `batch_size`, `optimizer`, `learning_rate`, `weight_decay`, `pad`, `flip`,
            `noise_units`, `noise_family`, `gradient_samples`, `inference_samples`, `sampling`,
            `share_noise`, `inference`, `chunk_size` and `mix`, as on the command line.
    """
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise TypeError(f"`compare` has no option {unknown[0]!r}. It takes {', '.join(_OPTIONS)}.")
    data = dataset.as_given(x_train, y_train, x_test, y_test)
    own = OwnModel(model, data, keep_weights)
    options |= {"epochs": epochs, "seed": seed, "validation": validation}
    settings = Settings("arrays", model="your own", keep_weights=keep_weights, **options)
    lists = [None if v is None else np.ravel(v).tolist() for v in (noise, num_samples, alpha)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch if out is None else out)
        runs = sweep.Sweep(settings, data, folder, strategy.current(), own, overwrite, verbose)
        numbers = search(runs, seeds, *lists)
        report.page(numbers).save(folder)
    return reach_verdict(numbers)


def search(
    runs: sweep.Sweep,
    num_seeds: int,
    noises: Sequence[float] | None,
    counts: Sequence[int] | None,
    alphas: Sequence[float] | None,
) -> Numbers:
    """Trains what is not yet finished. The chief writes the numbers; other workers get none."""
    if not runs.settings.validation:
        raise RunError("The best setting is chosen on held-out examples. Set --validation above 0.")
    train, _ = training.training_split(runs.settings, runs.data)
    defaults: Any = runs.settings.with_defaults(runs.data.example_shape, len(train))
    units = runs.settings.noise_units or ("normalised" if noises is None else "pixels")
    runs = dataclasses.replace(runs, settings=dataclasses.replace(runs.settings, noise_units=units))
    candidates = _candidates(
        arguments.count("--seeds", num_seeds),
        [defaults.noise] if noises is None else noises,
        [defaults.num_samples] if counts is None else counts,
        [1.0] if alphas is None else alphas,
    )
    for candidate in candidates:
        recipe.check_smoothing(candidate.applied_to(runs.settings))
    seeds = list(range(runs.settings.seed, runs.settings.seed + num_seeds))
    if runs.devices.is_chief:
        claim(runs.out, "compare")
        if runs.verbose:
            print(f"Comparing {len(candidates)} settings over {len(seeds)} seed(s).", flush=True)

    # The candidate with the most settings goes first, so that a mistake in them shows at once.
    rows = [runs.run(candidate, seeds) for candidate in reversed(candidates)][::-1]
    if not runs.devices.is_chief:
        return {}
    record = runs.record(rows[-1])
    for candidate, row in zip(candidates, rows, strict=True):
        row["code"] = recipe.python_line(candidate.applied_to(runs.settings), record["data"]["std"])
        row["inference_passes"] = recipe.inference_passes(candidate.applied_to(runs.settings))
    varied = ("rule", "seed", "noise", "num_samples", "alpha")
    numbers = {
        "format_version": run_folder.FORMAT_VERSION,
        "name": "compare",
        "settings": {key: value for key, value in record["settings"].items() if key not in varied},
        "data": {**record["data"], "test_examples": len(runs.data.test)},
        "versions": record["versions"],
        "seeds": seeds,
        "rows": rows,
    }
    numbers["verdict"] = dataclasses.asdict(reach_verdict(numbers))
    run_folder.write_json(runs.out / NUMBERS, numbers)
    return numbers


def _candidates(
    num_seeds: int, noises: Sequence[float], counts: Sequence[int], alphas: Sequence[float]
) -> list[sweep.Candidate]:
    if (total := num_seeds * (1 + len(noises) * len(counts)) * (1 + len(alphas))) > _MAX_RUNS:
        raise RunError(
            f"That is {total:,} runs, above the limit of {_MAX_RUNS:,}. Try fewer values or seeds."
        )
    candidates = sweep.grid(
        [arguments.number("--noise", value) for value in noises],
        [arguments.count("--num-samples", value) for value in counts],
        [arguments.number("--alpha", value) for value in alphas],
    )
    if len(candidates) == 1:
        raise RunError("There is nothing to compare with ERM. Give --noise or --alpha above 0.")
    return candidates
