"""Nothing of the user's is deleted, and nothing old goes before its replacement is whole."""

import itertools
import os
import shutil

import keras
import pytest
import tensorflow as tf

import keras_kcm as kcm
from keras_kcm._core.store import MANIFEST, Store
from keras_kcm._runs.folder.run_folder import RunFolder
from tests.commands import MOONS, Epochs, contents, logged, read, run
from tests.helpers import dense_net

RUN_FILES = {"model.keras", "history.json", "run.json", "result.json"}


@pytest.fixture
def epochs(monkeypatch):
    return Epochs(monkeypatch)


@pytest.fixture
def old(tmp_path, epochs):
    """A finished run of one epoch."""
    assert run("train", *MOONS, "--epochs", 1, "--out", tmp_path / "old") == 0
    return tmp_path / "old"


def epochs_in(model_file):
    return round(float(keras.saving.load_model(model_file).trainable_weights[-1][0]))


def logged_steps(folder):
    return [event.step for event in logged(folder, "loss")]


def log_of_the_users(folder):
    pytest.importorskip("tensorboard")
    writer = tf.summary.create_file_writer(str(folder / "tensorboard"))
    with writer.as_default(step=1):
        tf.summary.scalar("train_seconds", 0.25)
    writer.close()


def interrupt_change(patch, number):
    """Presses Ctrl-C just before that change to the file system, counted from 0."""
    changes = itertools.count()

    def interrupting(function):
        def call(path, *args, **kwargs):
            is_change = "dir_fd" in kwargs or os.path.exists(path)
            if is_change and ".lock" not in str(path) and next(changes) == number:
                raise KeyboardInterrupt
            return function(path, *args, **kwargs)

        return call

    for name in ("replace", "rename", "unlink", "rmdir"):
        patch.setattr(os, name, interrupting(getattr(os, name)))


@pytest.mark.slow
@pytest.mark.parametrize("is_a_run", [True, False])
def test_fine_tuning_in_place_survives_an_interrupt_at_each_step(
    is_a_run, old, epochs, tmp_path, monkeypatch
):
    if not is_a_run:
        shutil.rmtree(old)
        old.mkdir()
        dense_net(2, 2).save(old / "model.keras")
        (old / "history.json").write_text("mine")
    before = contents(old)
    (old / "saved_model").mkdir()
    (old / "saved_model/saved_model.pb").write_text("an export")
    (old / "notes.txt").write_text("notes")
    log_of_the_users(old)
    theirs = [value for name, value in contents(old).items() if name not in before or not is_a_run]
    expected = epochs_in(old / "model.keras") + 2

    for step in itertools.count():
        out = shutil.copytree(old, tmp_path / str(step))
        command = ["train", *MOONS, "--model", out / "model.keras", "--keep-weights", "--epochs", 2]
        command += ["--out", out, "--overwrite"]
        start = epochs.done
        with monkeypatch.context() as patch:
            interrupt_change(patch, step)
            status = run(*command)
        is_replaced = not RunFolder(out).successor.finished and read_epochs(out) == 2
        if not (is_replaced or RunFolder(out).successor.finished):
            assert before.items() <= contents(out).items()
        if not is_replaced:
            assert status == 130 and run(*command) == 0
        assert epochs.done - start <= 3  # At most the epoch that was being saved is repeated.
        assert epochs_in(out / "model.keras") == expected and logged_steps(out) == [1, 2]
        assert all(value in contents(out).values() for value in theirs)
        assert (out / "notes.txt").exists() and not (out / "saved_model").exists()
        if status == 0:
            break
    assert step > 12
    assert {path.name for path in out.iterdir()} - {".lock", MANIFEST} == RUN_FILES | {
        "earlier-1",
        "notes.txt",
        "tensorboard",
    }


def read_epochs(folder):
    return read(folder / "result.json")["epochs"] if (folder / "result.json").exists() else None


@pytest.mark.parametrize("is_free", [True, False])
def test_an_interrupted_overwrite_resumes(is_free, old, epochs, capsys):
    out = old.with_name("free") if is_free else old
    command = ["train", *MOONS, "--epochs", 3, "--out", out, "--overwrite"]
    epochs.interrupt_after(2)
    assert run(*command) == 130 and run(*command) == 0
    assert "after epoch 2" in capsys.readouterr().out
    assert (epochs.done, epochs_in(out / "model.keras")) == (1 + 3, 3)


