import json
from html.parser import HTMLParser

import keras
import numpy as np
import pytest

import keras_kcm as kcm
from keras_kcm import cli
from keras_kcm._compare.candidates import Candidate, grid
from keras_kcm._compare.verdict import reach_verdict
from keras_kcm._data.arrays import as_given
from keras_kcm._runs.own_model import OwnModel
from tests.commands import Epochs, run
from tests.helpers import assert_same_weights, dense_net

X = np.random.default_rng(0).normal(size=(160, 4)).astype("float32")
Y = (X[:, 0] > 0).astype(int)
ARRAYS = X[:100], Y[:100], X[100:], Y[100:]
DATA = as_given(*ARRAYS)


def row(candidate, validation, test, seconds):
    histories = [[{"train_seconds": value} for value in (9, seconds, seconds)]]
    scores = {"validation": validation, "test": test, "histories": histories}
    return {**candidate.describe(), **scores, "code": "", "inference_passes": 2}


def test_the_choice_ignores_test_accuracy_and_a_tie_goes_to_erm():
    erm = row(Candidate(), [0.8, 0.9], [0.80, 0.82], 1)
    lucky = row(Candidate(alpha=1), [0.9, 0.8], [0.99, 0.99], 1)
    chosen = row(Candidate(0.1, 2), [0.9, 0.9], [0.70, 0.721], 3)
    assert "No setting beat ERM" in str(reach_verdict({"rows": [erm, lucky]}))
    verdict = reach_verdict({"rows": [erm, lucky, chosen]})
    assert (verdict.rule, verdict.noise, verdict.training_cost) == ("kcm", 0.1, 3)
    assert verdict.gain == pytest.approx(-0.0995) and "it hurts" in str(verdict)


def test_the_grid_has_every_combination_once():
    rules = [candidate.rule for candidate in grid([0.2, 0.1, 0.1, 0], [1, 2], [1])]
    assert rules == ["erm", *["kcm"] * 4, "mixup", *["mixup+kcm"] * 4]


@pytest.mark.slow
def test_compare_in_python_resumes_and_notices_another_model(tmp_path, monkeypatch):
    model = dense_net(4, 1, activation="sigmoid")
    x_train, y_train, x_test, y_test = ARRAYS
    names = np.array(["no", "yes"])
    arrays = x_train.astype(float), names[y_train][:, None], x_test, names[y_test]
    options = {
        "noise": 0.1,
        "alpha": 0,
        "seeds": 1,
        "epochs": 4,
        "learning_rate": 0.2,
        "num_samples": 1,
    }
    verdict = kcm.compare(model, *arrays, out=tmp_path, **options)
    assert verdict.accuracy > 0.85 and verdict.interval is None
    assert_same_weights(model, dense_net(4, 1), atol=0)

    monkeypatch.setattr(keras.Model, "fit", None)
    assert (
        kcm.compare(dense_net(4, 1, activation="sigmoid"), *ARRAYS, out=tmp_path, **options)
        == verdict
    )
    with pytest.raises(ValueError, match="`model` is no longer"):
        kcm.compare(dense_net(4, 1), *ARRAYS, out=tmp_path, **options)


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(page.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_own_files_on_the_command_line_stay_text_in_the_report(tmp_path, monkeypatch, capsys):
    names = ["<script>alert(1)</script>", "$a_b^$ & c"]
    data, model = tmp_path / "<b>data.npz", tmp_path / "<i>My Net.keras"
    keys = ("x_train", "y_train", "x_test", "y_test")
    np.savez(data, **dict(zip(keys, ARRAYS, strict=True)), class_names=names)
    dense_net(4, 2, activation="softmax").save(model)
    options = ["--noise", "0", "--alpha", "0.2,1", "--seeds", "1", "--epochs", "1"]
    Epochs(monkeypatch)
    out = tmp_path / "out"
    files = ["--data", str(data), "--model", str(model), "--out", str(out)]
    assert cli.main(["compare", *files, *options]) == 0
    numbers = json.loads((out / "numbers.json").read_text())
    assert [row["alpha"] for row in numbers["rows"]] == [None, 0.2, 1]
    assert capsys.readouterr().out.rstrip().endswith(numbers["verdict"]["code"])

    page = Parsed(out / "report.html")
    assert not page.tags & {"script", "b", "i"}
    assert all(name in page.text for name in (*names, data.name, model.name, keras.__version__))
    assert len(page.sources) == 2 and all(source.startswith("data:") for source in page.sources)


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
    task = OwnModel(dense_net(4, outputs, activation=activation), DATA).task
    assert (task.outputs, task.logits) == (outputs, logits)


def test_a_sigmoid_is_seen_behind_a_reshape_and_an_unclear_output_is_refused():
    def ending_in(*layers):
        return keras.Sequential([keras.Input((4,)), *layers])

    sigmoid = keras.layers.Dense(1, "sigmoid")
    assert not OwnModel(ending_in(sigmoid, keras.layers.Flatten()), DATA).task.logits
    with pytest.raises(ValueError, match=r"logits or probabilities\. End it in a Dense"):
        OwnModel(ending_in(keras.layers.Dense(1), keras.layers.ReLU(max_value=1)), DATA)


def test_a_copy_keeps_only_what_is_frozen_or_adapted():
    normalization, frozen = keras.layers.Normalization(), keras.layers.Dense(4, trainable=False)
    normalization.adapt(3 * X + 5)
    front = keras.Sequential([normalization, frozen])
    model = keras.Sequential([keras.Input((4,)), front, keras.layers.Dense(2)])
    model.layers[-1].bias.assign([7, 7])
    copy = OwnModel(model, DATA).build()
    np.testing.assert_array_equal(copy.layers[0](X), front(X))
    assert not np.any(copy.layers[-1].bias)
    np.testing.assert_array_equal(OwnModel(model, DATA, keep_weights=True).build()(X), model(X))


def test_subclassed_models_and_functions_serve():
    class Net(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.dense = keras.layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    for source in (Net(), Net, kcm.KCM(dense_net(4, 2), 0.1)):
        copy = OwnModel(source, DATA).build()
        assert copy(X).shape == (160, 2) and not isinstance(copy, kcm.KCM)


def test_a_model_that_does_not_fit_is_explained():
    one = dense_net(4, 2)
    for source, message in [
        (dense_net(5, 2), r"examples of shape \(4,\)"),
        (dense_net(4, 3), "the data has 2 classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            OwnModel(source, DATA)
    with pytest.raises(ValueError, match="same model twice"):
        OwnModel(lambda: one, DATA).build()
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
