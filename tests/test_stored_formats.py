"""Files written by released versions. They are never regenerated."""

import json
import shutil

import keras
import numpy as np
import pytest

import keras_kcm as kcm
from keras_kcm import cli
from keras_kcm.experiments.run_folder import RunFolder
from tests.helpers import ROOT

FIXTURES = ROOT / "tests/fixtures"
EXPECTED = dict(np.load(FIXTURES / "expected-v1.npz"))


def test_keras_file():
    model = keras.saving.load_model(FIXTURES / "kcm-v1.keras")
    np.testing.assert_allclose(model(EXPECTED["x"]), EXPECTED["kcm"], atol=1e-5)
    assert (model.optimizer.iterations, model.mixup.alpha) == (3, 0.4)
    np.testing.assert_allclose(model.noise.distribution.scale, [0.1, 0.2, 0.3, 0.4], rtol=1e-6)


def test_reusable_export():
    layer = kcm.layers.Reusable(FIXTURES / "reusable-v1")
    np.testing.assert_allclose(layer(EXPECTED["x"]), EXPECTED["kcm"], atol=1e-5)


@pytest.mark.parametrize("name", ["run-v1", "unfinished-run-v1"])
def test_run_folder(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    assert cli.main(["train", "--data", "moons", "--epochs", "2", "--out", str(folder)]) == 0
    predictions = RunFolder(folder).load_model()(EXPECTED["x"][:, :2])
    np.testing.assert_allclose(predictions, EXPECTED["run"], atol=1e-3, rtol=1e-3)


def test_damaged_or_newer_run_folders_are_explained(tmp_path):
    folder = RunFolder(shutil.copytree(FIXTURES / "run-v1", tmp_path / "run"))
    folder.model_file.write_bytes(folder.model_file.read_bytes()[:2000])
    with pytest.raises(ValueError, match="truncated"):
        folder.load_model()
    folder.record_file.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        folder.load_model()
