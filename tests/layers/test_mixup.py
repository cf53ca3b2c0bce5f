import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_kcm.layers import Mixup
from tests.helpers import assert_mean


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(rows=st.integers(1, 9), alpha=st.floats(0.001, 20), per_example=st.booleans())
def test_inputs_and_labels_share_one_blend(rows, alpha, per_example):
    eye = np.eye(rows, dtype="uint8")
    x, y = Mixup(alpha, per_example=per_example, seed=0)(
        {"a": eye, "b": 3.0 * eye}, eye, training=True
    )
    np.testing.assert_allclose(x["a"], y)
    np.testing.assert_allclose(x["b"], 3 * y, atol=1e-6)
    np.testing.assert_allclose(np.sum(y, 1), 1, atol=1e-6)
    assert np.diag(y).min() >= 0.5 and np.count_nonzero(y, axis=1).max() <= 2
    assert per_example or np.ptp(np.diag(y)) == 0


def test_share_is_a_folded_beta_applied_with_the_given_probability():
    share = 1 - np.diag(Mixup(1.0, probability=0.4)(tf.eye(2000), training=True))
    assert_mean(share > 0, 0.4)
    assert_mean(share[share > 0], 0.25)


def test_nothing_changes_at_inference_or_alpha_0():
    np.testing.assert_array_equal(Mixup()(tf.eye(3)), np.eye(3))
    np.testing.assert_array_equal(Mixup(0)(tf.eye(3), training=True), np.eye(3))


def test_in_a_tf_data_pipeline():
    mixup = Mixup()
    data = tf.data.Dataset.from_tensors((tf.eye(4), tf.eye(4))).repeat(2)
    (x1, y1), (x2, _) = data.map(lambda x, y: mixup(x, y, training=True))
    np.testing.assert_array_equal(x1, y1)
    assert not np.array_equal(x1, x2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Mixup(-1), r"`alpha`.*-1"),
        (lambda: Mixup(mix="inputs"), r"`mix`.*inputs"),
        (lambda: Mixup(probability=2), r"`probability`.*2"),
        (lambda: Mixup()(tf.eye(2), np.array([0, 2]), training=True), "One-hot"),
        (lambda: Mixup()(tf.eye(2), tf.eye(3), training=True), r"lengths \[2, 3\]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
