import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from keras import layers, ops

import keras_kcm as kcm
from keras_kcm._core.keras_internals import all_layers
from keras_kcm.layers import KernelConvoluted
from tests.helpers import assert_mean, dense_net, graph, table

MODES = {
    "eager": lambda f: f,
    "graph": graph,
    "xla": lambda f: graph(f, jit_compile=True),
}


@pytest.mark.parametrize("sampling", ["iid", "antithetic", "sobol"])
@pytest.mark.parametrize("options", [{}, {"gradient_samples": 1, "chunk_size": 2}])
def test_smoothed_polynomial_and_cosine(sampling, options):
    inner = layers.Lambda(lambda x: {"cube": x**3, "more": [x**2, ops.cos(2 * x)]})
    layer = KernelConvoluted(inner, 0.5, 6, sampling=sampling, **options)
    y = graph(layer)(tf.fill((4000, 1), 0.7), training=True)
    assert_mean(y["cube"], 0.7**3 + 3 * 0.7 * 0.25)
    assert_mean(y["more"][0], 0.7**2 + 0.25)
    assert_mean(y["more"][1], np.cos(1.4) * np.exp(-0.5))


@pytest.mark.parametrize("mode", MODES)
def test_training_draws_are_fresh_and_averaged(mode):
    layer, x = KernelConvoluted(layers.Identity(), 0.5, 4), tf.zeros((5000, 1))
    call = MODES[mode](lambda: layer(x, training=True))
    first, second = call(), call()
    assert_mean(first**2, 0.25**2)
    assert_mean(first * second, 0)


def test_noise_is_subtracted():
    layer = KernelConvoluted(layers.Identity(), kcm.noise.Empirical([[1.0, 2.0]]))
    for training in (False, True):
        np.testing.assert_array_equal(layer(np.zeros((1, 2)), training=training), [[-1, -2]])


def test_shared_noise_is_the_same_for_the_whole_batch():
    y = KernelConvoluted(layers.Identity(), 1.0, 3, share_noise=True)(
        tf.zeros((4, 5)), training=True
    )
    assert np.ptp(y, axis=0).max() == 0 and np.ptp(y, axis=1).min() > 0


@pytest.mark.parametrize(("kept", "chunk"), [(None, None), (1, 1), (3, 2), (2, 3), (1, None)])
def test_antithetic_pairs_cancel_across_passes(kept, chunk):
    options = {"gradient_samples": kept, "chunk_size": chunk, "sampling": "antithetic"}
    layer = KernelConvoluted(layers.Identity(), 1.0, 12, **options)
    np.testing.assert_allclose(graph(layer)(tf.ones((3, 2)), training=True), 1, atol=1e-6)


def test_a_padded_last_pass_stays_within_its_pairs():
    layer = KernelConvoluted(
        layers.Identity(), 1.0, 4, sampling="antithetic", gradient_samples=1, chunk_size=2
    )
    np.testing.assert_allclose(layer(tf.ones((3, 2)), training=True), 1, atol=1e-6)


def test_fixed_inference_is_the_mean_over_mirrored_offsets():
    base, (x, _) = dense_net(), table()
    layer = KernelConvoluted(base, 0.3, 5)
    y = layer(x)
    offsets = layer.non_trainable_weights[0].numpy()
    assert offsets.shape == (6, 4)
    np.testing.assert_array_equal(offsets[0::2], -offsets[1::2])
    np.testing.assert_allclose(y, np.mean([base(x - u) for u in offsets], 0), atol=1e-6)
    layer(x, training=True)
    np.testing.assert_allclose(layer(x[3:4]), y[3:4], atol=1e-6)


def test_skewed_noise_is_not_mirrored():
    layer = KernelConvoluted(layers.Identity(), kcm.noise.Empirical([0.0, 1.0]), 4000)
    assert abs(layer(np.zeros((1, 1)))[0, 0] + 0.5) < 5 * 0.5 / np.sqrt(4000)


@pytest.mark.parametrize("mode", MODES)
def test_chunks_change_neither_value_nor_input_gradient(mode):
    base, x = dense_net(), tf.constant(table()[0])

    def run(chunk_size):
        layer = KernelConvoluted(base, 0.3, 12, chunk_size=chunk_size, seed=1)
        layer.build(x.shape)

        def value_and_gradient():
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x)
            return y, tape.gradient(y, x)

        return MODES[mode](value_and_gradient)()

    for whole, chunked in zip(run(None), run(3), strict=True):
        np.testing.assert_allclose(chunked, whole, atol=1e-5)


