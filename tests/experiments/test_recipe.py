import keras
import numpy as np
import pytest
from scipy import stats

from keras_kcm.experiments import comparison, recipe
from keras_kcm.experiments.dataset import Split
from keras_kcm.experiments.settings import Settings


def test_sgd_follows_pytorchs_update():
    variable = keras.Variable(np.float32([1.0, -2.0]))
    optimizer, expected, velocity = recipe.TorchSGD(0.1, 0.01), np.array([1.0, -2.0]), 0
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
        settings = Settings("", model="mlp", **given).with_defaults((4, 4, 3), len(x))
        model = recipe.build_model(settings, (4, 4, 3), 2, statistics)
        np.testing.assert_allclose(model.noise.scale, scale, rtol=1e-5)


def test_gains_carry_the_paired_t_interval():
    scores = {"erm": [0.8, 0.85, 0.9], "kcm": [0.82, 0.85, 0.93]}
    results = {
        rule: [{"test_accuracy": value, "train_seconds": 1, "seed": 0} for value in values]
        for rule, values in scores.items()
    }
    row = comparison.summarize(results)["rules"]["kcm"]
    interval = stats.ttest_rel(scores["kcm"], scores["erm"]).confidence_interval()
    assert row["gain"] + row["gain_margin"] == pytest.approx(interval.high)
