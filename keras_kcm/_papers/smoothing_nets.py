"""Ding et al.'s networks under random smoothing, and their linear example.

Ding et al. show the three spaces and the fits at 200 points, and give no other settings. The
network, the truth and the grids here are ours.
"""

import dataclasses
import functools
import itertools

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_kcm import applications, noise
from keras_kcm._core.files import Json
from keras_kcm._core.progress import counted
from keras_kcm._papers import ridge, spaces
from keras_kcm._papers.refitting import Refitter
from keras_kcm._papers.study import Study
from keras_kcm._reports import plots, sweeps
from keras_kcm._reports.intervals import Interval
from keras_kcm._reports.numbers import Numbers
from keras_kcm._reports.page import Page
from keras_kcm.layers import KernelConvoluted
from keras_kcm.models import KCM

_LABEL_NOISE, _BATCH_SIZE, _STAGES = 0.3, 25, 20
_FAMILIES = {"none": "#555555", "Gaussian": "#0072b2", "Laplace": "#d55e00"}
_METHODS = ("early stopping", "weight decay")
_POSITIONS = np.linspace(0, 1, 101)[:, None]
_Cells = dict[tuple[str, str, int, str], Json]  # By space, method, size and family.


@dataclasses.dataclass(frozen=True)
class Preset:
    seeds: int = 15
    spaces: tuple[str, ...] = ("line", "circle", "sphere")
    sizes: tuple[int, ...] = (50, 100, 200)
    deviations: tuple[float, ...] = (0.01, 0.02, 0.05, 0.1, 0.2)  # Of the noise on a coordinate.
    decays: tuple[float, ...] = (0.01, 0.03, 0.1, 0.3)
    width: int = 100
    num_samples: int = 1000
    steps: int = 10_000


PRESETS = {
    "full": Preset(),
    "reduced": Preset(
        5, deviations=(0.02, 0.06), decays=(0.03, 0.3), width=48, num_samples=8, steps=1500
    ),
    "smoke": Preset(1, ("circle",), (25, 50), (0.05,), (0.1,), 16, 2, 200),
}


def run(study: Study) -> Json:
    preset, cells = study.preset, []
    groups = list(itertools.product(preset.spaces, _FAMILIES, _METHODS))
    for space, family, method in counted(groups, "Networks", " groups"):
        deviations = (0.0,) if family == "none" else preset.deviations
        decays = preset.decays if method == "weight decay" else (0.0,)
        fits: dict[tuple[int, int], list[Json]] = {}
        for deviation, decay in itertools.product(deviations, decays):
            fitter = Refitter(functools.partial(_build, preset, space, family, deviation, decay))
            for size, seed in itertools.product(preset.sizes, study.seeds):
                key = f"{space}/{family}-{deviation:g}-decay-{decay:g}/n{size}-seed-{seed}".lower()
                fit = study.step(key, _fit, fitter, preset, space, size, seed, not decay)
                fits.setdefault((size, seed), []).append(
                    {"deviation": deviation, "decay": decay, **fit}
                )
        for size in preset.sizes:
            chosen = [min(fits[size, seed], key=lambda f: f["validation"]) for seed in study.seeds]
            cell = {key: [fit[key] for fit in chosen] for key in ("deviation", "decay", "error")}
            cell |= {"curve": chosen[0]["curve"], "history": chosen[0]["history"]}
            cells.append({"space": space, "family": family, "method": method, "size": size, **cell})
    examples = {}
    for space in preset.spaces:
        _, y, position = _sample(space, preset.sizes[-1], study.seeds[0])
        truth = spaces.waves(_path(space))
        points = {"position": position[: preset.sizes[-1]], "y": y[: preset.sizes[-1]]}
        examples[space] = {k: v.round(4).tolist() for k, v in {**points, "truth": truth}.items()}
    return {"cells": cells, "examples": examples, "ridge": ridge.run(study)}


