"""Runs, certificates and comparisons that commit 6993645 wrote, finished or cut short.

They are never regenerated. Only public entry points read them here, so that these tests outlast a
change in how work is stored.
"""

import json
import shutil
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_kcm as kcm
from tests import stored
from tests.commands import read, run
from tests.helpers import assert_same_weights
from tests.stored import FIXTURES, V2


@pytest.fixture
def runs(tmp_path):
    shutil.unpack_archive(FIXTURES / "runs-v2.zip", tmp_path)
    return tmp_path


@pytest.fixture
def epochs(monkeypatch):
    """Grows by one entry for each epoch that any `fit` trains."""
    seen, original = [], keras.callbacks.History.on_epoch_end

    def counted(self, epoch, logs=None):
        seen.append(epoch)
        original(self, epoch, logs)

    monkeypatch.setattr(keras.callbacks.History, "on_epoch_end", counted)
    return seen


def model_of(folder):
    return keras.saving.load_model(folder / "model.keras", compile=False)


def models_in(folder):
    return {f: f.read_bytes() for f in folder.rglob("model.*")}


def test_a_finished_run_is_kept_and_gives_its_answers(runs, epochs):
    before = models_in(runs / "finished")
    assert run(*stored.TRAIN, "--out", runs / "finished") == 0
    assert not epochs and models_in(runs / "finished") == before
    np.testing.assert_allclose(model_of(runs / "finished")(V2["digits"]), V2["run"], atol=1e-5)


def test_an_interrupted_run_trains_only_its_last_epochs(runs, epochs):
    folder = runs / "interrupted"
    before = read(folder / "history.json")
    assert run("train", "--out", folder) == 0
    assert len(epochs) == 2 and read(folder / "history.json")[:10] == before
    np.testing.assert_allclose(model_of(folder)(V2["digits"]), V2["run"], atol=1e-3)


def test_a_run_is_exported_with_its_views(runs):
    assert run("export", runs / "finished", "--out", runs / "served") == 0
    loaded = tf.saved_model.load(runs / "served")
    (answer,) = loaded.signatures["serving_default"](tf.constant(V2["digits"])).values()
    np.testing.assert_allclose(answer, V2["run"], atol=1e-5)


def assert_same_certificates(found, expected):
    """Another 100,000 draws would move a radius by about 0.001."""
    np.testing.assert_allclose(found["radii"], expected["radii"], atol=0.01)
    clear = np.array(expected["radii"]) > 0.01
    assert clear.sum() > 3
    np.testing.assert_array_equal(*(np.array(c["labels"])[clear] for c in (found, expected)))


@pytest.mark.slow
def test_a_run_is_certified_without_its_views(runs):
    assert run("certify", runs / "finished", *stored.CERTIFY, "--out", runs / "again") == 0
    assert_same_certificates(*(read(runs / f / "certificates.json") for f in ("again", "finished")))


@pytest.mark.slow
def test_certifying_keeps_its_finished_part(runs):
    unfinished = runs / "certifying/certificates-unfinished.json"
    radius = read(unfinished)["parts"][0]["radii"][0]
    # No new count of the votes would give this radius.
    unfinished.write_text(unfinished.read_text().replace(repr(radius), "0.875"))
    assert run("certify", runs / "certifying", *stored.CERTIFY) == 0
    expected = read(runs / "finished/certificates.json")
    expected["radii"][0] = 0.875
    assert_same_certificates(read(runs / "certifying/certificates.json"), expected)


@pytest.mark.slow
def test_a_run_is_attacked(runs):
    folder = runs / "finished"
    options = ["--epsilon", 0.3, "--examples", 454, "--pgd-steps", 3, "--out", runs]
    assert run("attack", folder, *options) == 0
    (row,) = read(runs / "attack.json")["tables"]["pixels"]
    assert row["clean"] == pytest.approx(read(folder / "result.json")["test_accuracy"])
    assert row["white_pgd"] < row["clean"] / 2


@pytest.mark.slow
def test_a_run_starts_another(runs):
    first = runs / "finished"
    options = ["--data", "digits", "--epochs", 1, "--learning-rate", 1e-9, "--keep-weights"]
    assert run("train", "--model", first / "model.keras", *options, "--out", runs / "next") == 0
    assert_same_weights(model_of(runs / "next").base, model_of(first).base)


@pytest.mark.slow
def test_a_run_starts_a_comparison(runs):
    file, x = runs / "finished/model.keras", np.random.default_rng(0).random((40, 8, 8, 1), "f")
    y = np.argmax(model_of(file.parent).base(x), 1)
    options = {"noise": 0.1, "alpha": 0, "seeds": 1, "epochs": 1, "learning_rate": 1e-9}
    options |= {"keep_weights": True, "corruptions": [], "epsilon": 0, "verbose": False}
    assert kcm.compare(file, x, np.arange(40) % 10, x + 1e-6, y, **options).erm_scores["score"] == 1


