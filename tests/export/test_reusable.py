"""The reusable export, and the Keras 3 layer that opens it."""

import gc
import json
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_kcm as kcm
from keras_kcm.layers import Reusable
from tests.export.models import IMAGES, LABELS, fit, network
from tests.helpers import assert_mean, graph, reads_stored_keras_files

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture(scope="module")
def model():
    return kcm.KCM(network(), 0.1, 2, mixup=1.0)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("reuse") / "backbone"
    kcm.export_reusable(model, path, output_layer="pool")
    return path


def with_head(layer):
    return keras.Sequential([keras.Input((6, 6, 3)), layer, keras.layers.Dense(3)])


def test_the_backbone_is_smoothed_over_the_same_offsets(model, folder):
    # A linear head commutes with the average.
    features = tf.saved_model.load(folder)(IMAGES)
    assert features.shape == (7, 4)
    np.testing.assert_allclose(model.base.get_layer("logits")(features), model(IMAGES), atol=1e-5)


def test_the_backbone_of_a_sequential_base(tmp_path):
    base = with_head(keras.layers.GlobalMaxPooling2D())
    model = kcm.KCM(base, 0.1)
    kcm.export_reusable(model, tmp_path, output_layer=0)
    features = tf.saved_model.load(tmp_path)(IMAGES)
    np.testing.assert_allclose(base.layers[-1](features), model(IMAGES), atol=1e-5)


def test_the_hub_interface(model, folder):
    loaded = tf.saved_model.load(folder)
    kernel = model.base.layers[1].kernel.numpy()
    assert [v.shape for v in loaded.trainable_variables] == [kernel.shape, (4,), (4,), (4,)]
    (loss,) = loaded.regularization_losses
    assert float(loss()) == pytest.approx(0.1 * np.sum(kernel**2))
    (mean,) = (variable for variable in loaded.variables if "moving_mean" in variable.name)
    before = mean.numpy()
    np.testing.assert_array_equal(loaded(IMAGES, training=False), loaded(IMAGES))
    np.testing.assert_array_equal(mean, before)
    loaded(IMAGES, training=True)
    assert (mean.numpy() != before).all()


def test_training_draws_fresh_noise(tmp_path):
    identity = keras.Sequential([keras.Input((100,)), keras.layers.Identity()])
    kcm.export_reusable(kcm.KCM(identity, 0.5, 4), tmp_path)
    layer = Reusable(tmp_path)
    first, second = (layer(np.zeros((50, 100)), training=True).numpy() for _ in range(2))
    assert first.std() == pytest.approx(0.25, abs=4 * 0.25 / np.sqrt(2 * first.size))
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 4 / np.sqrt(first.size)


def test_only_a_trainable_layer_moves_and_is_regularised(model, folder):
    layer = Reusable(folder, trainable=False)
    tuned, before = with_head(layer), layer.get_weights()
    fit(tuned)
    assert all(map(np.array_equal, layer.get_weights(), before))
    tuned(IMAGES)
    assert not tuned.losses

    layer.trainable = True
    tuned(IMAGES)
    np.testing.assert_allclose(tuned.losses, [model.base.losses[-1]], rtol=1e-6)
    features, kernel = layer(IMAGES), layer.trainable_weights[0].numpy()
    fit(tuned)
    assert len(layer.trainable_weights) == 4
    assert (layer.trainable_weights[0].numpy() != kernel).all()
    assert not np.allclose(layer(IMAGES), features)


def test_it_fine_tunes_on_two_replicas(folder, mirrored):
    with mirrored.scope():
        layer = Reusable(folder)
        before = layer.trainable_weights[0].numpy()
        assert np.isfinite(fit(with_head(layer), IMAGES[:6], LABELS[:6]))
    assert (layer.trainable_weights[0].numpy() != before).all()


