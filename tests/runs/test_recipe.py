import keras
import numpy as np
import pytest
from scipy import stats

import keras_kcm as kcm
from keras_kcm._compare.python_line import python_line
from keras_kcm._data.dataset import Split
from keras_kcm._reports.intervals import Interval
from keras_kcm._runs import recipe
from keras_kcm._runs.defaults import resolve
from keras_kcm._runs.optimizers.muon import Muon
from keras_kcm._runs.optimizers.torch_sgd import TorchSGD
from tests.commands import read, run
from tests.helpers import by_the_recipe


def test_sgd_follows_pytorchs_update():
    variable = keras.Variable(np.float32([1.0, -2.0]))
    optimizer, expected, velocity = TorchSGD(0.1, 0.01), np.array([1.0, -2.0]), 0
    for rate in (0.1, 0.1, 0.01):
        optimizer.learning_rate = rate
        optimizer.apply([keras.ops.array([0.5, 1.0])], [variable])
        velocity = 0.9 * velocity + np.array([0.5, 1.0]) + 0.01 * expected
        expected = expected - rate * velocity
    np.testing.assert_allclose(variable, expected, rtol=1e-6)


def test_muon_orthogonalises_convolutions_and_leaves_the_rest_to_adam():
    rng = np.random.default_rng(0)
    expected, momentum = rng.normal(size=(2, 2, 3, 4)), 0
    variables = [keras.Variable(np.float32(expected)), keras.Variable(np.zeros(2, "float32"))]
    optimizer = Muon(0.08, 0.0)
    for gradient in rng.normal(size=(2, *expected.shape)):
        optimizer.apply([keras.ops.array(gradient, "float32"), keras.ops.ones(2)], variables)
        momentum = 0.6 * momentum + gradient
        u, s, vt = np.linalg.svd((gradient + 0.6 * momentum).reshape(-1, 4), full_matrices=False)
        s /= np.linalg.norm(s)
        for _ in range(3):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        expected = 2 * expected / np.linalg.norm(expected) - 0.08 * (u * s @ vt).reshape(2, 2, 3, 4)
    np.testing.assert_allclose(variables[0], expected, atol=1e-5)
    np.testing.assert_allclose(variables[1], -0.02, rtol=1e-4)


def test_quick_has_its_own_defaults_and_follows_what_is_asked():
    def quick(**given):
        return resolve({"model": "quick", **given}, (32, 32, 3), 50_000)

    assert (quick().rule, quick().optimizer, quick().epochs) == ("erm", "muon", 20)
    assert [quick(noise=0.04).rule, quick(alpha=0.2).rule] == ["kcm", "mixup"]
    assert (quick(rule="mixup+kcm", epochs=3).epochs, quick(views=True).flip) == (3, True)
    large = quick(model="quick_large")
    assert (large.rule, large.optimizer, large.epochs, large.pad) == ("erm", "muon", 12, 2)
    with pytest.raises(ValueError, match="include mirrors"):
        quick(views=True, flip=False)


@pytest.mark.parametrize("given", [{"rule": "erm"}, {"rule": "kcm", "noise": 0.1}])
def test_views_are_served_and_not_trained_with(given):
    settings = resolve({"model": "mlp", "views": True, **given}, (4, 4, 3), 100)
    arguments = settings, (4, 4, 3), 2, {"mean": [0], "std": [1]}
    additive = kcm.noise.Gaussian(0.1) if "noise" in given else None
    assert by_the_recipe(*arguments).noise == additive
    served, scope = by_the_recipe(*arguments, for_training=False), {"kcm": kcm}
    exec(python_line(served), {"base": served.base}, scope)
    for model in (served, scope["model"]):
        views = kcm.noise.Compose(kcm.noise.Flip(), kcm.noise.Shift(1), additive)
        assert (model.noise, model.inference_noise) == (additive, views)
        assert model.smoothed.inference_samples == 6


def test_views_without_noise_at_inference():
    settings = resolve({"noise": 0.2, "views": True, "inference": "none"}, (8, 8, 1), 100)
    model = recipe.wrap(kcm.applications.mlp((8, 8, 1), 2), settings, 1.0)
    assert model.noise.additive and not any(p.additive for p in model.inference_noise.parts)


def test_normalised_noise_is_scaled_by_each_channels_spread():
    x = np.random.default_rng(0).integers(0, [50, 100, 256], (1200, 4, 4, 3)).astype("uint8")
    statistics = recipe.channel_statistics(Split(x, np.zeros(len(x))))
    np.testing.assert_allclose(statistics["mean"], x.mean((0, 1, 2)) / 255, rtol=1e-5)
    for given, scale in ({}, 0.01 * x.std((0, 1, 2)) / 255), ({"noise": 0.25}, 0.25):
        settings = resolve({"model": "mlp", **given}, (4, 4, 3), len(x))
        model = by_the_recipe(settings, (4, 4, 3), 2, statistics)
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
    trained = by_the_recipe(settings, (2,), 2, {"mean": [0, 0], "std": std})
    scope = {"kcm": kcm, "base": trained.base}
    exec(python_line(trained), scope)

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
    exec(python_line(trained), scope)
    scope["model"](np.ones((1, 2)))
    rows.clear()
    scope["model"](np.ones((1, 2)))
    assert (trained.smoothed.inference_draws if trained.noise else 1) == sum(rows)


def test_the_line_of_python_takes_the_offsets_of_its_run(tmp_path):
    base, scales = kcm.applications.mlp(), np.random.default_rng(0).random(2) + 100
    trained, scope = kcm.KCM(base, kcm.noise.Gaussian(scales)), {"kcm": kcm, "base": base}
    trained.save_weights(tmp_path / "model.weights.h5")
    exec(python_line(trained), scope)
    scope["model"].load_weights(tmp_path / "model.weights.h5")
    np.testing.assert_array_equal(scope["model"](np.ones((1, 2))), trained(np.ones((1, 2))))


def test_a_later_seed_of_a_comparison_is_the_run_of_that_seed(tmp_path):
    """Seeds share a trace, but neither their first weights nor their Mixup's draws."""
    common = ["--data", "moons", "--epochs", 1, "--alpha", 1, "--validation", 0.2]
    searched = ["--noise", 0, "--seeds", 2, "--corruptions", "--epsilon", 0]
    assert run("compare", *common, *searched, "--out", tmp_path) == 0
    assert run("train", *common, "--rule", "mixup", "--seed", 1, "--out", tmp_path / "alone") == 0
    found, alone = (read(tmp_path / f / "history.json") for f in ("mixup-alpha1/seed-1", "alone"))
    assert found[0]["loss"] == pytest.approx(alone[0]["loss"], 1e-6)
