"""From training to serving, on the command line."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_kcm as kcm
from keras_kcm._data import sources
from keras_kcm._runs import epochs
from keras_kcm._runs.uses import certificates
from tests.commands import read, run
from tests.helpers import assert_same_weights

TRAIN = ["train", "--data", "moons", "--noise", 0.05, "--consistency", 5, "--epochs", 3]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("consistent")
    assert run(*TRAIN, "--out", out) == 0
    return out


def interrupt(monkeypatch, owner, name, after):
    original, calls = getattr(owner, name), []

    def counted(*args, **options):
        calls.append(1)
        if len(calls) == after + 1:
            raise KeyboardInterrupt
        return original(*args, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_training_resumes_exactly(folder, tmp_path, monkeypatch):
    interrupt(monkeypatch, epochs._Recorder, "on_epoch_begin", after=1)
    assert run(*TRAIN, "--out", tmp_path) == 130 and run("train", "--out", tmp_path) == 0
    models = [keras.saving.load_model(out / "model.keras") for out in (folder, tmp_path)]
    assert (models[1].consistency, models[1].smoothed.num_samples, models[1].mixup) == (5, 2, None)
    assert_same_weights(*models, atol=0)


def test_certifying_resumes_to_the_same_result(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(certificates, "_EXAMPLES_PER_PART", 7)
    command = ["certify", folder, "--examples", 20, "--radius", 0.05, "--out"]
    assert run(*command, tmp_path / "whole") == 0
    calls = interrupt(monkeypatch, kcm.robustness, "certify", after=2)
    assert run(*command, tmp_path / "parts") == 130
    assert run(*command, tmp_path / "parts", "--seed", 1) == 1
    assert run(*command, tmp_path / "parts") == 0 and len(calls) == 4
    report = read(tmp_path / "parts/certificates.json")
    assert report == read(tmp_path / "whole/certificates.json")
    assert not (tmp_path / "parts" / certificates.PARTIAL).exists()
    average = np.mean(np.equal(report["labels"], report["true_labels"]) * report["radii"])
    assert (
        f"radius is {average:.3f}" in capsys.readouterr().out and np.median(report["draws"]) < 5000
    )


def test_a_quick_look_keeps_a_long_job(folder, tmp_path):
    for draws in (300, 20):
        assert (
            run("certify", folder, "--examples", 5, "--num-samples", draws, "--out", tmp_path) == 0
        )
    assert read(tmp_path / "earlier-1/certificates.json")["num_samples"] == 300
    assert run("train", "--consistency", 10, "--out", tmp_path / "small-noise") == 1


def test_the_export_votes_as_certify_does(folder, tmp_path):
    assert run("export", folder, "--format", "vote", "--num-samples", 200, "--out", tmp_path) == 0
    x = sources.load("moons").test.x
    loaded = tf.saved_model.load(tmp_path)
    found = loaded.serve(x)
    model = keras.saving.load_model(folder / "model.keras")
    differences = found["radius"] - kcm.robustness.certify(model, x, num_samples=200).radii
    assert abs(np.mean(differences)) < 5 * np.std(differences) / np.sqrt(len(x)) < 0.005
    assert run("export", folder, "--num-samples", 200, "--out", tmp_path) == 1


def test_attacks_in_l2(folder, tmp_path):
    options = ["--examples", 40, "--pgd-steps", 5, "--out", tmp_path]
    assert run("attack", folder, "--vote", "--radius", 0.05, 0.4, *options) == 0
    report = read(tmp_path / "vote-attack.json")
    (radii, upper), (_, lower) = (
        np.transpose(report[f"{k}_accuracy"]) for k in ("attacked", "certified")
    )
    assert list(radii) == [0, 0.05, 0.4] and (upper >= lower).all() and upper[2] < 0.3 < lower[1]
    assert not report["contradictions"] and (tmp_path / "vote-attack.png").exists()
    left = []
    for norm in ("inf", 2):
        assert run("attack", folder, "--norm", norm, "--epsilon", 0.2, *options) == 0
        left.append(read(tmp_path / "attack.json")["tables"]["pixels"][0]["white_pgd"])
    assert left[0] < left[1]  # The ball in L2 is the smaller.
    assert run("attack", folder, "--vote", "--epsilon", 0.1) == 1
