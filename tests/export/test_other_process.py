"""Exports opened on one CPU by a process that cannot import this package. They share one run."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import keras_kcm as kcm
from tests.export.models import IMAGES, LABELS, fit, network

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def exchange(tmp_path_factory, mirrored):
    """The predictions made here, and the client's answers."""
    folder, expected = tmp_path_factory.mktemp("exports"), {}
    models = {
        "plain": kcm.KCM(network(), 0.1, 3, mixup=1.0),
        "mixed": kcm.KCM(network("mixed_float16"), 0.1),
    }
    for model in models.values():
        fit(model)
    with mirrored.scope():
        models["mirrored"] = kcm.KCM(network(), 0.1)
        fit(models["mirrored"], IMAGES[:6], LABELS[:6])
    for name, model in models.items():
        model.export(folder / name, verbose=False)
        expected[name] = np.float32(model(IMAGES))
    kcm.export_reusable(models["mirrored"], folder / "reusable")
    np.save(folder / "inputs.npy", IMAGES)
    command = [sys.executable, str(Path(__file__).with_name("client.py")), str(folder)]
    run = subprocess.run(command, capture_output=True, text=True, check=False, cwd=folder)
    assert run.returncode == 0, run.stderr
    with np.load(folder / "answers.npz") as answers:
        return expected, dict(answers)


@pytest.mark.parametrize("route", ["load", "layer", "session"])
@pytest.mark.parametrize("name", ["plain", "mirrored", "mixed"])
def test_an_export_matches_keras(exchange, name, route):
    expected, answers = exchange
    # The last bit of a float16 depends on which operations are fused.
    tolerance = 4 * np.finfo(np.float16).eps if name == "mixed" else 1e-5
    for size in (1, 7):
        answer = answers[f"{name}/{route}/{size}"]
        np.testing.assert_allclose(answer, expected[name][:size], atol=tolerance, rtol=0)


def test_hub_loads_and_fine_tunes_a_reusable_export(exchange):
    expected, answers = exchange
    np.testing.assert_allclose(answers["hub/features"], expected["mirrored"], atol=1e-5)
    assert answers["hub/moved/False"] == 0
    # Two kernels, the last bias and BatchNormalization's four; the offsets stay.
    assert answers["hub/moved/True"] >= 7
