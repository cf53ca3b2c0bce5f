import json
import shutil

import keras
import numpy as np
import pytest

import keras_kcm as kcm
from keras_kcm._runs import identity, task
from keras_kcm._runs.start import Start, number_afresh
from tests.commands import Epochs, run
from tests.helpers import ROOT, dense_net

X = np.random.default_rng(0).normal(size=(160, 4)).astype("float32")
Y = (X[:, 0] > 0).astype(int)
ARRAYS = X[:100], Y[:100], X[100:], Y[100:]


def task_of(model):
    return task.for_the_recipe(model, (X[:8], Y[:8]), ["0", "1"])


def afresh(model, seed=0):
    start = Start(model, keep_weights=False)
    start.borrow(X[:8], with_optimizer=False)
    start.reset(seed)
    return start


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
    found = task_of(dense_net(4, outputs, activation=activation))
    assert (found.outputs, found.logits) == (outputs, logits)


def test_a_sigmoid_is_seen_behind_a_reshape_and_an_unclear_output_is_refused():
    def ending_in(*layers):
        return keras.Sequential([keras.Input((4,)), *layers])

    sigmoid = keras.layers.Dense(1, "sigmoid")
    assert not task_of(ending_in(sigmoid, keras.layers.Flatten())).logits
    with pytest.raises(ValueError, match=r"logits or probabilities\. End it in a Dense"):
        task_of(ending_in(keras.layers.Dense(1), keras.layers.ReLU(max_value=1)))


def test_a_fresh_start_keeps_what_is_frozen_or_adapted_and_varies_by_seed():
    def halved(x):
        return x / 2

    normalization = keras.layers.Normalization()
    normalization.adapt(3 * X + 5)
    frozen = keras.Sequential([normalization, keras.layers.Dense(4, trainable=False)])
    lora, norm, last = keras.layers.Dense(4), keras.layers.BatchNormalization(), Subclassed()
    model = keras.Sequential([frozen, lora, keras.layers.Dense(4, halved), norm, last])
    model(X)
    lora.enable_lora(2)
    for weight in model.weights:
        weight.assign(weight + 1)
    before = model.get_weights()
    start = afresh(model)
    first = model.get_weights()
    kept = {w.path for w, a in zip(model.weights, before, strict=True) if np.array_equal(w, a)}
    assert kept == {w.path for w in (*frozen.weights, *lora.non_trainable_weights)}
    start.reset(1)
    assert not np.array_equal(last.last.kernel, first[-2])
    start.restore()
    assert all(map(np.array_equal, model.get_weights(), before))


def test_each_build_of_a_function_has_the_same_metric_names():
    metrics = [keras.metrics.AUC() for _ in range(3)][1:]
    number_afresh(metrics)
    assert [metric.name for metric in metrics] == ["auc", "auc_1"]


def test_a_model_that_does_not_fit_is_explained():
    for model, message in [
        (dense_net(5, 2), r"examples of shape \(4,\)"),
        (dense_net(4, 3), "the data has 2 classes"),
        (dense_net(4, 2, activation=lambda x: x + 1), "pass a function"),
    ]:
        with pytest.raises(ValueError, match=message):
            kcm.compare(model, *ARRAYS, keep_weights=False, verbose=False)
    with pytest.raises(TypeError, match="no option 'sigma'"):
        kcm.compare(dense_net(4, 2), *ARRAYS, sigma=1)


def test_a_file_starts_from_its_weights_and_says_how_many_train(tmp_path, monkeypatch, capsys):
    Epochs(monkeypatch)
    np.savez(tmp_path / "a.npz", x_train=X[:100], y_train=Y[:100], x_test=X[100:], y_test=Y[100:])
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), keras.layers.Dense(2)])
    model.set_weights([np.eye(4), np.zeros(4), np.eye(4, 2) * [-1, 0], np.full(2, 0.1)])
    model.layers[0].trainable = False
    model.save(tmp_path / "a.keras")
    files = ["--data", tmp_path / "a.npz", "--model", tmp_path / "a.keras", "--epochs", 1]
    for name, flags in ("kept", []), ("fresh", ["--no-keep-weights"]):
        assert run("train", *files, *flags, "--out", tmp_path / name) == 0
        trained = keras.saving.load_model(tmp_path / name / "model.keras").base
        assert np.array_equal(trained.layers[1].kernel, model.layers[1].kernel) == (not flags)
    assert "10 of the model's 30 weights train" in capsys.readouterr().out
    assert run("compare", *files, "--out", tmp_path / "compared") == 1
    assert "--keep-weights if it has seen none of these, or --no-keep" in capsys.readouterr().err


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


def test_what_a_config_hides_is_in_the_identity(monkeypatch):
    def digest(model):
        model(X)
        return identity.of_model(model, X[:8])[0]

    assert digest(skipping(False)) == digest(skipping(False)) != digest(skipping(True))
    seen = {digest(Subclassed()), digest(Subclassed())}
    assert len(seen) == 1
    for name, value in ("activation", staticmethod(keras.ops.tanh)), ("rate", 0.5):
        monkeypatch.setattr(Subclassed, name, value)
        seen.add(digest(Subclassed()))
    assert len(seen) == 3


def test_an_optimiser_is_known_by_its_update():
    def digest(rate=0.1, spared="bias"):
        model, optimizer = dense_net(4, 2), keras.optimizers.AdamW(rate)
        optimizer.exclude_from_weight_decay(var_names=[spared])
        optimizer.build(model.trainable_variables)
        return identity.of_optimizer(optimizer, model), identity.has_its_own_schedule(optimizer)

    decay = keras.optimizers.schedules.CosineDecay
    found = [
        digest(),
        digest(0.2),
        digest(spared="kernel"),
        *(digest(decay(0.1, n)) for n in (5, 6)),
    ]
    assert digest() == found[0] and len(set(found)) == 5 and not any(own for _, own in found)
    assert digest(lambda: 0.1)[1]


@pytest.mark.slow
def test_a_released_comparison_resumes_with_its_own_model_alone(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/fixtures/own-comparison-v1.zip", tmp_path)
    out = tmp_path / "own-model"
    stored = json.loads((out / "numbers.json").read_text())["rows"][0]["test"][0]
    monkeypatch.setattr(keras.Model, "fit", None)
    with pytest.raises(ValueError, match="`model` is no longer"):
        kcm.compare(skipping(True), *ARRAYS, out=out)
    assert kcm.compare(skipping(False), *ARRAYS, out=out).score == pytest.approx(stored)
