"""Kim et al.'s two moons: Figures 1 and 2, and accuracy over a sweep of h and alpha."""

import dataclasses
import functools

import keras
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import make_moons

from keras_kcm import applications, losses, noise
from keras_kcm._compare.candidates import Candidate, grid
from keras_kcm._core.files import Json
from keras_kcm._core.progress import counted
from keras_kcm._papers.refitting import Refitter
from keras_kcm._papers.study import Study
from keras_kcm._reports import plots, sweeps
from keras_kcm._reports.numbers import Numbers
from keras_kcm._reports.page import Page
from keras_kcm._reports.rows import RULES, Row, best_of_each_rule
from keras_kcm.layers import Mixup
from keras_kcm.models import KCM

_TRAIN, _VALIDATION, _TEST = slice(250), slice(250, 375), slice(375, 500)
_BATCH_SIZE, _STEPS_PER_EPOCH = 64, 4
_AXIS = np.linspace(-0.1, 1.1, 61)
_CORNERS = np.array([[0.2, 0.25], [0.8, 0.3], [0.5, 0.8]], np.float32)


@dataclasses.dataclass(frozen=True)
class Preset:
    seeds: int = 100
    epochs: int = 500
    noise: tuple[float, ...] = (0.01, 0.025, 0.05, 0.1, 0.2)
    alpha: tuple[float, ...] = (0.1, 0.2, 0.4, 1.0)
    num_samples: int = 1000
    sampling: str = "iid"


PRESETS = {
    "full": Preset(),
    "reduced": Preset(20, 500, (0.05, 0.1, 0.2), (0.2, 1.0), 64, "sobol"),
    "smoke": Preset(2, 40, (0.1,), (0.2,), 8),
}


def run(study: Study) -> Json:
    preset, rows = study.preset, []
    for candidate in grid(preset.noise, [preset.num_samples], preset.alpha):
        fitter = Refitter(functools.partial(_build, preset, candidate))
        fits = [
            study.step(f"{candidate.folder_name}/seed-{seed}", _fit, fitter, preset, seed)
            for seed in counted(study.seeds, candidate.label, " seeds")
        ]
        row = {key: [fit[key] for fit in fits] for key in ("validation", "test", "histories")}
        rows.append({**candidate.describe(), **row, "surface": fits[0]["surface"]})
    x, y = _moons(study.seeds[0])
    points = {"x": x[_TRAIN].round(4).tolist(), "y": y[_TRAIN].tolist()}
    return {"rows": rows, "points": points, "regions": study.step("regions", _regions)}


def _moons(seed: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = make_moons(500, noise=0.15, random_state=seed)
    return (x - x.min(0)) / np.ptp(x, axis=0), 2 * y - 1


def _build(preset: Preset, candidate: Candidate, seed: int) -> KCM:
    mixup = Mixup(candidate.alpha, mix="labels", seed=seed + 1) if candidate.alpha else None
    options: Json = {"sampling": preset.sampling, "share_noise": True, "seed": seed}
    model = KCM(applications.mlp(), candidate.noise, preset.num_samples, mixup, **options)
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-8), losses.Hinge())
    return model


def _fit(fitter: Refitter, preset: Preset, seed: int) -> Json:
    x, y = _moons(seed)

    def accuracy(rows: slice) -> float:
        return float(np.mean((fitter.predict(x[rows]) > 0) == (y[rows] > 0)))

    stages = max(count for count in range(1, 21) if preset.epochs % count == 0)
    epochs = preset.epochs // stages
    fit = fitter.fit(seed, x[_TRAIN], y[_TRAIN], _BATCH_SIZE, stages, epochs * _STEPS_PER_EPOCH)
    history = [
        {"epoch": stage * epochs, "loss": loss, "validation_accuracy": accuracy(_VALIDATION)}
        for stage, loss in enumerate(fit, 1)
    ]
    surface = [fitter.predict(np.column_stack([_AXIS, 0 * _AXIS + height])) for height in _AXIS]
    return {
        "validation": history[-1]["validation_accuracy"],
        "test": accuracy(_TEST),
        "histories": history,
        "surface": np.round(surface, 3).tolist(),
    }


def _regions() -> Json:
    """Where each rule evaluates the network, for three training points."""
    x = np.tile(_CORNERS, (500, 1))
    mixed = np.asarray(Mixup(1.0, seed=0)(x, training=True), np.float64)
    offsets = np.asarray(noise.Gaussian(0.04).sample(x.shape, seed=0), np.float64)
    clouds = {"mixup": mixed, "kcm": x - offsets, "mixup+kcm": mixed - offsets}
    return {rule: cloud.round(3).tolist() for rule, cloud in clouds.items()}


def page(numbers: Numbers) -> Page:
    rows, settings = numbers["rows"], numbers["settings"]
    result = Page("Two moons")
    result.text(
        f"{len(numbers['seeds'])} seeds, each with its own 500 points, split 2:1:1. The network is "
        f"scored after {settings['epochs']} epochs of hinge loss, with {settings['num_samples']} "
        f"{settings['sampling']} draws shared by the batch. Each rule's best setting is chosen on "
        "the validation points. The paper's own table is in a supplement that we do not have."
    )
    sweeps.add_findings(result, rows)
    result.figure(
        "boundaries",
        _boundaries(list(best_of_each_rule(rows).values()), numbers["points"]),
        "The paper's Figure 2, for the first seed: the decision boundary (solid) and the contours "
        "at -1 and 1 (dashed).",
    )
    spread = [[f"{100 * f(row['test']):.1f}" for f in (np.median, min)] for row in rows]
    result.table(
        [*sweeps.HEADER, "Median", "Worst seed"],
        [sweeps.cells(row, rows[0]) + more for row, more in zip(rows, spread, strict=True)],
    )
    result.text(sweeps.INTERVALS)
    sweeps.add_figures(result, rows, ["loss", "validation_accuracy"])
    result.figure(
        "regions",
        _clouds(numbers["regions"]),
        "The paper's Figure 1, sampled from the layers: where each rule constrains the network, "
        "given three training points.",
    )
    result.appendix(numbers)
    return result


def _boundaries(rows: list[Row], points: Json) -> Figure:
    figure, (line,) = plots.panels(1, len(rows), (10, 3.1), sharey=True)
    x, y = np.array(points["x"]), np.array(points["y"])
    for axes, row in zip(line, rows, strict=True):
        axes.plot(*x[y < 0].T, "o", color="#0072b2", markerfacecolor="none", markersize=3.5)
        axes.plot(*x[y > 0].T, "x", color="#d55e00", markersize=3.5)
        style = {"colors": "black", "linestyles": ["--", "-", "--"], "linewidths": [0.8, 1.6, 0.8]}
        axes.contour(_AXIS, _AXIS, row["surface"], [-1, 0, 1], **style)
        axes.set_title(row["label"].replace(" (", "\n("), fontsize=10)
        axes.set(aspect="equal", xticks=[0, 1], yticks=[0, 1])
        axes.grid(False)
    return figure


def _clouds(regions: Json) -> Figure:
    figure, (line,) = plots.panels(1, len(regions), (8, 2.9))
    for axes, (rule, cloud) in zip(line, regions.items(), strict=True):
        axes.plot(*np.transpose(cloud), ".", color=plots.COLOURS[rule], alpha=0.25, markersize=4)
        axes.plot(*_CORNERS.T, "ko")
        axes.set(title=RULES[rule], aspect="equal", xlim=(0, 1), ylim=(0, 1), xticks=[], yticks=[])
    return figure
