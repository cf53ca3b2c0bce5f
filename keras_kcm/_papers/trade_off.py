"""What noise and views buy on CIFAR, on clean, corrupted and attacked images. It is our own.

At N = 1, training a KCM is training behind a `keras.layers.GaussianNoise` of the same scale. That
layer does nothing at inference, so its row is the KCM's base alone, and the two differ in nothing
but the averaging. Views act at inference too. So two trainings for each seed give five settings.
"""

import dataclasses
import functools

import keras

from keras_kcm import noise
from keras_kcm._compare import report, scoring
from keras_kcm._compare.candidates import Candidate
from keras_kcm._compare.judge import Judge
from keras_kcm._compare.outcomes import Outcomes
from keras_kcm._compare.scoring import Scorer, Scores
from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._core.progress import say
from keras_kcm._data import pipeline
from keras_kcm._data.dataset import Dataset, Split
from keras_kcm._data.inputs import Inputs
from keras_kcm._papers import cifar, table1
from keras_kcm._papers.study import Study
from keras_kcm._papers.sweep import Sweep
from keras_kcm._reports.numbers import Numbers
from keras_kcm._reports.page import Page
from keras_kcm._reports.rows import Row
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.task import Task
from keras_kcm.models import KCM

# Whether each was trained with noise, and averages over noise and over views.
_SETTINGS = {
    "ERM": (False, False, False),
    "GaussianNoise layer": (True, False, False),
    "KCM": (True, True, False),
    "Views": (False, False, True),
    "KCM and views": (True, True, True),
}
_BATCH_SIZE, _NUM_VIEWS = 128, 6


@dataclasses.dataclass(frozen=True)
class Preset:
    """Training is Table 1's at the same scale."""

    seeds: int
    epochs: int
    trial_size: int | None = None  # The images of a trial, with the fifth that is held out.
    corrupted: int = 10_000
    attacked: int = 10_000
    noise: tuple[float, ...] = (0.02, 0.04, 0.08)  # In pixels.


_LENGTHS = {scale: (preset.seeds, preset.epochs) for scale, preset in table1.PRESETS.items()}
PRESETS = {
    "full": Preset(*_LENGTHS["full"]),
    "reduced": Preset(*_LENGTHS["reduced"], 25_000, 2000, 1000),
    "smoke": Preset(*_LENGTHS["smoke"], 200, 8, 4, (0.02, 0.08)),
}


def run(study: Study) -> Json:
    sets = {entry[0]: entry for entry in cifar.load(study, ["cifar10", "cifar100"])}
    if "CIFAR-10" not in sets:
        raise UsageError("trade-off chooses its noise on CIFAR-10. Give that as `data` too.")
    benches = {name: _Bench(study, *sets[name]) for name in sorted(sets)}
    choice = benches["CIFAR-10"].choose()
    say(f"Validation images chose a noise of {choice['noise']:g}, and {choice['best']}.")
    tables = {}
    for name, bench in benches.items():
        labels = _SETTINGS if name == "CIFAR-10" else dict.fromkeys(["ERM", choice["best"]])
        rows = [bench.row(label, choice["noise"]) for label in labels]
        tables[name] = {"scoring": bench.scorer.describe(), "rows": rows}
    return {"choice": choice, "tables": tables, "model": table1.PRESETS[study.scale].model}


