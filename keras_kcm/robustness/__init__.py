"""Adversarial attacks and certificates, for Keras models, loaded SavedModels and functions."""

from keras_kcm.robustness.attacks import accuracy, fgsm, ifgsm, pgd
from keras_kcm.robustness.certificates import Certificate, certify, predict
from keras_kcm.robustness.radii import certified_radius
from keras_kcm.robustness.vote_export import export_vote

__all__ = [
    "Certificate",
    "accuracy",
    "certified_radius",
    "certify",
    "export_vote",
    "fgsm",
    "ifgsm",
    "pgd",
    "predict",
]
