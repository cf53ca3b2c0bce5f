"""`kcm.compare`."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_kcm._adapters import labels
from keras_kcm._compare import callbacks as own_callbacks
from keras_kcm._compare import report, search, shortlist
from keras_kcm._compare.examples import Examples, read_split
from keras_kcm._compare.fitted_trials import RECIPE, FittedTrials
from keras_kcm._compare.inputs import Inputs
from keras_kcm._compare.recipe_trials import RecipeTrials
from keras_kcm._compare.sweep import Sweep
from keras_kcm._compare.tasks import as_a_classifier
from keras_kcm._compare.trials import Trials
from keras_kcm._compare.verdict import Verdict, reach_verdict
from keras_kcm._core import arguments, files
from keras_kcm._core.errors import UsageError
from keras_kcm._core.graphs import without_retracing_notices
from keras_kcm._core.progress import say
from keras_kcm._data import arrays
from keras_kcm._data.streams import STREAMED, Arrays
from keras_kcm._runs import devices
from keras_kcm._runs.copies import Copies, ModelSource
from keras_kcm._runs.options import Options
from keras_kcm._runs.own_model import OwnModel
from keras_kcm._runs.run_folder import RunFolder
from keras_kcm._runs.settings import OPTIONS

_AUGMENTING = ("pad", "flip")


def compare(
    model: ModelSource,
    x_train: Any,
    y_train: Any = None,
    x_test: Any = None,
    y_test: Any = None,
    *,
    validation: Any = None,
    monitor: str | None = None,
    mode: str | None = None,
    choose_by: str | None = None,
    noise: Any = None,
    num_samples: int | Sequence[int] | None = None,
    alpha: Any = None,
    at: str | None = None,
    corruptions: Any = None,
    epsilon: float | None = None,
    epochs: int | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    class_weight: Mapping[Any, float] | None = None,
    sample_weight: Any = None,
    seeds: int | None = None,
    seed: int | None = None,
    keep_weights: bool | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    verbose: bool = True,
    **options: str | float | bool,
) -> Verdict:
    """Finds out what smoothing and mixing buy a model, and what they cost.

    It trains copies of `model` as it is (ERM) and with each candidate, over the same seeds. Each
    is scored on clean and on corrupted inputs, and a classifier also by its log loss and under
    attack. The verdict is ERM unless a candidate beats it on the validation examples by more than
    chance. `model` is left unchanged; Keras's global seed is set for each run. In the scope of a
    `tf.distribute` strategy, the runs use it.

    Args:
        model: A Keras model, a function that builds one, or the path of a `.keras` file. A compiled
            model brings its optimiser, loss and metrics. An uncompiled one must be a classifier,
            and gets the recipe of `keras-kcm train`.
        x_train, y_train: As `fit` takes them: arrays, DataFrames, or dicts or lists of them. A
            `tf.data` set or a `PyDataset` has its targets in it, and is streamed. Labels that are
            names stand for their sorted positions.
        x_test, y_test: The same, for the reported scores. Default: the validation examples.
        validation: What the choice is made on: a fraction of the training arrays, taken at random;
            `(x, y)`; or a set, which a stream needs. Default: 0.2.
        monitor: The metric to choose by, or `"loss"`. Default: the model's first metric.
        mode: `"min"` or `"max"`. Default: as `EarlyStopping` finds it.
        choose_by: `"clean"` (default), `"corrupted"`, or `"both"` for their mean.
        noise: The noises to try. Each entry is a scale in the units of `x`, an array with a scale
            for each feature, or whatever `KCM` takes. Default: three scales, and for images views.
            0 leaves KCM out.
        num_samples: Values of N to try. Default: 1 for images or with `at`, and 16 otherwise.
        alpha: Mixup's alphas, or `Mixup` and `CutMix` layers, to try alone and with each given
            noise. Default: 1. 0 leaves mixing out.
        at: The layer to smooth and mix after, as in `KCM`.
        corruptions: Names of the built-in ones, and functions from a batch of inputs to the same:
            a list, or a dict by title. Default: those that suit the inputs. `[]` leaves them out.
        epsilon: The attack's L-infinity budget, in the units of `x`. Default: 2/255 of the pixels'
            range, or 0.1 standard deviations. 0 leaves the attack out.
        epochs: Default: 10 for images, and 100 otherwise.
        callbacks, class_weight, sample_weight: For every `fit`. Each gets its own shallow copies
            of the callbacks, and their files go into its folder.
        seeds: How many seeds, from `seed` on. Default: 3, from 0.
        keep_weights: Start from the model's weights. By default only frozen layers keep theirs.
        out: A folder for the runs and `report.html`; the same call then resumes, and an
            argument that is left out keeps its stored value. By default nothing is kept.
        overwrite: Train again, in place of resuming.
        verbose: Print the data, the devices and a line for each run.
        **options: `batch_size`, `noise_units`, `noise_family`, `consistency`, `gradient_samples`,
            `inference_samples`, `sampling`, `share_noise`, `inference`, `chunk_size` and `mix`, as
            on the command line. Any of `optimizer`, `learning_rate`, `weight_decay`, `pad` and
            `flip` asks for the recipe, also in place of the model's own `compile`.
    """
    known = [name for name, option in OPTIONS.items() if option.in_python]
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(f"`compare` has no option {unknown[0]!r}. It takes {', '.join(known)}.")
    source = "a stream" if isinstance(x_train, STREAMED) else "arrays"
    given: Options = {"data": source, "model": "your own", "keep_weights": keep_weights, "at": at}
    given |= {"epochs": epochs, "seeds": seeds, "seed": seed, "epsilon": epsilon}
    given |= {"monitor": monitor, "mode": mode, "choose_by": choose_by}
    width = getattr(x_train, "shape", [None])[-1]
    given |= shortlist.stored_form(noise, num_samples, alpha, width)
    splits: dict[str, tuple[Any, ...]] = {"train": (x_train, y_train, sample_weight)}
    if validation is None or arguments.is_real(validation):
        given["validation"] = validation
    else:
        splits["validation"] = (
            tuple(validation) if isinstance(validation, tuple | list) else (validation,)
        )
    if x_test is not None or y_test is not None:
        splits["test"] = x_test, y_test
    given = search.checked(given | options)
    fit = {"fit_callbacks": own_callbacks.checked(callbacks), "class_weight": class_weight}

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch if out is None else out)
        with files.locked(folder), without_retracing_notices():
            stored = {} if overwrite else search.stored_options(folder, given)
            merged = search.DEFAULTS | stored | given
            copies = Copies(model, merged.get("keep_weights", False), not _is_from_a_run(model))
            asked = [name for name in (*RECIPE, *_AUGMENTING) if name in given]
            by_recipe = bool(asked) or not copies.original.compiled
            if stored and by_recipe != ("optimizer" in stored):
                raise UsageError(
                    f"{folder} holds a comparison that {'did not use' if by_recipe else 'used'} "
                    "the recipe. Choose another `out` or pass `overwrite=True`; naming the "
                    "`optimizer` continues the recipe."
                )
            if asked and copies.original.compiled:
                say(f"`{asked[0]}` asks for the recipe, in place of the model's compile.", verbose)
            trials = _trials(copies, splits, merged, folder, by_recipe, fit, verbose)
            say(devices.current().describe(), verbose)
            numbers = search.search(trials, merged, overwrite, verbose, corruptions)
            report.page(numbers).save(folder)
    return reach_verdict(numbers)


def _is_from_a_run(model: object) -> bool:
    """A run's model is compiled for `evaluate` alone."""
    if not isinstance(model, str | os.PathLike):
        return False
    beside = RunFolder(Path(model).parent)
    return Path(model) == beside.model_file and beside.begun


