"""Trains a run, from its folder's last checkpoint to a finished folder."""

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

from keras_kcm._core import files
from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._core.progress import on_terminal, progress, say
from keras_kcm._data import pipeline
from keras_kcm._data.dataset import Split
from keras_kcm._reports.rows import RULES
from keras_kcm._runs import recipe, replacement, tensorboard
from keras_kcm._runs.run import Run
from keras_kcm._runs.run_folder import Epoch, History, RunFolder
from keras_kcm._runs.settings import Settings
from keras_kcm.models import KCM

_EVALUATION_BATCH = 256


def train(
    run: Run,
    folder: RunFolder,
    *,
    overwrite: bool = False,
    verbose: bool = True,
    log_epochs: bool = True,
) -> Json | None:
    """Trains, or resumes, the run in `folder`. Returns its result; None on other workers."""
    is_chief = run.devices.is_chief
    verbose = verbose and is_chief
    with files.locked(folder.path) if is_chief else contextlib.nullcontext():
        if folder.successor.finished and is_chief:
            replacement.complete(folder, verbose)
        if overwrite:
            place, resumes = replacement.workplace(folder, run.identity)
        else:
            folder.check_resumable(run.identity)
            place, resumes = folder, folder.begun
            if resumes and run.own and "model_computation" not in folder.record():
                _require_the_stored_loss(run, folder)
        if overwrite or not folder.finished:
            with run.devices.watching_workers():
                _fit(run, folder, place, resumes, verbose, log_epochs)
        if not is_chief:
            return None
        if folder.successor.finished:
            replacement.complete(folder, verbose)
        folder.checkpoint_file.unlink(missing_ok=True)
        return folder.result()


def _fit(
    run: Run, folder: RunFolder, place: RunFolder, resumes: bool, verbose: bool, log_epochs: bool
) -> None:
    """Trains in `place`, which is `folder` or its successor."""
    settings, devices = run.settings, run.devices
    gc.collect()  # Earlier runs' models are held in reference cycles.
    with devices.strategy.scope():
        model = run.build(for_training=True)
        recipe.compile_for_training(model, settings, run.task, run.steps)
        best = [keras.Variable(w) for w in model.get_weights()] if settings.patience else []
        state = [*model.variables, *model.optimizer.variables, *best]
        history = place.load_checkpoint(state) if resumes else []
    if not devices.agree(len(history)):
        raise UsageError("The workers found different checkpoints. Put `out` on a shared disk.")
    if devices.is_chief:
        if not resumes:
            say(f"Dropping the unfinished {folder.successor.path}.", folder.successor.begun)
            replacement.discard(folder)
        _write_record(run, place, bool(history))
    say(f"Resuming {folder.path} after epoch {len(history)}.", verbose and bool(history))

    title = f"{RULES[settings.rule]}, seed {settings.seed}"
    total, done = settings.epochs * run.steps, len(history) * run.steps
    log = tensorboard.log(place.tensorboard_folder, history)
    with (
        progress(total, title, " steps", verbose and on_terminal(), done) as bar,
        log if devices.is_chief else contextlib.nullcontext(lambda epoch: None) as write,
    ):
        while not _is_over(settings, history):
            history.append(_epoch(run, model, len(history), _EachStep(bar)))
            if best and not _epochs_since_best(history):
                for variable, weight in zip(best, model.get_weights(), strict=True):
                    variable.assign(weight)
            if devices.is_chief:
                place.save_checkpoint(state, history)
            write(history[-1])
            say(_summary(history[-1], settings.epochs), verbose and log_epochs)
    if devices.is_chief:
        if best:
            model.set_weights([variable.numpy() for variable in best])
        served = _served(run, model)
        if place is folder and folder.model_file.exists():  # Put there since the run began.
            replacement.set_aside(folder, [folder.model_file], verbose)
        place.finish(served, history, _result(run, served, history))


def _require_the_stored_loss(run: Run, folder: RunFolder) -> None:
    """A record may not say what its model computes. Its weights must then score as they did."""
    with run.devices.strategy.scope():
        model = run.build(for_training=True)
        recipe.compile_for_training(model, run.settings, run.task, run.steps)
        if folder.finished:
            history = folder.history()
            trained = run.build(for_training=True)
            trained.load_weights(folder.model_file)
            model.set_weights(trained.get_weights())
        else:
            history = folder.load_checkpoint([*model.variables, *model.optimizer.variables])
    if history:
        # Fresh draws give another loss at each pass.
        tolerance = 1e-3 if run.settings.inference == "fixed" else 0.1
        loss = _evaluate(run, model, "test")["test_loss"]
        if not math.isclose(loss, history[-1]["test_loss"], rel_tol=tolerance):
            raise UsageError(
                f"`model` is no longer the one that {folder.path} trained. Choose another `out`, "
                "or pass `overwrite=True`."
            )


def _write_record(run: Run, place: RunFolder, has_trained: bool) -> None:
    """A resumed run keeps its record, with its present paths and names, and all its devices."""
    record = run.record
    if has_trained:
        before = place.record()
        names = before.get("devices", {}).get("names", []) + record["devices"]["names"]
        devices = record["devices"] | {"names": list(dict.fromkeys(names))}
        record = before | {"settings": record["settings"], "devices": devices}
        record["data"]["class_names"] = run.data.class_names
    place.path.mkdir(exist_ok=True)
    files.write_json(place.record_file, record)


