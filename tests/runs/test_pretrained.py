"""Runs on a stand-in for a pretrained backbone. `tests/hub` has the real ones."""

import json
import shutil
import sys
import zipfile

import keras
import numpy as np
import pytest
from scipy import special

from keras_kcm._data import sources
from keras_kcm._runs import devices, fine_tuning, pretrained
from keras_kcm._runs.folder.run_folder import RunFolder
from tests import photos as stand_in
from tests.commands import read, run
from tests.compare.problems import rows_of

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return stand_in.write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def train(photos, tmp_path, monkeypatch):
    stand_in.use_the_stand_in(monkeypatch)

    def train(name, *options, command="train"):
        common = ["--data", photos, "--model", stand_in.NAME, "--epochs", 2, "--batch-size", 8]
        status = run(command, *common, "--learning-rate", 0.05, *options, "--out", tmp_path / name)
        return RunFolder(tmp_path / name) if status == 0 else status

    return train


@pytest.fixture
def extracted(monkeypatch):
    """The sizes of the batches whose features were computed."""
    sizes, compiled = [], fine_tuning.compiled

    def counting(*arguments):
        function = compiled(*arguments)
        return lambda x: (sizes.append(len(x)), function(x))[1]

    monkeypatch.setattr(fine_tuning, "compiled", counting)
    return sizes


def by_hand(model, x):
    """The logits of the stand-in as it was made, under the model's head."""
    maps = stand_in.backbone()(np.float32(x * stand_in.SCALE + stand_in.OFFSET)).numpy()
    features, (kernel, bias) = maps.mean((1, 2)), model.get_layer("logits").get_weights()
    features -= features.mean(1, keepdims=True)
    return features / features.std(1, keepdims=True) @ kernel + bias


def loss_of(logits, y):
    return -special.log_softmax(logits, 1)[np.arange(len(y)), y].mean()


def assert_same_weights(first, second, tolerance=0.0):
    for a, b in zip(*(one.load_model().base.get_weights() for one in (first, second)), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("options", "passes"), [([], 30), (["--flip"], 50)])
def test_features_are_computed_once_and_train_as_the_backbone_would(
    options, passes, train, extracted, monkeypatch, capsys
):
    cached = train("cached", *options)
    assert sum(extracted) == passes and "18 of the model's 410 weights" in capsys.readouterr().out
    monkeypatch.setattr(fine_tuning._Head, "repeats", False)
    assert_same_weights(cached, train("uncached", *options), 1e-4)
    assert np.abs(cached.load_model().get_layer("logits").kernel).max() > 0.05


RULES = {
    "plain": [],
    "noise": ["--noise", 0.2],
    "mixup+kcm": ["--noise", 0.2, "--alpha", 1, "--pad", 1, "--validation", 0.2],
    "in training alone": ["--noise", 0.2, "--inference", "none"],
    "consistency": ["--noise", 0.2, "--consistency", 10],
}


@pytest.mark.parametrize("rule", RULES)
def test_scores_are_those_of_the_saved_model_with_noise_on_its_pixels(rule, train, photos):
    folder = train("run", *RULES[rule])
    model, test = folder.load_model(), sources.load(str(photos), stand_in.SIZE).test
    is_plain = rule in ("plain", "in training alone")
    offsets = np.zeros(1) if is_plain else model.get_weights()[0]
    assert (model.noise is None) == (rule == "plain")
    assert is_plain or offsets.std() == pytest.approx(0.2, 0.15)
    logits = np.mean([by_hand(model, test.inputs() - u) for u in offsets], 0)
    np.testing.assert_allclose(model(test.inputs()), logits, atol=1e-4)
    last = folder.history()[-1]
    assert last["test_loss"] == pytest.approx(loss_of(logits, test.y), 1e-4)
    assert folder.result()["test_accuracy"] == np.mean(logits.argmax(1) == test.y)
    assert ("validation_loss" in last) == ("--validation" in RULES[rule])


def test_views_are_in_the_result(train, photos, monkeypatch):
    found, outputs = [], fine_tuning._Head.outputs
    monkeypatch.setattr(
        fine_tuning._Head, "outputs", lambda *args: found.append(outputs(*args)) or found[-1]
    )
    model, x = train("run", "--views").load_model(), sources.load(str(photos), 12).test.inputs()
    np.testing.assert_allclose(found[0], model(x), atol=1e-4)
    assert model.smoothed.inference_draws == 6 and np.abs(model(x) - model.base(x)).max() > 0.01


@pytest.mark.slow
def test_unfreezing_trains_all_but_batch_normalization_and_resumes_exactly(train, monkeypatch):
    options = ["--noise", 0.1, "--unfreeze-epochs", 2]
    whole = train("whole", *options)
    before, after = stand_in.backbone(), whole.load_model().get_layer("backbone")
    for old, new in zip(before.layers, after.layers, strict=True):
        steps = [np.abs(a - b).max() for a, b in zip(old.weights, new.weights, strict=True)]
        is_trained = isinstance(old, keras.layers.Conv2D)
        # Each of six steps of Adam moves a weight by about its rate at most.
        assert all(0 < step < 6 * 0.05 * 0.5 / 5 if is_trained else step == 0 for step in steps)
    assert [epoch["epoch"] for epoch in whole.history()] == [1, 2, 3, 4]

    save = RunFolder.save_checkpoint

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(RunFolder, "save_checkpoint", save_and_stop)
    assert [train("resumed", *options) for _ in range(4)] == [130] * 4
    assert_same_weights(whole, train("resumed", *options))


