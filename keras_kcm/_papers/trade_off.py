"""What noise and views buy on CIFAR, on clean, corrupted and attacked images. It is our own.

At N = 1, training a KCM is training behind a `keras.layers.GaussianNoise` of the same scale. That
layer does nothing at inference, so its row is the KCM's base alone, and the two differ in nothing
but the averaging. Views act at inference too. So one training for each scale gives three settings.
"""

import dataclasses
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_kcm import noise
from keras_kcm._compare import report, scoring
from keras_kcm._compare.candidates import Candidate
from keras_kcm._compare.judge import Judge
from keras_kcm._compare.outcomes import Outcomes
from keras_kcm._compare.scoring import Scorer, Scores
from keras_kcm._core.files import Json
from keras_kcm._data import pipeline
from keras_kcm._data.dataset import Dataset
from keras_kcm._data.inputs import Inputs
from keras_kcm._papers import cifar, table1
from keras_kcm._papers.study import Study
from keras_kcm._papers.sweep import Sweep
from keras_kcm._reports import plots
from keras_kcm._reports.intervals import Interval
from keras_kcm._reports.numbers import Numbers
from keras_kcm._reports.page import Page
from keras_kcm._reports.rows import Row
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.task import Task
from keras_kcm.models import KCM

LAYER = "GaussianNoise layer"
# Each setting that trains with noise, and what it is at a scale of 0.
CURVES = {LAYER: "ERM", "KCM": "ERM", "KCM and views": "Views"}
_PASSES = {"ERM": 1, LAYER: 1, "KCM": 2, "Views": 6, "KCM and views": 6}
_COLOURS = {LAYER: "#d55e00", "KCM": "#0072b2", "KCM and views": "#009e73"}
_MEASURES = {"corrupted": "Corrupted", "attacked": "Attacked"}
_BATCH_SIZE = 128


@dataclasses.dataclass(frozen=True)
class Preset:
    seeds: int = 3
    epochs: int = 200
    corrupted: int = 10_000
    attacked: int = 10_000
    noise: tuple[float, ...] = (0.02, 0.04, 0.08, 0.12)  # In pixels.


PRESETS = {
    "full": Preset(),
    "reduced": Preset(3, 6, 2000, 1000),
    "smoke": Preset(1, 2, 8, 4, (0.02, 0.08)),
}
# `quick`'s training without its stem, whose fragility under noise would flatter smoothing.
_BRIEF = table1.Preset(
    model="small",
    optimizer="muon",
    batch_size=256,
    pad=2,
    inference="fixed",
    evaluate_every=6,
    last_epochs=1,
    reflect=True,
    alternate=True,
)
_TRAINING = {
    "full": table1.PRESETS["full"],
    "reduced": _BRIEF,
    "smoke": dataclasses.replace(
        _BRIEF, train_size=200, validation=0.5, test_size=20, evaluate_every=1
    ),
}


def run(study: Study) -> Json:
    tables = {}
    for name, source, data in cifar.load(study, ["cifar10", "cifar100"]):
        bench = _Bench(study, name, source, data)
        rows = [bench.row(setting, 0) for setting in ("ERM", "Views")]
        rows += [bench.row(setting, scale) for scale in study.preset.noise for setting in CURVES]
        tables[name] = {"scoring": bench.scorer.describe(), "rows": rows}
    return {"tables": tables, "model": _TRAINING[study.scale].model}


def served(trained: keras.Model, setting: str, seed: int) -> keras.Model:
    """What that setting makes of a run's model."""
    if setting == LAYER:
        return trained.base
    if setting in ("ERM", "KCM"):
        return trained
    moves = noise.Compose(noise.Flip(), noise.Shift(1), trained.noise)
    return KCM(trained.base, inference_noise=moves, inference_samples=_PASSES[setting], seed=seed)


def _described(setting: str, scale: float) -> Row:
    label = f"{setting} at {scale:g}" if scale else setting
    return {"label": label, "setting": setting, "noise": scale}