def test_a_loss_from_a_later_keras_is_refused_with_a_remedy(tmp_path):
    file, options = tmp_path / "later.keras", {"noise": 0.1, "at": "embedding", "verbose": False}
    with zipfile.ZipFile(FIXTURES / "at-v2.keras") as old, zipfile.ZipFile(file, "w") as new:
        config = json.loads(old.read("config.json"))
        loss = keras.saving.serialize_keras_object(keras.losses.SparseCategoricalCrossentropy())
        loss["config"]["of_a_later_version"] = 0
        config["compile_config"]["loss"] = loss
        new.writestr("config.json", json.dumps(config))
        for name in ("metadata.json", "model.weights.h5"):
            new.writestr(name, old.read(name))
    with pytest.raises(ValueError, match=r"does not know .*of_a_later_version.*compile=False"):
        kcm.compare(file, V2["tokens"], V2["labels"], **options)
    model = keras.saving.load_model(file, compile=False)
    np.testing.assert_allclose(model(V2["tokens"][:8]), V2["at"], atol=1e-5)


@pytest.mark.slow
def test_under_another_keras_an_own_model_is_known_by_its_stored_loss(
    tmp_path, monkeypatch, capsys
):
    pixels = keras.Input((8, 8, 1))
    hidden = keras.layers.Dense(4)(keras.layers.Flatten()(pixels))
    keras.Model(pixels, keras.layers.Dense(10)(hidden)).save(tmp_path / "own.keras")
    out = tmp_path / "run"
    command = ["train", "--model", tmp_path / "own.keras", "--epochs", 1, "--views", "--out", out]
    assert run(*command) == 0
    record = read(out / "run.json")
    record["identity"]["the model"] = "another graph"
    (out / "run.json").write_text(json.dumps(record))
    assert run(*command) == 1
    record["versions"]["keras"] = "3.0.0"
    (out / "run.json").write_text(json.dumps(record))
    assert run(*command) == 0
    with monkeypatch.context() as patch:
        patch.setattr(keras.layers.Flatten, "call", lambda _, x: keras.ops.reshape(-x, (-1, 64)))
        assert run(*command) == 1
    assert "no longer the one" in capsys.readouterr().err
    (out / "result.json").unlink()
    (out / "checkpoint.npz").write_bytes(b"cut short")
    assert run(*command) == 1 and "checkpoint.npz is damaged" in capsys.readouterr().err


def by_command(out):
    assert run(*stored.COMPARE, "--out", out) == 0


# How each is run, and the epochs that its unfinished form has left. A run of the recipe goes on
# from its checkpoint, and a `fit` starts again.
COMPARISONS = {
    "command": (by_command, 3),
    "recipe": (stored.compare_by_recipe, 1),
    "callback": (stored.compare_with_a_callback, 2),
    "at": (stored.compare_at, 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("state", ["finished", "unfinished"])
@pytest.mark.parametrize("kind", COMPARISONS)
def test_a_comparison_trains_only_what_is_left(kind, state, tmp_path, epochs):
    shutil.unpack_archive(FIXTURES / "comparisons-v2.zip", tmp_path)
    (compare, left), out = COMPARISONS[kind], tmp_path / kind / state
    expected, before = read(tmp_path / kind / "finished/numbers.json"), models_in(out)
    (out / "numbers.json").unlink(missing_ok=True)
    compare(out)
    assert len(epochs) == (left if state == "unfinished" else 0)
    assert before and before.items() <= models_in(out).items()
    found = read(out / "numbers.json")
    assert found["verdict"]["label"] == expected["verdict"]["label"]
    for row, old in zip(found["rows"], expected["rows"], strict=True):
        assert row["label"] == old["label"] and len(row["histories"][0]) == 2
        if kind != "command" and not any((out / row["runs"][0]) in f.parents for f in before):
            continue  # A user's model starts from other fresh weights than it did.
        for split in ("validation", "test"):
            assert row[split] == pytest.approx(old[split], rel=1e-3)
        losses = [[epoch["loss"] for epoch in r["histories"][0]] for r in (row, old)]
        np.testing.assert_allclose(*losses, rtol=1e-3)


def test_an_earlier_fit_needs_the_users_word_and_their_examples(tmp_path):
    shutil.unpack_archive(FIXTURES / "comparisons-v2.zip", tmp_path)
    model, x, y = stored.text_net(), V2["tokens"], V2["labels"]
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", metrics=["acc"])
    options = {"out": tmp_path / "at/finished", "verbose": False}
    with pytest.raises(ValueError, match=r"earlier release.*`resume=True`"):
        kcm.compare(model, x[:40], y[:40], x[40:], y[40:], **options)
    with pytest.raises(ValueError, match="differs in the examples"):
        kcm.compare(model, x[:40], y[:40], x[41:], y[41:], resume=True, **options)


def test_an_earlier_runs_files_are_ours_to_overwrite(runs):
    folder = runs / "finished"
    assert run("train", "--data", "moons", "--epochs", 1, "--out", folder, "--overwrite") == 0
    moved = {path.name for path in folder.glob("earlier-*/*")}
    assert moved == {"certificates.json", "certified-accuracy.png"}