def test_graph_does_not_grow_with_the_number_of_draws():
    def size(count):
        base = dense_net(4, 3, layers.BatchNormalization())
        layer = KernelConvoluted(base, 0.1, count, gradient_samples=1, chunk_size=2)
        layer.build((None, 4))
        traced = graph(lambda x: layer(x, training=True))
        return len(traced.get_concrete_function(tf.TensorSpec((None, 4))).graph.get_operations())

    assert size(500) == size(5)


@pytest.mark.parametrize(
    ("sampling", "count", "stateful"),
    [
        ("iid", 3, False),
        ("iid", 3, True),
        ("antithetic", 4, True),
        ("sobol", 3, True),
        pytest.param("iid", 10, True, marks=pytest.mark.slow),
    ],
)
def test_subsampled_gradient_is_unbiased(sampling, count, stateful):
    middle = [layers.BatchNormalization(), layers.Dropout(0.3)] if stateful else []
    base, x = dense_net(2, 1, *middle), tf.constant(table(4, 2)[0])

    def gradients(kept):
        layer = KernelConvoluted(base, 0.7, count, gradient_samples=kept, sampling=sampling)
        layer.build(x.shape)

        def one(_):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((layer(x, training=True) - 1) ** 2)
            flat = [tf.reshape(g, [-1]) for g in tape.gradient(loss, base.trainable_weights)]
            return tf.concat(flat, 0)

        repeat = graph(lambda: tf.map_fn(one, tf.zeros(1500), parallel_iterations=1))
        return repeat().numpy()

    exact, subsampled = gradients(None), gradients(1)
    assert_mean(subsampled - exact, 0)
    assert subsampled.var(0).sum() > exact.var(0).sum()


@pytest.mark.parametrize("options", [{}, {"gradient_samples": 2, "chunk_size": 1}])
def test_state_and_penalties_count_once(options):
    class Penalised(layers.Layer):
        def call(self, x):
            self.add_loss(ops.sum(ops.ones_like(x)))
            return x

    def run(wrap):
        norm = layers.BatchNormalization(momentum=0.5)
        base = dense_net(
            4, 3, norm, Penalised(), kernel_regularizer="l2", activity_regularizer="l1"
        )
        model = wrap(base)

        @graph
        def step(x):
            model(x, training=True)
            return tf.add_n(model.losses)

        return step(table()[0]), norm.moving_mean.numpy(), norm.moving_variance.numpy()

    smoothed = run(lambda base: kcm.KCM(base, 1e-6, 5, **options))
    for actual, expected in zip(smoothed, run(lambda base: base), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"gradient_samples": 1, "chunk_size": 4}])
def test_every_draw_has_the_same_dropout_mask_and_every_step_a_new_one(options):
    layer = KernelConvoluted(layers.Dropout(0.5), 1e-6, 16, **options)
    call = graph(lambda: layer(tf.ones((4000, 1)), training=True))
    first, second = call() - 1, call() - 1
    np.testing.assert_allclose(np.abs(first), 1, atol=1e-5)
    assert_mean(first * second, 0)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_recurrent_state_moves_once(count):
    ones = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
    rnn = layers.SimpleRNN(1, None, stateful=True, **ones)
    model = kcm.KCM(keras.Sequential([keras.Input((3, 1), 1), rnn]), 1e-6, count)
    outputs = model.predict(np.ones((2, 3, 1)), batch_size=1, verbose=0)
    np.testing.assert_allclose(outputs[:, 0], [3, 6], atol=1e-4)


def test_keras_layers_share_a_pass_up_to_the_chunk_size():
    def largest_pass(base, training=False, **options):
        layer = KernelConvoluted(base, 0.1, 13, inference_samples=13, **options)
        layer.build((None, 4))
        traced = graph(lambda x: layer(x, training=training)).get_concrete_function(tf.ones((5, 4)))
        products = [op for op in traced.graph.get_operations() if op.type == "MatMul"]
        return max(op.outputs[0].shape[0] for op in products) // 5

    assert largest_pass(dense_net()) == largest_pass(dense_net(), training=True) == 12
    assert largest_pass(dense_net(), chunk_size=4) == 4
    assert largest_pass(dense_net(4, 3, layers.Dropout(0.5))) == 12
    assert largest_pass(dense_net(4, 3, layers.Lambda(lambda x: x))) == 12
    assert largest_pass(dense_net(4, 3, layers.Dropout(0.5)), training=True) == 1


