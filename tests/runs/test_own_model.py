import json
import shutil

import keras
import numpy as np
import pytest

import keras_kcm as kcm
from keras_kcm._data.arrays import as_given
from keras_kcm._runs.copies import Copies
from keras_kcm._runs.own_model import OwnModel
from tests.commands import Epochs, run
from tests.helpers import ROOT, dense_net

X = np.random.default_rng(0).normal(size=(160, 4)).astype("float32")
Y = (X[:, 0] > 0).astype(int)
ARRAYS = X[:100], Y[:100], X[100:], Y[100:]
DATA = as_given(*ARRAYS)


def own(source, **options):
    return OwnModel(Copies(source, **options), DATA)


def test_a_softmax_model_from_a_file_learns(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=X[:100], y_train=Y[:100], x_test=X[100:], y_test=Y[100:])
    dense_net(4, 2, activation="softmax").save(tmp_path / "a.keras")
    files = ["--data", tmp_path / "a.npz", "--model", tmp_path / "a.keras", "--out", tmp_path]
    assert run("train", *files, "--rule", "mixup", "--epochs", 4, "--learning-rate", 0.2) == 0
    assert json.loads((tmp_path / "result.json").read_text())["test_accuracy"] > 0.85


@pytest.mark.parametrize(
    ("outputs", "activation", "logits"),
    [(1, None, True), (1, "sigmoid", False), (2, None, True), (2, "softmax", False)],
)
def test_outputs_are_read_as_what_they_are(outputs, activation, logits):
    task = own(dense_net(4, outputs, activation=activation)).task
    assert (task.outputs, task.logits) == (outputs, logits)


def test_a_sigmoid_is_seen_behind_a_reshape_and_an_unclear_output_is_refused():
    def ending_in(*layers):
        return keras.Sequential([keras.Input((4,)), *layers])

    sigmoid = keras.layers.Dense(1, "sigmoid")
    assert not own(ending_in(sigmoid, keras.layers.Flatten())).task.logits
    with pytest.raises(ValueError, match=r"logits or probabilities\. End it in a Dense"):
        own(ending_in(keras.layers.Dense(1), keras.layers.ReLU(max_value=1)))


def test_a_copy_keeps_only_what_is_frozen_or_adapted():
    normalization, frozen = keras.layers.Normalization(), keras.layers.Dense(4, trainable=False)
    normalization.adapt(3 * X + 5)
    front = keras.Sequential([normalization, frozen])
    model = keras.Sequential([keras.Input((4,)), front, keras.layers.Dense(2)])
    model.layers[-1].bias.assign([7, 7])
    copy = own(model).build()
    np.testing.assert_array_equal(copy.layers[0](X), front(X))
    assert not np.any(copy.layers[-1].bias)
    np.testing.assert_array_equal(own(model, keep_weights=True).build()(X), model(X))


def test_a_model_that_is_not_yet_built_keeps_what_it_has():
    normalization, frozen = keras.layers.Normalization(), dense_net(4, 4)
    normalization.adapt(3 * X + 5)
    frozen.trainable = False
    model = keras.Sequential(
        [keras.layers.Rescaling(2.0), normalization, frozen, keras.layers.Dense(2)]
    )
    copy = own(model).build()
    np.testing.assert_array_equal(copy.layers[2](copy.layers[1](X)), frozen(normalization(X)))


@pytest.mark.parametrize("keep_weights", [False, True])
def test_frozen_weights_of_a_trainable_layer_are_kept(keep_weights):
    model = dense_net(4, 2, keras.layers.BatchNormalization(), seed=5)
    model.layers[0].enable_lora(2)
    model.layers[2].kernel.trainable = False
    model.layers[1].moving_mean.assign(np.ones(6))
    copy = own(model, keep_weights=keep_weights).build()
    assert [w.trainable for w in copy.weights] == [w.trainable for w in model.weights]
    for index in (0, 2):
        np.testing.assert_array_equal(copy.layers[index].kernel, model.layers[index].kernel)
    assert (
        np.any(copy.layers[0].lora_kernel_a) and np.any(copy.layers[1].moving_mean) == keep_weights
    )


def test_each_build_of_a_function_has_the_same_metric_names():
    def build():
        model = dense_net(4, 1)
        model.compile("sgd", "mse", metrics=[keras.metrics.AUC(), keras.metrics.AUC(curve="PR")])
        return model

    assert [m.name for m in Copies(build).build_compiled(X[:8])[1]["metrics"]] == ["auc", "auc_1"]


