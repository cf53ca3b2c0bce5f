"""A run before it trains: its examples, its settings in full, its task and its record."""

import dataclasses
import functools

import numpy as np

from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import FORMAT_VERSION, Json
from keras_kcm._data import pipeline
from keras_kcm._data.dataset import Dataset, Split
from keras_kcm._runs import recipe, run_folder, settings
from keras_kcm._runs.devices import Devices
from keras_kcm._runs.options import Options
from keras_kcm._runs.own_model import OwnModel
from keras_kcm._runs.task import Task
from keras_kcm.models import KCM


class Run:
    """Checks `options` against the data. It writes nothing.

    Attributes:
        train: What it trains on.
        held_out: The test examples and any validation examples, by those names.
        steps: Those of one epoch.
    """

    def __init__(
        self, options: Options, data: Dataset, devices: Devices, own: OwnModel | None = None
    ) -> None:
        self.data, self.devices, self.own = data, devices, own
        self.train, self.held_out = _splits(settings.DEFAULTS | settings.checked(options), data)
        self.settings = settings.resolve(options, data.example_shape, len(self.train), data.mirrors)
        recipe.check_smoothing(self.settings)
        self.steps = pipeline.num_steps(self.train, self.settings.batch_size)
        hinge = self.settings.hinge
        task = own.task if own else Task(1 if hinge else len(data.class_names))
        smoothing = self.settings.label_smoothing
        one_hot = bool(smoothing) or (self.settings.mixes and self.settings.mix == "labels")
        self.task = dataclasses.replace(task, hinge=hinge, one_hot=one_hot, smoothing=smoothing)

    @functools.cached_property
    def statistics(self) -> dict[str, list[float]]:
        """The mean and standard deviation that the model normalises by."""
        if self.settings.mean and self.settings.std:
            return {"mean": self.settings.mean, "std": self.settings.std}
        return recipe.channel_statistics(self.train)

    @property
    def identity(self) -> Json:
        """The part of the record that a resume must match."""
        return {
            "settings": dataclasses.asdict(self.settings),
            "data": {"fingerprint": self.data.fingerprint},
            "model_fingerprint": self.own.fingerprint if self.own else None,
            "model_computation": self.own.computation if self.own else None,
            "replicas": self.devices.replicas,
        }

    @property
    def record(self) -> Json:
        """The content of `run.json`."""
        record = {"format_version": FORMAT_VERSION, **self.identity}
        record["data"] |= {
            "example_shape": self.data.example_shape,
            "class_names": self.data.class_names,
            "train_examples": len(self.train),
            **self.statistics,
        }
        devices = {"names": self.devices.names, "options": self.devices.options}
        return record | {"devices": devices, "versions": run_folder.versions()}

    def build(self, *, for_training: bool) -> KCM:
        shape, outputs = self.data.example_shape, self.task.outputs
        return recipe.build_model(
            self.settings, shape, outputs, self.statistics, own=self.own, for_training=for_training
        )


def _splits(options: Options, data: Dataset) -> tuple[Split, dict[str, Split]]:
    train, held_out = data.train, {"test": data.test.take(slice(options["test_size"]))}
    if size := options["train_size"]:
        if size > len(train):
            raise UsageError(
                f"`train_size` is {size}, but there are only {len(train)} training examples. "
                "Lower it."
            )
        train = train.subset(size) if options["every_class"] else train.take(slice(size))
    if options["validation"]:
        train, held_out["validation"] = train.hold_out(options["validation"])
    if len(np.unique(train.y)) < 2:
        raise UsageError("The training examples are all of one class. Add some of another.")
    return train, held_out
