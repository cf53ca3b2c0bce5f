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