def _trials(
    copies: Copies,
    splits: dict[str, tuple[Any, ...]],
    options: Options,
    out: Path,
    by_recipe: bool,
    fit: dict[str, Any],
    verbose: bool,
) -> Trials:
    """Run folders where the recipe has all that it needs, and otherwise Keras's `fit`."""
    is_plain = by_recipe and not any([*fit.values(), options.get("at"), "validation" in splits])
    if is_plain and "test" in splits and (plain := _plain_arrays(copies, splits)):
        with as_a_classifier():
            labels.read("y_train", plain[1])
        data = arrays.as_given(*plain)
        own = OwnModel(copies, data)
        for line in data.describe():
            say(line, verbose)
        return RecipeTrials(Sweep(options, data, out, devices.current(), own, verbose))
    examples = Examples.read(copies.base, splits, options["validation"], by_recipe)
    trials = FittedTrials(copies, examples, options, out, by_recipe=by_recipe, **fit)
    if augmenting := [name for name in _AUGMENTING if options.get(name)]:
        raise UsageError(
            f"`{augmenting[0]}` is for one array of training images and one of test images, with "
            "no other argument of `fit`. Put Keras's augmentation layers in the model instead."
        )
    sizes = [
        f"{n:,} {k.removesuffix('_examples')}"
        for k, n in trials.describe()["data"].items()
        if k.endswith("_examples")
    ]
    say(f"Examples: {', '.join(sizes)}.", verbose)
    return trials


def _plain_arrays(copies: Copies, splits: dict[str, tuple[Any, ...]]) -> list[Any] | None:
    """`x_train, y_train, x_test, y_test`, if each `x` is one array of quantities."""
    train, test = (read_split(copies.base, name, splits) for name in ("train", "test"))
    if not (isinstance(train, Arrays) and isinstance(test, Arrays)) or train.weights is not None:
        return None
    if not isinstance(train.x, np.ndarray) or train.x.dtype.kind not in "biuf":
        return None
    x = train.x[:8].reshape(-1, *train.x.shape[1:] or [1])
    sample = copies.build(x)
    try:
        keras.saving.serialize_keras_object(sample)  # A run folder saves its model.
    except NotImplementedError:
        return None
    (entry,) = Inputs(sample, [x]).each
    is_bytes = entry is None and x.ndim == 4
    return [train.x, train.y, test.x, test.y] if is_bytes or (entry and entry.moves.all()) else None
