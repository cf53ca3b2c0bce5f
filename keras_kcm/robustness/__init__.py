"""Adversarial attacks and certificates, for Keras models, loaded SavedModels and functions."""

from keras_kcm.robustness.attacks import accuracy, fgsm, ifgsm, pgd
from keras_kcm.robustness.certificates import Certificate, certified_radius, certify, predict

__all__ = [
    "Certificate",
    "accuracy",
    "certified_radius",
    "certify",
    "fgsm",
    "ifgsm",
    "pgd",
    "predict",
]
