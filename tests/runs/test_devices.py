import json

import pytest
import tensorflow as tf

from keras_kcm._runs import devices, epochs
from tests.commands import MOONS, Epochs, read, run

ADDRESSES = ["127.0.0.1:1", "127.0.0.1:2"]  # Never contacted: the strategy is a stand-in.


@pytest.fixture
def as_task(monkeypatch):
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", tf.distribute.get_strategy)
    monkeypatch.setattr(devices.Devices, "agree", lambda *_: True)

    def configure(job, **cluster):
        cluster = cluster or {"master": ADDRESSES[:1], "worker": ADDRESSES[1:]}
        task = {"type": job, "index": 0}
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))

    return configure


@pytest.mark.parametrize("job", ["master", "worker"])
def test_a_master_is_the_chief(job, as_task):
    as_task(job)
    chosen = devices.choose()
    assert (chosen.workers, chosen.is_chief) == (2, job == "master")
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    assert sorted(resolver.cluster_spec().jobs) == ["chief", "worker"]


def test_a_task_that_does_not_train_is_refused(as_task):
    as_task("evaluator", worker=ADDRESSES[:1])
    with pytest.raises(ValueError, match="'evaluator', but only"):
        devices.choose()


def test_only_a_lost_worker_is_called_one(as_task, tmp_path, monkeypatch, capsys):
    def train(kind):
        def fail(*args):
            raise kind(None, None, "the real cause")

        monkeypatch.setattr(epochs, "fit", fail)
        return run("train", *MOONS, "--out", tmp_path)

    as_task("master")
    assert train(tf.errors.UnavailableError) == 1
    assert "Lost contact with another worker" in capsys.readouterr().err
    with pytest.raises(tf.errors.InvalidArgumentError, match="the real cause"):
        train(tf.errors.InvalidArgumentError)
    as_task("worker", worker=ADDRESSES[:1])
    with pytest.raises(tf.errors.UnavailableError):
        train(tf.errors.UnavailableError)


def test_a_run_prints_and_records_its_devices(tmp_path, monkeypatch, capsys, mirrored):
    Epochs(monkeypatch)
    assert run("train", *MOONS, "--epochs", 1, "--out", tmp_path) == 0
    assert "CPU:0. Training is on the CPU: TensorFlow found no GPU." in capsys.readouterr().out
    assert read(tmp_path / "run.json")["devices"]["names"] == ["CPU:0"]
    assert devices.Devices(tf.distribute.MirroredStrategy(["CPU:1"])).names == ["CPU:1"]
    assert devices.Devices(mirrored).names == ["CPU:0", "CPU:1"]
