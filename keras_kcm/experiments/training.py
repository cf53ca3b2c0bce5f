"""One training run, from settings to a finished run folder."""

import contextlib
import dataclasses
import gc
import math
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from keras_kcm.experiments import pipeline, recipe, run_folder, tensorboard
from keras_kcm.experiments.dataset import Dataset, Split
from keras_kcm.experiments.errors import RunError
from keras_kcm.experiments.heads import Head
from keras_kcm.experiments.own_model import OwnModel
from keras_kcm.experiments.run_folder import History, RunFolder
from keras_kcm.experiments.settings import LAST_EPOCHS, RULES, Settings
from keras_kcm.experiments.strategy import Devices
from keras_kcm.models import KCM

_EVALUATION_BATCH = 256


def train(
    settings: Settings,
    data: Dataset,
    folder: RunFolder,
    devices: Devices,
    *,
    own: OwnModel | None = None,
    overwrite: bool = False,
    log_epochs: bool = True,
) -> dict[str, Any] | None:
    """Trains, or resumes, the run in `folder`. Returns its result; None on other workers."""
    run = _Run(settings, data, devices, own)
    with run_folder.locked(folder.path) if devices.is_chief else contextlib.nullcontext():
        if not overwrite:
            folder.check_resumable(run.record)
            if folder.finished:
                return run_folder.read_json(folder.result_file)
        gc.collect()  # Earlier runs' models are held in reference cycles.
        with devices.strategy.scope():
            model = run.build(for_training=True)  # Bad settings fail here, before anything is lost.
            recipe.compile_for_training(model, run.settings, run.head, run.steps)
            best = [keras.Variable(w) for w in model.get_weights()] if settings.patience else []
            state = [*model.variables, *model.optimizer.variables, *best]
            history = [] if overwrite else folder.load_checkpoint(state)
        if not devices.agree(len(history)):
            raise RunError("The workers found different checkpoints. Put --out on a shared disk.")
        if devices.is_chief and not history:
            folder.clear()
            run_folder.write_json(folder.record_file, run.record)
        if devices.is_chief and history:
            tqdm.write(f"Resuming {folder.path} after epoch {len(history)}.")

        log = tensorboard.log(folder.tensorboard_folder, history)
        with (
            _Progress(run, len(history), log_epochs) as progress,
            log if devices.is_chief else contextlib.nullcontext(lambda row: None) as write,
        ):
            while not run.is_over(history):
                history.append(run.epoch(model, len(history), progress))
                if best and not _epochs_since_best(history):
                    for variable, weight in zip(best, model.get_weights(), strict=True):
                        variable.assign(weight)
                if devices.is_chief:
                    folder.save_checkpoint(state, history)
                write(history[-1])
                progress.report(history[-1])
        if not devices.is_chief:
            return None
        served, result = run.conclude([w.numpy() for w in best or model.weights], history)
        folder.finish(served, history, result)
        return result


def training_split(settings: Settings, data: Dataset) -> tuple[Split, dict[str, Split]]:
    """What a run trains on, and the held-out examples by name."""
    train, held_out = data.train, {"test": data.test.take(slice(settings.test_size))}
    if settings.train_size:
        if settings.train_size > len(train):
            raise RunError(
                f"--train-size is {settings.train_size}, but there are only {len(train)} "
                "training examples. Lower it."
            )
        train = train.take(slice(settings.train_size))
    if settings.validation:
        train, held_out["validation"] = train.hold_out(settings.validation)
    if len(np.unique(train.y)) < 2:
        raise RunError("The training examples are all of one class. Shuffle them, or use more.")
    return train, held_out


def _epochs_since_best(history: History) -> int:
    return len(history) - 1 - int(np.argmin([row["validation_loss"] for row in history]))


