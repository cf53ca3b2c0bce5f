"""`train --model` on real backbones, and the tutorial. `make test-hub` runs these."""

import json
import re
import socket

import huggingface_hub.constants
import keras_hub as hub
import numpy as np
import onnxruntime
import pytest

from keras_kcm._data import sources
from keras_kcm._runs import pretrained
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.presets import Preset
from tests.commands import run
from tests.helpers import ROOT
from tests.photos import write_photos

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore")]

DINO, RESNET = "hf://facebook/dinov2-small", "hf://timm/resnet18.a1_in1k"
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.mark.parametrize("name", [DINO, RESNET])
def test_the_preprocessing_is_that_of_the_models_authors(name):
    preset = Preset.named(name)
    assert preset.size == 224
    np.testing.assert_allclose([preset.scale, preset.offset], [1 / STD, -MEAN / STD], 1e-5)


def test_fine_tuned_dinov2_is_saved_whole_and_served_without_a_network(
    photos, tmp_path, monkeypatch, capsys
):
    options = ["--image-size", 28, "--epochs", 3, "--unfreeze-epochs", 1, "--batch-size", 4]
    assert run("train", "--data", photos, "--model", DINO, *options, "--out", tmp_path) == 0
    assert "train at 8e-06" in capsys.readouterr().out  # At 1e-4 it forgets what it knew.
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It needs a network."))
    assert run("predict", tmp_path, photos / "test", "--json") == 0
    found = list(map(json.loads, capsys.readouterr().out.splitlines()))
    test = sources.load(str(photos), 28).test
    right = [answer["path"].split("/")[-2] == answer["class"] for answer in found]
    shares = np.array([answer["probability"] for answer in found])
    loss = -np.log(np.where(right, shares, 1 - shares)).mean()
    assert loss == pytest.approx(RunFolder(tmp_path).history()[-1]["test_loss"], 1e-3, 1e-6)
    assert run("export", tmp_path, "--format", "onnx") == 0
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"image": test.inputs()}
    )
    assert (logits.argmax(1) == test.y).tolist() == right


def small_vit():
    return hub.models.ViTBackbone((16, 16, 3), 8, 1, 2, 8, 8)


def test_a_presets_folder_brings_its_preprocessing(tmp_path):
    backbone, converter = small_vit(), hub.layers.ViTImageConverter((16, 16), [0.01] * 3, [-1] * 3)
    for part in backbone, converter:
        part.save_to_preset(str(tmp_path))
    model = pretrained.classifier(preset := Preset.named(str(tmp_path)), (16, 16, 3), 2)
    x = np.random.default_rng(0).random((2, 16, 16, 3), np.float32)
    tokens = backbone(converter(255 * x)).numpy()
    expected = np.hstack([tokens[:, 0], tokens.mean(1)])
    expected = (expected - expected.mean(1, keepdims=True)) / expected.std(1, keepdims=True)
    np.testing.assert_allclose(pretrained.extractor(model)(x), expected, atol=1e-4)
    with pytest.raises(ValueError, match="made for 16 pixels"):
        preset.backbone(32)


def test_clip_lends_its_vision_encoder_and_no_edge_is_missed(tmp_path):
    vision = hub.models.CLIPVisionEncoder(8, 8, 1, 2, 8, image_shape=(16, 16, 3))
    clip = hub.models.CLIPBackbone(vision, hub.models.CLIPTextEncoder(9, 8, 8, 1, 2, 8), 8)
    for part in clip, hub.layers.CLIPImageConverter((16, 16), 1 / 255):
        part.save_to_preset(str(tmp_path))
    x = np.random.default_rng(0).random((2, 16, 16, 3), np.float32)
    found = Preset.named(str(tmp_path)).backbone(16)
    np.testing.assert_allclose(found({"images": x}), vision({"images": x}), atol=1e-5)
    with pytest.raises(ValueError, match="image_size=42"):
        Preset.named(DINO).backbone(32)


def test_what_is_no_image_backbone_is_refused_before_any_image_is_read(photos, tmp_path, capsys):
    small_vit().save_to_preset(str(tmp_path / "bare"))
    for model, words in {
        "hf://sentence-transformers/all-MiniLM-L6-v2": "does not say how it takes images",
        "hf://no-owner": "has no model",
        "hf://facebook/dinov2-small/and/more": "has no model",
        tmp_path / "bare": "does not say how it takes images",
        photos: "no preset's folder",
    }.items():
        assert run("train", "--data", photos, "--model", model, "--out", tmp_path / "run") == 1
        output = capsys.readouterr()
        assert words in output.err and "examples" not in output.out


def test_without_a_connection(photos, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert run("train", "--data", photos, "--model", DINO, "--out", tmp_path / "run") == 1
    assert "cannot be reached" in capsys.readouterr().err


def test_the_tutorials_text_model_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/fine-tuning.md").read_text("utf-8")  # Its export is tested elsewhere.
    (code,) = re.findall(r"```py\n(.*?)model\.export", page, re.S)
    sentences = ["a tedious, dull mess", "a fine, moving film"] * 48
    exec(code, {"sentences": sentences, "labels": [0, 1] * 48})
    assert capsys.readouterr().out.endswith("[1 0]\n")