@pytest.mark.slow
def test_replicas_train_as_one_device_does(train, mirrored, monkeypatch):
    stand_in.use_the_stand_in(monkeypatch, dropout=0.0)
    options = ["--flip", "--unfreeze-epochs", 1]
    alone = train("alone", *options)
    monkeypatch.setattr(devices, "choose", lambda **_: devices.Devices(mirrored))
    assert_same_weights(alone, train("both", *options), 1e-3)
    noisy = train("noisy", "--noise", 0.1, "--alpha", 1)
    assert noisy.record()["replicas"] == 2
    assert noisy.result()["test_accuracy"] == pytest.approx(noisy.history()[-1]["test_accuracy"])


@pytest.mark.slow
def test_a_comparison_starts_each_run_from_the_pretrained_weights(train, extracted, tmp_path):
    options = ["--unfreeze-epochs", 1, "--validation", 0.2]
    searched = ["--noise", 0, "--alpha", 1, "--seeds", 2, "--corruptions"]
    train("compare", *options, *searched, command="compare")
    assert sum(extracted) == 30 and len(rows_of(tmp_path / "compare")) == 2
    alone = train("alone", *options, "--alpha", 1, "--seed", 1)
    last = RunFolder(tmp_path / "compare" / rows_of(tmp_path / "compare")[1]["runs"][1])
    assert_same_weights(alone, last, 1e-6)


@pytest.mark.parametrize(("factor", "share"), [(1, 0.1), (0.03, 0.003)])
def test_the_backbones_rate_follows_the_size_of_its_weights(factor, share):
    backbone = stand_in.backbone()  # Its kernels have a standard deviation of 0.5.
    backbone.set_weights([factor * weight for weight in backbone.get_weights()])
    assert pretrained.rate_share(backbone) == pytest.approx(share, 0.11)


def test_a_further_run_fine_tunes_gently(train, photos, tmp_path):
    first, out = train("first"), tmp_path / "second"
    command = ["--data", photos, "--model", first.model_file, "--rule", "erm", "--epochs", 1]
    model = first.load_model()
    model.get_layer("backbone").layers[2].trainable = True  # As KerasHub's come back.
    first.finish(model, [first.model_file], first.history(), first.result())
    assert run("train", *command, "--out", out) == 0
    pairs = zip(model.base.weights, RunFolder(out).load_model().base.weights, strict=True)
    steps = [np.abs(a - b).max() for a, b in pairs]
    assert steps[2:6] == [0] * 4 and 0 < max(steps) <= 0.002 * 0.5 / 5
    copy = shutil.copy(first.model_file, tmp_path / "copy.keras")
    command += ["--model", copy, "--image-size", 12, "--pixel-max", 1]
    assert run("train", *command, "--out", tmp_path / "third") == 0
    assert_same_weights(RunFolder(out), RunFolder(tmp_path / "third"))


@pytest.mark.parametrize("model", [stand_in.NAME, "mlp"])
def test_a_further_run_refuses_classes_that_have_moved(model, train, photos, tmp_path, capsys):
    further = ["--model", train("first", "--model", model, "--rule", "erm").model_file]
    renamed = shutil.copytree(photos / "train", tmp_path / "renamed")
    (renamed / "china").rename(renamed / "temple")
    assert train("second", *further, "--data", renamed) == 1
    assert "['china', 'flower'], but the data has ['flower', 'temple']" in capsys.readouterr().err


def test_other_weights_under_the_same_name_do_not_resume(train, monkeypatch, capsys):
    assert train("run", "--epochs", 1).finished
    other = stand_in.backbone()
    other.set_weights([weight + 1 for weight in other.get_weights()])
    monkeypatch.setattr(stand_in, "backbone", lambda *_: other)
    assert train("run", "--epochs", 1) == 1 and "starting weights" in capsys.readouterr().err


def test_small_grayscale_arrays_are_resized_in_the_model(train, tmp_path):
    folder = train("run", "--data", "digits", "--train-size", 20, "--image-size", 12)
    x = sources.load("digits").test.inputs(slice(4))
    larger = keras.ops.image.resize(x, (12, 12)).numpy().repeat(3, -1)
    model = folder.load_model()
    np.testing.assert_allclose(model(x), by_hand(model, larger), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--data", "moons"], "needs grayscale or RGB images"),
        (["--model", "small", "--unfreeze-epochs", 1], "--unfreeze-epochs is for a pretrained"),
        (["--no-keep-weights"], "Leave --no-keep-weights out"),
        (["--pixel-max", 255], "Leave --pixel-max out"),
        (["--precision", "mixed_bfloat16"], "for the built-in networks"),
    ],
)
def test_refusals(options, words, train, tmp_path, capsys):
    assert train("run", *options) == 1 and words in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_missing_extra_is_named_before_any_image_is_read(photos, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    assert run("train", "--data", photos, "--model", stand_in.NAME) == 1
    output = capsys.readouterr()
    assert '".[hub]"' in output.err and not output.out


def test_it_is_also_named_for_a_stored_run(train, photos, monkeypatch, capsys):
    folder = train("run")
    with zipfile.ZipFile(folder.model_file, "w") as file:
        file.writestr("config.json", json.dumps({"module": "keras_hub.src.models.backbone"}))
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    for command in ["predict", folder.path, photos], ["train", "--model", folder.model_file]:
        assert run(*command) == 1 and '".[hub]"' in capsys.readouterr().err


def test_a_small_folder_from_scratch_is_told_of_pretrained_models(photos, tmp_path, capsys):
    command = ["--data", photos, "--rule", "erm", "--model", "mlp", "--epochs", 1]
    assert run("train", *command, "--out", tmp_path) == 0
    assert "--model hf://" in capsys.readouterr().out
    assert read(tmp_path / "run.json")["data"]["example_shape"] == [32, 32, 3]
