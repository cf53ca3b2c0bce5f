"""The Keras form of a fitted kernel regressor."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.types import Config
from keras_kcm.regression import _checks
from keras_kcm.regression._fitted.deviation import Deviation
from keras_kcm.regression._fitted.function import Function
from keras_kcm.regression._kernels.forms import fold
from keras_kcm.regression._kernels.kernels import Kernel
from keras_kcm.regression._solvers.cells import Cells

_CHUNK = 4096  # Centres evaluated at once.
_Shapes = list[list[int]]


@keras.saving.register_keras_serializable(package="keras_kcm")
class KernelExpansion(keras.layers.Layer):
    """`kernel(z, centers) @ coefficients + intercept` for `z = (x - offset) / scale`, in float64.

    Stationary kernels enter divided by the factor that smoothing takes off their peak. All arrays
    are frozen weights. `limit` clips `z`. `cells` and `deviation` are the shapes of the arrays of
    those parts, if present; with the latter the layer returns a pair. The layer's dtype is that
    of its output alone. Shapes: `(batch, D)` to `(batch, num_targets)`, or `(batch,)` for `None`.
    """

    def __init__(
        self,
        kernel: Kernel,
        num_centers: int,
        num_targets: int | None,
        limit: float | None = None,
        cells: _Shapes | None = None,
        deviation: _Shapes | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.kernel, self.num_centers, self.num_targets = kernel, num_centers, num_targets
        self.limit, self._cell_shapes, self._deviation_shapes = limit, cells, deviation
        self.supports_jit = not cells  # Which cells are visited depends on the input.

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        def weight(name: str, *shape: int | None) -> keras.Variable:
            dtype = "int64" if name == "members" else "float64"
            return self.add_weight(
                shape, "zeros", dtype=dtype, trainable=False, autocast=False, name=name
            )

        def part(names: tuple[str, ...], shapes: _Shapes | None) -> list[keras.Variable]:
            return [weight(name, *shape) for name, shape in zip(names, shapes or [], strict=False)]

        num_features, width = input_shape[-1], self.num_targets or 1
        self.offset, self.scale = weight("offset", num_features), weight("scale", num_features)
        self.centers = weight("centers", self.num_centers, num_features)
        self.coefficients = weight("coefficients", self.num_centers, width)
        self.intercept = weight("intercept", width)
        self.cells = part(Cells._fields, self._cell_shapes)
        self.deviation = part(Deviation._fields, self._deviation_shapes)
        self.input_spec = keras.InputSpec(ndim=2, axes={-1: num_features})
        with tf.init_scope():
            self.kernel.form(self.centers.shape[1])

    def call(self, inputs: tf.Tensor) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
        form = self.kernel.form(self.centers.shape[1])
        x = (tf.cast(inputs, tf.float64) - self.offset) / self.scale
        if self.limit:
            x = tf.clip_by_value(x, -self.limit, self.limit)
        centers, coefficients = map(tf.convert_to_tensor, (self.centers, self.coefficients))

        def term(index: int | tf.Tensor) -> tf.Tensor:
            part = slice(index * _CHUNK, (index + 1) * _CHUNK)
            return tf.matmul(form.block(x, centers[part]), coefficients[part])

        def shaped(outputs: tf.Tensor) -> tf.Tensor:
            return tf.cast(outputs if self.num_targets else outputs[:, 0], self.compute_dtype)

        mean = fold(tf.add, term, -(-self.num_centers // _CHUNK)) + self.intercept
        if self.cells:
            mean += Cells(*map(tf.convert_to_tensor, self.cells))(form, x)
        if not self.deviation:
            return shaped(mean)
        deviation = Deviation(*map(tf.convert_to_tensor, self.deviation))
        return shaped(mean), shaped(deviation(form, x, mean))

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[Any, ...]:
        shape = (input_shape[0], self.num_targets) if self.num_targets else (input_shape[0],)
        return (shape, shape) if self._deviation_shapes else shape

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "kernel": keras.saving.serialize_keras_object(self.kernel),
            "num_centers": self.num_centers,
            "num_targets": self.num_targets,
            "limit": self.limit,
            "cells": self._cell_shapes,
            "deviation": self._deviation_shapes,
        }

    @classmethod
    def from_config(cls, config: Config) -> "KernelExpansion":
        return cls(**{**config, "kernel": keras.saving.deserialize_keras_object(config["kernel"])})


@keras.saving.register_keras_serializable(package="keras_kcm")
class KernelModel(keras.Model):
    """A Functional model whose `predict` and `evaluate` keep the digits of float64 arrays.

    Keras rounds arrays to float32 on the way in, and leaves a `tf.data.Dataset` as it is.
    """

    def _batches(self, batch_size: int | None, x: Any, *others: Any) -> tf.data.Dataset:
        _checks.no_times("x", x)
        given = [np.asarray(part, np.float64) for part in others if part is not None]
        arrays = np.asarray(x, self.inputs[0].dtype), *given
        return tf.data.Dataset.from_tensor_slices(arrays).batch(batch_size or 32)

    def predict(self, x: Any, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if hasattr(x, "shape"):
            x, batch_size = self._batches(batch_size, x), None
        return super().predict(x, batch_size, *args, **kwargs)

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if hasattr(x, "shape") and hasattr(y, "shape"):
            x = self._batches(batch_size, x, y, sample_weight)
            y = batch_size = sample_weight = None
        return super().evaluate(x, y, batch_size, verbose, sample_weight, *args, **kwargs)


def as_model(
    function: Function, deviation: Deviation | None, num_targets: int | None, dtype: str
) -> keras.Model:
    """The frozen model of `function`."""
    offset, scale, limit = function.scaling
    cells, spread = (
        list(function.cells or []),
        [each for each in deviation or [] if each is not None],
    )
    layer = KernelExpansion(
        function.kernel,
        len(function.centers),
        num_targets,
        limit if limit < math.inf else None,
        *([list(array.shape) for array in part] or None for part in (cells, spread)),
        dtype=dtype,
    )
    inputs = keras.Input((len(offset),), dtype=dtype, name="features")
    model = KernelModel(inputs, layer(inputs), name="kernel_regressor")
    arrays = [offset, scale, function.centers, function.coefficients, function.intercept]
    layer.set_weights([*arrays, *cells, *spread])
    model(offset[None])  # Keras refuses to export a model to ONNX until it has run.
    return model
