"""The KCM model: a kernel-convoluted network with Mixup in its training step."""

import contextlib
import os
import warnings
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core import arguments, keras_internals
from keras_kcm._core.types import Config, Shapes, Specs, Tensors
from keras_kcm.export import FORMATS, export_model
from keras_kcm.layers import KernelConvoluted, Mixup
from keras_kcm.layers._draws.alignment import Gaps, get_seen
from keras_kcm.layers._draws.averaging import batch_norms
from keras_kcm.layers._draws.stored import is_restoring, restoring
from keras_kcm.layers._network.inputs import declared_inputs, require_layer
from keras_kcm.layers._network.preprocessor import Preprocessed, has_preprocessor, has_text
from keras_kcm.layers.kernel_convoluted import OPTIONS, stored_noises
from keras_kcm.layers.reusable import as_layer
from keras_kcm.models import output_kinds, replicas, unseen, weights_files
from keras_kcm.models.consistency import consistency_objective, consistency_weight, only_output
from keras_kcm.models.mixed_objective import MixedBatch
from keras_kcm.models.task_inputs import TaskInputs

_CONSTANT = ("base", "noise", "inference_noise", "smoothed", "mixup", "consistency")
_MODEL_OPTIONS = ("name", "trainable", "dtype")


@keras.saving.register_keras_serializable(package="keras_kcm")
class KCM(TaskInputs, keras_internals.Trainer):
    """Wraps a model so that `fit` runs Algorithm 1 of Kim et al. (AAAI 2021).

    A training step mixes the batch, averages `base` over `num_samples` noisy copies of it, and
    descends the compiled loss. `evaluate` and `predict` average too, but never mix. Training
    metrics are scored against the dominant label of each example or pixel. As noise and lambda go
    to 0, without `consistency`, it trains and predicts as `base` does, for every N.

    >>> base = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> model = KCM(base, noise=0.01, num_samples=5, mixup=1.0)
    >>> model.base is base, model.output_shape
    (True, (None, 3))

    Args:
        base: Any Keras model, or a loaded SavedModel. Its weights are shared, not copied.
        noise: As for `kcm.layers.KernelConvoluted`. With None, only Mixup is applied.
        num_samples: N, the draws averaged in training.
        mixup: Mixup's alpha, a `kcm.layers.Mixup` or `CutMix`, or None. A discrete input beside
            continuous ones takes its partner's value with probability lambda.
        consistency: The weight of Jeong and Shin's objective, which trains a classifier for a
            certificate: the mean of each draw's own loss, plus a penalty on their disagreement.
            10 to 20 suits a noise of 0.25. It needs `num_samples` of 2 or more, and cross-entropy.
        **layer_options: The other arguments of `kcm.layers.KernelConvoluted`, and `name`. `seed`
            also seeds a Mixup given as a number, and `at` also moves the mixing to that layer.

    Attributes:
        base: The wrapped model.
        smoothed: The `KernelConvoluted` layer around it, which is all that inference uses.
        noise: The noise, or None.
        inference_noise: The noise at inference, or None.
        mixup: The `Mixup` layer, or None.
    """

    def __init__(
        self,
        base: keras.Layer,
        noise: Any = None,
        num_samples: int = 1,
        mixup: float | Mixup | None = None,
        *,
        consistency: float | None = None,
        **layer_options: Any,
    ) -> None:
        base = as_layer(base)
        require_layer("base", base)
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
        self.consistency = consistency_weight(consistency, self.smoothed)
        self._symbolic = _Symbolic()
        self._is_stored = is_restoring()
        declared = declared_inputs(base)
        if declared is not None and self.smoothed.can_build_for(declared):
            self.build(keras.tree.map_structure(lambda x: x.shape, declared))
        if getattr(base, "compiled", False) and not self._is_stored:
            output_kinds.check_loss(self.smoothed, base.loss)

    def __setattr__(self, name: str, value: object) -> None:
        is_option = name in OPTIONS and type(self) is KCM  # A subclass may have its own `seed`.
        if is_option or (name in _CONSTANT and hasattr(self, name)):
            raise AttributeError(
                f"`{name}` cannot change once a KCM is made. Wrap the same base again: its weights "
                "are shared. To end mixing, set `model.mixup.probability = 0`."
            )
        super().__setattr__(name, value)

    @property
    def base(self) -> keras.Layer:
        return self.smoothed.layer

    @property
    def noise(self) -> Any:
        return self.smoothed.noise

    @property
    def inference_noise(self) -> Any:
        return self.smoothed.inference_noise

    @property
    def output_names(self) -> list[str]:
        """The base's, so that losses, metrics and labels can be keyed by name."""
        return self.base.output_names

    @property
    def input_shape(self) -> Shapes:
        return self.base.input_shape

    @property
    def output_shape(self) -> Shapes:
        return self.base.output_shape

    @property
    def input(self) -> Specs:
        declared = declared_inputs(self.base)
        return super().input if declared is None else declared

    @property
    def output(self) -> Specs:
        declared = declared_inputs(self.base)
        if declared is None or not self.built:
            return super().output
        if self._symbolic.output is None:
            self._symbolic.output = self.smoothed(declared)
        return self._symbolic.output

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return keras.tree.flatten(self.input)

    @property
    def outputs(self) -> list[keras.KerasTensor]:
        return keras.tree.flatten(self.output)

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        """By name, also a layer of the base."""
        is_own = name is None or any(layer.name == name for layer in self.layers)
        owner: Any = super() if is_own or not isinstance(self.base, keras.Model) else self.base
        return owner.get_layer(name, index)

    def __call__(self, inputs: Tensors, *args: Any, **kwargs: Any) -> Tensors:
        return super().__call__(self.smoothed.arrange(inputs), *args, **kwargs)

    def build(self, input_shape: Shapes) -> None:
        if not self.smoothed.built:
            self.smoothed.build(input_shape)
        if self.consistency and declared_inputs(self.base) is not None:
            only_output(self.base.outputs, rank=2)
        if self.mixup is None:
            return
        placed = self.smoothed.placement
        if all(map(np.all, placed.discrete)) and not placed.is_stored:
            raise ValueError(
                f"`mixup` has nothing to blend: '{self.base.name}' reads its input as integers, "
                f"flags or text, as an Embedding does. Instead, {placed.advice_on_indices}"
            )
        self.mixup.check_inputs(placed.continuous(placed.specs))

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """As in Keras."""
        if not self._is_stored:
            output_kinds.check_loss(self.smoothed, loss)
        super().compile(optimizer, loss, loss_weights, metrics, weighted_metrics, *args, **kwargs)
        self._scores_places = unseen.score_each_place([metrics, weighted_metrics])

    def compile_from_config(self, config: Config) -> None:
        """Keras would skip this, as for any model that has its own `compile`."""
        if type(self).compile is not KCM.compile:
            super().compile_from_config(config)
            return
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built and self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def call(self, inputs: Tensors, training: bool | None = None, mask: Tensors = None) -> Tensors:
        option = "mixup" if self.mixup is not None else "consistency" if self.consistency else None
        if (
            option
            and training
            and self.trainable
            and keras_internals.is_trained_within_another(self)
        ):
            raise ValueError(
                f"'{self.name}' has `{option}`, which needs the labels, and the model around it "
                "does not pass them on. Nest its `.smoothed` layer instead, or wrap the outer "
                f"model in `kcm.KCM(outer, {option}=...)`."
            )
        return self.smoothed(inputs, training=training, mask=mask)

    def compute_output_spec(
        self, inputs: Specs, training: bool | None = None, mask: Specs = None
    ) -> Specs:
        return self.smoothed.compute_output_spec(inputs)

    def compute_mask(self, inputs: Tensors, previous_mask: Tensors) -> Tensors:
        return self.smoothed.compute_mask(inputs, previous_mask)

    def train_step(self, data: Tensors) -> dict[str, tf.Tensor]:
        self._refuse_overrides("train_step", "compute_loss", "compute_metrics")
        x, y, sample_weight = self._unpack(data)
        if (self.mixup is not None or self.consistency) and not self.built:
            self.build(keras.tree.map_structure(lambda p: None if p is None else tuple(p.shape), x))
        rows = tf.shape(next(part for part in keras.tree.flatten(x) if part is not None))[0]
        replica = replicas.ReplicaShare(rows)
        batch = None if self.mixup is None else MixedBatch(self.mixup, self.smoothed.placement)
        with tf.GradientTape() as tape, contextlib.ExitStack() as mixing:
            mixing.enter_context(
                self.smoothed.in_a_step(batch.inputs if batch else None, self._gaps)
            )
            if batch is not None and not self.smoothed.at:
                x = batch.inputs(x)
            y_pred, draws = self._training_outputs(x)
            labels, weight = y, sample_weight
            has_gaps = any(get_seen(part) is not None for part in keras.tree.flatten(y_pred))
            interceptor: keras_internals.LossInterceptor | None = unseen.loss if has_gaps else None
            if batch is not None and y is not None:
                if isinstance(weight, dict) and isinstance(y_pred, list | tuple):
                    weight = [weight.get(name) for name in self.output_names]
                labels, weight = batch.stand_ins(y, y_pred, weight, self.loss is not None)
                interceptor = batch.loss
            if self.consistency:
                interceptor = consistency_objective(draws, self.consistency, interceptor)
            if interceptor:
                mixing.enter_context(keras_internals.intercepting_losses(self, interceptor))
            loss = self.objective(x, labels, y_pred, weight)
            self._track_loss(replica.zero_if_empty(loss) * replica.replicas, rows)
            losses = keras_internals.compiled_losses(self)
            if not any(each.reduction in ("sum", "none", None) for each in losses):
                loss = replica.reweigh(loss)
            loss = self.optimizer.scale_loss(loss)

        weights = self.trainable_weights
        if weights:
            gradients = replica.for_optimizer(tape.gradient(loss, weights), self.optimizer)
            self.optimizer.apply_gradients(zip(gradients, weights, strict=True))
        else:
            warnings.warn("The model has no trainable weights.", stacklevel=1)
        replica.pool_statistics(batch_norms(self.base))
        if batch is not None:
            y, sample_weight = batch.pasted((y, sample_weight))
        if has_gaps and self._scores_places:
            names = getattr(self.base, "output_names", ())
            y, y_pred, sample_weight = unseen.for_metrics(y, y_pred, sample_weight, names)
        return replicas.reducible(self.compute_metrics(x, y, y_pred, sample_weight))

    @property
    def _gaps(self) -> Gaps:
        """Unseen places can be left out if the outputs go straight to the compiled losses."""
        names = "call", "compute_loss", "compute_metrics"
        if self.loss is None or any(getattr(type(self), n) is not getattr(KCM, n) for n in names):
            return Gaps.FILLED
        return Gaps.MARKED if self._scores_places else Gaps.BOTH

    def _training_outputs(self, x: Tensors) -> tuple[Tensors, tf.Tensor | None]:
        """The averaged outputs and, for `consistency`, those of each draw."""
        if not self.consistency:
            return self(x, training=True), None
        if self.loss is None or type(self).call is not KCM.call:
            raise ValueError(
                "`consistency` applies the compiled loss to each draw of the base. Give `compile` "
                "a loss, and move what a subclass does in `call` into the base."
            )
        draws = self.smoothed.each_draw(x, training=True)
        mean = keras.tree.map_structure(lambda y: tf.reduce_mean(y, 0), draws)
        return mean, only_output(draws, rank=3)

    def test_step(self, data: Tensors) -> dict[str, tf.Tensor]:
        self._refuse_overrides("test_step", "compute_loss", "compute_metrics")
        return replicas.reducible(super().test_step(self._unpack(data)))

    def predict_step(self, data: Tensors) -> Tensors:
        self._refuse_overrides("predict_step")
        return super().predict_step(data)

    def _unpack(self, data: Tensors) -> tuple[Tensors, Tensors, Tensors]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if has_preprocessor(self.base):
            ready, y, sample_weight = Preprocessed(self.base, self.base).preprocess(
                x, y, sample_weight
            )
            # Text is read once, since labels may be made of it. Pixels get their noise first.
            x = ready if has_text(x) else x
        # An eager `train_on_batch` hands over arrays, where every other step gets tensors.
        return keras.tree.map_structure(
            lambda part: tf.constant(part) if isinstance(part, np.ndarray) else part,
            (self.smoothed.arrange(x), y, sample_weight),
        )

    def _refuse_overrides(self, *methods: str) -> None:
        """Raises if the base has its own version of a method that this class leaves stock."""
        for method in methods:
            stock = (getattr(keras.Model, method), getattr(KCM, method))
            base_has_own = getattr(type(self.base), method, stock[0]) not in stock
            if base_has_own and getattr(type(self), method) in stock:
                raise ValueError(
                    f"'{self.base.name}' has its own `{method}`, which a KCM around it would not "
                    f"run. Move `{method}` to a subclass of `kcm.KCM`, or keep that model and put "
                    "`kcm.layers.KernelConvoluted` inside it. A `train_step` must then call that "
                    "with `training=True`, or it trains on the stored offsets."
                )

    def _track_loss(self, loss: tf.Tensor, rows: tf.Tensor) -> None:
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        tracker.update_state(loss, sample_weight=rows)

    def save_weights(self, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """As in Keras. The base's own `load_weights` reads a `.weights.h5` file too."""
        super().save_weights(filepath, *args, **kwargs)
        weights_files.link_base(filepath)

    def load_weights(self, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """As in Keras. It also reads a file that the base saved."""
        owner: Any = self.base if weights_files.is_of_a_bare_model(filepath) else super()
        before = list(map(id, self.weights))
        owner.load_weights(filepath, *args, **kwargs)
        if list(map(id, self.weights)) != before:  # The offsets are a tile of another size.
            self.train_function = self.test_function = self.predict_function = None

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Specs = None,
        **kwargs: Any,
    ) -> None:
        """Exports through `kcm.export_model`, or through Keras for a format that it lacks."""
        options = {"verbose": verbose, "input_signature": input_signature, **kwargs}
        if format in FORMATS:
            export_model(self, filepath, format, **options)
        else:
            super().export(filepath, format, **options)

    def get_config(self) -> Config:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "base": keras.saving.serialize_keras_object(self.base),
            "mixup": keras.saving.serialize_keras_object(self.mixup),
            "consistency": self.consistency,
            **self.smoothed.options(),
        }

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        base, mixup = (
            keras.saving.deserialize_keras_object(config[key], custom_objects)
            for key in ("base", "mixup")
        )
        with restoring():
            return cls(**{**config, **stored_noises(config), "base": base, "mixup": mixup})

    def get_build_config(self) -> Config | None:
        return self.smoothed.get_build_config()

    def build_from_config(self, config: Config) -> None:
        self.smoothed.build_from_config(config)
        if not self.built:
            self.build(config["input_shape"])


class _Symbolic:
    """Holds the model's symbolic output where Keras and TensorFlow do not track it."""

    output: Specs = None
