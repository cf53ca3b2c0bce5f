"""From settings to a compiled model."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_kcm import applications, noise
from keras_kcm._adapters.unwrap import base_and_noise
from keras_kcm._core.errors import refusals
from keras_kcm._core.moments import Moments
from keras_kcm._core.types import Tensors
from keras_kcm._runs import pretrained, start
from keras_kcm._runs.optimizers.muon import Muon
from keras_kcm._runs.optimizers.torch_sgd import TorchSGD
from keras_kcm._runs.options import Options
from keras_kcm._runs.settings import OPTIONS, SMOOTHING, Settings
from keras_kcm._runs.task import Task
from keras_kcm.layers import Mixup
from keras_kcm.layers._network.preprocessor import has_preprocessor
from keras_kcm.models import KCM
from keras_kcm.noise import config as noise_config

# Those that `KCM` takes as they are. The others make its noise.
_LAYER_OPTIONS = [
    name for name in OPTIONS if OPTIONS[name].group == SMOOTHING and not name.startswith("noise")
]
_AT_INFERENCE = ("inference_samples", "inference", "chunk_size")
_NUM_VIEWS = 6


def channel_statistics(split: Any) -> dict[str, list[float]]:
    """The mean and standard deviation of each channel or feature."""
    moments = Moments(split.x.shape[-1] if split.x.ndim > 1 else 1)
    for row in range(0, len(split), 250):
        moments.add(split.inputs(slice(row, row + 250)).reshape(-1, len(moments.count)))
    std = moments.std
    return {"mean": moments.mean.tolist(), "std": np.where(std > 0, std, 1).tolist()}


def wrap(
    base: keras.Model, settings: Settings, unit: Tensors, *, for_training: bool = False
) -> KCM:
    """`unit` is what `settings.noise` multiplies: one for each input, or None to leave it alone."""

    def scaled(factor: Any) -> noise.Noise | None:
        return None if factor is None else _noise_class(settings)(settings.noise * factor)

    mixup, seed = None, settings.seed + 1
    if settings.custom_mixup:
        mixup = keras.saving.deserialize_keras_object(settings.custom_mixup)
        mixup = type(mixup).from_config(mixup.get_config() | {"seed": seed})
    elif settings.mixes:
        mixing: Options = {"mix": settings.mix, "per_example": settings.mix_per_example}
        mixup = Mixup(settings.alpha, **mixing, seed=seed)
    options = _layer_options(settings)
    with refusals():
        smoothing = noise_config.deserialize(settings.custom_noise)
        if settings.smooths and settings.noise:
            added = keras.tree.map_structure(scaled, unit)
            smoothing = noise.Compose(smoothing, added) if smoothing else added
        if settings.views and not for_training:  # The scores between epochs do without them.
            views = noise.Flip("channels_last"), noise.Shift(1, "channels_last")
            options["inference_noise"] = noise.Compose(
                *views, options.get("inference_noise", smoothing)
            )
            options["inference_samples"] = options.get("inference_samples") or _NUM_VIEWS
        if settings.inference_only:
            options = {name: options[name] for name in _AT_INFERENCE} | {
                "inference_noise": smoothing
            }
            options["inference_samples"] = options["inference_samples"] or settings.num_samples
            smoothing = None
        at = settings.at if settings.rule != "erm" else None
        options |= {"outputs": settings.outputs, "early_exit": settings.early_exit}
        return KCM(base, smoothing, mixup=mixup, seed=settings.seed, at=at, **options)


def check_smoothing(settings: Settings) -> None:
    """Raises if `KCM` would refuse these options, without building a network."""
    if settings.smooths:
        with refusals():
            KCM(keras.layers.Identity(), 1.0, **_layer_options(settings))


def own_network(settings: Settings, example_shape: tuple[int, ...]) -> keras.Model:
    """That in the user's file, as a model of the examples that the commands read."""
    model = base_and_noise(start.load(Path(settings.model), compile=False))[0]
    if model.name == pretrained.NAME and settings.keep_weights:
        pretrained.hold_still(model)
    if settings.pixel_max != "255":
        return model
    pixels = keras.Input(example_shape, name="image")
    x = keras.layers.Rescaling(255.0)(pixels)
    return keras.Model(pixels, model(model.preprocessor(x) if has_preprocessor(model) else x))


def application(
    settings: Settings,
    example_shape: tuple[int, ...],
    outputs: int,
    statistics: dict[str, list[float]],
    for_training: bool,
) -> keras.Model:
    options: Options = dict(statistics)
    if settings.model != "mlp":
        options["synchronized"] = settings.sync_batch_norm and for_training
    policy = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy(settings.precision if for_training else "float32")
    try:
        with refusals():
            return getattr(applications, settings.model)(example_shape, outputs, **options)
    finally:
        keras.mixed_precision.set_global_policy(policy)


def _noise_class(settings: Settings) -> type:
    return getattr(noise, settings.noise_family.capitalize())


def _layer_options(settings: Settings) -> Options:
    options = {name: getattr(settings, name) for name in _LAYER_OPTIONS if settings.smooths}
    if options.get("inference") == "none":
        options |= {"inference": "fixed", "inference_noise": None}
    return options


def compile_for_training(model: KCM, settings: Settings, task: Task, steps_per_epoch: int) -> None:
    model.compile(optimizer(settings, steps_per_epoch), task.loss(), metrics=[task.metric()])
    model.optimizer.build(model.trainable_variables)


def compile_for_evaluation(model: KCM, task: Task) -> None:
    loss = dataclasses.replace(task, one_hot=False, smoothing=0.0).loss()
    metrics = ["accuracy"] if task.outputs > 1 or not task.logits else None
    model.compile("sgd", loss, metrics=metrics)  # An optimiser with no state.
    model.optimizer.build(model.trainable_variables)


def optimizer(settings: Settings, steps_per_epoch: int) -> keras.Optimizer:
    rate, steps = settings.learning_rate, settings.epochs * steps_per_epoch
    if settings.optimizer == "adam":
        return keras.optimizers.Adam(rate, epsilon=1e-8, weight_decay=settings.weight_decay or None)
    if settings.optimizer == "sgd":
        schedule = keras.optimizers.schedules.PiecewiseConstantDecay(
            [steps // 2 - 1, steps * 3 // 4 - 1], [rate, rate / 10, rate / 100]
        )
        return TorchSGD(schedule, settings.weight_decay)
    if settings.optimizer == "muon":
        schedule = keras.optimizers.schedules.PolynomialDecay(rate, steps, end_learning_rate=0.0)
        return Muon(schedule, settings.weight_decay)
    warmup = steps * 15 // 100
    schedule = keras.optimizers.schedules.CosineDecay(
        rate / 25, max(steps - warmup, 1), warmup_target=rate, warmup_steps=max(warmup, 1)
    )
    adamw = keras.optimizers.AdamW(schedule, weight_decay=settings.weight_decay)
    adamw.exclude_from_weight_decay(var_names=["beta", "bias", "gamma"])
    return adamw
