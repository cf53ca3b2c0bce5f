"""From settings to a compiled model."""

from typing import Any

import keras
import numpy as np

from keras_kcm import applications, noise
from keras_kcm._keras_internals import variable_index
from keras_kcm.experiments.dataset import Split
from keras_kcm.experiments.settings import Settings
from keras_kcm.layers import Mixup
from keras_kcm.models import KCM

_LAYER_OPTIONS = ["num_samples", "gradient_samples", "inference_samples", "sampling"]
_LAYER_OPTIONS += ["share_noise", "inference", "chunk_size"]


def channel_statistics(split: Split) -> dict[str, list[float]]:
    """The mean and standard deviation of each channel or feature."""
    total = squares = np.zeros(split.x.shape[-1])
    shift = split.inputs(0).reshape(-1, len(total))[0].astype(np.float64)
    for start in range(0, len(split), 1000):
        values = split.inputs(slice(start, start + 1000)).reshape(-1, len(total)) - shift
        total, squares = total + values.sum(0), squares + np.square(values).sum(0)
    count = split.x.size // len(total)
    std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
    return {"mean": (shift + total / count).tolist(), "std": np.where(std > 0, std, 1).tolist()}


def build_model(
    settings: Settings,
    example_shape: tuple[int, ...],
    num_classes: int,
    statistics: dict[str, list[float]],
    *,
    for_training: bool = True,
) -> KCM:
    """The model takes unnormalised inputs. The one that is saved is plain float32."""
    keras.utils.set_random_seed(settings.seed)  # Every rule starts from the same weights.
    options: dict[str, Any] = dict(statistics)
    if settings.model != "mlp":
        options["synchronized"] = settings.sync_batch_norm and for_training
    policy = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy(settings.precision if for_training else "float32")
    try:
        base = getattr(applications, str(settings.model))(example_shape, num_classes, **options)
    finally:
        keras.mixed_precision.set_global_policy(policy)

    mixup = None
    if settings.mixes:
        mixup = Mixup(settings.alpha, mix=settings.mix, seed=settings.seed + 1)
    if not settings.smooths:
        return KCM(base, mixup=mixup, seed=settings.seed)
    scale: Any = settings.noise
    if settings.noise_units == "normalised":
        scale = scale * np.array(statistics["std"])
    family = getattr(noise, settings.noise_family.capitalize())
    layer_options = {name: getattr(settings, name) for name in _LAYER_OPTIONS}
    return KCM(base, family(scale), mixup=mixup, seed=settings.seed, **layer_options)


def uses_one_hot(settings: Settings) -> bool:
    return settings.mixes and settings.mix == "labels"


def compile_for_training(model: KCM, settings: Settings, steps_per_epoch: int) -> None:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if uses_one_hot(settings):
        loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    model.compile(_optimizer(settings, steps_per_epoch), loss, metrics=["accuracy"])
    model.optimizer.build(model.trainable_variables)


def _optimizer(settings: Any, steps_per_epoch: int) -> keras.Optimizer:
    rate, steps = settings.learning_rate, settings.epochs * steps_per_epoch
    if settings.optimizer == "sgd":
        schedule = keras.optimizers.schedules.PiecewiseConstantDecay(
            [steps // 2 - 1, steps * 3 // 4 - 1], [rate, rate / 10, rate / 100]
        )
        return TorchSGD(schedule, settings.weight_decay)
    warmup = steps * 15 // 100
    schedule = keras.optimizers.schedules.CosineDecay(
        rate / 25, max(steps - warmup, 1), warmup_target=rate, warmup_steps=max(warmup, 1)
    )
    optimizer = keras.optimizers.AdamW(schedule, weight_decay=settings.weight_decay)
    optimizer.exclude_from_weight_decay(var_names=["beta", "bias", "gamma"])
    return optimizer


class TorchSGD(keras.optimizers.Optimizer):
    """SGD with momentum 0.9 as PyTorch has it, which the KCM paper's recipe uses.

    Weight decay is added to every gradient ahead of the momentum, and the learning rate multiplies
    the velocity afterwards. Keras's SGD differs in both.
    """

    def __init__(self, learning_rate: Any, decay: float) -> None:
        super().__init__(learning_rate=learning_rate, name="torch_sgd")
        self.coupled_decay = decay

    def build(self, variables: Any) -> None:
        if not self.built:
            super().build(variables)
            self.velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        velocity = self.velocities[variable_index(self, variable)]
        step = 0.9 * velocity + gradient + self.coupled_decay * variable
        self.assign(velocity, step)
        self.assign_sub(variable, keras.ops.cast(learning_rate, variable.dtype) * step)
