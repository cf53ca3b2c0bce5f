"""Flips, shifts and their composition, against NumPy."""

import itertools
import json
from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats
from tensorflow.python.framework import kernels

import keras_kcm as kcm
from keras_kcm.noise import Compose, Flip, Gaussian, Shift, config
from tests.helpers import assert_mean, graph, moved, six_views

IMAGES = np.random.default_rng(0).random((3, 5, 6, 2), np.float32)
VIEWS = Compose(Flip(), Shift(1))


def network(shape=(5, 6, 2), *first):
    steps = [*first, layers.Flatten(), layers.Dense(3, "tanh")]
    return keras.Sequential([keras.Input(shape), *steps])


def views_of(noise, count, **options):
    """The `(flipped, down, right)` of each draw of fixed inference, counted."""
    image, span = np.arange(64, dtype="float32").reshape(1, 8, 8, 1), range(-2, 3)
    keys = list(itertools.product([False, True], span, span))
    table = np.stack([moved(image, *key)[0] for key in keys])
    which = layers.Lambda(lambda x: tf.cast(tf.reduce_all(x[:, None] == table, (2, 3, 4)), "float"))
    shares = kcm.layers.KernelConvoluted(which, noise, inference_samples=count, **options)(image)
    return +Counter(dict(zip(keys, np.rint(count * shares[0]), strict=True)))


@pytest.mark.parametrize("shape", [(5, 6, 2), (1, 2, 3)])
def test_each_draw_is_what_numpy_makes(shape):
    x, noise = np.random.default_rng(0).random((40, *shape), np.float32), Compose(Flip(), Shift(3))
    flips, shifts = draws = noise.sample(x.shape, seed=1)
    pairs = zip(x, flips.numpy(), shifts.numpy().astype(int), strict=True)
    expected = np.concatenate([moved(one[None], flip < 0, *shift) for one, flip, shift in pairs])
    np.testing.assert_array_equal(noise.apply(x, draws), expected)


def test_channels_first():
    x = IMAGES.transpose(0, 3, 1, 2)
    shifted = Shift(1, "channels_first").apply(x, tf.constant([[1.0, -1.0]]))
    np.testing.assert_array_equal(shifted, moved(IMAGES, False, 1, -1).transpose(0, 3, 1, 2))
    with pytest.raises(ValueError, match="data_format"):
        kcm.KCM(network((2, 5, 6)), Flip())


@pytest.mark.parametrize(("noise", "outcomes"), [(Flip(), 2), (Shift(2), 25)])
def test_draws_are_uniform(noise, outcomes):
    draws = noise.sample((5000, 8, 8, 3), seed=0).numpy()
    counts = np.unique(draws, axis=0, return_counts=True)[1]
    assert len(counts) == outcomes and stats.chisquare(counts).pvalue > 1e-4


def test_a_trained_model_is_wrapped_for_inference_alone():
    base = network()
    mirrored = (base(IMAGES) + base(IMAGES[:, :, ::-1])) / 2
    np.testing.assert_allclose(kcm.KCM(base, Flip())(IMAGES), mirrored, atol=1e-6)
    for chunk_size in (None, 4):
        model = kcm.KCM(base, VIEWS, inference_samples=6, chunk_size=chunk_size)
        np.testing.assert_allclose(model(IMAGES), six_views(base, IMAGES), atol=1e-6)
    np.testing.assert_allclose(graph(model, jit_compile=True)(IMAGES), model(IMAGES), atol=1e-6)


@pytest.mark.parametrize(
    ("noise", "count"),
    [(Shift(1), 2), (Shift(1), 5), (Shift(1), 9), (Shift(2), 24), (VIEWS, 7), (VIEWS, 18)],
)
def test_stored_draws_are_balanced_and_distinct(noise, count):
    found = views_of(noise, count)
    assert len(found) == count
    flipped, down, right = np.sum(list(found), axis=0)
    assert (flipped, down, right) == (count // 2 if noise is VIEWS else 0, 0, 0)


def test_parts_apply_in_order():
    offset = kcm.noise.Empirical([IMAGES[0]])

    def first_draw(*parts):
        return kcm.layers.KernelConvoluted(layers.Flatten(), Compose(*parts), outputs="invariant")

    def mean_with_mirror(x):
        return (x + x[:, :, ::-1]).reshape(3, -1) / 2

    before, after = first_draw(offset, Flip())(IMAGES), first_draw(Flip(), offset)(IMAGES)
    np.testing.assert_allclose(before, mean_with_mirror(IMAGES - IMAGES[0]), atol=1e-6)
    np.testing.assert_allclose(after, mean_with_mirror(IMAGES) - IMAGES[0].ravel(), atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"num_samples": 4, "gradient_samples": 1, "chunk_size": 2},
        {"num_samples": 2, "sampling": "antithetic"},
        {"num_samples": 2, "sampling": "sobol"},
    ],
)
def test_training_is_unbiased_for_the_mean_over_all_views(options):
    base, image = network(), IMAGES[:1]
    every = itertools.product([False, True], (-1, 0, 1), (-1, 0, 1))
    expected = np.mean([base(moved(image, *view))[0] for view in every], 0)
    outputs = kcm.KCM(base, VIEWS, **options)(np.repeat(image, 2000, 0), training=True)
    assert np.std(outputs, 0).min() > 0.01
    assert_mean(outputs, expected)


