"""`keras-kcm predict`, and the manual's client."""

import json
import os
import re
import shutil
import sys

import keras
import numpy as np
import pytest
from PIL import Image
from scipy import special

from keras_kcm import robustness
from keras_kcm._data import images, sources
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.uses import predictions
from tests.commands import MOONS, run
from tests.helpers import ROOT
from tests.photos import write_photos

pytestmark = pytest.mark.filterwarnings("ignore")
QUICKLY = ["--image-size", 8, "--epochs", 3, "--rule", "kcm", "--noise", 0.1]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def trained(photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert run("train", "--data", photos, "--model", "mlp", *QUICKLY, "--out", out) == 0
    return out


def answers(capsys, *arguments, status=0):
    capsys.readouterr()
    assert run("predict", *arguments, "--json") == status
    output = capsys.readouterr()
    return list(map(json.loads, output.out.splitlines())), output.err


def assert_are_the_models(found, shares, names=("china", "flower")):
    assert [answer["class"] for answer in found] == [names[k] for k in shares.argmax(1)]
    np.testing.assert_allclose([a["probability"] for a in found], shares.max(1), atol=1e-5)


def test_files_get_the_answers_that_they_got_in_training(trained, photos, capsys, monkeypatch):
    monkeypatch.setattr(predictions, "_BATCH_SIZE", 4)
    found, _ = answers(capsys, trained, photos / "test")
    logits = RunFolder(trained).load_model()(sources.load(str(photos), 8).test.inputs())
    assert_are_the_models(found, special.softmax(logits, 1))
    assert [a["path"] for a in found] == list(map(str, sorted(photos.glob("test/*/*"))))


def test_only_one_batch_is_read_before_its_answers(trained, photos):
    paths = iter([photos / "test/china/0.jpg"] * 100)
    next(predictions.Predictions(RunFolder(trained)).of(paths, pytest.fail))
    assert len(list(paths)) == 100 - 32


def test_names_stay_text_and_bad_files_are_named(trained, photos, tmp_path, capsys):
    odd = [tmp_path / name for name in ("a\tb\nc\x1b[2J.jpg", "b é.JPG", os.fsdecode(b"c\xff.jpg"))]
    for path in odd:
        shutil.copy(photos / "test/china/0.jpg", path)
    (tmp_path / "broken.jpg").write_bytes(odd[0].read_bytes()[:700])
    (tmp_path / "notes.txt").write_text("no image")
    (tmp_path / "empty").mkdir()
    paths = tmp_path / "gone.png", tmp_path, tmp_path / "empty"
    found, errors = answers(capsys, trained, *paths, status=1)
    assert [answer["path"] for answer in found] == list(map(str, odd))
    assert all(part in errors for part in ("broken.jpg", "gone.png", "1 .txt", "empty", "3 path"))
    assert run("predict", trained, *odd) == 0
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [row[1:] for row in rows] == [[a["class"], f"{a['probability']:.4f}"] for a in found]
    assert rows[0][0].endswith(r"a\tb\nc\x1b[2J.jpg") and rows[1][0] == str(odd[1])


def test_a_reader_that_has_had_enough_ends_it_quietly(trained, photos, monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert run("predict", trained, photos) == 141
    assert not capsys.readouterr().err


def test_the_vote_and_its_radius(trained, photos, capsys):
    found, _ = answers(capsys, trained, photos / "test", "--certify", "--num-samples", 50)
    x, model = sources.load(str(photos), 8).test.inputs(), RunFolder(trained).load_model()
    expected = robustness.certify(model, x, num_samples=50, seed=0)
    assert [a["vote"] for a in found] == [("china", "flower", None)[k] for k in expected.labels]
    assert [a["radius"] for a in found] == expected.radii.tolist() and expected.radii.max() > 0.1


def test_deep_images_keep_the_scale_of_training(trained, tmp_path, capsys):
    rng = np.random.default_rng(0)
    for split, name, index in np.ndindex(2, 2, 3):
        (folder := tmp_path / "scans" / ("train", "test")[split] / "ab"[name]).mkdir(0o777, 1, 1)
        values = rng.integers(0, (4000, 900)[split] >> name, (9, 9), np.uint16)
        Image.fromarray(values).save(folder / f"{index}.png")
    out, test = tmp_path / "run", tmp_path / "scans/test"
    assert run("train", "--data", tmp_path / "scans", "--model", "mlp", *QUICKLY, "--out", out) == 0
    logits = RunFolder(out).load_model()(sources.load(str(tmp_path / "scans"), 8).test.inputs())
    assert_are_the_models(answers(capsys, out, test)[0], special.softmax(logits, 1), "ab")
    Image.fromarray(np.full((9, 9), 5000, np.uint16)).save(tmp_path / "brighter.png")
    for run_folder, path in (out, tmp_path / "brighter.png"), (trained, test):
        found, errors = answers(capsys, run_folder, path, status=1)
        assert not found and "more than 8 bits" in errors


@pytest.mark.parametrize(("width", "activation"), [(2, "softmax"), (1, None)])
def test_a_model_of_the_users_on_grayscale_arrays(width, activation, photos, tmp_path, capsys):
    files = sorted(photos.glob("test/*/*"))
    x = np.stack([images.read_image(file, (6, 9, 1), {}) for file in files])
    y = [file.parent.name for file in files]
    np.savez(tmp_path / "a.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    layers = keras.layers.Flatten(), keras.layers.Dense(width, activation)
    keras.Sequential([keras.Input((6, 9, 1)), *layers]).save(tmp_path / "own.keras")
    command = ["--data", tmp_path / "a.npz", "--model", tmp_path / "own.keras", "--rule", "erm"]
    assert run("train", *command, "--epochs", 1, "--out", tmp_path / "run") == 0
    shares = RunFolder(tmp_path / "run").load_model()(x / np.float32(255)).numpy()
    shares = shares if activation else special.expit(np.hstack([-shares, shares]))
    assert_are_the_models(answers(capsys, tmp_path / "run", *files)[0], shares)


def test_refusals(trained, photos, tmp_path, capsys):
    assert run("train", *MOONS, "--epochs", 1, "--out", tmp_path) == 0
    assert "not grayscale or RGB" in answers(capsys, tmp_path, photos, status=1)[1]
    assert "Add --certify" in answers(capsys, trained, photos, "--num-samples", 9, status=1)[1]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P", "CMYK"])
def test_the_manuals_client_prepares_a_photograph_as_training_did(mode, photos, tmp_path):
    page, scope = (ROOT / "docs/serving.md").read_text("utf-8"), {}
    (code,) = (c for c in re.findall(r"```python\n(.*?)```", page, re.S) if "def prepare" in c)
    exec(code, scope)
    image = Image.open(photos / "test/flower/1.png").convert(mode)
    if "A" in mode:
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    (sideways := Image.Exif())[0x0112] = 6
    image.save(path := tmp_path / ("a.jpg" if mode == "CMYK" else "a.png"), exif=sideways)
    expected = images.read_images([path], 20)[0] / np.float32(255)
    found = scope["prepare"](path, 20)
    assert found.dtype == np.float32 and np.array_equal(found, expected)
