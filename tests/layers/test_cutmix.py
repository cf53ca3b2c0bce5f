"""CutMix, and what can change in a mixer while it trains."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_kcm as kcm
from keras_kcm.layers import CutMix, Mixup
from tests.helpers import assert_mean, dense_net, graph

ROWS = np.arange(200)


def plain_images(*shape, rows=ROWS):
    """Each is filled with its row's number."""
    return np.broadcast_to(rows.reshape(-1, *[1] * len(shape)), (len(rows), *shape)).astype("f")


@pytest.mark.parametrize("shape", [(7, 10, 3), (7, 10), (3, 3, 1)])
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: graph(f, jit_compile=True)])
def test_the_share_is_the_area_of_one_box_from_one_partner(shape, wrap):
    x, y = map(np.array, wrap(CutMix(1.0, num_classes=200, seed=0))(plain_images(*shape), ROWS))
    for row, image in enumerate(x):
        shares = np.bincount(image.astype(int).ravel(), minlength=200) / image.size
        np.testing.assert_allclose(y[row], shares, atol=1e-6)
        box = (image != row).reshape(*shape[:2], -1).all(-1)
        assert (box == np.outer(box.any(1), box.any(0))).all() and box.mean() <= 0.5
        assert np.count_nonzero(shares) <= 2
    assert 0.1 < 1 - np.trace(y) / 200 < 0.3


def test_lambda_is_folded_beta_and_boxes_fall_anywhere():
    x = CutMix(1.0, seed=1)(plain_images(32, 32, 1), training=True).numpy()
    box = x[..., 0] != ROWS[:, None, None]
    assert_mean(box.mean((1, 2)), 0.25)
    assert_mean(box[:, :16].mean((1, 2)) - box[:, 16:].mean((1, 2)), 0)
    assert box.any(0)[[0, -1]].any(1).all()
    shared = CutMix(9.0, per_example=False)(plain_images(8, 8, 1), training=True).numpy()
    box = shared != ROWS[:, None, None, None]
    assert box.any() and (box == box[0]).all()


def test_other_inputs_and_labels_for_each_pixel():
    inputs = {"image": plain_images(2, 6, 8), "age": plain_images(1)}
    labels = {"mask": plain_images(3, 6, 8), "score": plain_images(2)}
    x, y = CutMix(data_format="channels_first")(inputs, labels)
    np.testing.assert_array_equal(y["mask"][:, :2], x["image"])
    for mixed in (x["age"], y["score"]):
        np.testing.assert_allclose(mixed[:, 0], np.mean(x["image"], (1, 2, 3)), atol=1e-4)


def fitted_loss(base, loss, x, y, mixup, **fit):
    model = kcm.KCM(base, mixup=mixup)
    model.compile(keras.optimizers.SGD(0.0), loss, run_eagerly=True)
    return model.train_on_batch(x, y, **fit)


def test_the_objective_weighs_both_labels_by_area():
    steps = [layers.Flatten(), layers.Dense(3)]
    base, rows = keras.Sequential([keras.Input((4, 5, 1)), *steps]), np.arange(12)
    x, y, weight = plain_images(4, 5, 1, rows=rows), rows % 3, 1 + rows / 4
    mixed, shares = CutMix(num_classes=12, seed=4)(x, rows)
    losses = -np.array(tf.nn.log_softmax(base(mixed)))[:, y] * weight
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    found = fitted_loss(base, loss, x, y, CutMix(seed=4), sample_weight=weight)
    assert found == pytest.approx(np.sum(shares * losses) / 12, rel=1e-5)


def test_a_segmenter_is_scored_on_the_pasted_mask():
    base = keras.Sequential([keras.Input((4, 5, 1)), layers.Conv2D(12, 1)])
    x = plain_images(4, 5, 1, rows=np.arange(12))
    mixed = CutMix(seed=4)(x, training=True)
    loss, masks = (
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        x[..., 0].astype(int),
    )
    expected = float(loss(mixed[..., 0], base(mixed)))
    assert fitted_loss(base, loss, x, masks, CutMix(seed=4)) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="weight for each pixel"):
        fitted_loss(base, loss, x, masks, CutMix(), sample_weight=np.ones(12))


def test_refusals():
    with pytest.raises(ValueError, match="needs images"):
        kcm.KCM(dense_net(), mixup=CutMix())
    with pytest.raises(ValueError, match="lie in a box"):
        CutMix()(plain_images(8, 8, 3), plain_images(4, 4, 2))
    with pytest.raises(ValueError, match="one box for all"):
        CutMix()([plain_images(8, 8, 3), plain_images(6, 6, 3)], training=True)


@pytest.mark.parametrize(("mixer", "jit_compile"), [(Mixup, True), (CutMix, False)])
def test_a_callback_ends_mixing_at_the_next_step(mixer, jit_compile):
    base = keras.Sequential([keras.Input((4, 4, 1)), layers.Flatten(), layers.Dense(2)])
    x, y, seen = plain_images(4, 4, 1)[:8] / 8, np.eye(2)[ROWS[:8] % 2], []
    model = kcm.KCM(base, mixup=mixer(1.0))
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=jit_compile)

    def end_mixing(epoch, logs):
        seen.append(logs["loss"])
        model.mixup.probability = 0

    callback = keras.callbacks.LambdaCallback(on_epoch_end=end_mixing)
    model.fit(x, y, epochs=2, callbacks=[callback], verbose=0)
    unmixed = pytest.approx(np.mean((base(x) - y) ** 2), rel=1e-5)
    assert seen[0] != unmixed and seen[1] == unmixed
    assert model.mixup.get_config()["probability"] == 0 and not model.mixup.weights


def test_what_cannot_change_refuses_assignment():
    model = kcm.KCM(dense_net(), 0.1, mixup=1.0)
    fixed = {
        model: "mixup noise base num_samples at",
        model.mixup: "alpha mix per_example seed",
        model.smoothed: "noise num_samples inference chunk_size layer",
    }
    for owner, names in fixed.items():
        for name in names.split():
            with pytest.raises(AttributeError, match=f"`{name}` cannot change"):
                setattr(owner, name, None)
    with pytest.raises(ValueError, match="from 0 to 1"):
        model.mixup.probability = 2
