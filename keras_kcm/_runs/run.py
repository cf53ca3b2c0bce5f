"""One run of a problem: its settings in full, its record and its models."""

import dataclasses
import json
import math
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.errors import UsageError, refusals
from keras_kcm._core.files import FORMAT_VERSION, Json
from keras_kcm._data import pipeline
from keras_kcm._runs import recipe, settings
from keras_kcm._runs.folder import run_folder
from keras_kcm._runs.options import Options
from keras_kcm._runs.problem import Problem
from keras_kcm._runs.settings import Settings
from keras_kcm._runs.snapshot import Snapshot
from keras_kcm.layers._draws.seeded import reseed
from keras_kcm.models import KCM


class Run:
    """`options` are those that set it apart from the problem's other runs. It writes nothing.

    Attributes:
        task: The problem's, with labels as this run trains on them.
        steps: Those of one epoch.
    """

    def __init__(self, problem: Problem, options: Options | None = None) -> None:
        self.problem, self.settings = problem, problem.resolve(options or {})
        recipe.check_smoothing(full := self.settings)
        steps = pipeline.num_steps(problem.examples.splits["train"], full.batch_size)
        self.steps = steps or problem.examples.census["train"].batches
        self.task = problem.task
        if self.task and not problem.fit.is_compiled:
            one_hot = bool(full.label_smoothing) or (full.mixes and full.mix == "labels")
            changes: Json = {
                "one_hot": one_hot or self.task.one_hot,
                "smoothing": full.label_smoothing,
            }
            self.task = dataclasses.replace(self.task, **changes)
        self._key = json.dumps(dataclasses.asdict(full) | {"seed": None})

    @property
    def stored_settings(self) -> Options:
        """Without the recipe's, where the user's `compile` takes its place."""
        found = dataclasses.asdict(self.settings)
        is_compiled = self.problem.fit.is_compiled
        return {k: v for k, v in found.items() if not is_compiled or k in settings.OF_ANY_FIT}

    @property
    def identity(self) -> Json:
        """The part of the record that a resume must match."""
        problem, data = self.problem, self.problem.examples.dataset
        return {
            "settings": self.stored_settings,
            "compiled": problem.fit.is_compiled,
            "data": {"fingerprint": data.fingerprint} if data else {},
            "identity": problem.identity,
            "replicas": problem.devices.replicas,
        }

    @property
    def record(self) -> Json:
        """The content of `run.json`."""
        examples, devices = self.problem.examples, self.problem.devices
        record = {"format_version": FORMAT_VERSION, **self.identity}
        record["data"]["class_names"] = examples.class_names
        record["data"]["train_examples"] = examples.rows("train")
        if examples.dataset:
            record["data"]["example_shape"] = examples.dataset.example_shape
            record["data"] |= self.problem.statistics | {"whites": examples.dataset.whites}
        place = {"names": devices.names, "options": devices.options}
        return record | {"devices": place, "versions": run_folder.versions()}

    @property
    def last_epoch(self) -> int:
        return self.settings.epochs

    def for_training(self) -> KCM:
        """The compiled model at the start of this run. The seeds share one, and so its traces."""
        with self.problem.devices.strategy.scope():
            self.problem.start.reset(self.settings.seed)
            return self._compiled(self.problem.base_of(self.settings.seed), self.settings)

    def scored(self, model: KCM) -> KCM:
        """What takes the held-out `batches`, while `model` trains."""
        return model

    def batches(self, name: str, size: int, **options: Any) -> tf.data.Dataset:
        return self.problem.batches(name, size, self.task, **options)

    def outputs(self, served: KCM, name: str) -> np.ndarray:
        """Those of the finished model on a held-out split."""
        batches = self.problem.batches(name, self.problem.evaluation_batch, None)
        return served.predict(batches, verbose=0)

    def _compiled(self, base: keras.Model, schedule: Settings) -> KCM:
        """`schedule` has the recipe's rate and epochs."""
        problem = self.problem
        model = self._wrapped(base, for_training=not problem.fit.is_compiled)
        known = problem.models[self._key]
        snapshot, traced = known.get(id(model), (None, None))
        if snapshot:
            snapshot.restore()
            self._reseed(model)
        # A callback may have compiled it again, as after unfreezing a layer.
        if not snapshot or model.train_function is not traced:
            if problem.fit.is_compiled:
                arguments = problem.compile_arguments(self.settings.seed)
                # More steps at once than divide an epoch would run on into the next.
                steps = math.gcd(arguments.pop("steps_per_execution"), self.steps)
                model.compile(**arguments, steps_per_execution=steps, auto_scale_loss=False)
                owners = [model.mixup]
            else:
                assert self.task
                recipe.compile_for_training(model, schedule, self.task, self.steps)
                # The optimiser itself lists the weights too, which are not to be put back.
                owners = [model.mixup, *model.optimizer.variables]
            model.make_train_function()
            known[id(model)] = Snapshot(owners), model.train_function
        return model

    def for_serving(self, weights: Path | None = None) -> KCM:
        """The model as it is saved and scored, with the weights in that file."""
        problem = self.problem
        base = problem.base_of(self.settings.seed) if problem.in_python else problem.serving_base
        model = self._wrapped(base, for_training=False)
        if not (model.compiled or problem.fit.is_compiled):
            assert self.task
            recipe.compile_for_evaluation(model, self.task)
        if weights:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
                model.load_weights(weights)
        return model

    def forget(self) -> None:
        """Frees the traces that this run shares with its other seeds."""
        self.problem.models.pop(self._key, None)

    def _wrapped(self, base: keras.Model, for_training: bool) -> KCM:
        full, known = self.settings, self.problem.models.setdefault(self._key, {})
        if (key := (id(base), for_training)) not in known:
            is_normalised = full.noise_units == "normalised"
            if full.at and is_normalised and full.smooths and full.noise:
                raise UsageError(
                    "With `at`, a noise is in that layer's units. Leave `noise_units` out."
                )
            unit = 1.0 if full.at else self.problem.noise_unit(is_normalised)
            model = recipe.wrap(base, full, unit, for_training=for_training)
            with refusals():
                if not model.built:  # Its base declares no input.
                    model(self.problem.probe[0])
            known[key] = model
        self._reseed(known[key])
        return known[key]

    def _reseed(self, model: KCM) -> None:
        reseed(model.smoothed, self.settings.seed)
        if model.mixup:
            reseed(model.mixup, self.settings.seed + 1)
