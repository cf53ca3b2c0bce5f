"""The one way to tell logits from probabilities."""

import numpy as np

from keras_kcm._adapters.predictor import Predictor
from keras_kcm._core.types import Tensors


def returns_probabilities(model: object, x: Tensors) -> bool:
    """Whether a classifier returns probabilities. `x` is a few of its inputs.

    Raises:
        ValueError: If that cannot be told.
    """
    predictor = Predictor(model, x)
    with predictor.running(np.random.default_rng(0)):
        return predictor.returns_probabilities
