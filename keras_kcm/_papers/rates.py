"""How fast the kernel estimator's error falls with the sample size, beside Ding et al.'s rates."""

import dataclasses
import itertools

import numpy as np
from matplotlib.figure import Figure

from keras_kcm._core.files import Json
from keras_kcm._core.progress import counted
from keras_kcm._papers import spaces
from keras_kcm._papers.study import Study
from keras_kcm._reports import plots
from keras_kcm._reports.intervals import Interval
from keras_kcm._reports.numbers import Numbers
from keras_kcm._reports.page import Page
from keras_kcm.regression import Matern, SmoothedKernelRegressor, TensorMatern, schedules

_LABEL_NOISE = 0.2
_TITLES = {"line": "Line", "curve": "Curve in ten dimensions", "square": "Mixed smooth, D = 2"}
_COLOURS = {"gaussian": "#0072b2", "polynomial": "#d55e00", "tensor": "#009e73"}


@dataclasses.dataclass(frozen=True)
class Preset:
    """Ding et al. prove these rates and run no such experiment, so all of this is ours."""

    seeds: int = 30
    sizes: tuple[int, ...] = (100, 200, 400, 800, 1600, 3200)
    smoothness: tuple[float, ...] = (1.0, 2.0)
    # The grid for the constants that the theorems leave open.
    scale_constants: tuple[float, ...] = (0.03, 0.1, 0.3)
    first_steps: tuple[int, ...] = (30, 100, 300, 1000, 3000, 10_000)
    tuning_draws: int = 5


PRESETS = {
    "full": Preset(),
    "reduced": Preset(10, (50, 100, 200, 400, 800), (1.0,), (0.03, 0.3), (30, 100, 300, 1000), 3),
    "smoke": Preset(2, (20, 80), (1.0,), (0.1,), (100,), 1),
}


@dataclasses.dataclass(frozen=True)
class Case:
    space: str
    family: str
    heuristic: bool
    smoothness: float

    def schedule(self, size: int, **constants: float) -> schedules.Schedule:
        options: Json = {"smoothness": self.smoothness, **constants}
        if self.family == "tensor":
            return schedules.mixed_smoothness(size, **options)
        return schedules.low_dimension(size, heuristic=self.heuristic, **self._set(), **options)

    def bound(self, size: int) -> float:
        if self.family == "tensor":
            return schedules.mixed_smoothness_rate(size, smoothness=self.smoothness, dimension=2)
        return schedules.low_dimension_rate(size, smoothness=self.smoothness, **self._set())

    def error(self, size: int, seed: list[int], constants: dict[str, float]) -> float:
        """The mean squared distance from the truth, after one fit."""
        rng = np.random.default_rng([*seed, size])
        x, position = spaces.draw(self.space, size + 500, rng)
        truth = spaces.sobolev(position, self.smoothness)
        y = truth[:size] + _LABEL_NOISE * rng.normal(size=size)
        kernel = (TensorMatern if self.family == "tensor" else Matern)(1.0, 0.5)
        options = vars(self.schedule(size, **constants))
        regressor = SmoothedKernelRegressor(
            kernel, standardize=False, keep_outliers=True, solver="eigen", **options
        )
        return float(np.mean((regressor.fit(x[:size], y).predict(x[size:]) - truth[size:]) ** 2))

    def _set(self) -> Json:
        dimension = spaces.DIMENSIONS[self.space]
        return {"dimension": dimension, "intrinsic_dimension": 1, "family": self.family}


def run(study: Study) -> Json:
    preset, curves = study.preset, []
    kinds = [*itertools.product(("line", "curve"), ("gaussian", "polynomial"), (False, True))]
    kinds.append(("square", "tensor", True))
    cases = [Case(*kind, smoothness) for smoothness in preset.smoothness for kind in kinds]
    for case in counted(cases, "Rates", " curves"):
        name = "-".join(map(str, dataclasses.astuple(case))).lower()
        constants = study.step(f"{name}/constants", _tune, case, preset)
        errors = [
            [
                study.step(f"{name}/n{size}-seed-{seed}", case.error, size, [0, seed], constants)
                for seed in study.seeds
            ]
            for size in preset.sizes
        ]
        bounds = [case.bound(size) for size in preset.sizes]
        curves.append({**dataclasses.asdict(case), **constants, "errors": errors, "bounds": bounds})
    return {"curves": curves}