def test_without_overwrite_a_waiting_replacement_replaces_nothing(old, epochs, capsys):
    epochs.interrupt_after(1)
    assert run("train", *MOONS, "--epochs", 3, "--out", old, "--overwrite") == 130
    assert run("train", "--out", old) == 0
    assert "is unfinished. --out and --overwrite" in capsys.readouterr().out
    assert epochs_in(old / "model.keras") == 1
    assert run("train", *MOONS, "--epochs", 2, "--out", old, "--overwrite") == 0
    assert epochs_in(old / "model.keras") == 2


def test_the_folder_alone_resumes_an_overwrite(tmp_path, epochs, capsys):
    dense_net(2, 2).save(tmp_path / "model.keras")
    own = ["--model", tmp_path / "model.keras", "--keep-weights", "--epochs", 3]
    epochs.interrupt_after(1)
    assert run("train", *MOONS, *own, "--out", tmp_path, "--overwrite") == 130
    assert run("train", "--out", tmp_path) == 1 and "resume it" in capsys.readouterr().err
    assert run("train", "--out", tmp_path, "--overwrite") == 0
    assert epochs.done == epochs_in(tmp_path / "model.keras") == 3


@pytest.mark.parametrize("name", ["model.keras", "history.json", "result.json"])
def test_a_file_of_the_users_in_a_finished_run_is_set_aside(name, old):
    (old / name).write_text('{"loss": [1]}')
    assert run("train", "--out", old) == (name != "history.json")
    assert run("train", *MOONS, "--epochs", 2, "--out", old, "--overwrite") == 0
    assert (old / "earlier-1" / name).read_text() == '{"loss": [1]}'


def test_a_second_certificate_keeps_the_users_figure(old):
    command = ["certify", old, "--examples", 1, "--num-samples", 2, "--noise", 0.1]
    assert run(*command) == 0
    (old / "certified-accuracy.png").write_text("mine")
    assert run(*command) == 0
    assert contents(old / "earlier-1") == {"certified-accuracy.png": b"mine"}


def test_a_damaged_checkpoint_starts_again_on_request(tmp_path, epochs, capsys):
    command = ["train", *MOONS, "--epochs", 2, "--out", tmp_path]
    epochs.interrupt_after(1)
    assert run(*command) == 130
    (tmp_path / "checkpoint.npz").write_text("PK")
    assert run(*command) == 1 and "pass --overwrite to start again" in capsys.readouterr().err
    assert run(*command, "--overwrite") == 0
    assert epochs_in(tmp_path / "model.keras") == 2 and not (tmp_path / "checkpoint.npz").exists()


def test_a_model_put_into_an_unfinished_run_is_kept(tmp_path, epochs):
    epochs.interrupt_after(1)
    assert run("train", *MOONS, "--epochs", 2, "--out", tmp_path) == 130
    (tmp_path / "model.keras").write_text("mine")
    assert run("train", "--out", tmp_path) == 0
    assert (tmp_path / "earlier-1/model.keras").read_text() == "mine"


def test_what_was_made_from_the_old_model_is_set_aside(old, capsys):
    names = ["model.onnx", "model.tflite", "certificates.json", "certified-accuracy.png"]
    for name in names:
        (old / name).write_text(name)
    assert run("train", *MOONS, "--epochs", 2, "--out", old, "--overwrite") == 0
    assert f"to {old / 'earlier-1'}" in capsys.readouterr().out
    assert contents(old / "earlier-1") == {name: name.encode() for name in names}
    assert not any((old / name).exists() for name in names)


def test_a_resume_keeps_the_users_logs_and_has_each_epoch_once(tmp_path, epochs):
    log_of_the_users(tmp_path)
    theirs, command = contents(tmp_path), ["train", *MOONS, "--epochs", 3, "--out", tmp_path]
    epochs.interrupt_after(2)
    assert run(*command) == 130 and run(*command) == 0
    assert theirs.items() <= contents(tmp_path).items() and logged_steps(tmp_path) == [1, 2, 3]


