"""Runs `keras-kcm` in the tests' own process."""

import json

import pytest

from keras_kcm import cli
from keras_kcm._runs import epochs, trainer

MOONS = ["--data", "moons", "--rule", "erm"]


def run(*args):
    return cli.main([str(arg) for arg in args])


def read(path):
    return json.loads(path.read_text())


def contents(folder):
    """Every file under `folder`, by its path from there."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name[0] != ".")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


class Epochs:
    """Stands in for training and scoring, for the tests of what a folder holds.

    An epoch adds 1 to the last weight, so a model shows how many it has had.

    Attributes:
        done: The number of epochs so far, over all runs.
        interrupt_at: Ctrl-C is pressed once `done` has this value.
    """

    def __init__(self, monkeypatch):
        self.done, self.interrupt_at = 0, None
        monkeypatch.setattr(epochs, "fit", self._fit)
        monkeypatch.setattr(trainer, "_result", self._result)

    def interrupt_after(self, epochs):
        self.interrupt_at = self.done + epochs

    def _fit(self, run, model, history, folder, after_steps, after_an_epoch):
        for index in range(len(history), run.settings.epochs):
            history.append(self._epoch(model, index))
            after_an_epoch()

    def _epoch(self, model, index):
        if self.done == self.interrupt_at:
            self.interrupt_at = None
            raise KeyboardInterrupt
        self.done += 1
        model.trainable_weights[-1].assign(model.trainable_weights[-1] + 1)
        scores = dict.fromkeys(("loss", "validation_accuracy", "test_accuracy"), 0.5)
        return {"epoch": index + 1, **scores, "train_seconds": self.done, "seconds": 1}

    def _result(self, run, served, history):
        scores = {"test_accuracy": 0.5, "validation_accuracy": 0.5}
        return {"format_version": 1, "epochs": len(history), **scores}


def logged(folder, name):
    """The events of one scalar in a run's TensorBoard log. Skips the test without TensorBoard."""
    module = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    log = module.EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False)
    return log.Reload().Tensors(name)