class Untamed(layers.Layer):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.count = effect, tf.Variable(0.0, trainable=False)

    def call(self, x):
        return x + (tf.random.normal(()) if self.effect == "draws" else self.count.assign_add(1.0))


@pytest.mark.parametrize(
    ("effect", "message"), [("draws", "keras.random"), ("assigns", "add_weight")]
)
def test_effects_that_a_second_draw_cannot_repeat_are_refused(effect, message):
    with pytest.raises(ValueError, match=rf"(?s){message}.*num_samples=1"):
        KernelConvoluted(Untamed(effect), 0.1, 2)(tf.ones((2, 1)), training=True)
    assert KernelConvoluted(Untamed(effect), 0.1, 1)(tf.ones((2, 1)), training=True).shape == (2, 1)


def test_classes_are_not_averaged():
    layer = KernelConvoluted(layers.Lambda(lambda x: ops.argmax(x, -1)), 0.1)
    with pytest.raises(ValueError, match="mean of two classes"):
        layer(tf.eye(3))


def test_stateless_call_reaches_every_draw():
    layer = KernelConvoluted(dense_net(), 0.1, 4)
    layer.build((None, 4))
    zeros = [ops.zeros(v.shape) for v in layer.trainable_variables]
    y, _ = layer.stateless_call(zeros, layer.non_trainable_variables, tf.ones((2, 4)))
    np.testing.assert_array_equal(y, 0)


@pytest.mark.parametrize("shape", [(), (3,), (2, 3, 2, 2)])
def test_any_rank(shape):
    layer = KernelConvoluted(layers.Identity(), 0.1, 3)
    x = np.arange(4 * np.prod(shape, dtype=int), dtype="uint8").reshape(4, *shape)
    np.testing.assert_allclose(layer(x), x, atol=1e-4)
    assert layer(x, training=True).shape == x.shape


def test_masks_pass_through_a_block():
    def model(noise):
        keras.utils.set_random_seed(0)
        embedding, block, head = (
            layers.Embedding(5, 3, mask_zero=True),
            layers.Dense(2),
            layers.GRU(2),
        )
        tokens = keras.Input((None,), dtype="int32")
        block = KernelConvoluted(block, noise, 3, inference="random")
        return keras.Model(tokens, head(block(embedding(tokens))))

    np.testing.assert_allclose(
        model(1e-6).predict(np.array([[1, 2, 0, 0]]), verbose=0),
        model(None)(np.array([[1, 2]])),
        atol=1e-5,
    )


def test_noise_does_not_hide_padding_from_a_masking_layer():
    base = keras.Sequential(
        [keras.Input((3, 1)), layers.Masking(), layers.GlobalAveragePooling1D()]
    )
    y = kcm.KCM(base, 0.1)(np.array([[[3.0], [0], [0]]]))
    np.testing.assert_allclose(y, 3, atol=1e-5)


def test_each_input_has_its_own_noise():
    inputs = [keras.Input((1,), name="b"), keras.Input((1,), name="a")]
    base = keras.Model(inputs, [layers.Identity()(x) for x in inputs])
    layer = KernelConvoluted(base, {"a": None, "b": 2.0}, 4)
    b, a = layer({"a": tf.ones(4000), "b": tf.zeros((4000, 1))}, training=True)
    np.testing.assert_array_equal(a, 1)
    assert_mean(b**2, 1)