def _epochs_since_best(history: History) -> int:
    return len(history) - 1 - int(np.argmin([epoch["validation_loss"] for epoch in history]))


def _is_over(settings: Settings, history: History) -> bool:
    stalled = settings.patience and history and _epochs_since_best(history) >= settings.patience
    return bool(stalled) or len(history) >= settings.epochs


def _batches(run: Run, split: Split, batch_size: int, **options: Any) -> tf.data.Dataset:
    def make(context: tf.distribute.InputContext | None = None) -> tf.data.Dataset:
        return pipeline.batches(
            split, batch_size, encode=run.task.encode, context=context, **options
        )

    if run.devices.replicas == 1:
        return make()
    return run.devices.strategy.distribute_datasets_from_function(make)


def _epoch(run: Run, model: KCM, index: int, callback: keras.callbacks.Callback) -> Epoch:
    settings, start = run.settings, time.perf_counter()
    augment = {name: getattr(settings, name) for name in ("pad", "flip", "reflect", "alternate")}
    augment["seed"] = settings.seed, index
    logs = model.fit(
        _batches(run, run.train, settings.batch_size, **augment),
        initial_epoch=index,
        epochs=index + 1,
        steps_per_epoch=run.steps,
        shuffle=False,
        verbose=0,
        callbacks=[callback],
    ).history
    epoch = {"epoch": index + 1, **{name: float(values[0]) for name, values in logs.items()}}
    epoch["train_seconds"] = time.perf_counter() - start
    for name in evaluated_after(settings, index + 1):
        epoch |= _evaluate(run, model, name)
    epoch["seconds"] = time.perf_counter() - start
    if not all(np.isfinite(value).all() for value in (*epoch.values(), *model.get_weights())):
        kept = f"The checkpoint of epoch {index} is kept." if index else "No epoch had finished."
        remedy = "a lower `learning_rate`" + " or `precision=float32`" * (
            "16" in settings.precision
        )
        raise UsageError(
            f"The loss became NaN or infinite in epoch {index + 1}. {kept} Try {remedy}, with "
            "another `out`."
        )
    return epoch


def _evaluate(run: Run, model: KCM, name: str) -> Epoch:
    split = run.held_out[name]
    steps = pipeline.num_steps(split, _EVALUATION_BATCH)
    batches = _batches(run, split, _EVALUATION_BATCH)
    logs = model.evaluate(batches, steps=steps, verbose=0, return_dict=True)
    return {f"{name}_{key}": np.asarray(value).item() for key, value in logs.items()}


def evaluated_after(settings: Settings, epoch: int) -> list[str]:
    """The held-out splits that are scored after this epoch, counted from 1."""
    if settings.patience:
        return ["validation"]
    if epoch % settings.evaluate_every == 0:
        return ["test", "validation"] if settings.validation else ["test"]
    return ["test"] if epoch > settings.epochs - settings.last_epochs else []


def _summary(epoch: Epoch, epochs: int) -> str:
    scores = "".join(f"  {k} {v:.4f}" for k, v in epoch.items() if k.endswith("accuracy"))
    start = f"epoch {epoch['epoch']}/{epochs}  loss {epoch['loss']:.4f}"
    return f"{start}{scores}  {epoch['seconds']:.1f} s"


def _served(run: Run, trained: KCM) -> KCM:
    """The model as it is saved: on one device, in float32, and ready to evaluate."""
    served = run.build(for_training=False)
    served.base.set_weights(trained.base.get_weights())  # Its offsets follow from the seed.
    loss = dataclasses.replace(run.task, one_hot=False, smoothing=0.0).loss()
    metrics = ["accuracy"] if run.task.outputs > 1 or not run.task.logits else None
    served.compile("sgd", loss, metrics=metrics)  # An optimiser with no state.
    served.optimizer.build(served.trainable_variables)
    return served


def _result(run: Run, served: KCM, history: History) -> Json:
    result: Json = {"format_version": files.FORMAT_VERSION}
    result |= {name: getattr(run.settings, name) for name in ("rule", "model", "epochs", "seed")}
    for name, split in run.held_out.items():
        outputs = served.predict(pipeline.batches(split, _EVALUATION_BATCH), verbose=0)
        result[f"{name}_accuracy"] = float(np.mean(run.task.classes(outputs) == split.y))
        result[f"{name}_examples"] = len(split)
    for name in ("train_seconds", "seconds"):
        result[name] = sum(epoch[name] for epoch in history)
    return result


class _EachStep(keras.callbacks.Callback):
    """Advances the bar, and stops the epoch at the first loss that is not finite."""

    def __init__(self, bar: tqdm) -> None:
        super().__init__()
        self._bar = bar

    def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
        if not math.isfinite(logs["loss"]):
            self.model.stop_training = True
        self._bar.set_postfix(loss=logs["loss"], refresh=False)
        self._bar.update()
