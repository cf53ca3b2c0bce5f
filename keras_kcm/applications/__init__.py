"""The papers' networks, and three small ones for CPUs. All return logits.

The image networks take `mean` and `std`, per channel, to normalise their input inside the model,
and `synchronized`, to pool BatchNormalization's statistics over replicas. Under mixed precision
their first convolution stays in float32, so that small noise survives, and so do their logits.
"""

from keras_kcm.applications.compact import cat_dog, mlp, quick, quick_large, small
from keras_kcm.applications.resnet import resnet10, resnet18, resnet34

__all__ = ["cat_dog", "mlp", "quick", "quick_large", "resnet10", "resnet18", "resnet34", "small"]