class Tokens(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(9, 2)

    def call(self, inputs):
        return self.embedding(inputs["ids"][:, 0]) + inputs["values"]


def test_token_ids_are_never_perturbed():
    with pytest.raises(ValueError, match="Embedding"):
        kcm.KCM(keras.Sequential([keras.Input((3,)), layers.Embedding(9, 2)]), 0.1)
    x = {"ids": np.array([[3], [4]]), "values": np.ones((2, 2))}
    with pytest.raises(ValueError, match="Embedding"):
        kcm.KCM(Tokens(), 0.1)(x)
    mixed = kcm.KCM(Tokens(), mixup=1.0)
    mixed.compile("sgd", "mse")
    mixed(x)
    before = mixed.base.embedding.get_weights()[0]
    mixed.train_on_batch({**x, "ids": np.array([[1], [8]])}, np.ones((2, 2)))
    moved = np.flatnonzero((mixed.base.embedding.get_weights()[0] != before).any(1))
    assert moved.size and set(moved) <= {1, 8}
    model = kcm.KCM(Tokens(), {"ids": None, "values": 0.1})
    np.testing.assert_allclose(model(x), model.base(x), atol=1e-6)


class Residual(keras.Model):
    """Adds its input to a later layer's output, so both need one dtype."""

    def __init__(self):
        super().__init__()
        self.first = layers.Dense(1, kernel_initializer="zeros")
        self.second = layers.Dense(1)
        self.centre = layers.Rescaling(1.0, -200.0)

    def call(self, x):
        return self.centre(x + self.second(self.first(x)))


def centred():
    less_200 = keras.initializers.Constant(-200)
    return layers.Dense(1, kernel_initializer="ones", bias_initializer=less_200)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16", "bfloat16"])
@pytest.mark.parametrize(
    "make",
    [
        centred,
        lambda: keras.Sequential(
            [keras.Input((1,)), layers.Flatten(), centred(), layers.Identity()]
        ),
        lambda: keras.Sequential([layers.Rescaling(1.0), centred()]),
        Residual,
    ],
    ids=["layer", "model", "unbuilt", "subclassed"],
)
def test_noise_survives_16_bit_layers(make, policy):
    keras.mixed_precision.set_global_policy(policy)
    base, x = make(), np.full((4000, 1), 200, "float32")
    y = KernelConvoluted(base, 0.02)(x, training=True)
    assert_mean(np.float64(y) ** 2, 0.02**2, slack=0)
    assert y.dtype == base(x).dtype
    assert {layer.dtype_policy.name for layer in all_layers(base)} == {policy}


def test_only_the_layers_up_to_the_first_kernel_leave_16_bits():
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    layer = KernelConvoluted(dense_net(), 0.1)
    layer.build((None, 4))
    traced = graph(lambda x: layer(x, training=True)).get_concrete_function(tf.ones((5, 4)))
    products = [op for op in traced.graph.get_operations() if op.type == "MatMul"]
    assert [op.outputs[0].dtype for op in products] == [tf.float32, tf.bfloat16]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_samples": 0}, r"`num_samples`.*got 0.*noise=None"),
        ({"num_samples": 2, "gradient_samples": 3}, r"`gradient_samples` \(3\)"),
        ({"chunk_size": 1.5}, r"`chunk_size`.*1.5"),
        ({"sampling": "halton"}, r"`sampling`.*halton"),
        ({"sampling": "antithetic", "num_samples": 3}, "even"),
        ({"sampling": "antithetic", "noise": kcm.noise.Empirical([1.0])}, "symmetric"),
        ({"noise": kcm.noise.Gaussian([1, 2, 3])}, r"`scale`.*broadcast"),
        ({"noise": [0.1, 0.2]}, "2 entries for 1 input"),
        ({"inference_samples": 10**10}, "GiB"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        kcm.KCM(dense_net(), **{"noise": 0.1, **options})


def test_fixed_offsets_repeat_over_examples_of_another_size():
    layer = KernelConvoluted(layers.Identity(), 0.1, inference_samples=1)
    layer(tf.zeros((1, 3, 2)))
    (tile,) = layer.get_weights()[0]
    for steps in (1, 8):
        expected = -np.tile(tile, (3, 1))[:steps]
        np.testing.assert_array_equal(layer(tf.zeros((2, steps, 2))), [expected] * 2)


def test_a_scale_for_each_position_waits_for_the_size():
    base = keras.Sequential([keras.Input((None, 1)), layers.Identity()])
    model = kcm.KCM(base, kcm.noise.Empirical([[[1.0], [2.0]]]))
    np.testing.assert_array_equal(model(np.zeros((1, 2, 1))), [[[-1], [-2]]])
    with pytest.raises(ValueError, match="does not broadcast"):
        model(np.zeros((1, 3, 1)))


def image_beside_a_sequence():
    image, sequence = keras.Input((2, 2, 3)), keras.Input((2, 1))
    outputs = [layers.Identity()(image), layers.Masking()(sequence)]
    return keras.Model([image, sequence], outputs)


class ImageBesideASequence(keras.Model):
    def __init__(self):
        super().__init__()
        self.masking = layers.Masking()

    def call(self, inputs):
        return [inputs[0], self.masking(inputs[1])]


@pytest.mark.parametrize("make", [image_beside_a_sequence, ImageBesideASequence])
def test_only_the_input_that_is_masked_has_padding(make):
    x = [tf.zeros((3000, 2, 2, 3)), tf.tile([[[1.0], [0.0]]], (3000, 1, 1))]
    image, sequence = kcm.KCM(make(), 0.5)(x, training=True)
    assert_mean(image**2, 0.25)
    assert_mean((sequence[:, 0] - 1) ** 2, 0.25)
    np.testing.assert_array_equal(sequence[:, 1], 0)


@pytest.mark.parametrize(
    "steps",
    [
        lambda: [layers.Discretization([0.5]), layers.Embedding(2, 2)],
        lambda: [layers.Dense(2), layers.Lambda(lambda x: ops.cast(x, "int32")), layers.Hashing(3)],
        lambda: [layers.Lambda(lambda x: ops.argmax(x, -1)), layers.Embedding(3, 2)],
    ],
    ids=["buckets", "after-a-kernel", "argmax"],
)
def test_quantities_that_become_indices_take_noise(steps):
    base = keras.Sequential([keras.Input((3,)), *steps()])
    assert kcm.KCM(base, 0.1, mixup=1.0).built


@pytest.mark.parametrize(
    "noise",
    [
        lambda: tf.Variable(0.1),
        lambda: keras.Variable(0.1),
        lambda: kcm.noise.Laplace([tf.Variable(0.1)] * 4),
        lambda: tfp.distributions.Normal(0.0, tf.Variable(0.1)),
    ],
)
def test_a_variable_is_refused_as_a_scale(noise):
    with pytest.raises(TypeError, match="neither learned nor scheduled"):
        kcm.KCM(dense_net(), noise())


def test_a_noise_cannot_be_changed_in_place():
    with pytest.raises(AttributeError, match="new noise"):
        kcm.KCM(dense_net(), 0.1).noise.scale = 0.2


def test_keras_2_model_is_refused():
    import tf_keras

    with pytest.raises(TypeError, match="Keras 2"):
        kcm.KCM(tf_keras.Sequential([tf_keras.layers.Dense(1)]), 0.1)


@pytest.mark.parametrize(
    "lookup", [lambda t: ops.one_hot(t, 8), lambda t: tf.gather(tf.eye(9), t + 1)]
)
def test_indices_are_recognised_without_an_embedding(lookup):
    class Lookup(layers.Layer):
        def call(self, tokens):
            return lookup(tokens)

    with pytest.raises(ValueError, match="reads as integers"):
        KernelConvoluted(Lookup(), 0.01)(np.array([[3, 4]], "int32"))


@pytest.mark.parametrize("sequential", [False, True])
def test_a_model_that_declares_bytes_gets_the_whole_noise(sequential):
    inputs, scale = keras.Input((1,), dtype="uint8"), layers.Rescaling(2.0)
    base = keras.Sequential([inputs, scale]) if sequential else keras.Model(inputs, scale(inputs))
    y = kcm.KCM(base, 0.1)(np.zeros((4000, 1), "uint8"), training=True)
    assert_mean(y**2, 0.2**2)


def test_float64_and_int64_inputs():
    base = keras.Sequential([keras.Input((1,), dtype="float64"), layers.Identity(dtype="float64")])
    np.testing.assert_allclose(kcm.KCM(base, 0.1)(np.array([[1 + 1e-10]])), 1 + 1e-10, rtol=1e-14)
    layer, x = KernelConvoluted(layers.Conv2D(1, 2), 0.1), np.ones((2, 3, 3, 1), "int64")
    np.testing.assert_allclose(layer(x), layer.layer(x.astype("float32")), atol=1e-6)


def test_too_many_views_are_refused_before_they_are_listed():
    base = keras.Sequential([keras.Input((4, 4, 1)), layers.Flatten()])
    with pytest.raises(ValueError, match="Lower `inference_samples`"):
        kcm.KCM(base, kcm.noise.Shift(1), inference_samples=10**9, outputs="invariant")