class _Bench:
    """One data set's runs. ERM's are Table 1's."""

    def __init__(self, study: Study, name: str, source: str, data: Dataset) -> None:
        self._study, self._data, self._name = study, data, name.replace("-", "").lower()
        preset = dataclasses.replace(table1.PRESETS[study.scale], epochs=study.preset.epochs)
        options = table1.options_of(preset, source)
        self._erm = Sweep.resuming(options, data, study.models / self._name, study.devices)
        options |= {"noise_units": "pixels"}
        self._noisy = Sweep(options, data, study.out / self._name, study.devices)
        options = options | {"train_size": study.preset.trial_size, "validation": 0.2}
        self._trials = Sweep(options | {"test_size": 20}, data, study.out / "trials", study.devices)

    @functools.cached_property
    def scorer(self) -> Scorer:
        task, problem = Task(len(self._data.class_names)), self._erm.problem
        model, batch = self._erm.run(Candidate(), 0).for_serving(), problem.probe
        judge = Judge({"loss": task.loss(), "metrics": ["accuracy"]}, model, batch, None, "max")
        inputs = Inputs(model.base, [_split(self._erm, "train").inputs(slice(1000))])
        corruptions = scoring.corruptions_for(inputs, None)
        return Scorer(
            judge, inputs, task, corruptions, None, _BATCH_SIZE, self._study.preset.attacked
        )

    def choose(self) -> Json:
        """The scale and then the setting with the best mean of clean and corrupted accuracy."""
        seed = self._study.seeds[0]
        images = _split(self._trials, "validation")

        def merit(label: str, scale: float) -> float:
            scores = self._scores(self._trials, self._trials, label, scale, seed, images, False)
            return (scores["score"][0] + scores["corrupted"][0]) / 2

        scales = {scale: merit("KCM", scale) for scale in self._study.preset.noise}
        scale = max(scales, key=scales.__getitem__)
        settings = {label: merit(label, scale) for label in _SETTINGS}
        best = max(settings, key=settings.__getitem__)
        return {"scales": list(scales.items()), "noise": scale, "settings": settings, "best": best}

    def row(self, label: str, scale: float) -> Row:
        images = _split(self._erm, "test")
        scores = [
            {"test": self._scores(self._erm, self._noisy, label, scale, seed, images, True)}
            for seed in self._study.seeds
        ]
        _, smooths, views = _SETTINGS[label]
        passes = _NUM_VIEWS if views else 1 + smooths
        row = {"label": label, "training_cost": 1, "inference_passes": passes, "scores": scores}
        return row | {"test": [entry["test"]["score"][0] for entry in scores]}

    def _scores(
        self,
        erm: Sweep,
        noisy: Sweep,
        label: str,
        scale: float,
        seed: int,
        images: Split,
        attack: bool,
    ) -> Scores:
        is_noisy, smooths, views = _SETTINGS[label]
        sweep, candidate = (noisy, Candidate(scale, 1)) if is_noisy else (erm, Candidate())
        folder = RunFolder(sweep.out / sweep.train(candidate, [seed])["runs"][0])

        def measure() -> Scores:
            model = _served(folder.load_model(), smooths, views, seed)
            some = images.evenly_spaced(self._study.preset.corrupted)
            everything, part = (pipeline.batches(split, _BATCH_SIZE) for split in (images, some))
            scores = self.scorer.scores(model, part, corrupt=True, attack=attack)
            return scores | self.scorer.scores(model, everything, corrupt=False, attack=False)

        trained = folder.result()["model_sha256"][:16]
        return self._study.step(f"{self._name}/{trained}-{label.replace(' ', '-')}", measure)


def _split(sweep: Sweep, name: str) -> Split:
    split = sweep.problem.examples.splits[name]
    assert isinstance(split, Split)
    return split


def _served(trained: keras.Model, smooths: bool, views: bool, seed: int) -> keras.Model:
    if not views:
        return trained if smooths else trained.base
    moves = noise.Compose(noise.Flip(), noise.Shift(1), trained.noise if smooths else None)
    return KCM(trained.base, inference_noise=moves, inference_samples=_NUM_VIEWS, seed=seed)


def page(numbers: Numbers) -> Page:
    settings, choice = numbers["settings"], numbers["choice"]
    result = Page("What noise and views buy on CIFAR")
    scales = ", ".join(f"{merit:.1%} at {scale:g}" for scale, merit in choice["scales"])
    result.text(
        f"Model: {numbers['model']}, for {settings['epochs']} epochs and {len(numbers['seeds'])} "
        f"seed(s). The noise is {choice['noise']:g} in pixels. Validation images of CIFAR-10 chose "
        f"it by the mean of clean and corrupted accuracy ({scales}), and likewise chose "
        f"{choice['best']} for CIFAR-100. Up to {settings['corrupted']:,} test images are "
        "corrupted. The GaussianNoise layer is KCM's own base, without the averaging: with one "
        "draw, the two train alike."
    )
    for name, table in numbers["tables"].items():
        found = Outcomes(table)
        report.add_scores(result, found, None, name)
        rows = {row["label"]: row for row in found.rows}
        if {"KCM", "GaussianNoise layer"} <= rows.keys():
            changes = [
                f"{title} {found.change_text(rows['KCM'], measure, rows['GaussianNoise layer'])}"
                for measure, (title, _) in found.measures.items()
            ]
            result.text(f"KCM less the GaussianNoise layer: {'; '.join(changes)}.")
    result.appendix(numbers)
    return result
