"""The Keras form of a fitted kernel regressor."""

from typing import Any

import keras
import tensorflow as tf

from keras_kcm._core.types import Config
from keras_kcm.regression._forms import fold
from keras_kcm.regression._kernels import Kernel

_CHUNK = 4096  # Centres evaluated at once.


@keras.saving.register_keras_serializable(package="keras_kcm")
class KernelExpansion(keras.layers.Layer):
    """`kernel((x - offset) / scale, centers) @ coefficients + intercept`, in float64.

    Stationary kernels enter divided by the factor that smoothing takes off their peak. The five
    arrays are frozen weights, in the order of the formula. The layer's dtype is that of its
    output alone. Shapes: `(batch, D)` to `(batch, num_targets)`, or `(batch,)` for `None`.
    """

    def __init__(
        self, kernel: Kernel, num_centers: int, num_targets: int | None, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.kernel, self.num_centers, self.num_targets = kernel, num_centers, num_targets

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        def weight(name: str, *shape: int | None) -> keras.Variable:
            return self.add_weight(
                shape, "zeros", dtype="float64", trainable=False, autocast=False, name=name
            )

        num_features, width = input_shape[-1], self.num_targets or 1
        self.offset, self.scale = weight("offset", num_features), weight("scale", num_features)
        self.centers = weight("centers", self.num_centers, num_features)
        self.coefficients = weight("coefficients", self.num_centers, width)
        self.intercept = weight("intercept", width)
        self.input_spec = keras.InputSpec(ndim=2, axes={-1: num_features})
        with tf.init_scope():
            self.kernel.form(self.centers.shape[1])

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        form = self.kernel.form(self.centers.shape[1])
        x = (tf.cast(inputs, tf.float64) - self.offset) / self.scale
        centers, coefficients = map(tf.convert_to_tensor, (self.centers, self.coefficients))

        def term(index: int | tf.Tensor) -> tf.Tensor:
            part = slice(index * _CHUNK, (index + 1) * _CHUNK)
            return tf.matmul(form.block(x, centers[part]), coefficients[part])

        outputs = fold(tf.add, term, -(-self.num_centers // _CHUNK)) + self.intercept
        return tf.cast(outputs if self.num_targets else outputs[:, 0], self.compute_dtype)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (input_shape[0], self.num_targets) if self.num_targets else (input_shape[0],)

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "kernel": keras.saving.serialize_keras_object(self.kernel),
            "num_centers": self.num_centers,
            "num_targets": self.num_targets,
        }

    @classmethod
    def from_config(cls, config: Config) -> "KernelExpansion":
        return cls(**{**config, "kernel": keras.saving.deserialize_keras_object(config["kernel"])})
