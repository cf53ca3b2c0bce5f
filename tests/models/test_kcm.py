"""`KCM` as a Keras model."""

import collections
import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from keras import layers

import keras_kcm as kcm
from tests.helpers import assert_same_weights, dense_net, sparse_loss, table
from tests.models.zoo import keras_hub_classifier


def test_with_neither_it_trains_as_the_base():
    def run(wrap):
        base = dense_net(
            4, 3, layers.BatchNormalization(), layers.Dropout(0.2, seed=1), kernel_regularizer="l2"
        )
        model = wrap(base)
        model.compile("adam", sparse_loss(), metrics=["accuracy"])
        options = {"validation_split": 0.2, "shuffle": False, "verbose": 0}
        history = model.fit(*table(20), batch_size=5, epochs=2, **options).history
        return base, history, model.evaluate(*table(), verbose=0)

    plain, wrapped = run(lambda base: base), run(kcm.KCM)
    assert_same_weights(plain[0], wrapped[0])
    assert plain[1].keys() == wrapped[1].keys()
    np.testing.assert_allclose([*plain[1].values()], [*wrapped[1].values()], atol=1e-6)
    np.testing.assert_allclose(plain[2], wrapped[2], atol=1e-6)


@keras.saving.register_keras_serializable(package="tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.head = layers.Dense(16, "relu"), layers.Dense(3)

    def call(self, x):
        return self.head(self.hidden(x))


@pytest.mark.parametrize(
    "make", [Subclassed, lambda: keras.Sequential([layers.Dense(16, "relu"), layers.Dense(3)])]
)
@pytest.mark.slow
@pytest.mark.oldest
def test_an_unbuilt_base_learns_from_tf_data_and_reloads(make, tmp_path):
    x, y = table(61)
    x += 4 * np.eye(3, 4, dtype="float32")[y]
    model = kcm.KCM(make(), 0.1, 3, mixup=0.4, gradient_samples=1)
    model.compile(
        keras.optimizers.Adam(0.05), sparse_loss(), metrics=["accuracy"], steps_per_execution=3
    )
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(10)  # The last batch has one row.
    best = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    history = model.fit(data, epochs=5, validation_data=data, callbacks=[best], verbose=0).history
    assert history["val_accuracy"][-1] > 0.9
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in model, loaded:  # The optimiser and both random streams carry on alike.
        each.train_on_batch(x, y)
    assert_same_weights(model, loaded)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_trains(policy):
    keras.mixed_precision.set_global_policy(policy)
    base = dense_net()
    keras.mixed_precision.set_global_policy("float32")
    model, before = kcm.KCM(base, 0.3, 2, mixup=1.0), base.get_weights()[0]
    model.compile("adam", sparse_loss())
    assert np.isfinite(model.fit(*table(), batch_size=2, verbose=0).history["loss"][0])
    assert not np.array_equal(before, base.get_weights()[0])
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == ("_f" in policy)


@pytest.mark.parametrize(
    ("method", "use"),
    [
        ("train_step", "fit"),
        ("compute_loss", "fit"),
        ("compute_metrics", "fit"),
        ("compute_loss", "evaluate"),
        ("test_step", "evaluate"),
        ("predict_step", "predict"),
    ],
)
def test_a_bases_own_step_is_refused_where_it_would_be_skipped(method, use):
    model = kcm.KCM(type("Custom", (Subclassed,), {method: lambda *_: {}})(), 0.1)
    model.compile("sgd", sparse_loss())
    x, y = table()
    assert model(x).shape == (12, 3)
    with pytest.raises(ValueError, match=f"its own `{method}`.*subclass of `kcm.KCM`"):
        getattr(model, use)(*([x] if use == "predict" else [x, y]), verbose=0)


def test_a_train_step_that_follows_the_advice_gets_fresh_noise():
    class Stepping(keras.Model):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def call(self, x):
            return self.inner(x)

        def train_step(self, x):
            return {"first": self.inner(x[0], training=True)[0, 0]}

    refused = kcm.KCM(Stepping(layers.Dense(1)), 0.1)
    refused.compile("sgd", "mse")
    with pytest.raises(ValueError, match="with `training=True`"):
        refused.fit(*table(), verbose=0)
    model = Stepping(kcm.layers.KernelConvoluted(layers.Identity(), 1.0))
    model.compile("sgd")
    assert len({float(model.train_on_batch(np.ones((1, 1)))) for _ in range(3)}) == 3


def test_a_nested_model_does_not_drop_its_mixup():
    inner = kcm.KCM(dense_net(), 0.1, mixup=1.0)

    def train(layer):
        model = keras.Sequential([keras.Input((4,)), layer, layers.Dense(3)])
        model.compile("sgd", sparse_loss())
        return model.train_on_batch(*table())

    with pytest.raises(ValueError, match=r"`mixup`.*`.smoothed`"):
        train(inner)
    assert np.isfinite(train(inner.smoothed))
    inner.trainable = False
    assert np.isfinite(train(inner))


def test_it_has_the_attributes_of_a_stock_model():
    base, (x, _) = dense_net(4, 3, name="head"), table()
    model = kcm.KCM(base, 0.3)
    assert model.get_layer("head") is base.layers[-1] and model.get_layer("smoothed").layer is base
    assert [spec.shape for spec in model.inputs + model.outputs] == [(None, 4), (None, 3)]
    np.testing.assert_array_equal(keras.Model(model.input, model.output)(x), model(x))
    hidden = keras.Model(model.input, model.get_layer("head").input)
    np.testing.assert_array_equal(hidden(x), base.layers[0](x))
    with pytest.raises(ValueError, match="No such layer"):
        model.get_layer("missing")


@pytest.mark.parametrize(
    "options",
    [
        {"mixup": 0.4},
        {"noise": kcm.noise.Polynomial(0.1, 2), "num_samples": 2},
        {"noise": tfp.distributions.StudentT(3.0, 0.0, 0.1)},
    ],
    ids=["mixup", "gamma", "tfp"],
)
@pytest.mark.slow
@pytest.mark.oldest
def test_a_trained_model_is_freed(options):
    def is_freed(wrap):
        graphs = []

        def loss(y, y_pred):
            graphs.append(weakref.ref(y_pred.graph))  # A graph holds the weights' memory.
            return sparse_loss()(y, y_pred)

        model = wrap(dense_net())
        model.compile("adam", loss)
        model.fit(*table(), verbose=0)
        del model
        keras.backend.clear_session()
        gc.collect()
        return graphs and not any(graph() for graph in graphs)

    if not is_freed(lambda base: base):
        pytest.skip("This version of Keras keeps the graphs of its own models too.")
    assert is_freed(lambda base: kcm.KCM(base, **options))


def test_a_keras_hub_task_keeps_its_preprocessor(tmp_path):
    task = keras_hub_classifier()
    x = np.random.default_rng(0).uniform(0, 255, (24, 1, 1, 3)).repeat(6, 1).repeat(6, 2)
    expected = task.predict(x.astype("float32"), verbose=0)
    y = expected.argmax(1)
    assert len(set(y)) > 1 and (np.argmax(task(x[:, :4, :4]), 1) != y).any()

    assert kcm.robustness.accuracy(task, x, y) == 1
    pixels = x.astype("float32")  # Beside so small a noise, rounding them would be refused.
    votes = kcm.robustness.certify(task, pixels, noise=1e-3, num_samples=20, selection_samples=1)
    np.testing.assert_array_equal(votes.labels, y)
    attacked = kcm.robustness.fgsm(task, x, y, 2.0).astype("float32")
    assert (task.predict(attacked, verbose=0)[range(24), y] <= expected.max(1)).all()

    model = kcm.KCM(task, 1e-3)
    np.testing.assert_allclose(model.predict(x, verbose=0), expected, atol=1e-5)
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "export", verbose=False)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    exported = tf.saved_model.load(tmp_path / "export")
    for serve in (loaded, exported.serve):
        np.testing.assert_allclose(serve(x.astype("float32")), expected, atol=1e-5)


