"""Trains candidates with Keras's `fit`, on any task and any data."""

import gc
import json
import math
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from keras_kcm._compare import callbacks, tasks
from keras_kcm._compare.candidates import Candidate
from keras_kcm._compare.examples import Examples
from keras_kcm._compare.inputs import Input, Inputs
from keras_kcm._compare.judge import Judge
from keras_kcm._compare.sweep import VARIED
from keras_kcm._compare.trials import Trained
from keras_kcm._core import digests, files
from keras_kcm._core.errors import UsageError, refusals
from keras_kcm._core.files import Json
from keras_kcm._core.keras_internals import decay_exclusions
from keras_kcm._core.types import Config
from keras_kcm._data.streams import Arrays
from keras_kcm._reports.numbers import STUDY
from keras_kcm._runs import recipe, settings
from keras_kcm._runs.copies import Copies
from keras_kcm._runs.options import Options
from keras_kcm._runs.run_folder import History
from keras_kcm._runs.settings import OPTIONS, Settings
from keras_kcm._runs.task import Task
from keras_kcm.models import KCM

RECIPE = ("optimizer", "learning_rate", "weight_decay")
_KERAS_BATCH_SIZE, _SCORING_BATCH_SIZE = 32, 256
_OF_THE_WRAPPER = settings.SMOOTHING, settings.MIXING
_OF_A_CANDIDATE = "num_samples", "noise_units"
_RECORD, _WEIGHTS = "fit.json", "model.weights.h5"


