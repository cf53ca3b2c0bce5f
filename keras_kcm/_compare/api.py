"""`kcm.compare`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from keras_kcm._compare import report, search
from keras_kcm._compare.sweep import Sweep
from keras_kcm._compare.verdict import Verdict, reach_verdict
from keras_kcm._core.progress import say
from keras_kcm._data import arrays
from keras_kcm._runs import devices
from keras_kcm._runs.options import Options
from keras_kcm._runs.own_model import ModelSource, OwnModel
from keras_kcm._runs.settings import OPTIONS


def compare(
    model: ModelSource,
    x_train: ArrayLike,
    y_train: ArrayLike,
    x_test: ArrayLike,
    y_test: ArrayLike,
    *,
    noise: float | Sequence[float] | None = None,
    num_samples: int | Sequence[int] | None = None,
    alpha: float | Sequence[float] | None = None,
    epochs: int | None = None,
    seeds: int | None = None,
    seed: int | None = None,
    validation: float | None = None,
    keep_weights: bool | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    verbose: bool = True,
    **options: str | float | bool,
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
        seeds: How many seeds, from `seed` on. Default: 3, from 0.
        validation: The fraction of the training examples that the choice is made on.
            Default: 0.2.
        keep_weights: Start from the model's weights. By default only frozen layers keep theirs.
        out: A folder for the runs and `report.html`; the same call then resumes, and an
            argument that is left out keeps its stored value. By default nothing is kept.
        overwrite: Train again, in place of resuming.
        verbose: Print the data, the devices and a line for each run.
        **options: `batch_size`, `optimizer`, `learning_rate`, `weight_decay`, `pad`, `flip`,
            `noise_units`, `noise_family`, `gradient_samples`, `inference_samples`, `sampling`,
            `share_noise`, `inference`, `chunk_size` and `mix`, as on the command line.
    """
    known = [name for name, option in OPTIONS.items() if option.in_python]
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(f"`compare` has no option {unknown[0]!r}. It takes {', '.join(known)}.")
    given: Options = {"data": "arrays", "model": "your own", "keep_weights": keep_weights}
    given |= {"epochs": epochs, "seeds": seeds, "seed": seed, "validation": validation}
    for name, values in zip(search.SEARCHED, (noise, num_samples, alpha), strict=True):
        given[name] = None if values is None else np.ravel(values).tolist()
    given = search.checked(given | options)
    data, place = arrays.as_given(x_train, y_train, x_test, y_test), devices.current()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch if out is None else out)
        if not overwrite:
            given = search.stored_options(folder, given) | given
        own = OwnModel(model, data, given.get("keep_weights", False))
        for line in (*data.describe(), place.describe()):
            say(line, verbose)
        numbers = search.search(Sweep(given, data, folder, place, own, verbose), overwrite)
        report.page(numbers).save(folder)
    return reach_verdict(numbers)
