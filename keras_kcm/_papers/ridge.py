"""Ding et al.'s linear example: noise on the inputs turns least squares into ridge regression."""

import keras
import numpy as np

from keras_kcm._core.files import Json
from keras_kcm._papers.refitting import Refitter
from keras_kcm._papers.study import Study
from keras_kcm._reports.page import Page
from keras_kcm.models import KCM

_CASES = ((0.0, 1), (1.0, 1), (1.0, 4))  # The noise's scale, and N.
_STEPS = 4000


def run(study: Study) -> list[Json]:
    return [study.step(f"ridge/{scale:g}-{count}", _fit, scale, count) for scale, count in _CASES]


def _fit(scale: float, count: int) -> Json:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 3))
    y = x @ [2.0, -1.0, 0.5] + 0.3 * rng.normal(size=len(x))

    def build(seed: int) -> KCM:
        linear = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)])
        model = KCM(linear, scale, count, seed=seed)
        rate = keras.optimizers.schedules.CosineDecay(0.02, _STEPS)
        model.compile(keras.optimizers.SGD(rate), "mse")
        return model

    fitter = Refitter(build)
    list(fitter.fit(0, x, y, len(x), 1, _STEPS))
    penalty = scale**2 / count
    exact = np.linalg.solve(x.T @ x / len(x) + penalty * np.eye(3), x.T @ y / len(x))
    weights = {"trained": fitter.predict(np.eye(3)).tolist(), "ridge": exact.tolist()}
    return {"scale": scale, "num_samples": count, "penalty": penalty, **weights}


def add_to(page: Page, cases: list[Json]) -> None:
    page.heading("The linear example")
    page.text(
        "A linear model averaged over N Gaussian draws of scale s has the expected loss of ridge "
        "regression with penalty s^2 / N. Ding et al.'s example is N = 1."
    )
    rows = [
        [f"{case[key]:g}" for key in ("scale", "num_samples", "penalty")]
        + [", ".join(f"{weight:.3f}" for weight in case[key]) for key in ("trained", "ridge")]
        for case in cases
    ]
    page.table(["s", "N", "Penalty", "Trained weights", "Ridge's closed form"], rows, labels=0)
