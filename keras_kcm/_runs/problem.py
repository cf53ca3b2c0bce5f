"""What the runs of one command share: the examples, the network, and how it is compiled."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._adapters.unwrap import base_and_noise
from keras_kcm._core import digests
from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._core.keras_internals import compile_arguments
from keras_kcm._core.types import Config, Tensors
from keras_kcm._data import census, pipeline
from keras_kcm._data.dataset import Dataset, Split
from keras_kcm._data.examples import Examples
from keras_kcm._data.inputs import Inputs
from keras_kcm._data.streams import Stream
from keras_kcm._runs import callbacks, defaults, identity, pretrained, recipe, settings, task
from keras_kcm._runs.devices import Devices
from keras_kcm._runs.options import Options
from keras_kcm._runs.presets import Preset
from keras_kcm._runs.settings import Settings
from keras_kcm._runs.start import Start, number_afresh
from keras_kcm._runs.task import Task
from keras_kcm.layers._network.inputs import declared_inputs

_EVALUATION_BATCH = 256  # For the built-in networks. A user's own keeps to its batch size.


@dataclasses.dataclass(frozen=True)
class Fit:
    """What `kcm.compare` adds to a command's options.

    Attributes:
        is_compiled: The model brings its optimiser, loss and metrics. Otherwise the recipe does.
        is_kept: False if the runs are deleted afterwards, and so never resume.
    """

    is_compiled: bool = False
    is_kept: bool = True
    callbacks: "callbacks.Callbacks" = dataclasses.field(default_factory=callbacks.Callbacks)
    class_weight: dict[int, float] | None = None


class Problem:
    """Checks `options` against the examples. It writes nothing.

    Args:
        own: The user's model, if it was given in Python. A command's is named in `options`.
        preset: The pretrained backbone that those name.

    Attributes:
        probe: A few training examples.
        task: For a model that gives each example one class; otherwise None.
        models: The wrapped models of the candidates in hand, so that each is traced once.
        frozen: The parts of a pretrained network, and the features that it has computed.
        rate_share: That of the learning rate at which that backbone trains.
        is_verified: Whether the model has scored as a stored run says that it should.
    """

    def __init__(
        self,
        options: Options,
        examples: Examples,
        devices: Devices,
        own: Start | None = None,
        fit: Fit | None = None,
        preset: Preset | None = None,
    ) -> None:
        self.examples, self.devices, self.fit = examples, devices, fit or Fit()
        self.options = {
            k: v for k, v in options.items() if k in settings.OPTIONS and not _is_searched(k, v)
        }
        self.in_python, self.is_verified = own is not None, False
        self.models: dict[str, dict[object, Any]] = {}
        self.preset = preset
        self.frozen: dict[object, Any] = {}
        declared = keras.tree.flatten(own and declared_inputs(own.base))[0]
        rows = getattr(declared, "shape", [None])[0] or 8
        first = next(iter(pipeline.batches(examples.splits["train"], rows)))
        self.probe = keras.tree.map_structure(lambda part: part[:rows], first)
        if own:
            trains = self.fit.is_compiled and options.get("epochs") != 0
            own.borrow(self.probe[0], trains)
            own.borrow_too(self.fit.callbacks.given)
            self.start = own
        self.settings = self.resolve({"rule": "erm"})
        self.is_own = self.settings.model not in settings.MODELS and not preset
        self.task = self._task()
        self.rate_share = pretrained.rate_share(self.start.base) if preset else 1.0

    @classmethod
    def of(
        cls, options: Options, data: Dataset, devices: Devices, preset: Preset | None = None
    ) -> "Problem":
        """On what a command has read."""
        given = settings.DEFAULTS | {k: v for k, v in options.items() if v is not None}
        train, held_out = data.train, {"test": data.test.take(slice(given["test_size"]))}
        if size := given["train_size"]:
            if size > len(train):
                raise UsageError(
                    f"`train_size` is {size}, but there are only {len(train)} training examples. "
                    "Lower it."
                )
            train = train.subset(size) if given["every_class"] else train.take(slice(size))
        if share := given["validation"]:
            train, held_out["validation"] = census.hold_out(train, share, given["copies_together"])
        if len(set(train.y)) < 2:
            raise UsageError("The training examples are all of one class. Add some of another.")
        examples = Examples({"train": train, **held_out}, data.class_names, data, bool(share))
        return cls(options, examples, devices, preset=preset)

    def resolve(self, options: Options) -> Settings:
        """The settings of a run with these options of its own."""
        data, rows = self.examples.dataset, self.examples.rows("train")
        if data and not self.in_python:
            return defaults.resolve(self.options | options, data.example_shape, rows, data.mirrors)
        shape = (1, 1, 1) if self.inputs.has_images else (1,)
        return defaults.resolve(self.options | options, shape, rows)

    @functools.cached_property
    def start(self) -> Start:
        """A command's network, which is built only if a run needs it."""
        network = self._network(for_training=True)
        with self.devices.strategy.scope():
            keeps, seed = self.settings.keep_weights, self.settings.seed
            keras.utils.set_random_seed(0)
            start = Start(network(), keeps) if self.is_own or keeps else Start(network, first=seed)
            start.borrow(self.probe[0], with_optimizer=False)
        return start

    @functools.cached_property
    def serving_base(self) -> keras.Model:
        """The network as it is saved. A command's is on one device, and in float32."""
        is_shared = self.in_python or (self.preset and self.devices.replicas == 1)
        return self.start.base if is_shared else self._network(for_training=False)()

    def _network(self, for_training: bool) -> Callable[[], keras.Model]:
        assert self.examples.dataset
        shape, names = self.examples.dataset.example_shape, self.examples.dataset.class_names
        if self.preset:
            size = self.settings.image_size
            return functools.partial(pretrained.classifier, self.preset, shape, len(names), size)
        if self.is_own:
            return functools.partial(recipe.own_network, self.settings, shape)
        arguments = self.settings, shape, 1 if self.settings.hinge else len(names), self.statistics
        return functools.partial(recipe.application, *arguments, for_training)

    def _task(self) -> Task | None:
        names = self.examples.class_names
        if not self.is_own:
            return Task(1 if self.settings.hinge else len(names or ()), hinge=self.settings.hinge)
        if not self.fit.is_compiled:
            return task.for_the_recipe(self.serving_base, self.probe, names)
        held_out = map(pipeline.in_blocks, self.examples.held_out.values())
        return task.of_a_compiled_model(
            self.start.base, self.start.model.loss, self.probe, held_out
        )

    def compile_arguments(self, seed: int = 0) -> Config:
        """Those of the user's `compile`, or else the loss and the metric of the task."""
        if not self.fit.is_compiled:
            assert self.task
            return {"loss": self.task.loss(), "metrics": [self.task.metric()]}
        found = compile_arguments(model := self.start.model_of(seed))
        if self.start.kind == "function":
            number_afresh(keras.tree.flatten([found["metrics"], found["weighted_metrics"]]))
        return found | {"optimizer": model.optimizer}

    def base_of(self, seed: int) -> keras.Model:
        return base_and_noise(self.start.model_of(seed))[0]

    @functools.cached_property
    def inputs(self) -> Inputs:
        has_one_shape = all(found.has_one_shape for found in self.examples.census.values())
        blocks = pipeline.in_blocks(self.examples.splits["train"])
        return Inputs(self.serving_base, (batch[0] for batch in blocks), has_one_shape)

    @functools.cached_property
    def statistics(self) -> dict[str, list[float]]:
        """The mean and standard deviation that a built-in network normalises by."""
        if self.settings.mean and self.settings.std:
            return {"mean": self.settings.mean, "std": self.settings.std}
        return recipe.channel_statistics(self.examples.splits["train"])

    @property
    def evaluation_batch(self) -> int:
        return self.settings.batch_size if self.is_own or self.preset else _EVALUATION_BATCH

    def batches(
        self, split: str | Split, size: int, goal: Task | None, **options: Any
    ) -> tf.data.Dataset:
        """With class indices as the loss of `goal` takes them. `options` are the pipeline's."""
        source = self.examples.splits[split] if isinstance(split, str) else split
        batches = pipeline.batches(source, size, **options)
        has_indices = self.examples.class_names or not self.fit.is_compiled
        return goal.encoded(batches) if goal and has_indices else batches

    @functools.cached_property
    def identity(self) -> Json:
        """By their titles, the digests of what the settings do not say of a user's own runs."""
        if not ((self.is_own or self.preset) and self.fit.is_kept):
            return {}
        self.start.reset(0)
        title = identity.WEIGHTS if self.start.kind == "weights" else identity.DRAWN
        found: Json = {title: identity.of_weights(self.start.base), "the start": self.start.kind}
        if self.preset:
            return found | {"the preprocessing": [self.preset.scale, self.preset.offset]}
        found[identity.MODEL] = self._traced_model[0]
        if self.in_python:
            counts = self.examples.census
            found["the examples"] = {k: [c.rows, c.checksum] for k, c in counts.items()}
            found["`class_weight`"] = digests.digest(self.fit.class_weight)
            found["`callbacks`"] = digests.digest(
                [[type(c).__name__, callbacks.settings_of(c)] for c in self.fit.callbacks.given]
            )
        if isinstance(self.examples.splits["train"], Stream):
            found["the batches"] = self.examples.census["train"].batches
        if self._optimizer:
            found[identity.OPTIMIZER] = identity.of_optimizer(self._optimizer, self.start.base)
        return found

    def in_users_python(self) -> list[str]:
        """What the runs depend on, and `identity` cannot see into."""
        found = {
            "callbacks": None in map(callbacks.settings_of, self.fit.callbacks.given),
            "a schedule": self._optimizer and identity.has_its_own_schedule(self._optimizer),
            "a layer": self.in_python and self.fit.is_kept and self._traced_model[1],
        }
        return list(filter(found.get, found))

    @functools.cached_property
    def _traced_model(self) -> tuple[str, bool]:
        return identity.of_model(self.serving_base, self.probe[0])

    @property
    def _optimizer(self) -> keras.Optimizer | None:
        trains = self.fit.is_compiled and self.settings.epochs and self.start.base.trainable_weights
        return self.start.model.optimizer if trains else None

    def noise_unit(self, is_normalised: bool) -> Tensors:
        """What a run's `noise` multiplies: for each input a scale, or None to leave it alone."""
        if not self.in_python:
            return np.array(self.statistics["std"]) if is_normalised else 1.0
        return self.inputs.nested(
            lambda x: x.std if is_normalised else 1.0 * x.moves if x.moves.ndim else 1.0
        )


def _is_searched(name: str, value: object) -> bool:
    """A comparison has a list of values for some options, and each run takes its own."""
    is_list = isinstance(value, list) and not name.startswith("custom")
    return name == "outputs" or (name in settings.VARIED and is_list)
