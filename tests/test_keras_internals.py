"""Each private hook still does what the package relies on."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_kcm._core import keras_internals as hooks
from tests.helpers import dense_net


def test_masks_reach_losses():
    masked = keras.layers.Masking()(tf.constant([[[2.0], [0.0]]]))
    y_pred = hooks.with_mask(masked + 1, hooks.get_mask(masked))
    assert keras.losses.MeanAbsoluteError()(tf.zeros((1, 2, 1)), y_pred) == 3


def test_logits_reach_losses():
    probabilities = keras.activations.softmax(tf.constant([[50.0, 0.0]]))
    y_pred = hooks.with_logits(probabilities + 0, hooks.get_logits(probabilities))
    loss = keras.losses.sparse_categorical_crossentropy(tf.constant([1]), y_pred)
    assert float(loss[0]) == pytest.approx(50)


def test_layers_within_plain_layers_are_listed():
    inner = keras.layers.Dense(1)
    assert inner in hooks.all_layers(keras.Sequential([keras.layers.TimeDistributed(inner)]))


def test_optimizer_state_follows_the_order_of_building():
    optimizer, weights = keras.optimizers.SGD(), dense_net().trainable_weights
    optimizer.build(weights)
    assert [hooks.variable_index(optimizer, weight) for weight in weights] == [0, 1, 2, 3]


def test_throwaway_scope_inherits_values_and_discards_updates():
    variable = keras.Variable(np.float32(1))
    with keras.StatelessScope([(variable, 2.0)]):
        with hooks.throwaway_scope([]):
            assert variable.value == 2
            variable.assign(3.0)
        assert variable.value == 2


def test_keras_still_has_the_overridden_build_step():
    assert callable(keras.Model._maybe_symbolic_build)