def _tune(case: Case, preset: Preset) -> dict[str, float]:
    """Fits the constants once, at the smallest size, on draws that the curves do not use."""
    size = preset.sizes[0]
    unit = case.schedule(size).num_steps
    grid = [
        {"scale_constant": scale, "steps_constant": steps / unit}
        for scale, steps in itertools.product(preset.scale_constants, preset.first_steps)
    ]
    draws = range(preset.tuning_draws)
    return min(grid, key=lambda values: sum(case.error(size, [1, k], values) for k in draws))


def _slope(sizes: list[int], values: list[float] | list[list[float]]) -> np.ndarray:
    return np.polyfit(np.log(sizes), np.log(values), 1)[0]


def _power(curve: Json) -> float:
    return -2 * curve["smoothness"] / (2 * curve["smoothness"] + 1)


def page(numbers: Numbers) -> Page:
    sizes, curves = numbers["settings"]["sizes"], numbers["curves"]
    result = Page("Convergence rates of the kernel estimator")
    result.text(
        f"The slope of log mean squared error in log n, for n from {sizes[0]} to {sizes[-1]}, with "
        f"its 95% t interval over {len(numbers['seeds'])} seed(s). The truth has Sobolev order "
        f"m_f, the label noise is {_LABEL_NOISE}, and the kernel is Matern 1/2. Each schedule's "
        "two constants are fitted at the smallest n, on other draws. The theorems bound the error "
        "by a power of n times a power of log n; the last column is that whole bound's slope over "
        "these sizes. The heuristic schedules are this library's."
    )
    rows = []
    for curve in curves:
        slope = Interval.of(_slope(sizes, curve["errors"]))
        excess = Interval(slope.mean - _power(curve), slope.margin)
        names = [_TITLES[curve["space"]], curve["family"], _schedule_name(curve)]
        rows.append([*names, f"{curve['smoothness']:g}", slope.text(1), f"{_power(curve):.2f}"])
        rows[-1] += [excess.reading("slower", "faster"), f"{_slope(sizes, curve['bounds']):.2f}"]
    header = ["Space", "Noise", "Schedule", "m_f", "Slope", "Theorem's power", "Against it"]
    result.table([*header, "With log factors"], rows, labels=3)
    caption = (
        "The mean over seeds with its 95% interval. The grey line has the theorem's power. Curves "
        "are shifted a little sideways, so that equal ones show."
    )
    result.figure("rates", _curves(curves, sizes), caption)
    result.appendix(numbers)
    return result


def _schedule_name(curve: Json) -> str:
    return "heuristic" if curve["heuristic"] else "theorem"


def _curves(curves: list[Json], sizes: list[int]) -> Figure:
    orders = sorted({curve["smoothness"] for curve in curves})
    figure, grid = plots.panels(len(orders), len(_TITLES), (10, 3.8 * len(orders)))
    for axes, key in zip(grid.flat, itertools.product(orders, _TITLES), strict=True):
        shown = [curve for curve in curves if (curve["smoothness"], curve["space"]) == key]
        for index, curve in enumerate(shown):
            points = [Interval.of(errors) for errors in curve["errors"]]
            axes.errorbar(
                np.multiply(sizes, 1.04 ** (index - (len(shown) - 1) / 2)),
                [point.mean for point in points],
                [point.margin or 0 for point in points],
                fmt="s--" if curve["heuristic"] else "o-",
                color=_COLOURS[curve["family"]],
                markersize=4,
                label=f"{curve['family']}, {_schedule_name(curve)}",
            )
        start = np.mean(shown[0]["errors"][0])
        reference = start * (np.array(sizes) / sizes[0]) ** _power(shown[0])
        axes.loglog(sizes, reference, color="#999999", linewidth=3, alpha=0.5)
        axes.set_xticks(sizes, map(str, sizes))
        axes.set_xticks([], minor=True)
        axes.set_title(f"{_TITLES[key[1]]}, m_f = {key[0]:g}", fontsize=10)
        axes.set(xlabel="n", ylabel="Mean squared error" if key[1] == "line" else None)
        axes.legend(fontsize=8, frameon=False)
    return figure
