"""Models and weights written by released versions. They are never regenerated."""

import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_kcm as kcm
from tests import stored
from tests.helpers import KERAS, reads_stored_keras_files
from tests.stored import FIXTURES, V2

EXPECTED = {
    **np.load(FIXTURES / "expected-v1.npz"),
    **np.load(FIXTURES / "expected-weights-v1.npz"),
}
TABLE = EXPECTED["table"]


def load_classifier(name):
    """Before 3.16, Keras rejects the stored config of a sparse cross-entropy: compile it anew."""
    model = keras.saving.load_model(FIXTURES / name, compile=KERAS >= (3, 16))
    if KERAS >= (3, 16):
        assert model.optimizer.iterations == 3
    else:
        model.compile("adam", "sparse_categorical_crossentropy")
    return model


@reads_stored_keras_files
def test_keras_file():
    model = load_classifier("kcm-v1.keras")
    np.testing.assert_allclose(model(EXPECTED["x"]), EXPECTED["kcm"], atol=1e-5)
    assert (model.mixup.alpha, model.mixup.mix) == (0.4, "losses")
    np.testing.assert_allclose(model.noise.distribution.scale, [0.1, 0.2, 0.3, 0.4], rtol=1e-6)


@pytest.mark.parametrize(("name", "tolerance"), [("nested", 1e-6), ("bfloat16", 2**-8)])
@reads_stored_keras_files
def test_other_keras_files(name, tolerance):
    model = keras.saving.load_model(FIXTURES / f"{name}-v1.keras")
    np.testing.assert_allclose(np.float32(model(TABLE)), EXPECTED[name], atol=tolerance)


def test_reusable_export():
    layer = kcm.layers.Reusable(FIXTURES / "reusable-v1")
    np.testing.assert_allclose(layer(EXPECTED["x"]), EXPECTED["kcm"], atol=1e-5)


def test_weights_of_a_network():
    network = kcm.applications.cat_dog((12, 12, 3), 2, mean=0.5, std=0.25)
    network.load_weights(FIXTURES / "cat-dog-v1.weights.h5")
    np.testing.assert_allclose(network(EXPECTED["images"]), EXPECTED["cat_dog"], atol=1e-4)


def test_weights_of_a_wrapped_model():
    middle = [layers.Dense(4, "tanh"), layers.BatchNormalization(), layers.Dropout(0.2)]
    base = keras.Sequential([keras.Input((3,)), *middle, layers.Dense(2, "softmax")])
    model = kcm.KCM(base, 0.5, 3, mixup=0.4)
    model.load_weights(FIXTURES / "kcm-v1.weights.h5")
    np.testing.assert_allclose(model(TABLE), EXPECTED["kcm_weights"], atol=1e-6)


WRAPPED = {"views": (stored.with_views, V2["images"][:8]), "at": (stored.with_at, V2["tokens"][:8])}


@pytest.mark.parametrize("name", WRAPPED)
@reads_stored_keras_files
def test_keras_files_with_views_and_at(name):
    model, x = load_classifier(f"{name}-v2.keras"), WRAPPED[name][1]
    np.testing.assert_allclose(model(x), V2[name], atol=1e-5)
    model.train_on_batch(x, V2["labels"][:8])
    assert np.abs(model(x) - V2[name]).max() > 1e-4
    assert (model.mixup and model.mixup.alpha) == {"views": None, "at": 0.4}[name]


@pytest.mark.parametrize("name", WRAPPED)
def test_weights_with_views_and_at(name):
    make, x = WRAPPED[name]
    model = make()
    model.load_weights(FIXTURES / f"{name}-v2.weights.h5")
    np.testing.assert_allclose(model(x), V2[name], atol=1e-5)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    shutil.unpack_archive(FIXTURES / "exports-v2.zip", folder)
    return folder


@pytest.mark.parametrize("name", ["serving", "reusable"])
def test_exports_with_views(name, exports):
    model = kcm.KCM(tf.saved_model.load(exports / name))
    np.testing.assert_allclose(model(V2["images"][:8]), V2["views"], atol=1e-5)


def test_an_exported_vote_agrees_with_certify(exports):
    model, x = stored.with_views(), V2["images"][:8]
    model.load_weights(FIXTURES / "views-v2.weights.h5")
    found = kcm.robustness.certify(kcm.KCM(model.base, 0.1), x, num_samples=200, verbose=False)
    vote = tf.saved_model.load(exports / "vote")
    clear = V2["vote_radius"] > 0.1
    assert clear.sum() > 3
    for labels in (found.labels, vote.serve(x)["label"].numpy()):
        np.testing.assert_array_equal(labels[clear], V2["vote_label"][clear])


GRAYSCALE = np.load(FIXTURES / "expected-grayscale-v2.npz")


@reads_stored_keras_files
def test_views_whose_axes_and_outputs_would_now_have_to_be_stated(tmp_path):
    """Examples of shape (6, 6), and a flattened map under a regression loss."""
    model, x = keras.saving.load_model(FIXTURES / "grayscale-v2.keras"), GRAYSCALE["x"]
    model.save(tmp_path / "again.keras")
    model.export(tmp_path / "serving", verbose=False)
    kcm.export_reusable(model, tmp_path / "reusable")
    again = keras.saving.load_model(tmp_path / "again.keras")
    exports = tf.saved_model.load(tmp_path / "serving"), kcm.layers.Reusable(tmp_path / "reusable")
    for run in model, again, exports[0].serve, exports[1]:
        np.testing.assert_allclose(run(x), GRAYSCALE["y"], atol=1e-5)
    model.compile("adam", "mse")
    model.train_on_batch(x, x.reshape(4, 36))
    assert np.abs(model(x) - GRAYSCALE["y"]).max() > 1e-4


def test_their_weights_bring_their_draws_to_a_model_that_states_both():
    convolution = layers.Conv2D(1, 3, padding="same", activation="tanh")
    steps = [layers.Reshape((6, 6, 1)), convolution, layers.Flatten()]
    views = kcm.noise.Compose(kcm.noise.Flip(axes=2), kcm.noise.Shift(1, axes=(1, 2)), 0.1)
    base = keras.Sequential([keras.Input((6, 6)), *steps])
    model = kcm.KCM(base, views, inference_samples=6, outputs="invariant", seed=1)
    model.load_weights(FIXTURES / "grayscale-v2.weights.h5")
    np.testing.assert_allclose(model(GRAYSCALE["x"]), GRAYSCALE["y"], atol=1e-5)
