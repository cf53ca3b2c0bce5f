import keras
import numpy as np
import pytest

import keras_kcm as kcm

Y, F = np.array([1.0, 0.0, -0.4, 1.0]), np.array([0.5, 2.0, 3.0, -200.0])


@pytest.mark.parametrize("y_shape", [(4,), (4, 1)])
@pytest.mark.parametrize("f_shape", [(4,), (4, 1)])
@pytest.mark.parametrize(
    ("cls", "expected"),
    [(kcm.losses.Hinge, np.maximum(0, 1 - Y * F)), (kcm.losses.Logistic, np.logaddexp(0, -Y * F))],
)
def test_margin_losses(cls, expected, y_shape, f_shape):
    loss = keras.losses.deserialize(keras.losses.serialize(cls(reduction=None)))
    np.testing.assert_allclose(loss(Y.reshape(y_shape), F.reshape(f_shape)), expected, rtol=1e-6)


def test_one_label_for_several_outputs_is_refused():
    with pytest.raises(ValueError, match="one output"):
        kcm.losses.Hinge()(Y, np.ones((4, 2)))
