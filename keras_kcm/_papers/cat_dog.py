"""Kim et al.'s binary experiment: CIFAR-10's cats against its dogs, with hinge loss."""

import dataclasses

import numpy as np

from keras_kcm._compare.candidates import Candidate
from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._data.dataset import Dataset, Split
from keras_kcm._papers import cifar
from keras_kcm._papers.study import Study
from keras_kcm._papers.sweep import Sweep
from keras_kcm._reports import sweeps
from keras_kcm._reports.numbers import Numbers
from keras_kcm._reports.page import Page

_CLASSES = {"cat": 3, "dog": 5}  # Their indices in CIFAR-10, for a copy without class names.


@dataclasses.dataclass(frozen=True)
class Preset:
    seeds: int = 10
    epochs: int = 200
    patience: int = 20
    train_size: int | None = None  # With the fifth that is held out.
    choices: tuple[tuple[float, int, float], ...] = (
        (0.025, 5, 0.2),
        (0.05, 50, 0.1),
    )  # h, N, alpha
    sampling: str = "iid"
    gradient_samples: int | None = None


PRESETS = {
    "full": Preset(),
    "reduced": Preset(3, 20, 8, 1000, ((0.025, 2, 0.2),), "antithetic", 1),
    "smoke": Preset(1, 3, 1, 20, ((0.025, 1, 0.2),)),
}


def run(study: Study) -> Json:
    preset = study.preset
    found = [entry for entry in cifar.load(study, ["cifar10"]) if entry[0] == "CIFAR-10"]
    if not found:
        raise UsageError("cat-dog needs CIFAR-10. Give it as `data`.")
    ((_, source, data),) = found
    options = dict(
        data=source,
        model="cat_dog",
        epochs=preset.epochs,
        patience=preset.patience,
        train_size=preset.train_size,
        validation=0.2,
        mean=[0.5] * 3,  # Pixels, and so the noise, are in units of [-1, 1].
        std=[0.5] * 3,
        noise_units="normalised",
        pad=4,
        flip=True,
        batch_size=32,
        optimizer="adam",
        learning_rate=1e-3,
        hinge=True,
        mix="labels",
        sampling=preset.sampling,
        gradient_samples=preset.gradient_samples,
    )
    runs = Sweep.resuming(options, _cats_and_dogs(data), study.out, study.devices)
    candidates = [Candidate()]
    candidates += [Candidate(h, n) for h, n, _ in preset.choices]
    candidates += [Candidate(alpha=alpha) for _, _, alpha in preset.choices]
    candidates += [Candidate(*choice) for choice in preset.choices]
    rows = [runs.train(candidate, study.seeds) for candidate in candidates]
    sizes = {"test_examples": len(runs.data.test)}
    return {"rows": rows, "data": {**runs.record(rows[0])["data"], **sizes}}


def _cats_and_dogs(data: Dataset) -> Dataset:
    names = [name.lower() for name in data.class_names]
    cat, dog = (names.index(name) if name in names else index for name, index in _CLASSES.items())

    def select(split: Split) -> Split:
        kept = split.take(np.isin(split.y, (cat, dog)))
        return Split(kept.x, (kept.y == dog).astype(np.int64))

    return Dataset(select(data.train), select(data.test), list(_CLASSES))


def page(numbers: Numbers) -> Page:
    rows, data, settings = numbers["rows"], numbers["data"], numbers["settings"]
    result = Page("Cats against dogs")
    result.text(
        f"{data['train_examples']:,} training and {data['test_examples']:,} test images, "
        f"{len(numbers['seeds'])} seed(s), hinge loss on mixed labels. Of at most "
        f"{settings['epochs']} epochs, the one with the least validation loss is kept. h and alpha "
        "are the paper's best; its accuracies are in a supplement that we do not have."
    )
    sweeps.add_findings(result, rows)
    result.table(sweeps.HEADER, [sweeps.cells(row, rows[0]) for row in rows])
    result.text(sweeps.INTERVALS)
    sweeps.add_figures(result, rows, ["loss", "validation_accuracy"])
    result.appendix(numbers)
    return result
