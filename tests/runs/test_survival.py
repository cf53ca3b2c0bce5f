"""Real processes, really killed."""

import errno
import json
import os
import signal
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest

from keras_kcm import cli
from keras_kcm._runs import epochs
from tests.commands import Epochs
from tests.helpers import assert_same_weights, python

# Runs the command, and sends itself SIGKILL in the middle of an epoch or of a checkpoint.
DOOMED = """
import os, signal, sys, numpy
from keras_kcm import cli
from keras_kcm._runs import epochs

def die_at(count, function, last_words=lambda *args: None):
    calls = iter(range(1, 10**6))
    def patched(*args, **kwargs):
        if next(calls) == count:
            last_words(*args)
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)
    return patched

where, count = sys.argv[1], int(sys.argv[2])
if where == "step":
    epochs._Recorder.on_train_batch_end = die_at(count, epochs._Recorder.on_train_batch_end)
if where == "write":
    numpy.savez = die_at(count, numpy.savez, lambda file, *_: (file.write(b"PK"), file.flush()))
sys.exit(cli.main(sys.argv[3:]))
"""


def outcome(folder):
    history = json.loads((folder / "history.json").read_text())
    scores = [[value for key, value in row.items() if "seconds" not in key] for row in history]
    return keras.saving.load_model(folder / "model.keras"), scores


def assert_same_outcome(a, b, atol=0.0):
    (model_a, history_a), (model_b, history_b) = outcome(a), outcome(b)
    assert_same_weights(model_a, model_b, atol)
    np.testing.assert_allclose(history_a, history_b, atol=atol, rtol=0)


@pytest.mark.slow
def test_a_killed_run_ends_with_the_same_weights(tmp_path):
    command = ["train", "--train-size", "96", "--epochs", "4", "--pad", "1", "--out"]
    assert cli.main([*command, str(tmp_path / "alone")]) == 0
    for where, count, finished in ("step", 5, 1), ("write", 2, 2):
        done = python("-c", DOOMED, where, count, *command, tmp_path / "killed", check=False)
        assert done.returncode == -signal.SIGKILL, done.stderr
        assert len(json.loads((tmp_path / "killed/history.json").read_text())) == finished
    assert cli.main([*command, str(tmp_path / "killed")]) == 0
    assert_same_outcome(tmp_path / "alone", tmp_path / "killed")


def start_workers(command, outs, doom=("never", 0), first="worker"):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]
    cluster, tasks = {}, []
    for job, address in zip((first, "worker"), addresses, strict=True):
        tasks.append({"type": job, "index": len(cluster.setdefault(job, []))})
        cluster[job].append(address)
    workers = []
    for task, fate, out in zip(tasks, [("never", 0), doom], outs, strict=True):
        config = json.dumps({"cluster": cluster, "task": task})
        workers.append(
            subprocess.Popen(
                [sys.executable, "-c", DOOMED, *map(str, [*fate, *command, out])],
                env={**os.environ, "TF_CONFIG": config},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
    try:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    return [worker.returncode for worker in workers], outputs


@pytest.mark.slow
def test_two_workers_match_one_process_and_only_the_chief_writes(tmp_path):
    # 65 rows leave the second worker's last batch empty.
    command = ["train", "--data", "moons", "--rule", "erm", "--train-size", "65", "--epochs", "3"]
    command += ["--optimizer", "sgd", "--out"]
    assert cli.main([*command, str(tmp_path / "one")]) == 0
    codes, outputs = start_workers(
        command, [tmp_path / "chief", tmp_path / "other"], first="master"
    )
    assert codes == [0, 0], outputs
    assert_same_outcome(tmp_path / "one", tmp_path / "chief", atol=1e-5)
    assert not (tmp_path / "other").exists()


@pytest.mark.slow
def test_a_killed_worker_loses_nothing(tmp_path):
    command = ["train", "--data", "moons", "--train-size", "96", "--epochs", "3", "--out"]
    # Two local replicas draw the same numbers as two workers.
    python("-m", "keras_kcm", *command, tmp_path / "alone", "--cpu-replicas", "2")
    codes, outputs = start_workers(command, [tmp_path / "killed"] * 2, doom=("step", 5))
    assert codes == [1, -signal.SIGKILL], outputs
    assert "Lost contact with another worker" in outputs[0]
    codes, outputs = start_workers(command, [tmp_path / "killed"] * 2)
    assert codes == [0, 0] and "after epoch 1" in outputs[0], outputs
    assert_same_outcome(tmp_path / "alone", tmp_path / "killed", atol=1e-6)


@pytest.mark.parametrize("fault", ["disk", "nan"])
def test_a_fault_leaves_the_last_checkpoint(fault, tmp_path, monkeypatch, capsys):
    command = ["train", "--data", "moons", "--rule", "erm", "--epochs", "2", "--out", str(tmp_path)]
    savez, begin = np.savez, epochs._Recorder.on_epoch_begin

    def full_disk(file, *args, **kwargs):
        savez(file, *args, **kwargs)
        if (tmp_path / "checkpoint.npz").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def diverge(recorder, epoch, logs):
        if epoch == 1:
            recorder.model.trainable_weights[-1].assign([np.nan, np.nan])
        begin(recorder, epoch)

    with monkeypatch.context() as patch:
        patch.setattr(
            *{
                "disk": (np, "savez", full_disk),
                "nan": (epochs._Recorder, "on_epoch_begin", diverge),
            }[fault]
        )
        assert cli.main(command) == 1
    assert {"disk": "No space left", "nan": "NaN or infinite in epoch 2"}[
        fault
    ] in capsys.readouterr().err

    assert cli.main([*command, "--seed", "1"]) == 1
    assert "unfinished run with other settings: --seed was 0, now 1" in capsys.readouterr().err
    Epochs(monkeypatch)
    assert cli.main(command) == 0
    assert "after epoch 1" in capsys.readouterr().out
