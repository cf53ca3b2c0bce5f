"""Trains a run with Keras's `fit`, from its folder's last checkpoint to a finished folder."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import FORMAT_VERSION, Json
from keras_kcm._core.progress import on_terminal, progress, say
from keras_kcm._reports.rows import RULES
from keras_kcm._runs import epochs, fine_tuning, identity
from keras_kcm._runs.folder import replacement, tensorboard
from keras_kcm._runs.folder.run_folder import History, RunFolder
from keras_kcm._runs.run import Run
from keras_kcm.models import KCM


def train(
    run: Run,
    folder: RunFolder,
    *,
    overwrite: bool = False,
    verbose: bool = True,
    advance: Callable[[float], object] | None = None,
    like: RunFolder | None = None,
) -> Json | None:
    """Trains, or resumes, the run in `folder`. Returns its result; None on other workers.

    Args:
        advance: Is told each step's share of the run. Without it, the run shows its own progress.
        like: A finished run whose weights this one takes, since it differs only at inference.
    """
    devices = run.problem.devices
    verbose = verbose and devices.is_chief
    with folder.locked() if devices.is_chief else contextlib.nullcontext():
        if folder.successor.finished and devices.is_chief:
            replacement.complete(folder, verbose)
        if overwrite:
            place, resumes = replacement.workplace(folder, run.identity)
        else:
            check(run, folder)
            place, resumes = folder, folder.begun
        if overwrite or not folder.finished:
            if devices.is_chief and not resumes:
                say(f"Dropping the unfinished {folder.successor.path}.", folder.successor.begun)
                replacement.discard(folder)
                place.checkpoint_file.unlink(missing_ok=True)
            if like is None and run.settings.epochs:
                with devices.watching_workers():
                    served, history = _fit(run, place, resumes, verbose, advance)
            elif devices.is_chief:
                _write_record(run, place, has_trained=False)
                if like is None:
                    run.problem.start.reset(run.settings.seed)
                served = run.for_serving(like.trained_file if like else None)
                history = like.history() if like else []
            if devices.is_chief:
                files = _model_files(run, place, served)
                place.set_aside(place.foreign(files), verbose)  # Put there since the run began.
                place.finish(served, files, history, _result(run, served, history))
        if not devices.is_chief:
            return None
        if folder.successor.finished:
            replacement.complete(folder, verbose)
        if not folder.foreign([folder.checkpoint_file]):
            folder.checkpoint_file.unlink(missing_ok=True)
        return folder.result()


def check(run: Run, folder: RunFolder) -> None:
    """Raises unless the folder is free, or holds this run.

    A record of an earlier release or of another Keras does not say what a user's model computes.
    The stored weights must then score in it as they did.
    """
    folder.check_resumable(run.identity)
    problem = run.problem
    is_open = folder.begun and problem.is_own and identity.MODEL not in folder.record()["identity"]
    if not is_open or problem.is_verified or not run.settings.epochs:
        return
    folder.read_checkpoint()  # A damaged one says nothing of the model.
    model = run.for_training()
    frozen = [weight.numpy() for weight in _frozen(model.base)]
    try:
        if folder.finished:
            history, weights = folder.history(), run.for_serving(folder.trained_file).base
            model.base.set_weights(weights.get_weights())
        elif not (history := folder.load_checkpoint(epochs.state_of(model))):
            return
        name = "test" if "test_loss" in history[-1] else "validation"
        loss = epochs.evaluate(run, model, name)[f"{name}_loss"]
    except ValueError:  # The weights do not fit it.
        history, name, loss = [], "", math.nan
    tolerance = 0.1 if run.settings.inference == "random" else 1e-3  # Fresh draws differ.
    losses = [epoch.get(f"{name}_loss", math.nan) for epoch in history]
    is_same = all(map(np.array_equal, frozen, _frozen(model.base)))
    problem.is_verified = is_same and any(math.isclose(loss, x, rel_tol=tolerance) for x in losses)
    if not problem.is_verified:
        raise UsageError(
            f"`model` is no longer the one that {folder.path} trained. Choose another `out`, or "
            "pass `overwrite=True`."
        )


def _frozen(model: keras.Model) -> list[keras.Variable]:
    return [weight for layer in model.layers if not layer.trainable for weight in layer.weights]


def _fit(
    run: Run,
    place: RunFolder,
    resumes: bool,
    verbose: bool,
    advance: Callable[[float], object] | None,
) -> tuple[KCM, History]:
    """Returns the model as it is served; on other workers, as it was trained."""
    settings, problem, devices = run.settings, run.problem, run.problem.devices
    done = len(place.read_checkpoint()[1]) if resumes and settings.unfreeze_epochs else 0
    stages = [stage for stage in fine_tuning.stages(run) if stage.last_epoch >= done]
    model = stages[0].for_training()
    with devices.strategy.scope():
        best = [keras.Variable(w) for w in model.get_weights()] if settings.patience else []
    history = place.load_checkpoint([*epochs.state_of(model), *best]) if resumes else []
    if not devices.agree(len(history)):
        raise UsageError("The workers found different checkpoints. Put `out` on a shared disk.")
    if devices.is_chief:
        _write_record(run, place, bool(history))
    say(f"Resuming {place.path} after epoch {len(history)}.", verbose and bool(history))
    # A checkpoint would lack what a user's callbacks remember, so such a run starts again.
    is_resumable = devices.is_chief and problem.fit.is_kept and not problem.fit.callbacks.given

    def after_an_epoch() -> None:
        if best and not epochs.since_best(history):
            for variable, weight in zip(best, model.get_weights(), strict=True):
                variable.assign(weight)
        if is_resumable:
            tensorboard.log(place, history, len(history) - 1)
            place.save_checkpoint([*epochs.state_of(model), *best], history)
        say(epochs.summary(history[-1], settings.all_epochs), verbose and not advance)

    title, total = f"{RULES[settings.rule]}, seed {settings.seed}", settings.all_epochs * run.steps
    is_shown = verbose and on_terminal() and not advance
    with progress(total, title, " steps", is_shown, len(history) * run.steps) as bar:
        step = (lambda count: advance(count / total)) if advance else bar.update
        for stage in stages:
            model = model if stage is stages[0] else stage.for_training()
            epochs.fit(stage, model, history, place.callbacks_folder, step, after_an_epoch)
    if not devices.is_chief:
        return model, history
    if problem.fit.is_kept and not is_resumable:
        tensorboard.log(place, history, 0)
    if best:
        model.set_weights([variable.numpy() for variable in best])
    served = run.for_serving()
    if served.base is not (trained := problem.base_of(settings.seed)):
        served.base.set_weights(trained.get_weights())
    return served, history


def _write_record(run: Run, place: RunFolder, has_trained: bool) -> None:
    """A resumed run keeps its record, with its present paths and names, and all its devices."""
    record = run.record
    if has_trained:
        before = place.record()
        names = before.get("devices", {}).get("names", []) + record["devices"]["names"]
        devices = record["devices"] | {"names": list(dict.fromkeys(names))}
        before["data"]["class_names"] = record["data"]["class_names"]
        record = before | {"settings": record["settings"], "devices": devices}
    place.write_json(place.record_file, record)


def _model_files(run: Run, place: RunFolder, served: KCM) -> list[Path]:
    """A model from Python may hold custom code, and so its weights are always saved alone too."""
    fit = run.problem.fit
    if not run.problem.in_python:
        return [place.model_file]
    with contextlib.suppress(NotImplementedError):
        if fit.is_kept and not fit.is_compiled and keras.saving.serialize_keras_object(served):
            return [place.weights_file, place.model_file]
    return [place.weights_file]


def _result(run: Run, served: KCM, history: History) -> Json:
    problem = run.problem
    result: Json = {"format_version": FORMAT_VERSION}
    result |= {name: getattr(run.settings, name) for name in ("rule", "model", "epochs", "seed")}
    for name, split in problem.examples.held_out.items():
        if run.task and problem.examples.dataset and problem.fit.is_kept:
            classes = run.task.classes(fine_tuning.stages(run)[-1].outputs(served, name))
            result[f"{name}_accuracy"] = float(np.mean(classes == getattr(split, "y", None)))
        result[f"{name}_examples"] = problem.examples.rows(name)
    for name in ("train_seconds", "seconds"):
        result[name] = sum(epoch.get(name, 0) for epoch in history)
    return result