class _Bench:
    """One data set's runs, and how they are scored."""

    def __init__(self, study: Study, name: str, source: str, data: Dataset) -> None:
        self._study, self._name = study, name.replace("-", "").lower()
        preset = dataclasses.replace(_TRAINING[study.scale], epochs=study.preset.epochs)
        options = table1.options_of(preset, source) | {"noise_units": "pixels"}
        self._erm, self._noisy = (
            Sweep.resuming(options, data, Path(folder, self._name), study.devices)
            for folder in (study.options.get("models") or study.out, study.out)
        )
        task, problem = Task(len(data.class_names)), self._erm.problem
        self._test = data.test.take(slice(preset.test_size))
        model, batch = self._erm.run(Candidate(), 0).for_serving(), problem.probe
        judge = Judge({"loss": task.loss(), "metrics": ["accuracy"]}, model, batch, None, "max")
        inputs = Inputs(model.base, [data.train.inputs(slice(1000))])
        kinds = scoring.corruptions_for(inputs, None)
        self.scorer = Scorer(judge, inputs, task, kinds, None, _BATCH_SIZE, study.preset.attacked)

    def row(self, setting: str, scale: float) -> Row:
        scores = [{"test": self._scores(setting, scale, seed)} for seed in self._study.seeds]
        costs = {"training_cost": 1, "inference_passes": _PASSES[setting]}
        test = [entry["test"]["score"][0] for entry in scores]
        return {**_described(setting, scale), **costs, "scores": scores, "test": test}

    def _scores(self, setting: str, scale: float, seed: int) -> Scores:
        sweep, candidate = (self._noisy, Candidate(scale, 1)) if scale else (self._erm, Candidate())
        folder = RunFolder(sweep.out / sweep.train(candidate, [seed])["runs"][0])

        def measure() -> Scores:
            model = served(folder.load_model(), setting, seed)
            splits = self._test, self._test.evenly_spaced(self._study.preset.corrupted)
            everything, part = (pipeline.batches(split, _BATCH_SIZE) for split in splits)
            scores = self.scorer.scores(model, part, corrupt=True, attack=True)
            return scores | self.scorer.scores(model, everything, corrupt=False, attack=False)

        trained = folder.result()["model_sha256"][:16]
        return self._study.step(f"{self._name}/{trained}-{setting.replace(' ', '-')}", measure)


def page(numbers: Numbers) -> Page:
    settings = numbers["settings"]
    result = Page("What noise and views buy on CIFAR")
    result.text(
        f"Model: {numbers['model']}, for {settings['epochs']} epochs and {len(numbers['seeds'])} "
        f"seed(s). The noise is in pixels. Up to {settings['corrupted']:,} test images are "
        "corrupted. The GaussianNoise layer is KCM's own base, without the averaging: with one "
        "draw, the two train alike."
    )
    for name, table in numbers["tables"].items():
        found = Outcomes(table | {"rows": [_with_its_scale(r, numbers) for r in table["rows"]]})
        result.heading(f"{name}: The trade-off")
        caption = "The mean over seeds at each scale of the noise, and a dot for each seed."
        result.figure(f"{name.replace('-', '').lower()}-curves", _curves(found), caption)
        if gaps := _gaps(found):
            result.table(["KCM less the layer, at equal clean accuracy", *_MEASURES.values()], gaps)
            result.text(
                "In points, with a 95% t interval over the seeds. Each seed's curve for the layer "
                "is taken as straight between its scales, and is not extended."
            )
        report.add_scores(result, found, None, name)
    result.appendix(numbers)
    return result


def _with_its_scale(row: Row, numbers: Numbers) -> Row:
    """Format 2 had one scale, which validation images chose."""
    if "setting" in row:
        return row
    return row | _described(row["label"], numbers["choice"]["noise"] * (row["label"] in CURVES))


def _curve(found: Outcomes, setting: str, measure: str) -> tuple[list[Row], np.ndarray]:
    """Its rows from a scale of 0 up, and their scores in percent: `(rows, seeds)`."""
    rows = [row for row in found.rows if row["setting"] in (setting, CURVES[setting])]
    return rows, 100 * np.array([found.values(row, measure)[:, 0] for row in rows])


def _gaps(found: Outcomes) -> list[list[str]]:
    (rows, clean), rival = _curve(found, "KCM", "score"), _curve(found, LAYER, "score")[1]
    cells = [[row["label"]] for row in rows]
    for measure in _MEASURES:
        gaps, theirs = (_curve(found, setting, measure)[1] for setting in ("KCM", LAYER))
        for seed, order in enumerate(np.argsort(rival, 0).T):
            curve = rival[order, seed], theirs[order, seed]
            gaps[:, seed] -= np.interp(clean[:, seed], *curve, np.nan, np.nan)
        for line, gap in zip(cells, gaps, strict=True):
            line.append("-" if np.isnan(gap).any() else Interval.of(gap).text(1, "+.1f"))
    return cells[1:]


def _curves(found: Outcomes) -> Figure:
    figure, (line,) = plots.panels(1, len(_MEASURES), (10, 4.4), sharex=True)
    for axes, (measure, title) in zip(line, _MEASURES.items(), strict=True):
        for setting, colour in _COLOURS.items():
            (rows, x), (_, y) = (_curve(found, setting, name) for name in ("score", measure))
            if not any(row["noise"] for row in rows):
                continue
            label = f"{setting}: {_PASSES[setting]} pass{'es' * (_PASSES[setting] > 1)}"
            axes.plot(x, y, ".", color=colour, alpha=0.3)
            axes.plot(x.mean(1), y.mean(1), "o-", color=colour, label=label)
            for row, *point in zip(rows, x.mean(1), y.mean(1), strict=True):
                text, shade = (f"{row['noise']:g}", colour) if row["noise"] else (row["label"], "k")
                offset = (-8, -12) if setting == LAYER and row["noise"] else (5, 4)
                style = {"textcoords": "offset points", "color": shade, "fontsize": 8}
                axes.annotate(text, point, offset, **style)
        axes.margins(0.08)
        axes.set(xlabel="Clean accuracy (%)", ylabel=f"{title} accuracy (%)")
    entries = line[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper center", ncols=3, frameon=False)
    return figure
