import keras
import numpy as np
import pytest

from keras_kcm import applications


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("resnet34", 21_282_122), ("resnet18", 11_173_962), ("resnet10", 4_903_242), ("mlp", 337)],
)
def test_parameter_counts(name, parameters):
    weights = getattr(applications, name)().trainable_weights
    assert sum(np.prod(weight.shape) for weight in weights) == parameters


@pytest.mark.parametrize(("name", "outputs"), [("small", 10), ("cat_dog", 1)])
def test_normalisation_is_part_of_the_model(name, outputs):
    def build(**options):
        keras.utils.set_random_seed(0)
        return getattr(applications, name)(**options)

    x, mean, std = np.random.default_rng(0).random((2, 32, 32, 3)), [0.1, 0.2, 0.3], [1, 2, 0.5]
    logits = build(mean=mean, std=std)(x)
    assert logits.shape == (2, outputs)
    np.testing.assert_allclose(logits, build()((x - mean) / std), atol=1e-6)
