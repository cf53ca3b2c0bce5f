"""`kcm.compare`."""

import contextlib
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._adapters.unwrap import has_its_own_call
from keras_kcm._compare import given as given_examples
from keras_kcm._compare import report, search, shortlist, study
from keras_kcm._compare.verdict import Verdict, reach_verdict
from keras_kcm._core import arguments
from keras_kcm._core.errors import UsageError
from keras_kcm._core.graphs import without_retracing_notices
from keras_kcm._core.progress import say
from keras_kcm._core.store import Store
from keras_kcm._data.dataset import Split
from keras_kcm._data.streams import STREAMED
from keras_kcm._runs import callbacks as own_callbacks
from keras_kcm._runs import devices
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.options import Options
from keras_kcm._runs.problem import Fit, Problem
from keras_kcm._runs.settings import FROM_PYTHON, OPTIONS
from keras_kcm._runs.start import ModelSource, Start
from keras_kcm.layers._draws import alignment
from keras_kcm.layers._draws.stored import restoring
from keras_kcm.models import KCM

_RECIPE = ("optimizer", "learning_rate", "weight_decay", "pad", "flip")
_OF_TRAINING = (*_RECIPE, "validation", "consistency", "gradient_samples", "share_noise", "mix")
_KERAS_BATCH_SIZE = 32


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
    inference_noise: Any = None,
    num_samples: int | Sequence[int] | None = None,
    alpha: Any = None,
    at: str | None = None,
    outputs: Any = None,
    early_exit: float | Sequence[float] | None = None,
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
    resume: bool = False,
    verbose: bool = True,
    **options: str | float | bool,
) -> Verdict:
    """Finds out what smoothing and mixing buy a model, and what they cost.

    It runs the model's own `fit` as it is (ERM) and with each candidate, over the same seeds.
    Each run is scored on clean and on corrupted inputs, and a classifier also by its log loss and
    under attack. The verdict is ERM unless a candidate beats it on the validation examples by more
    than chance. The model and its optimiser are built and borrowed, and then put back as they
    were. It sets Keras's global seed. Runs use the model's own strategy.

    Args:
        model: A Keras model or the path of a `.keras` file, whose weights each run starts from; or
            a function that builds a model, which is called under each seed. A compiled model
            brings its optimiser, loss and metrics. An uncompiled one must be a classifier, and
            gets the recipe of `keras-kcm train`.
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
        inference_noise: Noises to try at inference alone, on ERM's weights. Default: for images,
            views, if `noise` is left out too.
        num_samples: Values of N to try. Default: 1 for images or with `at`, and 16 otherwise.
        alpha: Mixup's alphas, or `Mixup` and `CutMix` layers, to try alone and with each given
            noise. Default: 1. 0 leaves mixing out.
        at: The layer to smooth and mix after, as in `KCM`.
        outputs: What the outputs do under views, as in `KCM`. With `"aligned"`, the default views
            are the mirror and, for a model that takes any size, three sets of sizes.
        early_exit: Thresholds to try with each noise that acts at inference alone.
        corruptions: Names of the built-in ones, and functions from a batch of inputs to the same:
            a list, or a dict by title. Default: those that suit the inputs. `[]` leaves them out.
        epsilon: The attack's L-infinity budget, in the units of `x`. Default: 2/255 of the pixels'
            range, or 0.1 standard deviations. 0 leaves the attack out.
        epochs: Default: 10 for images, and 100 otherwise. With 0, nothing is trained: `x_train`
            holds examples that the model has not seen, which choose, and every noise acts at
            inference.
        callbacks, class_weight, sample_weight: For every `fit`. Each gets its own shallow copies
            of the callbacks, and their files go into its folder.
        seeds: How many seeds, from `seed` on. Default: 3, from 0; one with `epochs=0`.
        keep_weights: False starts the trainable layers afresh under each seed. True states that
            trained weights have not seen the rows that are to be held out.
        out: A folder for the runs and `report.html`; the same call then resumes, and an
            argument that is left out keeps its stored value. By default nothing is kept.
        overwrite: Train again, in place of resuming.
        resume: States that the callbacks, schedules and corruptions that you wrote in Python are
            unchanged since `out` was begun, and goes on from the starting weights stored there.
        verbose: Print the data, the devices and a line for each run, and show the time left.
        **options: `batch_size`, `noise_units`, `noise_family`, `consistency`, `gradient_samples`,
            `inference_samples`, `sampling`, `share_noise`, `inference`, `chunk_size` and `mix`, as
            on the command line. Any of `optimizer`, `learning_rate`, `weight_decay`, `pad` and
            `flip` asks for the recipe, also in place of the model's own `compile`.
    """
    known = [name for name, option in OPTIONS.items() if option.in_python]
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(f"`compare` has no option {unknown[0]!r}. It takes {', '.join(known)}.")
    source = "a stream" if isinstance(x_train, STREAMED) else "arrays"
    given: Options = {"data": source, "model": FROM_PYTHON, "keep_weights": keep_weights, "at": at}
    given |= {"epochs": epochs, "seeds": seeds, "seed": seed, "epsilon": epsilon}
    given |= {"monitor": monitor, "mode": mode, "choose_by": choose_by}
    width = getattr(x_train, "shape", [None])[-1]
    given |= shortlist.stored_form(noise, inference_noise, num_samples, alpha, early_exit, width)
    given["outputs"] = alignment.checked(outputs)
    splits: dict[str, tuple[Any, ...]] = {"train": (x_train, y_train, sample_weight)}
    if validation is None or arguments.is_real(validation):
        given["validation"] = validation
    else:
        is_pair = isinstance(validation, tuple | list)
        splits["validation"] = tuple(validation) if is_pair else (validation,)
    if x_test is not None or y_test is not None:
        splits["test"] = x_test, y_test
    given = study.checked(given | options)
    theirs = own_callbacks.Callbacks(own_callbacks.checked(callbacks))
    if epochs == 0:
        unused = {"callbacks": callbacks, "class_weight": class_weight}
        _refuse_training(given | unused | splits, is_fresh=keep_weights is False)

    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch if out is None else out)
        stack.enter_context(Store(folder).locked())
        stack.enter_context(without_retracing_notices())
        merged = study.merged(study.stored_options(folder, given, overwrite), given)
        if "candidates" in merged:  # They were accepted once, and go on whatever is learned later.
            stack.enter_context(restoring())
        # A run's model is compiled for `evaluate` alone.
        is_a_run = isinstance(model, str | os.PathLike) and RunFolder.around(Path(model))
        # Earlier releases stored `keep_weights=False` for a function too, and ignored it.
        is_a_function = callable(model) and not isinstance(model, keras.Layer)
        start = Start(
            model,
            (given if is_a_function else merged).get("keep_weights", True),
            compile=not is_a_run,
        )
        _refuse_own_steps(start, trains=merged.get("epochs") != 0)
        stack.enter_context(_in_its_scope(start.model))
        stack.callback(start.restore)
        asked = [name for name in _RECIPE if name in given]
        is_compiled = start.model.compiled and not asked
        if asked and start.model.compiled:
            say(f"`{asked[0]}` asks for the recipe, in place of the model's compile.", verbose)
        if is_compiled:
            merged.setdefault("batch_size", _KERAS_BATCH_SIZE)
        if is_compiled and merged.get("epochs") != 0:
            _require_a_new_optimizer(start.model)
        examples = given_examples.read(start.base, splits, merged, not is_compiled)
        train = examples.splits["train"]
        if "batch_size" in given and not isinstance(train, Split):
            raise UsageError("`x_train` has its own batches. Leave `batch_size` out.")
        for name in filter(merged.get, ("pad", "flip")):
            if not isinstance(train, Split) or keras.tree.is_nested(train.x):
                raise UsageError(
                    f"`{name}` is for one array of images. Put Keras's augmentation layers in the "
                    "model instead."
                )
        weights = given_examples.class_weights(class_weight, examples.class_names)
        fit = Fit(bool(is_compiled), out is not None, theirs, weights)
        examples = dataclasses.replace(examples, verbose=verbose)
        problem = Problem(merged, examples, devices.current(), start, fit)
        names = ["validation"] * (epochs == 0) or ["train", "validation"]
        sizes = (f"{examples.rows(k):,} {k}" for k in (*names, "test") if k in examples.splits)
        say(f"Examples: {', '.join(sizes)}.", verbose)
        say(problem.devices.describe(), verbose)
        comparison = search.Search(problem, merged, folder, corruptions)
        numbers = comparison.carry_out(overwrite=overwrite, resume=resume, verbose=verbose)
        if out is not None:
            report.page(numbers).save(folder)
    return reach_verdict(numbers)


