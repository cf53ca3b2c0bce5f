"""What is tried, what it is called, and the line of Python that builds it."""

import keras
import numpy as np
import pytest
import tensorflow_probability as tfp

import keras_kcm as kcm
from keras_kcm._compare import search
from keras_kcm._compare.candidates import grid
from keras_kcm._compare.python_line import python_line
from tests.compare.problems import X, Y, regressor
from tests.helpers import dense_net

IMAGES = np.random.default_rng(0).random((20, 8, 8, 3), "float32")


class Listed(Exception):
    pass


@pytest.fixture
def tried(monkeypatch):
    """The models that `kcm.compare` would train, by label."""

    def stop(self, **options):
        raise Listed({c.label: self._run(c, 0).for_serving() for c in self._candidates})

    def listing(model, x, y, **options):
        with pytest.raises(Listed) as caught:
            kcm.compare(model, x, y, verbose=False, **options)
        return caught.value.args[0]

    monkeypatch.setattr(search.Search, "carry_out", stop)
    return listing


def test_the_grid_has_every_combination_once():
    rules = [candidate.rule for candidate in grid([0.2, 0.1, 0.1, 0], [1, 2], [1])]
    assert rules == ["erm", *["kcm"] * 4, "mixup", *["mixup+kcm"] * 4]


@pytest.mark.parametrize("model", [regressor, lambda: dense_net(4, 2)], ids=["fit", "recipe"])
def test_an_array_is_one_setting_and_labels_have_units(tried, model):
    scales = 0.1 * np.array([1, 2, 3, 4.0])
    _, one = tried(model, X, Y, noise=[scales], alpha=0).values()
    assert one.noise == kcm.noise.Gaussian(scales)
    given = tried(model, 5 * X, Y, noise=0.1, alpha=0)["KCM (h 0.1 input units, N 16)"]
    default = tried(model, 5 * X, Y, alpha=0)["KCM (h 0.1 sd, N 16)"]
    assert given.noise.scale == 0.1
    np.testing.assert_allclose(default.noise.scale, 0.5 * X.std(0), rtol=0.1)
    with pytest.raises(ValueError, match="that many settings or a scale"):
        kcm.compare(model, X, Y, noise=scales)


def test_the_short_list_suits_the_task(tried):
    def convnet(*head):
        model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(2, 1), *head])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    models = tried(convnet(keras.layers.GlobalAveragePooling2D()), IMAGES, Y[:20])
    assert models["KCM (Flip + Shift 1, N 1)"].smoothed.inference_draws == 6
    assert isinstance(models["CutMix (alpha 1)"].mixup, kcm.layers.CutMix) and len(models) == 12
    served = models["KCM at inference (Flip + Shift 1, N 6)"]
    assert served.noise is None and served.smoothed.inference_draws == 6
    by_pixel = tried(convnet(), IMAGES, IMAGES[..., 0].round().astype(int))
    assert set(models) - set(by_pixel) == {label for label in models if "Shift" in label}


def test_indices_get_no_noise(tried):
    inputs = {"word": keras.Input((), dtype="int32", name="word")}
    inputs["size"] = keras.Input((4,), name="size")
    parts = [keras.layers.Embedding(2, 2)(inputs["word"]), inputs["size"]]
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()(parts)))
    model.compile("sgd", "mse")
    _, smoothed = tried(model, {"word": Y, "size": X}, X[:, 0], noise=0.2, alpha=0).values()
    assert smoothed.noise == {"word": None, "size": kcm.noise.Gaussian(0.2)}


@pytest.mark.parametrize(
    "options",
    [
        {"noise": kcm.noise.Compose(kcm.noise.Flip(), kcm.noise.Shift(2), 0.1), "num_samples": 3},
        {"noise": kcm.noise.Polynomial([0.1, 0.2, 0.3], 2), "mixup": kcm.layers.CutMix(0.5)},
        {"noise": tfp.distributions.StudentT(3.0, 0.0, 0.1), "inference_samples": 3},
        {"noise": 0.1, "mixup": kcm.layers.Mixup(0.2, probability=0.5), "at": "it's"},
        {"noise": kcm.noise.Flip(axes=(1, 2)), "outputs": ["invariant"]},
        {"inference_noise": kcm.noise.Rotate90(axes=(1, 2)), "early_exit": 0.7},
        {"inference_noise": kcm.noise.Resize(0.75, 1, multiple=2)},
    ],
)
def test_the_line_builds_the_setting(options):
    steps = [keras.layers.Conv2D(3, 1, name="it's"), keras.layers.GlobalAveragePooling2D()]
    base = keras.Sequential([keras.Input((None, None, 3)), *steps])
    model, scope = kcm.KCM(base, **options), {"kcm": kcm, "base": base}
    exec(python_line(model), scope)

    def setting(wrapped):
        mixing = wrapped.mixup and (type(wrapped.mixup), wrapped.mixup.get_config() | {"name": ""})
        return wrapped.smoothed.options(), mixing

    assert setting(scope["model"]) == setting(model)