def test_subclassed_models_and_functions_serve():
    class Net(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.dense = keras.layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    for source in (Net(), Net, kcm.KCM(dense_net(4, 2), 0.1)):
        copy = own(source).build()
        assert copy(X).shape == (160, 2) and not isinstance(copy, kcm.KCM)


def test_a_model_that_does_not_fit_is_explained():
    one = dense_net(4, 2)
    for source, message in [
        (dense_net(5, 2), r"examples of shape \(4,\)"),
        (dense_net(4, 3), "the data has 2 classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            own(source)
    with pytest.raises(ValueError, match="same model twice"):
        own(lambda: one).build()
    with pytest.raises(TypeError, match="no option 'sigma'"):
        kcm.compare(one, *ARRAYS, sigma=1)


def test_a_model_that_rescales_is_asked_for_its_pixels(tmp_path, monkeypatch, capsys):
    Epochs(monkeypatch)
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input((8, 8, 1)), *layers])
    model.save(tmp_path / "bytes.keras")
    command = ["train", "--rule", "erm", "--epochs", 1, "--keep-weights", "--out", tmp_path / "a"]
    command += ["--model", tmp_path / "bytes.keras"]
    assert run(*command) == 1 and "--pixel-max 255 if" in capsys.readouterr().err
    assert run(*command, "--pixel-max", 255) == 0
    x, trained = np.full((1, 8, 8, 1), 0.5), keras.saving.load_model(tmp_path / "a/model.keras")
    np.testing.assert_allclose(trained(x), model(255 * x) + 1, atol=1e-4)
    assert run(*command, "--model", tmp_path / "a/model.keras", "--out", tmp_path / "b") == 0

    keras.Sequential([keras.Input((8, 8, 1), dtype="uint8"), *layers]).save(tmp_path / "u.keras")
    assert run(*command, "--model", tmp_path / "u.keras", "--out", tmp_path / "c") == 1
    assert "input is uint8" in capsys.readouterr().err


@pytest.mark.parametrize("pixel_max", [1, 255])
def test_the_backbone_of_an_own_model_ends_before_its_head(pixel_max, tmp_path, monkeypatch):
    Epochs(monkeypatch)
    body = [keras.layers.Flatten(), keras.layers.Dense(5, "tanh"), keras.layers.Dropout(0.5)]
    head = [keras.layers.Dense(10), keras.layers.Softmax()]
    keras.Sequential([keras.Input((8, 8, 1)), *body, *head]).save(tmp_path / "own.keras")
    options = ["--rule", "erm", "--epochs", 1, "--keep-weights", "--pixel-max", pixel_max]
    assert run("train", "--model", tmp_path / "own.keras", *options, "--out", tmp_path / "a") == 0
    assert run("export", tmp_path / "a", "--format", "reusable", "--backbone") == 0
    x = np.random.default_rng(0).random((3, 8, 8, 1), np.float32) / pixel_max
    features = kcm.layers.Reusable(tmp_path / "a/reusable")(x)
    np.testing.assert_allclose(features, body[1](body[0](pixel_max * x)), atol=1e-5)


class Subclassed(keras.Model):
    activation, rate = staticmethod(keras.ops.relu), 0.1

    def __init__(self, **options):
        super().__init__(**options)
        self.hidden, self.last = keras.layers.Dense(4), keras.layers.Dense(2)
        self.dropout = keras.layers.Dropout(self.rate)

    def call(self, x, training=None):
        return self.last(self.dropout(self.activation(self.hidden(x)), training=training))


def skipping(late):
    inputs = keras.Input((4,))
    first = keras.layers.Dense(4, "relu")(inputs)
    joined = keras.layers.Add()([keras.layers.Dense(4, "relu")(first), first if late else inputs])
    return keras.Model(inputs, keras.layers.Dense(2)(joined))


def test_what_a_config_hides_is_in_the_computation(monkeypatch):
    assert own(skipping(False)).computation == own(skipping(False)).computation
    assert own(skipping(False)).computation != own(skipping(True)).computation
    seen = {own(Subclassed()).computation, own(Subclassed).computation}
    assert len(seen) == 1
    for name, value in ("activation", staticmethod(keras.ops.tanh)), ("rate", 0.5):
        monkeypatch.setattr(Subclassed, name, value)
        seen.add(own(Subclassed()).computation)
    assert len(seen) == 3


def test_lambdas_and_functions_of_one_name_are_copied_as_they_are():
    def times(factor):
        def scale(x):
            return factor * x

        return scale

    steps = [keras.layers.Lambda(lambda x: x + np.float32(1)), keras.layers.Lambda(times(2))]
    model = keras.Sequential([keras.Input((4,)), *steps, keras.layers.Dense(2, times(5))])
    copy = Copies(model, keep_weights=True).sample(X[:8])[0]
    np.testing.assert_array_equal(copy(X), model(X))
    assert model.layers[0].function.__name__ == "<lambda>"


def test_a_config_that_loses_an_argument_is_refused():
    class Scaled(keras.Layer):
        def __init__(self, factor=1, **options):
            super().__init__(**options)
            self.factor = factor

        def call(self, x):
            return self.factor * x

        def get_config(self):
            return {"name": self.name}

    with pytest.raises(ValueError, match="computes something else"):
        own(dense_net(4, 2, Scaled(3)))


def test_a_copy_has_a_fresh_optimiser_that_spares_the_same_weights():
    model, optimizer = dense_net(4, 2), keras.optimizers.AdamW(0.1, weight_decay=1.0)
    optimizer.exclude_from_weight_decay([model.layers[0].kernel], ["bias"])
    model.compile(optimizer, "mse")
    model.train_on_batch(X, X[:, :2])
    copy, compiled = Copies(model).build_compiled(X[:8])
    copy.set_weights([np.ones(w.shape) for w in copy.weights])
    assert compiled["optimizer"].iterations.numpy() == 0
    compiled["optimizer"].apply([0 * w for w in copy.weights], copy.weights)
    assert [w.mean() for w in copy.get_weights()] == pytest.approx([1, 1, 0.9, 1])


@pytest.mark.slow
def test_a_released_comparison_resumes_with_its_own_model_alone(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/fixtures/own-comparison-v1.zip", tmp_path)
    out = tmp_path / "own-model"
    stored = json.loads((out / "numbers.json").read_text())["rows"][0]["test"][0]
    monkeypatch.setattr(keras.Model, "fit", None)
    with pytest.raises(ValueError, match="`model` is no longer"):
        kcm.compare(skipping(True), *ARRAYS, out=out)
    assert kcm.compare(skipping(False), *ARRAYS, out=out).score == pytest.approx(stored)