def test_a_model_saves_reloads_without_the_folder_and_exports(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    tuned = with_head(Reusable(copy))
    fit(tuned)
    shutil.rmtree(copy)
    tuned.save(tmp_path / "tuned.keras")
    with pytest.raises((TypeError, ValueError), match="safe_mode=False"):
        keras.saving.load_model(tmp_path / "tuned.keras")
    again = keras.saving.load_model(tmp_path / "tuned.keras", safe_mode=False)
    np.testing.assert_array_equal(again(IMAGES), tuned(IMAGES))
    assert np.isfinite(again.train_on_batch(IMAGES, LABELS))
    again.export(str(tmp_path / "serving"), verbose=False)
    kcm.export_reusable(again, tmp_path / "reusable")
    for name in ("serving", "reusable"):
        np.testing.assert_allclose(Reusable(tmp_path / name)(IMAGES), again(IMAGES), atol=1e-5)
    assert len(tf.saved_model.load(tmp_path / "reusable").regularization_losses) == 1


def test_a_config_follows_safe_mode(folder):
    layer = Reusable(folder, trainable=False)
    config = json.loads(json.dumps(layer.get_config()))
    for options in ({}, {"safe_mode": True}):
        with pytest.raises(ValueError, match="`Reusable` layer, whose SavedModel is code"):
            Reusable.from_config(config, **options)
    again = Reusable.from_config(config, safe_mode=False)
    assert not again.trainable
    np.testing.assert_array_equal(again(IMAGES), layer(IMAGES))
    with pytest.raises(ValueError, match="is damaged"):
        Reusable.from_config({**config, "graph": config["graph"][:400]}, safe_mode=False)


def test_lookup_tables_travel_with_the_export(tmp_path):
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"])
    inputs = keras.Input((), dtype="string")
    model = keras.Model(inputs, keras.layers.Embedding(3, 2)(lookup(inputs)))
    kcm.export_reusable(model, tmp_path / "first")
    config = {**Reusable(tmp_path / "first").get_config(), "path": None}
    layer = Reusable.from_config(config, safe_mode=False)
    layer.set_weights(model.get_weights())
    kcm.export_reusable(layer, tmp_path / "second")
    words = tf.constant(["b", "?", "a"])
    np.testing.assert_array_equal(Reusable(tmp_path / "second")(words), model(words))


def test_a_loaded_saved_model_can_be_smoothed_trained_and_saved(tmp_path):
    base = network()
    kcm.export_reusable(base, tmp_path / "base")
    model, native = kcm.KCM(tf.saved_model.load(tmp_path / "base"), 0.1, 4), kcm.KCM(base, 0.1, 4)
    model(IMAGES), native(IMAGES)
    (source,), (target,) = (
        [w for w in m.weights if w.shape[-3:] == (6, 6, 3)] for m in (model, native)
    )
    target.assign(source)
    np.testing.assert_allclose(model(IMAGES), native(IMAGES), atol=1e-5)
    fit(model)
    assert not np.allclose(model(IMAGES), native(IMAGES), atol=1e-3)
    model.save(tmp_path / "model.keras")
    again = keras.saving.load_model(tmp_path / "model.keras", safe_mode=False)
    np.testing.assert_array_equal(again(IMAGES), model(IMAGES))


def test_batch_statistics_move_once_a_step_under_many_draws(tmp_path):
    norm = keras.layers.BatchNormalization(momentum=0.5)
    kcm.export_reusable(keras.Sequential([keras.Input((1,)), norm]), tmp_path)
    layer = Reusable(tmp_path)
    kcm.KCM(layer, 1e-6, 5, gradient_samples=1)(np.ones((4, 1)), training=True)
    (mean,) = (weight for weight in layer.weights if "moving_mean" in weight.name)
    assert mean.numpy() == pytest.approx(0.5, abs=1e-4)


def test_a_keras_application_can_be_smoothed():
    base = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=3)
    model = kcm.KCM(base, kcm.noise.Empirical(np.full((1, 32, 32, 3), 0.25)))
    x = np.random.default_rng(0).random((4, 32, 32, 3), np.float32)
    base.get_layer("dropout").rate = 0
    np.testing.assert_allclose(model(x, training=True), base(x - 0.25, training=True), atol=1e-4)


def test_losses_that_cannot_be_carried_are_refused(tmp_path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, activity_regularizer="l2")])
    with pytest.raises(ValueError, match="activity regularisers"):
        kcm.export_reusable(model, tmp_path)
    model.trainable = False
    kcm.export_reusable(model, tmp_path)
    np.testing.assert_array_equal(Reusable(tmp_path)(np.ones((1, 1))), model(np.ones((1, 1))))


