"""Run folders and studies written by released versions. They are never regenerated."""

import json
import shutil

import numpy as np
import pytest

from keras_kcm import _papers, cli
from keras_kcm._runs.folder.run_folder import RunFolder
from tests.helpers import ROOT

FIXTURES = ROOT / "tests/fixtures"
EXPECTED = dict(np.load(FIXTURES / "expected-v1.npz"))


@pytest.mark.parametrize("name", ["run-v1", "unfinished-run-v1"])
def test_run_folder(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    assert cli.main(["train", "--data", "moons", "--epochs", "2", "--out", str(folder)]) == 0
    predictions = RunFolder(folder).load_model()(EXPECTED["x"][:, :2])
    np.testing.assert_allclose(predictions, EXPECTED["run"], atol=1e-3, rtol=1e-3)


@pytest.fixture
def studies(tmp_path):
    shutil.unpack_archive(FIXTURES / "studies-v1.zip", tmp_path)
    shutil.unpack_archive(FIXTURES / "trade-off-v2.zip", tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["compare", *_papers.NAMES])
def test_numbers_are_redrawn(name, studies):
    assert cli.main(["report", str(studies / name)]) == 0
    assert "data:image/png" in (studies / name / "report.html").read_text("utf-8")


def test_a_reproduction_resumes_from_its_steps(studies):
    out = studies / "rates"
    stored = json.loads((out / "numbers.json").read_text())
    steps = {path: path.stat().st_mtime_ns for path in out.glob("steps/**/*.json")}
    (out / "numbers.json").unlink()
    assert cli.main(["reproduce", "rates", "--out", str(out)]) == 0
    assert json.loads((out / "numbers.json").read_text())["curves"] == stored["curves"]
    assert {path: path.stat().st_mtime_ns for path in out.glob("steps/**/*.json")} == steps


def test_damaged_or_newer_run_folders_are_explained(tmp_path):
    folder = RunFolder(shutil.copytree(FIXTURES / "run-v1", tmp_path / "run"))
    folder.model_file.write_bytes(folder.model_file.read_bytes()[:2000])
    with pytest.raises(ValueError, match="truncated"):
        folder.load_model()
    folder.record_file.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        folder.load_model()
