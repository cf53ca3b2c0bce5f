"""The KCM model: a kernel-convoluted network with Mixup in its training step."""

import warnings
from typing import Any, Self

import keras
import tensorflow as tf

from keras_kcm._core import arguments
from keras_kcm._core.keras_internals import BuildFromLocalBatch
from keras_kcm.export import FORMATS, export_model
from keras_kcm.layers import KernelConvoluted, Mixup, inspection
from keras_kcm.layers.mixup import Pairing, as_float
from keras_kcm.layers.reusable import as_layer
from keras_kcm.models import mixed_targets, replicas
from keras_kcm.noise import config as noise_config

_MODEL_OPTIONS = ("name", "trainable", "dtype")


@keras.saving.register_keras_serializable(package="keras_kcm")
class KCM(BuildFromLocalBatch):
    """Wraps a model so that `fit` runs Algorithm 1 of Kim et al. (AAAI 2021).

    A training step mixes the batch, averages `base` over `num_samples` noisy copies of it, and
    descends the compiled loss. `evaluate` and `predict` average too, but never mix. Training
    metrics are scored against each example's own label, which is the dominant one. With neither
    noise nor Mixup, it trains as `base` does.

    >>> base = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> model = KCM(base, noise=0.01, num_samples=5, mixup=1.0)
    >>> model.base is base, model.output_shape
    (True, (None, 3))

    Args:
        base: Any Keras model, or a loaded SavedModel. Its weights are shared, not copied.
        noise: As for `kcm.layers.KernelConvoluted`. None leaves Mixup alone.
        num_samples: N, the draws averaged in training.
        mixup: Mixup's alpha, a `kcm.layers.Mixup`, or None.
        **layer_options: The other arguments of `kcm.layers.KernelConvoluted`, and `name`. `seed`
            also seeds a Mixup given as a number.

    Attributes:
        base: The wrapped model.
        smoothed: The `KernelConvoluted` layer around it, which is all that inference uses.
        noise: The noise, or None.
        mixup: The `Mixup` layer, or None.
    """

    def __init__(
        self,
        base: keras.Layer,
        noise: Any = None,
        num_samples: int = 1,
        mixup: float | Mixup | None = None,
        **layer_options: Any,
    ) -> None:
        base = as_layer(base)
        inspection.require_layer("base", base)
        options = {key: layer_options.pop(key) for key in _MODEL_OPTIONS if key in layer_options}
        # Keras scales the loss for float16 only if the outermost model has that policy.
        super().__init__(**{"dtype": base.dtype_policy, "autocast": False, **options})
        self.supports_masking = True
        self.smoothed = KernelConvoluted(base, noise, num_samples, name="smoothed", **layer_options)
        if mixup is not None and not isinstance(mixup, Mixup):
            alpha = arguments.number("mixup", mixup, "Pass Mixup's alpha, a `Mixup`, or None.")
            seed = None if self.smoothed.seed is None else self.smoothed.seed + 1
            mixup = Mixup(alpha, seed=seed, name="mixup") if alpha else None
        self.mixup: Mixup | None = mixup
        _warn_of_custom_training(base)
        declared = inspection.declared_inputs(base)
        specs = keras.tree.flatten(declared)
        if declared is not None and (
            self.smoothed.inference == "random" or all(None not in x.shape[1:] for x in specs)
        ):
            self.build(keras.tree.map_structure(lambda x: x.shape, declared))

    @property
    def base(self) -> keras.Layer:
        return self.smoothed.layer

    @property
    def noise(self) -> Any:
        return self.smoothed.noise

    @property
    def output_names(self) -> list[str]:
        """The base's, so that losses, metrics and labels can be keyed by name."""
        return self.base.output_names

    @property
    def input_shape(self) -> Any:
        return self.base.input_shape

    @property
    def output_shape(self) -> Any:
        return self.base.output_shape

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = inspection.conform(inputs, inspection.declared_inputs(self.base))
        self.smoothed._note_dtypes(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def build(self, input_shape: Any) -> None:
        if not self.smoothed.built:
            self.smoothed.build(input_shape)
        if self.mixup is not None and any(self.smoothed._discrete_inputs()):
            raise ValueError(
                f"`mixup` would blend an input that '{self.base.name}' reads as integers, flags or "
                "text, as an Embedding does. Pass `mixup=None`, train on embedded inputs, or "
                "declare an image input as float32."
            )

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        return self.smoothed(inputs, training=training, mask=mask)

    def compute_output_spec(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        return self.smoothed.compute_output_spec(inputs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return self.smoothed.compute_mask(inputs, previous_mask)

    def train_step(self, data: Any) -> dict[str, Any]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        x = inspection.conform(x, inspection.declared_inputs(self.base))
        rows = _count_rows(x)
        replica = replicas.ReplicaShare(rows)
        pairing = partner_padding = None
        if self.mixup is not None:
            pairing = self.mixup._pair(rows)
            x, partner_padding = self._mix_inputs(x, pairing)

        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            targets = y, y_pred, sample_weight
            if pairing is not None and y is not None:
                targets = self._mix_targets(*targets, pairing, partner_padding)
            loss = self.compute_loss(x, *targets, training=True)
            self._track_loss(replica.zero_if_empty(loss) * replica.replicas, rows)
            if replica.replicas > 1 and not self._sums_loss(y_pred):
                loss = replica.reweigh(loss)
            loss = self.optimizer.scale_loss(loss)

        weights = self.trainable_weights
        if weights:
            gradients = map(replica.zero_if_empty, tape.gradient(loss, weights))
            self.optimizer.apply_gradients(zip(gradients, weights, strict=True))
        else:
            warnings.warn("The model has no trainable weights.", stacklevel=1)
        replica.pool_statistics(inspection.batch_norms(self.base))
        return replicas.reducible(self.compute_metrics(x, y, y_pred, sample_weight))

    def test_step(self, data: Any) -> dict[str, Any]:
        return replicas.reducible(super().test_step(data))

    def _mix_inputs(self, x: Any, pairing: Pairing) -> tuple[Any, tf.Tensor | None]:
        """Also returns the timesteps at which the partner is padding, if the base masks any."""
        mixed, partner_padding = [], None
        for part in keras.tree.flatten(x):
            part = as_float(part)
            blend = pairing.mix(part)
            if (padding := inspection.padding(self.base, part)) is not None:
                partner_padding = pairing.partner_of(padding)[..., 0]
                blend = tf.where(padding | partner_padding[..., None], part, blend)
            mixed.append(blend)
        return keras.tree.pack_sequence_as(x, mixed), partner_padding

    def _mix_targets(
        self, y: Any, y_pred: Any, weight: Any, pairing: Pairing, padding: tf.Tensor | None
    ) -> tuple[Any, Any, Any]:
        by_labels = self.mixup is not None and self.mixup.mix == "labels"
        mix = mixed_targets.mix_labels if by_labels else mixed_targets.mix_losses
        heads = mixed_targets.split_heads(self, y, y_pred, weight)
        columns = zip(*(mix(head, pairing, padding).targets for head in heads), strict=True)
        y, mixed_pred, weight = (keras.tree.pack_sequence_as(y_pred, c) for c in columns)
        return y, mixed_pred, weight

    def _sums_loss(self, y_pred: Any) -> bool:
        heads = mixed_targets.split_heads(self, None, y_pred, None)
        return any(head.reduction in ("sum", "none", None) for head in heads)

    def _track_loss(self, loss: tf.Tensor, rows: tf.Tensor) -> None:
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        tracker.update_state(loss, sample_weight=rows)

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Exports through `kcm.export_model`, or through Keras for a format that it lacks."""
        options = {"verbose": verbose, "input_signature": input_signature, **kwargs}
        if format in FORMATS:
            export_model(self, filepath, format, **options)
        else:
            super().export(filepath, format, **options)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "base": keras.saving.serialize_keras_object(self.base),
            "mixup": keras.saving.serialize_keras_object(self.mixup),
            **self.smoothed._options(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        noise = noise_config.deserialize(config["noise"])
        base, mixup = (
            keras.saving.deserialize_keras_object(config[key], custom_objects)
            for key in ("base", "mixup")
        )
        return cls(**{**config, "base": base, "noise": noise, "mixup": mixup})

    def get_build_config(self) -> dict[str, Any] | None:
        return self.smoothed.get_build_config()

    def build_from_config(self, config: dict[str, Any]) -> None:
        self.smoothed.build_from_config(config)
        if not self.built:
            self.build(config["input_shape"])


def _count_rows(x: Any) -> tf.Tensor:
    return tf.shape(next(part for part in keras.tree.flatten(x) if part is not None))[0]


def _warn_of_custom_training(base: keras.Layer) -> None:
    for method in ("train_step", "compute_loss"):
        stock = getattr(keras.Model, method)
        if getattr(type(base), method, stock) is not stock:
            warnings.warn(
                f"'{base.name}' has its own `{method}`, which KCM does not call. Use `add_loss`, "
                "or keep that model and put `kcm.layers.KernelConvoluted` inside it.",
                stacklevel=3,
            )
