"""The one call of `fit`, and the history that it leaves."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.errors import UsageError
from keras_kcm._data import pipeline
from keras_kcm._data.dataset import Split
from keras_kcm._runs.callbacks import AsTheirModel
from keras_kcm._runs.folder.run_folder import Epoch, History
from keras_kcm._runs.run import Run
from keras_kcm._runs.settings import Settings
from keras_kcm.models import KCM


def state_of(model: KCM) -> list[keras.Variable]:
    return [*model.variables, *model.optimizer.variables]


def fit(
    run: Run,
    model: KCM,
    history: History,
    folder: Path,
    after_steps: Callable[[int], object],
    after_an_epoch: Callable[[], None],
) -> None:
    """Trains the epochs that `history` lacks, and adds them. Callbacks write into `folder`."""
    settings, problem = run.settings, run.problem
    if _is_over(run, history):  # It was killed after its last checkpoint.
        model.optimizer.finalize_variable_values(model.trainable_weights)
        return
    if problem.fit.callbacks.given or not isinstance(problem.examples.splits["train"], Split):
        # Only for the user's code, since TensorFlow then optimises every graph again.
        keras.utils.set_random_seed(settings.seed)
    splits, left = problem.examples.splits, range(len(history), run.last_epoch)
    options = {name: getattr(settings, name) for name in ("pad", "flip", "reflect", "alternate")}
    validation: dict[str, Any] = {}
    if "validation" in splits and run.scored(model) is model:
        validation["validation_data"] = _batches(run, "validation", problem.evaluation_batch)
        validation["validation_steps"] = pipeline.num_steps(
            splits["validation"], problem.evaluation_batch
        )
        validation["validation_freq"] = settings.evaluate_every
    with problem.fit.callbacks.for_one_fit(folder) as theirs:
        callbacks = [*theirs, _Recorder(run, history, after_steps, after_an_epoch)]
        sizes = {"verbose": 0, "epochs": settings.epochs, "steps": run.steps}
        model.fit(
            _batches(run, "train", settings.batch_size, seed=settings.seed, epochs=left, **options),
            initial_epoch=left.start,
            epochs=left.stop,
            steps_per_epoch=pipeline.num_steps(splits["train"], settings.batch_size),
            callbacks=keras.callbacks.CallbackList(
                callbacks, add_history=True, model=AsTheirModel(model, folder), **sizes
            ),
            class_weight=problem.fit.class_weight,
            shuffle=False,
            verbose=0,
            **validation,
        )
    model.reset_metrics()


def evaluate(run: Run, model: KCM, name: str) -> Epoch:
    size = run.problem.evaluation_batch
    steps = pipeline.num_steps(run.problem.examples.splits[name], size)
    batches = _batches(run, name, size)
    logs = run.scored(model).evaluate(batches, steps=steps, verbose=0, return_dict=True)
    return _plain({f"{name}_{key}": value for key, value in logs.items()})


def since_best(history: History) -> int:
    losses = [epoch.get("validation_loss", math.inf) for epoch in history]
    return len(history) - 1 - int(np.argmin(losses))


def summary(epoch: Epoch, epochs: int) -> str:
    scores = "".join(f"  {k} {v:.4f}" for k, v in epoch.items() if k.endswith("accuracy"))
    start = f"epoch {epoch['epoch']}/{epochs}  loss {epoch['loss']:.4f}"
    return f"{start}{scores}  {epoch['seconds']:.1f} s"


def is_tested_after(settings: Settings, epoch: int) -> bool:
    """Whether a command scores the test examples after this epoch, counted from 1."""
    is_late = epoch > settings.all_epochs - settings.last_epochs
    return (is_late or epoch % settings.evaluate_every == 0) and not settings.patience


def _is_over(run: Run, history: History) -> bool:
    patience = run.settings.patience
    stalled = patience and history and since_best(history) >= patience
    return bool(stalled) or len(history) >= run.last_epoch


def _batches(run: Run, name: str, size: int, **options: Any) -> tf.data.Dataset:
    def make(context: tf.distribute.InputContext | None = None) -> tf.data.Dataset:
        return run.batches(name, size, context=context, **options)

    problem = run.problem
    # Keras divides a user's set among the replicas, and weighs the classes only in a whole one.
    is_whole = problem.fit.class_weight or not isinstance(problem.examples.splits[name], Split)
    if problem.devices.replicas == 1 or is_whole:
        return make()
    return problem.devices.strategy.distribute_datasets_from_function(make)


def _plain(logs: dict[str, Any]) -> Epoch:
    """The entries that are one finite number."""
    found = {name: np.asarray(value) for name, value in logs.items()}
    numbers = {k: v.item() for k, v in found.items() if v.size == 1 and v.dtype.kind in "fiu"}
    return {name: value for name, value in numbers.items() if math.isfinite(value)}


class _Recorder(keras.callbacks.Callback):
    """It comes after the user's callbacks, and stops at the first loss that is not finite."""

    def __init__(
        self,
        run: Run,
        history: History,
        after_steps: Callable[[int], object],
        after_an_epoch: Callable[[], None],
    ) -> None:
        super().__init__()
        self._run, self._history = run, history
        self._after_steps, self._after_an_epoch = after_steps, after_an_epoch
        self._optimizer = getattr(run.problem.start.model_of(run.settings.seed), "optimizer", None)

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._start = self._last_step = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
        if not math.isfinite(logs["loss"]):
            self.model.stop_training = True
        self._after_steps(self.model.steps_per_execution)
        self._last_step = time.perf_counter()

    def on_epoch_end(self, index: int, logs: dict[str, Any]) -> None:
        run, settings = self._run, self._run.settings
        names = {key: f"validation_{key[4:]}" if key[:4] == "val_" else key for key in logs}
        epoch = {"epoch": index + 1, **_plain({names[key]: logs[key] for key in logs})}
        weights = self.model.trainable_weights
        if "loss" not in epoch or not all(np.isfinite(weight.numpy()).all() for weight in weights):
            remedy = "a lower learning rate" + " or `precision=float32`" * (
                "16" in settings.precision
            )
            raise UsageError(
                f"The loss of the rule {settings.rule} became NaN or infinite in epoch "
                f"{index + 1}. Any earlier checkpoint is kept. Try {remedy}, with another `out`."
            )
        epoch["train_seconds"] = self._last_step - self._start
        if "validation" in run.problem.examples.splits and run.scored(self.model) is not self.model:
            epoch |= evaluate(run, self.model, "validation")
        if not run.problem.in_python and is_tested_after(settings, index + 1):
            epoch |= evaluate(run, self.model, "test")
        self._history.append(epoch | {"seconds": time.perf_counter() - self._start})
        self._after_an_epoch()
        theirs = run.problem.start.model_of(settings.seed)  # A callback may hold it.
        if getattr(theirs, "optimizer", None) is not self._optimizer:
            raise UsageError("A callback compiled the model that it holds. Compile `self.model`.")
        if _is_over(run, self._history) or theirs.stop_training:
            self.model.stop_training = True