class _Run:
    def __init__(
        self, settings: Settings, data: Dataset, devices: Devices, own: OwnModel | None
    ) -> None:
        self.data, self.devices, self.own = data, devices, own
        self.train, self.held_out = training_split(settings, data)
        filled: Any = settings.with_defaults(data.example_shape, len(self.train))
        self.settings = filled
        self.steps = pipeline.num_steps(self.train, self.settings.batch_size)
        self.statistics = recipe.channel_statistics(self.train)
        if settings.mean and settings.std:
            self.statistics = {"mean": settings.mean, "std": settings.std}
        head = own.head if own else Head(1 if settings.hinge else len(data.class_names))
        one_hot = settings.mixes and settings.mix == "labels"
        self.head = dataclasses.replace(head, hinge=settings.hinge, one_hot=one_hot)
        self.record = {
            "format_version": run_folder.FORMAT_VERSION,
            "settings": dataclasses.asdict(self.settings),
            "data": {
                "fingerprint": data.fingerprint,
                "example_shape": data.example_shape,
                "class_names": data.class_names,
                "train_examples": len(self.train),
                **self.statistics,
            },
            "model_fingerprint": own.fingerprint if own else None,
            "replicas": devices.replicas,
            "versions": run_folder.versions(),
        }

    def build(self, *, for_training: bool) -> KCM:
        shape, outputs = self.data.example_shape, self.head.outputs
        return recipe.build_model(
            self.settings, shape, outputs, self.statistics, own=self.own, for_training=for_training
        )

    def is_over(self, history: History) -> bool:
        patience = self.settings.patience
        stalled = patience and history and _epochs_since_best(history) >= patience
        return bool(stalled) or len(history) >= self.settings.epochs

    def _batches(self, split: Split, batch_size: int, **options: Any) -> Any:
        def make(context: tf.distribute.InputContext | None = None) -> tf.data.Dataset:
            return pipeline.batches(
                split, batch_size, encode=self.head.encode, context=context, **options
            )

        if self.devices.replicas == 1:
            return make()
        return self.devices.strategy.distribute_datasets_from_function(make)

    def epoch(self, model: KCM, index: int, progress: keras.callbacks.Callback) -> dict[str, float]:
        settings, start = self.settings, time.perf_counter()
        augment = {"seed": (settings.seed, index), "pad": settings.pad, "flip": settings.flip}
        logs = model.fit(
            self._batches(self.train, settings.batch_size, **augment),
            initial_epoch=index,
            epochs=index + 1,
            steps_per_epoch=self.steps,
            shuffle=False,
            verbose=0,
            callbacks=[progress],
        ).history
        row = {"epoch": index + 1, **{name: float(values[0]) for name, values in logs.items()}}
        row["train_seconds"] = time.perf_counter() - start
        for name in self._evaluated_after(index + 1):
            split = self.held_out[name]
            steps = pipeline.num_steps(split, _EVALUATION_BATCH)
            batches = self._batches(split, _EVALUATION_BATCH)
            logs = model.evaluate(batches, steps=steps, verbose=0, return_dict=True)
            row |= {f"{name}_{key}": np.asarray(value).item() for key, value in logs.items()}
        row["seconds"] = time.perf_counter() - start
        _require_finite(index, [*row.values(), *model.get_weights()])
        return row

    def _evaluated_after(self, epoch: int) -> list[str]:
        if self.settings.patience:
            return ["validation"]
        if epoch % self.settings.evaluate_every == 0:
            return list(self.held_out)
        return ["test"] if epoch > self.settings.epochs - LAST_EPOCHS else []

    def conclude(self, weights: list[np.ndarray], history: History) -> tuple[KCM, dict[str, Any]]:
        """The model as it is saved, on one device and in float32, and that model's scores."""
        served = self.build(for_training=False)
        served.set_weights(weights)
        loss = dataclasses.replace(self.head, one_hot=False).loss()
        metrics = ["accuracy"] if self.head.outputs > 1 or not self.head.logits else None
        served.compile("sgd", loss, metrics=metrics)  # Ready to evaluate, with no state.
        served.optimizer.build(served.trainable_variables)
        result: dict[str, Any] = {"format_version": run_folder.FORMAT_VERSION}
        result |= {
            name: getattr(self.settings, name) for name in ("rule", "model", "epochs", "seed")
        }
        for name, split in self.held_out.items():
            outputs = served.predict(split.inputs(), batch_size=_EVALUATION_BATCH, verbose=0)
            result[f"{name}_accuracy"] = float(np.mean(self.head.classes(outputs) == split.y))
            result[f"{name}_examples"] = len(split)
        for name in ("train_seconds", "seconds"):
            result[name] = sum(row[name] for row in history)
        return served, result


def _require_finite(epoch: int, values: list[Any]) -> None:
    if not all(np.isfinite(value).all() for value in values):
        kept = f"The checkpoint of epoch {epoch} is kept." if epoch else "No epoch had finished."
        raise RunError(
            f"The loss became NaN or infinite in epoch {epoch + 1}. {kept} "
            "Try a lower --learning-rate or --precision float32, with another --out."
        )


class _Progress(keras.callbacks.Callback):
    """One bar for the whole run. It also stops the run at the first loss that is not finite."""

    def __init__(self, run: _Run, epochs_done: int, log_epochs: bool) -> None:
        super().__init__()
        self.epochs, self.epoch = run.settings.epochs, epochs_done
        self.log_epochs = log_epochs and run.devices.is_chief
        self.bar = tqdm(
            desc=f"{RULES[run.settings.rule]}, seed {run.settings.seed}",
            total=self.epochs * run.steps,
            initial=epochs_done * run.steps,
            unit="step",
            leave=False,
            disable=None if run.devices.is_chief else True,
        )

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not math.isfinite(logs["loss"]):
            self.model.stop_training = True
        self.bar.set_postfix(loss=logs["loss"], refresh=False)
        self.bar.update()

    def report(self, row: dict[str, float]) -> None:
        if self.log_epochs:
            scores = "".join(f"  {k} {v:.4f}" for k, v in row.items() if k.endswith("accuracy"))
            line = f"epoch {row['epoch']}/{self.epochs}  loss {row['loss']:.4f}{scores}"
            with tqdm.external_write_mode():
                print(f"{line}  {row['seconds']:.1f} s", flush=True)
