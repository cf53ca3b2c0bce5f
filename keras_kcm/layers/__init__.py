"""Keras layers."""

from keras_kcm.layers.cutmix import CutMix
from keras_kcm.layers.kernel_convoluted import KernelConvoluted
from keras_kcm.layers.mixup import Mixup
from keras_kcm.layers.reusable import Reusable

__all__ = ["CutMix", "KernelConvoluted", "Mixup", "Reusable"]
