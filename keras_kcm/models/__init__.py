"""The KCM model and its training step."""

from keras_kcm.models.kcm import KCM

__all__ = ["KCM"]