class FittedTrials:
    """`Trials`. With `by_recipe`, the model is a classifier whose own `compile` is not used."""

    is_chief = True
    task: Task | None

    def __init__(
        self,
        copies: Copies,
        examples: Examples,
        options: Options,
        out: Path,
        *,
        by_recipe: bool,
        fit_callbacks: Sequence[keras.callbacks.Callback],
        class_weight: Any,
    ) -> None:
        self.out, self._copies, self._examples = out, copies, examples
        self._callbacks, self._by_recipe, self._at = fit_callbacks, by_recipe, options.get("at")
        self._class_weight = tasks.class_weights(class_weight, examples.class_names)
        self._is_streamed = not isinstance(examples.splits["train"], Arrays)
        if self._is_streamed and "batch_size" in options:
            raise UsageError("`x_train` has its own batches. Leave `batch_size` out.")
        self._options = {k: v for k, v in options.items() if k in OPTIONS and k not in VARIED}
        if not by_recipe:
            self._options.setdefault("batch_size", _KERAS_BATCH_SIZE)

        self._census = examples.census(_SCORING_BATCH_SIZE)
        train = examples.batches("train", _SCORING_BATCH_SIZE)
        first = next(iter(examples.batches("validation", self._options.get("batch_size", 32))))
        self._probe = keras.tree.map_structure(lambda part: part[:8], first)
        self._sample, self._model_digest = copies.sample(self._probe[0])
        has_one_shape = all(census.has_one_shape for census in self._census.values())
        self.inputs = Inputs(self._sample, (batch[0] for batch in train), has_one_shape)
        if not self.inputs.quantities and not self._at:
            raise UsageError(
                "The model reads all its inputs as indices, flags or text, which take no noise. "
                "Pass the name of its embedding as `at`, or declare an image input as float32."
            )
        self._erm = self._settings(Candidate(), 0)
        if by_recipe:
            self.task = tasks.for_the_recipe(self._sample, self._probe, examples.class_names)
        base, self._compiled = self._build(self._erm)
        self._optimizer_digest = _digest(self._compiled["optimizer"], base)
        if not by_recipe:
            sets = [
                examples.batches(k, _SCORING_BATCH_SIZE) for k in examples.splits if k != "train"
            ]
            loss = self._compiled["loss"]
            self.task = tasks.of_a_compiled_model(self._sample, loss, self._probe, sets)
        size = self._erm.batch_size if self.inputs.has_images else _SCORING_BATCH_SIZE
        self.held_out = {k: self._batches(k, size) for k in examples.splits if k != "train"}

    def filled(self) -> Options:
        names = ["data", "model", "epochs", "keep_weights", *RECIPE * self._by_recipe]
        names += [k for k, o in OPTIONS.items() if o.in_python and o.group in _OF_THE_WRAPPER]
        names += ["batch_size"] * (not self._is_streamed)
        in_pairs = self._erm.sampling == "antithetic" or self._erm.consistency
        count = 1 if self._at and not in_pairs else self._erm.num_samples
        return {name: getattr(self._erm, name) for name in names} | {"num_samples": [count]}

    def judge(self, monitor: str | None, mode: str) -> Judge:
        batch = next(iter(self.held_out["validation"]))
        self._judge = Judge(self._compiled, KCM(self._sample), batch, monitor, mode)
        return self._judge

    def wrap(self, candidate: Candidate) -> KCM:
        model = self._wrapped(self._sample, self._settings(candidate, 0))
        with refusals():
            model(self._probe[0])
        return model

    def begin(
        self, options: Options, runs: Sequence[tuple[Candidate, int]], overwrite: bool
    ) -> None:
        """A run counts if it has the study's token. An overwrite changes that, and then resumes."""
        shared = {k: options.get(k) for k in (*self.filled(), "at") if k not in _OF_A_CANDIDATE}
        identity = {f"`{name}`": value for name, value in shared.items()} | self._identity()
        file = self.out / STUDY
        before = files.read_versioned(file) if file.exists() else {}
        seen, now = before.get("callbacks", []), digests.of_code(list(self._callbacks))
        changes = [k for k, v in identity.items() if before.get("identity", {}).get(k) != v]
        changes += ["`callbacks`"] * (now not in seen)
        if before and changes and not overwrite:
            raise UsageError(
                f"{self.out} holds a comparison that differs in {', '.join(changes)}. Choose "
                "another `out`, or pass `overwrite=True`."
            )
        resumes = not changes and not (overwrite and not before["overwriting"])
        self._left = {(candidate.folder_name, seed) for candidate, seed in runs}
        self._study: Json = {
            "format_version": files.FORMAT_VERSION,
            "name": "compare",
            "options": options,
            "identity": identity,
            "callbacks": seen if resumes else [now],
            "token": before["token"] if resumes else uuid.uuid4().hex,
            "overwriting": overwrite,
        }
        files.write_json(file, self._study)

    def train(self, candidate: Candidate, seed: int) -> Trained:
        folder = self.out / candidate.folder_name / f"seed-{seed}"
        files.claim_json(folder / _RECORD)
        run, weights = self._settings(candidate, seed), folder / _WEIGHTS
        mark = [self._study["token"], candidate.describe()]
        record = files.read_versioned(folder / _RECORD) if (folder / _RECORD).exists() else {}
        if not record and weights.exists():
            raise files.foreign(weights)
        model = None
        if record.get("run") != mark or not weights.exists():
            record = {"format_version": files.FORMAT_VERSION}
            files.write_json(folder / _RECORD, record)
            try:
                model, history = self._fit(run, folder, candidate.label)
            finally:  # A callback that keeps a list has changed by now, and is still the same one.
                self._study["callbacks"][1:] = [digests.of_code(list(self._callbacks))]
                files.write_json(self.out / STUDY, self._study)
            with files.replacing(weights) as partial:
                model.save_weights(partial)
            record |= {"run": mark, "history": history}
            files.write_json(folder / _RECORD, record)
        self._left.discard((candidate.folder_name, seed))
        if not self._left:
            files.write_json(self.out / STUDY, self._study | {"overwriting": False})

        def served() -> KCM:
            if model is not None:
                return model
            restored = self._wrapped(self._build(run)[0], run)
            restored(self._probe[0])
            restored.load_weights(weights)
            return restored

        return Trained(folder, record["history"], weights, served)

    def describe(self) -> Json:
        shown = {k: v for k, v in self.filled().items() if k not in _OF_A_CANDIDATE}
        if not self._by_recipe:
            optimizer = self._compiled["optimizer"]
            shown["optimizer"] = type(getattr(optimizer, "inner_optimizer", optimizer)).__name__
        shown |= {"at": self._at, "class_weight": self._class_weight and str(self._class_weight)}
        shown["callbacks"] = [type(callback).__name__ for callback in self._callbacks] or None
        data: Json = {f"{name}_examples": found.rows for name, found in self._census.items()}
        return {"settings": shown, "data": data | {"class_names": self._examples.class_names}}

    def _identity(self) -> Json:
        sizes = {k: [c.rows, c.checksum, c.batches] for k, c in self._census.items()}
        identity = {
            "the model": self._model_digest,
            "the loss or the metrics": self._judge.digest,
            "the optimiser": self._optimizer_digest,
            "the examples (a set that augments at random must be seeded to resume)": sizes,
            "`class_weight`": self._class_weight,
        }
        return json.loads(json.dumps(identity))

    def _settings(self, candidate: Candidate, seed: int) -> Settings:
        options = candidate.applied_to(self._options) | {"seed": seed}
        shape = (1, 1, 1) if self.inputs.has_images else (1,)
        run = settings.resolve(options, shape, self._census["train"].rows)
        recipe.check_smoothing(run)
        return run

    def _build(self, run: Settings) -> tuple[keras.Model, Config]:
        """A fresh base, and the arguments of `compile`."""
        keras.utils.set_random_seed(run.seed)  # Every candidate starts from the same weights.
        if not self._by_recipe:
            return self._copies.build_compiled(self._probe[0])
        assert self.task
        census = self._census["train"]
        steps = census.batches if self._is_streamed else math.ceil(census.rows / run.batch_size)
        compiled = {"loss": self.task.loss(), "metrics": [self.task.metric()]}
        return self._copies.build(self._probe[0]), compiled | {
            "optimizer": recipe.optimizer(run, steps)
        }

    def _wrapped(self, base: keras.Model, run: Settings) -> KCM:
        is_normalised = run.noise_units == "normalised"
        if self._at and is_normalised and run.smooths and run.noise:
            raise UsageError(
                "With `at`, a noise is in that layer's units. Leave `noise_units` out."
            )

        def unit(entry: Input) -> Any:
            return entry.std if is_normalised else 1.0 * entry.moves if entry.moves.ndim else 1.0

        at = self._at if run.rule != "erm" else None
        return recipe.wrap(base, run, 1.0 if at else self.inputs.nested(unit), at=at)

    def _batches(self, name: str, size: int, seed: int | None = None) -> tf.data.Dataset:
        batches = self._examples.batches(name, size, seed)
        return (
            tasks.encoded(batches, self.task)
            if self._by_recipe or self._examples.class_names
            else batches
        )

    def _fit(self, run: Settings, folder: Path, label: str) -> tuple[KCM, History]:
        gc.collect()  # Earlier runs' models are held in reference cycles.
        base, compiled = self._build(run)
        model = self._wrapped(base, run)
        model.compile(**compiled)
        logs = model.fit(
            self._batches("train", run.batch_size, run.seed),
            epochs=run.epochs,
            validation_data=self.held_out["validation"],
            callbacks=[
                keras.callbacks.TerminateOnNaN(),
                *callbacks.for_one_fit(self._callbacks, folder),
            ],
            class_weight=self._class_weight,
            shuffle=False,
            verbose=0,
        ).history
        model.reset_metrics()
        if not all(np.isfinite(weight).all() for weight in model.get_weights()) or not np.isfinite(
            logs["loss"][-1]
        ):
            raise UsageError(
                f"The loss of {label} became NaN or infinite. Lower the learning rate, or leave "
                "that candidate out."
            )
        history: History = [{"epoch": index + 1} for index in range(len(logs["loss"]))]
        for name, values in logs.items():
            for epoch, value in zip(history, values, strict=False):
                if np.size(value) == 1 and np.isfinite(value).all():
                    key = f"validation_{name[4:]}" if name.startswith("val_") else name
                    epoch[key] = np.asarray(value).item()
        return model, history


def _digest(optimizer: keras.Optimizer, model: keras.Model) -> str:
    """Its config leaves out a schedule's code, and the weights that it spares."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    config = {key: value for key, value in inner.get_config().items() if key != "name"}
    schedules = [part for part in vars(inner).values() if isinstance(part, LearningRateSchedule)]
    flags, names = decay_exclusions(inner, model.weights)
    spared = flags, sorted("|".join(names).split("|"))
    return digests.digest(config, spared, digests.of_code([type(inner), *schedules]))
