"""Keras's BatchNormalization, computed by TensorFlow's fused operation."""

import keras
import tensorflow as tf


# A weights file is keyed by class names, so under this one it shares files with Keras's layer.
@keras.saving.register_keras_serializable(package="keras_kcm")
class BatchNormalization(keras.layers.BatchNormalization):
    """The same function, weights and moving statistics, in one pass over a batch of images.

    Keras's layer is a chain of elementwise operations in float32, which on a CPU takes a third of
    a small network's step. It still does whatever the fused operation lacks.
    """

    def call(
        self, inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        training = bool(training and self.trainable)
        if not self._fuses(inputs, training) or mask is not None:
            return super().call(inputs, training=training, mask=mask)
        moving = [tf.convert_to_tensor(v) for v in (self.moving_mean, self.moving_variance)]
        outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
            x=inputs,
            scale=tf.convert_to_tensor(self.gamma) if self.scale else tf.ones(moving[0].shape),
            offset=tf.convert_to_tensor(self.beta) if self.center else tf.zeros(moving[0].shape),
            mean=tf.zeros(0) if training else moving[0],
            variance=tf.zeros(0) if training else moving[1],
            epsilon=self.epsilon,
            is_training=training,
        )
        if training:
            count = tf.cast(tf.reduce_prod(tf.shape(inputs)[:3]), tf.float32)
            variance *= (count - 1) / count  # The operation returns the unbiased one.
            self.moving_mean.assign(self.momentum * moving[0] + (1 - self.momentum) * mean)
            self.moving_variance.assign(self.momentum * moving[1] + (1 - self.momentum) * variance)
        return outputs

    def _fuses(self, inputs: tf.Tensor, training: bool) -> bool:
        pools = self.synchronized and tf.distribute.get_strategy().num_replicas_in_sync > 1
        return (
            len(inputs.shape) == 4
            and self.axis in (-1, 3)
            and self.variable_dtype == "float32"
            and inputs.dtype == self.compute_dtype
            and not (training and (pools or getattr(self, "renorm", False)))
            and (not tf.config.get_visible_devices("GPU") or _suits_a_gpu(inputs, training))
        )


def _suits_a_gpu(inputs: tf.Tensor, training: bool) -> bool:
    """There the operation has two faults that Keras's layer has not.

    Its gradient at inference raises under `enable_op_determinism`. And cuDNN gives a NaN variance
    for one value a channel, which a last batch of one image of one pixel would be.
    """
    return training and any((side or 1) > 1 for side in inputs.shape[1:3])
