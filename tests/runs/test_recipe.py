import keras
import numpy as np
import pytest
from scipy import stats

import keras_kcm as kcm
from keras_kcm._data.dataset import Split
from keras_kcm._reports.intervals import Interval
from keras_kcm._runs import recipe
from keras_kcm._runs.settings import resolve
from keras_kcm._runs.torch_sgd import TorchSGD


def test_sgd_follows_pytorchs_update():
    variable = keras.Variable(np.float32([1.0, -2.0]))
    optimizer, expected, velocity = TorchSGD(0.1, 0.01), np.array([1.0, -2.0]), 0
    for rate in (0.1, 0.1, 0.01):
        optimizer.learning_rate = rate
        optimizer.apply([keras.ops.array([0.5, 1.0])], [variable])
        velocity = 0.9 * velocity + np.array([0.5, 1.0]) + 0.01 * expected
        expected = expected - rate * velocity
    np.testing.assert_allclose(variable, expected, rtol=1e-6)


def test_normalised_noise_is_scaled_by_each_channels_spread():
    x = np.random.default_rng(0).integers(0, [50, 100, 256], (1200, 4, 4, 3)).astype("uint8")
    statistics = recipe.channel_statistics(Split(x, np.zeros(len(x))))
    np.testing.assert_allclose(statistics["mean"], x.mean((0, 1, 2)) / 255, rtol=1e-5)
    for given, scale in ({}, 0.01 * x.std((0, 1, 2)) / 255), ({"noise": 0.25}, 0.25):
        settings = resolve({"model": "mlp", **given}, (4, 4, 3), len(x))
        model = recipe.build_model(settings, (4, 4, 3), 2, statistics)
        np.testing.assert_allclose(model.noise.scale, scale, rtol=1e-5)


def test_gains_carry_the_paired_t_interval():
    erm, kcm = [0.8, 0.85, 0.9], [0.82, 0.85, 0.93]
    gain, interval = Interval.paired(kcm, erm), stats.ttest_rel(kcm, erm).confidence_interval()
    assert gain.mean + gain.margin == pytest.approx(interval.high)
    assert gain.reading() == "within noise"
    assert Interval.paired([0.7, 0.751, 0.8], erm).reading() == "worse"
    assert "one seed" in Interval.paired([0.9], [0.1]).reading()


@pytest.mark.parametrize(
    "given",
    [
        {"rule": "kcm", "noise": 0.3, "noise_family": "laplace", "share_noise": True},
        {"sampling": "antithetic", "gradient_samples": 1, "alpha": 0.2, "mix": "labels"},
        {"rule": "kcm", "num_samples": 3, "inference": "random"},
        {"rule": "mixup"},
        {"rule": "mixup", "mix": "losses"},
    ],
)
def test_the_line_of_python_builds_what_was_trained(given):
    settings, std = resolve(given, (2,), 100), [0.5, 2.0]
    trained = recipe.build_model(settings, (2,), 2, {"mean": [0, 0], "std": std})
    scope = {"kcm": kcm, "base": trained.base}
    exec(recipe.python_line(settings, std), scope)

    def options(model):
        config = model.smoothed.get_config()
        layer = {k: v for k, v in config.items() if k not in ("seed", "name", "layer", "dtype")}
        return layer, model.mixup and (model.mixup.alpha, model.mixup.mix)

    assert options(scope["model"]) == options(trained)

    rows = []

    def count(x):
        rows.append(x.shape[0])
        return x

    scope["base"] = keras.layers.Lambda(count, output_shape=(2,))
    exec(recipe.python_line(settings, std), scope)
    scope["model"](np.ones((1, 2)))
    rows.clear()
    scope["model"](np.ones((1, 2)))
    assert recipe.inference_passes(settings) == sum(rows)