def test_images_of_one_scene_stay_aligned_and_get_their_own_additive_noise():
    inputs = [keras.Input((5, 6, 2)), keras.Input((5, 6, 2))]
    gap = keras.Model(inputs, layers.Flatten()(layers.Subtract()(inputs)))
    assert not np.any(kcm.KCM(gap, VIEWS, outputs="invariant")([IMAGES, IMAGES], training=True))
    x = np.repeat(IMAGES, 100, 0)
    gaps = kcm.KCM(gap, Compose(Flip(), 0.1, 0.1), outputs="invariant")([x, x], training=True)
    assert_mean(np.square(gaps).ravel(), 4 * 0.1**2)


def test_images_of_any_size_and_gradients():
    steps = [layers.Conv2D(2, 2), layers.GlobalMaxPooling2D()]
    base = keras.Sequential([keras.Input((None, None, 2)), *steps])
    model, x = kcm.KCM(base, VIEWS, inference_samples=6), tf.constant(IMAGES)
    served = graph(model, input_signature=[tf.TensorSpec((None, None, None, 2))])
    np.testing.assert_allclose(served(x), six_views(base, IMAGES), atol=1e-6)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        ours, theirs = kcm.KCM(base, Flip())(x), (base(x) + base(x[:, :, ::-1])) / 2
    np.testing.assert_allclose(tape.gradient(ours, x), tape.gradient(theirs, x), atol=1e-6)


def test_configs_and_weights(tmp_path):
    noise = Compose(VIEWS, 0, Gaussian(0.1))
    assert noise.parts == (Flip(), Shift(1), Gaussian(0.1))
    assert config.deserialize(json.loads(json.dumps(config.serialize(noise)))) == noise
    kcm.KCM(network(), 0.5).save_weights(tmp_path / "additive.weights.h5")
    model = kcm.KCM(network(), VIEWS, inference_samples=6)
    model.load_weights(tmp_path / "additive.weights.h5")
    np.testing.assert_allclose(model(IMAGES), six_views(model.base, IMAGES), atol=1e-6)


def segmenter(*shape):
    return keras.Sequential([*map(keras.Input, shape), layers.Conv2D(1, 1)])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: kcm.KCM(segmenter((5, 6, 2)), VIEWS), "spatial axes"),
        (lambda: kcm.layers.KernelConvoluted(layers.Conv2D(1, 1), Flip())(IMAGES), "spatial axes"),
        (lambda: kcm.KCM(network((4,)), Shift(1)), "Name its `axes`"),
        (lambda: Shift(0.1), "whole number"),
        (lambda: kcm.robustness.certify(kcm.KCM(network(), Flip()), IMAGES), "additive"),
        (lambda: kcm.robustness.predict(network(), IMAGES, noise=Compose(Flip(), 1)), "additive"),
        (lambda: kcm.bounds.risk_bounds(network(), IMAGES, noise=Flip()), "additive"),
        (lambda: kcm.regression.smoothed(kcm.regression.RBF(), Flip()), "additive"),
        (lambda: kcm.regression.SmoothedKernelRegressor(noise=VIEWS).fit([[0]], [0]), "additive"),
    ],
)
def test_refusals(use, message):
    with pytest.raises(ValueError, match=message):
        use()


def test_a_transformation_cannot_come_twice():
    """Their stored draws would be the same, so two flips would never mirror."""
    with pytest.raises(ValueError, match="two of `Flip`"):
        Compose(Flip(), Compose(Shift(1), Flip()))


def runs_on_the_host(op):
    """Whether TensorFlow's kernels leave the result of `op` in the host's memory, beside a GPU."""
    result = op.op_def.output_arg[0].name
    return not any(
        kernel.device_type in ("GPU", "DEFAULT")
        and result not in kernel.host_memory_arg
        and all(op.get_attr(c.name) in c.allowed_values.list.type for c in kernel.constraint)
        for kernel in kernels.get_registered_kernels_for_op(op.type).kernel
    )


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this build lists no GPU kernels")
@pytest.mark.parametrize("view", [Flip(), Shift(2)], ids=repr)
@pytest.mark.parametrize("size", [(8, 9), (None, None)])
def test_a_gpu_computes_the_indices_itself(view, size):
    specs = tf.TensorSpec((None, *size, 3)), tf.TensorSpec((None, *view.draw_shape(())))
    operations = graph(view.apply).get_concrete_function(*specs).graph.get_operations()
    # Shapes belong on the host, and have at most four entries.
    large = [op for op in operations if op.inputs and (op.outputs[0].shape.num_elements() or 5) > 4]
    assert len(large) > 5 and not [op.name for op in large if runs_on_the_host(op)]