def test_a_compiled_base_does_not_hide_the_logs():
    base, (x, y) = dense_net(), table()
    base.compile("sgd", sparse_loss(), metrics=["accuracy"])
    model = kcm.KCM(base, 1e-6)
    model.compile("sgd", sparse_loss(), metrics=["accuracy"])
    np.testing.assert_allclose(
        model.evaluate(x, y, verbose=0), base.evaluate(x, y, verbose=0), atol=1e-5
    )


class First(keras.Model):
    def call(self, x):
        return next(iter(x.values()))


def test_an_ordered_dict_keeps_its_order_and_its_noises():
    x = collections.OrderedDict(price=np.zeros((4, 1)), age=np.ones((4, 1)))
    assert not np.any(kcm.KCM(First(), {"price": None, "age": 1.0})(x, training=True))
    assert np.all(kcm.KCM(First(), {"price": 1.0, "age": None})(x, training=True))


class Quartered(keras.Sequential):
    def call(self, x, training=None, mask=None):
        return super().call(x, training=training) / 4


def test_a_base_that_takes_bytes_keeps_its_own_loss_and_cannot_lose_its_call():
    steps = [keras.Input((2,), dtype="uint8"), keras.layers.Rescaling(0.5)]
    base = keras.Sequential(steps)
    base.compile("sgd", lambda y, outputs: outputs - y)
    np.testing.assert_allclose(kcm.KCM(base, 0.1)(np.uint8([[40, 80]])), [[20, 40]], atol=1e-4)
    with pytest.raises(ValueError, match="of its own"):
        kcm.KCM(Quartered(steps), 0.1)


@pytest.mark.parametrize(
    "read",
    [
        lambda x, m: keras.layers.SimpleRNN(2)(x, mask=m),
        lambda x, m: keras.layers.MultiHeadAttention(1, 2)(x, x, attention_mask=m[:, None]),
        lambda x, m: x + keras.ops.one_hot(keras.ops.cast(m, "int32"), 2),
    ],
)
def test_masks_and_indices_that_are_declared_as_floats_get_no_noise(read):
    inputs = [keras.Input((3, 2)), keras.Input((3,))]
    base = keras.Model(inputs, read(*inputs))
    with pytest.raises(ValueError, match="would perturb input 1"):
        kcm.KCM(base, 0.1)
    assert kcm.KCM(base, [0.1, None]).built