def _refuse_training(given: Options, is_fresh: bool) -> None:
    mixing = [*given.get("alpha", ()), *given.get("mixers", ())]
    names = [name for name in (*_OF_TRAINING, "callbacks", "class_weight") if given.get(name)]
    for name in (*names, *["alpha"] * any(mixing), *["keep_weights"] * is_fresh):
        raise UsageError(
            f"`epochs=0` trains nothing, and chooses on the examples that come first. Leave "
            f"`{name}` out."
        )


def _refuse_own_steps(start: Start, trains: bool) -> None:
    """The runs are plain `KCM`s around the base, and would pass these over."""
    names = ["test_step", "compute_loss", "compute_metrics", *["train_step"] * trains]
    for model, name in itertools.product((start.model, start.base), names):
        stock = getattr(keras.Model, name), getattr(KCM, name)
        if getattr(type(model), name, stock[0]) not in stock:
            raise UsageError(
                f"'{model.name}' has its own `{name}`, which `compare` cannot run with each "
                "candidate. Express it through `compile` and `add_loss`."
            )
    if start.model is not start.base and has_its_own_call(start.model):
        raise UsageError(f"'{start.model.name}' has its own `call`. Move that into its base.")


def _require_a_new_optimizer(model: keras.Model) -> None:
    if model.optimizer is None:
        raise UsageError("The model is compiled without an optimiser. Give `compile` one.")
    if steps := int(model.optimizer.iterations.numpy()):
        raise UsageError(
            f"The model's optimiser has taken {steps:,} steps, so its rate may have decayed. "
            "Compile the model again with a new optimiser, or pass a function that builds it."
        )


@contextlib.contextmanager
def _in_its_scope(model: keras.Model) -> Iterator[None]:
    strategy = model.distribute_strategy
    is_its_own = (strategy.extended.variable_created_in_scope(w.value) for w in model.weights)
    if tf.distribute.has_strategy() and not (
        strategy is tf.distribute.get_strategy() and all(is_its_own)
    ):
        raise UsageError(
            "The model was not made in the scope of this `tf.distribute` strategy. Build and "
            "compile it there, or leave the scope."
        )
    with strategy.scope():
        yield