def _sample(space: str, size: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`size` training points, and then half as many for validation."""
    rng = np.random.default_rng([seed, size])
    x, position = spaces.draw(space, size + size // 2, rng)
    return x, spaces.waves(x) + _LABEL_NOISE * rng.normal(size=len(x)), position


def _path(space: str) -> np.ndarray:
    """The points that fits are drawn along; on the sphere, the equator."""
    equator = np.hstack([_POSITIONS, 0 * _POSITIONS + 0.5])
    return spaces.embed(space, equator if space == "sphere" else _POSITIONS)


def _build(
    preset: Preset, space: str, family: str, deviation: float, decay: float, seed: int
) -> KCM:
    centre = 0.5 if space == "line" else 0.0
    hidden = (preset.width, preset.width)
    network = applications.mlp((spaces.DIMENSIONS[space],), hidden=hidden, mean=centre, std=0.3)
    smoothing = noise.Laplace(deviation / 2**0.5) if family == "Laplace" else deviation
    layer = KernelConvoluted(
        network,
        smoothing,
        preset.num_samples,
        sampling="antithetic",
        inference_samples=max(preset.num_samples, 64),
        seed=seed,
    )
    model = KCM(keras.Sequential([keras.Input(network.input_shape[1:]), layer]))
    rate = keras.optimizers.schedules.CosineDecay(0.02, preset.steps)
    model.compile(keras.optimizers.AdamW(rate, weight_decay=decay), "mse")
    return model


def _fit(
    fitter: Refitter, preset: Preset, space: str, size: int, seed: int, stop_early: bool
) -> Json:
    x, y, _ = _sample(space, size, seed)
    test, _ = spaces.draw(space, 500, np.random.default_rng(1))
    history: list[list[float]] = []
    steps = preset.steps // _STAGES
    for loss in fitter.fit(seed, x[:size], y[:size], _BATCH_SIZE, _STAGES, steps):
        validation = float(np.mean((fitter.predict(x[size:]) - y[size:]) ** 2))
        is_best = all(validation < earlier for *_, earlier in history)
        history.append([steps * (len(history) + 1), loss, validation])
        if is_best if stop_early else len(history) == _STAGES:
            error = float(np.mean((fitter.predict(test) - spaces.waves(test)) ** 2))
            curve = fitter.predict(_path(space)).round(4).tolist()
            kept = {"validation": validation, "error": error, "curve": curve}
    return {**kept, "history": history}


def page(numbers: Numbers) -> Page:
    settings = numbers["settings"]
    cells = {(c["space"], c["method"], c["size"], c["family"]): c for c in numbers["cells"]}
    result = Page("Random smoothing of neural networks")
    result.text(
        f"A ReLU network with two hidden layers of {settings['width']}, averaged over "
        f"{settings['num_samples']} draws, fits a smooth function under label noise of "
        f"{_LABEL_NOISE}. For each of {len(numbers['seeds'])} seed(s), another half as many points "
        "choose the noise's scale, and the stopping time or the decay. Errors are mean squared "
        "distances from the truth, times 1,000. Ding et al. give no figures to compare with. "
        + sweeps.INTERVALS
    )
    rows = []
    for space, method, size in itertools.product(settings["spaces"], _METHODS, settings["sizes"]):
        plain = cells[space, method, size, "none"]["error"]
        rows.append([space, method, str(size), f"{1000 * np.mean(plain):.1f}"])
        for family in ("Gaussian", "Laplace"):
            change = Interval.paired(cells[space, method, size, family]["error"], plain)
            rows[-1] += [change.text(1000, "+.1f"), change.reading("worse", "better")]
    header = ["Space", "Regulariser", "Points", "No noise", "Change: Gaussian", "Reading"]
    result.table([*header, "Change: Laplace", "Reading"], rows, labels=2)
    result.figure("errors", _errors(cells, settings), "The mean over seeds, by training size.")
    size = settings["sizes"][-1]
    result.figure(
        "fits",
        _fits(cells, numbers["examples"], size),
        f"The first seed's fits to {size} points. The sphere is cut along its equator, and only "
        "the training points near it are shown.",
    )
    result.figure(
        "learning-curves",
        _histories(cells, settings["spaces"], size),
        f"The first seed at {size} points without decay: training (dotted) and validation error.",
    )
    ridge.add_to(result, numbers["ridge"])
    result.appendix(numbers)
    return result


def _errors(cells: _Cells, settings: Json) -> Figure:
    figure, (line,) = plots.panels(1, len(settings["spaces"]), (10, 3.6))
    sizes = settings["sizes"]
    for axes, space in zip(line, settings["spaces"], strict=True):
        for (method, style), (family, colour) in itertools.product(
            zip(_METHODS, ("o-", "s--"), strict=True), _FAMILIES.items()
        ):
            errors = [np.mean(cells[space, method, size, family]["error"]) for size in sizes]
            axes.plot(sizes, errors, style, color=colour, label=f"{family}, {method}", markersize=4)
        axes.set(title=space, xlabel="Training points", xticks=sizes, ylim=(0, None))
    line[0].set_ylabel("Mean squared error")
    figure.legend(handles=line[0].lines, loc="outside upper center", ncols=3, frameon=False)
    return figure


def _fits(cells: _Cells, examples: Json, size: int) -> Figure:
    figure, grid = plots.panels(2, len(examples), (10, 5.6), sharex=True)
    for line, method in zip(grid, _METHODS, strict=True):
        for axes, (space, example) in zip(line, examples.items(), strict=True):
            position, y = np.array(example["position"]), np.array(example["y"])
            near = np.abs(position[:, 1:] - 0.5).sum(1) < 0.1
            axes.plot(position[near, 0], y[near], ".", color="#bbbbbb", label="training points")
            axes.plot(_POSITIONS, example["truth"], color="black", linewidth=2, label="truth")
            for family, colour in _FAMILIES.items():
                curve = cells[space, method, size, family]["curve"]
                axes.plot(_POSITIONS, curve, color=colour, linewidth=1, label=f"noise: {family}")
            axes.set_title(f"{space}, {method}", fontsize=10)
    figure.supxlabel("Position along the line, or share of a turn", fontsize=10)
    figure.legend(handles=grid[0, 0].lines, loc="outside upper center", ncols=5, frameon=False)
    return figure


def _histories(cells: _Cells, names: list[str], size: int) -> Figure:
    figure, (line,) = plots.panels(1, len(names), (10, 3.3))
    for axes, space in zip(line, names, strict=True):
        for family, colour in _FAMILIES.items():
            steps, loss, held_out = np.transpose(cells[space, _METHODS[0], size, family]["history"])
            axes.plot(steps, loss, ":", color=colour)
            axes.plot(steps, held_out, color=colour, label=family)
        axes.set(title=space, xlabel="Step", ylim=(0, None))
    line[0].set_ylabel("Mean squared error")
    line[0].legend(frameon=False)
    return figure
