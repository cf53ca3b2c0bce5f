"""An option that is not given keeps its stored value."""

import json
import shutil

import numpy as np
import pytest

import keras_kcm as kcm
from keras_kcm._runs import settings
from tests.commands import Epochs, read, run
from tests.helpers import ROOT, dense_net


@pytest.fixture
def epochs(monkeypatch):
    return Epochs(monkeypatch)


def stored(folder):
    return read(folder / "run.json")["settings"]


def test_train_needs_only_its_folder(tmp_path, epochs, capsys):
    options = ["--data", "moons", "--epochs", 3, "--noise", 0.3, "--share-noise", "--seed", 4]
    epochs.interrupt_after(1)
    assert run("train", *options, "--out", tmp_path) == 130
    before = stored(tmp_path)
    assert run("train", "--epochs", 4, "--out", tmp_path) == 1
    assert "other settings: --epochs was 3, now 4. " in capsys.readouterr().err
    assert run("train", "--seed", 4, "--out", tmp_path) == 0
    kept = "--data moons --epochs 3 --noise 0.3 --noise-units pixels --share-noise\n"
    assert f"Kept from what is stored: {kept}" in capsys.readouterr().out
    assert stored(tmp_path) == before and epochs.done == 3
    assert run("train", "--out", tmp_path) == 0 and epochs.done == 3
    assert "already holds a finished run" in capsys.readouterr().out

    assert run("train", "--data", "moons", "--epochs", 1, "--out", tmp_path, "--overwrite") == 0
    assert [stored(tmp_path)[name] for name in ("noise", "share_noise", "mix")] == [
        0.1,
        False,
        "auto",
    ]


def test_a_resumed_run_takes_corrected_class_names(tmp_path, epochs):
    arrays = {"x_train": np.eye(4), "x_test": np.eye(4), "y_train": [0, 1] * 2, "y_test": [0] * 4}
    command = ["train", "--data", tmp_path / "a.npz", "--epochs", 2, "--out", tmp_path]
    np.savez(tmp_path / "a.npz", **arrays, class_names=["sick", "well"])
    epochs.interrupt_after(1)
    assert run(*command) == 130
    np.savez(tmp_path / "a.npz", **arrays, class_names=["well", "sick"])
    assert run(*command) == 0
    assert read(tmp_path / "run.json")["data"]["class_names"] == ["well", "sick"]


def test_a_stored_run_keeps_its_mix_and_its_first_rows(tmp_path, epochs):
    folder = shutil.copytree(ROOT / "tests/fixtures/unfinished-run-v1", tmp_path / "run")
    assert run("train", "--out", folder) == 0
    assert (stored(folder)["mix"], stored(folder)["every_class"]) == ("losses", False)


@pytest.mark.parametrize("has_study", [True, False])
def test_a_comparison_resumes_and_grows_as_it_began(has_study, tmp_path, epochs, monkeypatch):
    options = ["--data", "moons", "--noise", 0, "--alpha", 0.3, "--seeds", 1, "--seed", 2]
    epochs.interrupt_after(3)
    assert run("compare", *options, "--epochs", 2, "--out", tmp_path) == 130
    if not has_study:
        (tmp_path / "study.json").unlink()
    before = stored(tmp_path / "mixup-alpha0.3/seed-2")
    monkeypatch.setitem(settings.DEFAULTS, "mix", "labels")
    assert run("compare", "--epochs", 3, "--out", tmp_path) == 1
    assert run("compare", "--out", tmp_path) == 0 and epochs.done == 4
    assert run("compare", "--seeds", 2, "--out", tmp_path) == 0 and epochs.done == 8
    assert stored(tmp_path / "mixup-alpha0.3/seed-3") == before | {"seed": 3}
    assert read(tmp_path / "numbers.json")["rows"][0]["runs"] == ["erm/seed-2", "erm/seed-3"]


def test_compare_in_python_keeps_stored_values_and_names_arguments(tmp_path, epochs, capsys):
    x = np.random.default_rng(0).normal(size=(20, 4))
    arguments = dense_net(4, 2), x, np.arange(20) % 2, x + 1, np.arange(20) % 2
    options = {"noise": 0, "seeds": 1, "epochs": 2, "batch_size": 5}
    verdict = kcm.compare(*arguments, out=tmp_path, verbose=False, **options)
    assert kcm.compare(*arguments, out=tmp_path, verbose=False) == verdict and epochs.done == 4
    assert capsys.readouterr() == ("", "")
    with pytest.raises(ValueError, match=r"`batch_size` was 5, now 6.*`overwrite=True`"):
        kcm.compare(*arguments, out=tmp_path, batch_size=6)
    with pytest.raises(ValueError, match=r"^`num_samples` must be a whole number"):
        kcm.compare(*arguments, num_samples=[1, 0])


def test_a_reproduction_keeps_its_scale_and_seeds(tmp_path, monkeypatch):
    from keras_kcm._papers import rates

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(rates.Case, "error", interrupt)
    options = ["--scale", "smoke", "--seeds", 3, "--seed", 5, "--out", tmp_path]
    assert run("reproduce", "rates", *options) == 130
    monkeypatch.setattr(rates.Case, "error", lambda case, size, *_: 1 / size)
    assert run("reproduce", "rates", "--out", tmp_path) == 0
    numbers = json.loads((tmp_path / "numbers.json").read_text())
    assert (numbers["settings"]["scale"], numbers["seeds"]) == ("smoke", [5, 6, 7])
