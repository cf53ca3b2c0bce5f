"""Every public layer and model meets every contract."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from keras import layers

import keras_kcm as kcm
from keras_kcm._core.keras_internals import all_layers
from keras_kcm.noise import Compose, Flip, Resize, Rotate90, Shift
from tests.helpers import ROOT, dense_net, graph, python, table

X = table(7)[0]
IMAGES = table(7, 20)[0].reshape(7, 4, 5, 1)


@dataclass
class Case:
    cls: type
    make: Callable  # Takes a scratch folder; the layer takes batches like `x`.
    safe_mode: bool = True
    x: np.ndarray = field(default_factory=lambda: X)
    variant: str = ""

    @property
    def name(self):
        return self.cls.__name__ + self.variant


def reusable(folder):
    kcm.export_reusable(dense_net(), folder / "reusable")
    return kcm.layers.Reusable(folder / "reusable")


def stateful_net():
    return dense_net(4, 3, layers.BatchNormalization(), layers.Dropout(0.2, seed=1))


def cut_net():
    return dense_net(4, 3, layers.Dense(2, "tanh", name="cut"))


CASES = [
    Case(
        kcm.layers.KernelConvoluted,
        lambda _: kcm.layers.KernelConvoluted(
            layers.Dense(3, "tanh"), tfp.distributions.Laplace(0.0, 0.3), 6, chunk_size=2
        ),
    ),
    Case(
        kcm.layers.Mixup,
        lambda _: kcm.layers.Mixup(0.4, per_example=False, probability=0.99, seed=3),
    ),
    Case(
        kcm.layers.KernelConvoluted,
        lambda _: kcm.layers.KernelConvoluted(
            layers.Conv2D(2, 2, padding="same"),
            Compose(Flip(), Shift(1), 0.1),
            3,
            inference_samples=6,
            chunk_size=4,
            outputs="aligned",
        ),
        x=IMAGES,
        variant="-views",
    ),
    Case(
        kcm.layers.KernelConvoluted,
        lambda _: kcm.layers.KernelConvoluted(
            layers.Conv2D(2, 2, padding="same", activation="softmax"),
            Compose(Flip(axes=(1, 2)), Rotate90()),
            inference_noise=Compose(Rotate90(), Resize(1, 1.5)),
            outputs=["aligned"],
        ),
        x=IMAGES[:, :, :4],
        variant="-turns-and-sizes",
    ),
    Case(
        kcm.layers.KernelConvoluted,
        lambda _: kcm.layers.KernelConvoluted(
            dense_net(activation="softmax"), Shift(1, axes=1), early_exit=0.5
        ),
        variant="-early-exit",
    ),
    Case(
        kcm.layers.KernelConvoluted,
        lambda _: kcm.layers.KernelConvoluted(cut_net(), 0.3, 2, at="cut"),
        variant="-at",
    ),
    Case(kcm.layers.CutMix, lambda _: kcm.layers.CutMix(2.0, seed=3), x=IMAGES),
    Case(kcm.layers.Reusable, reusable, safe_mode=False),
    Case(
        kcm.KCM,
        lambda _: kcm.KCM(
            stateful_net(),
            kcm.noise.Uniform([1, 2, 1, 2]),
            4,
            1.0,
            gradient_samples=1,
            sampling="sobol",
        ),
    ),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def in_a_model(case, folder):
    inputs = keras.Input(case.x.shape[1:])
    return keras.Model(inputs, case.make(folder)(inputs))


def in_training(model, x, wrap=lambda f: f):
    """A training pass. The state is put back, so the draws are the same each time."""
    before = [variable.numpy() for variable in model.variables]
    outputs = wrap(lambda x: model(x, training=True))(tf.constant(x))
    for variable, value in zip(model.variables, before, strict=True):
        variable.assign(value)
    return np.float32(outputs)


def test_no_layer_is_forgotten():
    exported = {getattr(kcm.layers, name) for name in kcm.layers.__all__}
    assert exported | {kcm.KCM} == {case.cls for case in CASES}


@each_case
def test_config(case, tmp_path):
    layer = case.make(tmp_path)
    expected = layer(case.x)
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
    copy = keras.saving.deserialize_keras_object(config, safe_mode=case.safe_mode)
    copy.set_weights(layer.get_weights())
    assert type(copy) is case.cls
    np.testing.assert_allclose(copy(case.x), expected, atol=1e-6)
    for variable, original in zip(copy.variables, layer.variables, strict=True):
        variable.assign(original)
    np.testing.assert_allclose(in_training(copy, case.x), in_training(layer, case.x), atol=1e-6)


@each_case
@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_unknown_batch_size(case, jit_compile, tmp_path):
    model = in_a_model(case, tmp_path)
    options = {
        "input_signature": [tf.TensorSpec((None, *case.x.shape[1:]))],
        "jit_compile": jit_compile,
    }
    serve = graph(lambda x: model(x), **options)
    for rows in (1, 7):
        np.testing.assert_allclose(serve(case.x[:rows]), model(case.x)[:rows], atol=1e-5)
    trained = graph(lambda x: model(x, training=True), **options)(case.x)
    assert trained.shape == (7, *model.output_shape[1:]) and np.isfinite(trained).all()
    if case.cls is not kcm.layers.Reusable:  # The others are random in training.
        assert not np.allclose(trained, model(case.x), atol=1e-4)
    if not jit_compile:  # XLA makes other numbers of a seed.
        traced = in_training(model, case.x, lambda f: graph(f, **options))
        np.testing.assert_allclose(traced, in_training(model, case.x), atol=1e-5)


@each_case
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(case, policy, tmp_path):
    exact = in_a_model(case, tmp_path)
    keras.mixed_precision.set_global_policy(policy)
    mixed = in_a_model(case, tmp_path)
    mixed.set_weights(exact.get_weights())
    np.testing.assert_allclose(tf.cast(mixed(case.x), tf.float32), exact(case.x), atol=0.05)
    for copy, original in zip(mixed.variables, exact.variables, strict=True):
        copy.assign(original)
    for layer in all_layers(mixed) + all_layers(exact):
        if isinstance(layer, layers.Dropout):
            layer.rate = 0  # A seed gives another mask in another dtype.
    np.testing.assert_allclose(in_training(mixed, case.x), in_training(exact, case.x), atol=0.1)


RELOAD = """
import json, sys, keras, numpy, keras_kcm
assert "tensorflow_datasets" not in sys.modules
for name, safe_mode in json.loads(sys.argv[1]).items():
    model = keras.saving.load_model(f"{name}.keras", safe_mode=safe_mode)
    x = numpy.load(f"{name}-x.npy")
    numpy.save(name, [model(x), model(x, training=True)])
"""


@pytest.mark.slow
def test_save_and_reload_in_a_fresh_process(tmp_path):
    models = {case.name: (in_a_model(case, tmp_path), case) for case in CASES}
    models["bare"] = CASES[-1].make(tmp_path), CASES[-1]
    for name, (model, case) in models.items():
        model.save(tmp_path / f"{name}.keras")
        np.save(tmp_path / f"{name}-x.npy", case.x)
    safe_modes = {name: case.safe_mode for name, (_, case) in models.items()}
    python("-c", RELOAD, json.dumps(safe_modes), cwd=tmp_path)
    for name, (model, case) in models.items():
        expected = [model(case.x), model(case.x, training=True)]
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), expected, atol=1e-6)


def test_another_back_end_is_refused():
    done = python("-c", "import keras_kcm", cwd=ROOT, env={"KERAS_BACKEND": "jax"}, check=False)
    assert "Set KERAS_BACKEND=tensorflow" in done.stderr