COMPARE = ["compare", "--data", "moons", "--noise", 0, "--seeds", 1, "--epochs", 2]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (COMPARE, "report.html"),
        (COMPARE, "numbers.json"),
        (["reproduce", "rates"], "report.html"),
        (["reproduce", "rates"], "study.json"),
        (["train", *MOONS], "run.json"),
        (["attack"], "attack.json"),
        (["certify"], "certificates.json"),
        (["certify"], "certified-accuracy.png"),
    ],
)
def test_a_file_of_the_users_is_refused_before_any_work(command, name, old, tmp_path, capsys):
    out = tmp_path / "out"
    out.mkdir()
    (out / name).write_text("{}")
    assert run(*command, *[old] * (len(command) == 1), "--out", out) == 1
    assert f"did not write {out / name}" in capsys.readouterr().err
    assert contents(out) == {name: b"{}"}


def test_a_comparison_keeps_the_users_figure_and_resumes_its_overwrite(tmp_path, epochs):
    (tmp_path / "gains.png").write_text("mine")
    assert run(*COMPARE, "--out", tmp_path) == 0
    curves = (tmp_path / "learning-curves.png").read_bytes()
    command = [*COMPARE, "--epochs", 3, "--out", tmp_path, "--overwrite"]
    epochs.interrupt_after(4)
    assert run(*command) == 130 and run(*command) == 0
    assert epochs.done == 2 * 2 + 2 * 3
    assert (tmp_path / "gains.png").read_text() == "mine"
    assert (tmp_path / "learning-curves.png").read_bytes() != curves
    assert run(*command) == 0 and epochs.done == 2 * 2 + 4 * 3


def test_overwrite_alone_resumes_and_never_begins(old, capsys):
    before = contents(old)
    assert run("train", "--out", old, "--overwrite") == 1
    assert "No replacement" in capsys.readouterr().err and contents(old) == before


def test_an_export_replaces_only_what_we_wrote(old, tmp_path, capsys):
    folder, file = tmp_path / "theirs", tmp_path / "theirs.tflite"
    dense_net(2, 2).export(folder, verbose=False)
    file.write_text("mine")
    before = contents(folder)
    assert run("export", old, "--out", folder) == 1 and contents(folder) == before
    assert run("export", old, "--format", "litert", "--out", file) == 1
    assert file.read_text() == "mine" and "pass --overwrite" in capsys.readouterr().err
    assert run("export", old, "--out", folder, "--overwrite") == 0 and contents(folder) != before
    assert run("export", old, "--out", folder) == 0
    kcm.KCM(dense_net(2, 2), 0.1).export(folder, verbose=False)
    assert run("export", old, "--out", folder) == 1


def test_certificates_name_their_model_and_keep_other_commands_out(old, tmp_path, monkeypatch):
    command, statuses = ["certify", old, "--examples", 1, "--num-samples", 2, "--noise", 0.1], []
    overwrite, certify = (
        ["train", *MOONS, "--epochs", 2, "--out", old, "--overwrite"],
        kcm.robustness.certify,
    )
    digest = read(old / "result.json")["model_sha256"]

    def meanwhile(*args, **options):
        statuses.extend(run(*other) for other in others)
        return certify(*args, **options)

    monkeypatch.setattr(kcm.robustness, "certify", meanwhile)
    others = [overwrite, command, ["export", old]]
    assert run(*command) == 0 and statuses == [1, 1, 1]
    others = [overwrite]
    assert run(*command, "--out", tmp_path) == 0 and statuses[-1] == 0
    assert read(tmp_path / "certificates.json")["model_sha256"] == digest
    assert read(old / "result.json")["model_sha256"] != digest


def test_a_file_is_ours_only_as_we_wrote_it(tmp_path):
    store, file = Store(tmp_path), tmp_path / "a b\n.json"
    store.write_json(file, {"format_version": 1})
    with (tmp_path / MANIFEST).open("a") as manifest:
        manifest.write("\ncut short by a kil")
    store.write_json(file, {"format_version": 1, "second": True})
    assert not store.foreign([file])
    file.write_text('{"format_version": 1, "edited": true}')
    with pytest.raises(ValueError, match="did not write"):
        store.write_json(file, {})
    assert "edited" in file.read_text()
