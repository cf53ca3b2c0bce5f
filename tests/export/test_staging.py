"""What staging replaces, keeps and refuses."""

import shutil
from pathlib import Path

import pytest

from keras_kcm._core.staging import staged


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name.replace("_pb", ".pb")).write_text(text)


def test_an_export_replaces_an_earlier_one_and_keeps_its_extra_assets(tmp_path):
    target = tmp_path / "1"
    write(target, saved_model_pb="old", fingerprint_pb="old")
    write(target / "assets.extra", warmup="requests")
    with staged(target) as scratch:
        write(scratch, saved_model_pb="new")
        assert (target / "saved_model.pb").read_text() == "old"
    assert (target / "saved_model.pb").read_text() == "new"
    assert not (target / "fingerprint.pb").exists()
    assert (target / "assets.extra" / "warmup").read_text() == "requests"
    assert list(tmp_path.iterdir()) == [target]


def test_the_earlier_export_returns_if_the_last_move_fails(tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    write(tmp_path / "1", saved_model_pb="old")
    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "1") as scratch:
        write(scratch, saved_model_pb="new")
    assert (tmp_path / "1" / "saved_model.pb").read_text() == "old"


@pytest.mark.parametrize(
    "files", [{"notes": "mine"}, {"assets": "mine"}, {"notes": "mine", "saved_model_pb": "old"}]
)
def test_a_folder_with_other_files_is_never_replaced(tmp_path, files):
    write(tmp_path, **files)
    with pytest.raises(FileExistsError, match="not part of an export"), staged(tmp_path):
        pass
    assert len(list(tmp_path.iterdir())) == len(files)


def test_a_file_and_a_folder_do_not_replace_each_other(tmp_path):
    write(tmp_path / "model.onnx", notes="mine")
    with (
        pytest.raises(FileExistsError, match="is a folder"),
        staged(tmp_path / "model.onnx", ".onnx"),
    ):
        pass
    with (
        pytest.raises(FileExistsError, match="is a file"),
        staged(tmp_path / "model.onnx" / "notes"),
    ):
        pass


def test_the_current_folder_survives_being_the_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="current folder"), staged("."):
        pass
    assert Path.cwd() == tmp_path


def test_what_a_killed_export_left_is_cleared_by_the_next(tmp_path):
    target = tmp_path / "[a].tflite"
    with staged(target, ".tflite") as running:
        running.write_text("running")
        abandoned = shutil.copytree(running.parent, running.parent.with_suffix(".killed"))
        (theirs := running.parent.with_suffix(".backup")).mkdir()
        with staged(target, ".tflite") as new:
            new.write_text("next")
        assert running.exists() and not abandoned.exists()
    assert set(tmp_path.iterdir()) == {target, theirs}