@pytest.mark.filterwarnings("ignore:Model doesn't support")
@pytest.mark.parametrize("rotates", [False, True])
def test_it_trains_when_xla_is_asked_for(tmp_path, rotates):
    steps = [keras.layers.RandomRotation(0.1)] * rotates + [keras.layers.GlobalMaxPooling2D()]
    kcm.export_reusable(keras.Sequential([keras.Input((6, 6, 3)), *steps]), tmp_path)
    model = with_head(Reusable(tmp_path))
    model.compile("sgd", "mse", jit_compile=True)
    assert np.isfinite(model.train_on_batch(IMAGES, np.eye(3)[LABELS]))
    assert model.jit_compile != rotates


def test_replicas_draw_their_own_noise(tmp_path, mirrored):
    identity = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    kcm.export_reusable(kcm.KCM(identity, 0.5), tmp_path)
    with mirrored.scope():
        layer = Reusable(tmp_path)
    draw = graph(lambda: mirrored.run(lambda: layer(tf.zeros((4000, 1)), training=True)))
    (a, b), (c, d) = (mirrored.experimental_local_results(draw()) for _ in range(2))
    assert_mean(b**2, 0.25)
    for left, right in (a, b), (a, c), (b, d), (b, c):
        assert_mean(left * right, 0)


def test_every_draw_around_it_has_the_same_dropout_mask(tmp_path):
    kcm.export_reusable(keras.Sequential([keras.Input((1,)), keras.layers.Dropout(0.5)]), tmp_path)
    model = kcm.KCM(Reusable(tmp_path), 1e-6, 4, gradient_samples=1)
    call = graph(lambda: model(tf.ones((4000, 1)), training=True) - 1)
    first, second = call(), call()
    np.testing.assert_allclose(np.abs(first), 1, atol=1e-5)
    assert_mean(first * second, 0)


def test_a_copy_without_the_folder_has_the_weights_or_says_so(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    model = keras.Sequential([keras.Input((6, 6, 3)), Reusable(copy)])
    shutil.rmtree(copy)
    keras.config.enable_unsafe_deserialization()  # Until `clear_session`.
    clone = keras.models.clone_model(model)
    np.testing.assert_array_equal(clone(IMAGES), model(IMAGES))

    config = model.layers[0].get_config()
    del model, clone
    keras.backend.clear_session()
    gc.collect()
    with pytest.raises(ValueError, match="holds no weights"):
        Reusable.from_config(config, safe_mode=False)(IMAGES)


def test_bad_paths_and_inputs_are_refused(folder, tmp_path):
    with pytest.raises(FileNotFoundError, match="no SavedModel at"):
        Reusable(tmp_path / "missing")
    with pytest.raises(ValueError, match="is not a SavedModel"):
        Reusable(tmp_path)
    with pytest.raises(ValueError, match=r"takes \(None, 6, 6, 3\), got \(7, 5, 6, 3\)"):
        Reusable(folder)(IMAGES[:, :5])


@pytest.mark.parametrize("name", ["saved_model.pb", "variables/variables.data-00000-of-00001"])
def test_a_truncated_export_is_refused(folder, tmp_path, name):
    file = shutil.copytree(folder, tmp_path / "cut") / name
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(ValueError, match="may be truncated"):
        Reusable(tmp_path / "cut")


@reads_stored_keras_files
def test_stored_files_still_open_and_predict():
    expected = json.loads((FIXTURES / "predictions.json").read_text())
    x = np.float32(expected["inputs"])
    np.testing.assert_allclose(Reusable(FIXTURES / "reusable")(x), expected["reusable"], atol=1e-5)
    tuned = keras.saving.load_model(FIXTURES / "fine_tuned.keras", safe_mode=False)
    np.testing.assert_allclose(tuned(x), expected["fine_tuned"], atol=1e-5)
    with zipfile.ZipFile(FIXTURES / "fine_tuned.keras") as archive:
        assert b'"keras_kcm>Reusable"' in archive.read("config.json")
