"""What a serving export holds, how it runs in each runtime, and what it refuses."""

import json
import zipfile

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import keras_kcm as kcm
from keras_kcm._core.graphs import operation_types
from tests.export.models import FILES, IMAGES, fit, network, run_file

NAMES = ["cat", "dog", "héron"]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def model():
    model = kcm.KCM(network(), 0.1, 3, mixup=1.0)
    fit(model)
    return model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("serving") / "1"
    model.export(path, class_names=NAMES, verbose=False)
    return path


def test_an_answer_depends_on_its_input_alone(model, folder):
    loaded = tf.saved_model.load(folder)
    expected = model.predict(IMAGES, verbose=0)
    for serve in (loaded.serve, tf.function(loaded.serve, jit_compile=True)):
        np.testing.assert_allclose(serve(IMAGES), expected, atol=1e-5)
        np.testing.assert_allclose(serve(IMAGES[4:5]), expected[4:5], atol=1e-5)
        np.testing.assert_array_equal(serve(IMAGES), serve(IMAGES))


def test_the_export_holds_inference_only(model, folder):
    loaded = tf.saved_model.load(folder)
    operations = operation_types(loaded.signatures["serving_default"].graph)
    assert "Conv2D" in operations
    assert not [name for name in operations if "Random" in name or "Assign" in name]
    stored = tf.train.list_variables(str(folder / "variables" / "variables"))
    kernel = list(model.base.layers[1].kernel.shape)
    assert [shape for _, shape in stored].count(kernel) == 1


def test_a_saved_model_names_its_classes(folder):
    names = tf.saved_model.load(folder).signatures["class_names"]()["class_names"]
    assert [name.decode() for name in names.numpy()] == NAMES
    look_up = tf.saved_model.load(folder).signatures["class_name"]
    (names,) = look_up(index=tf.constant([2, 0], tf.int64)).values()
    assert [name.decode() for name in names.numpy()] == ["héron", "cat"]


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_size_grows_only_by_the_offsets(tmp_path, chunk_size):
    base, sizes = network(), []
    for draws in (4, 64):
        kcm.KCM(base, 0.1, draws, chunk_size=chunk_size).export(tmp_path / "1", verbose=False)
        sizes.append(sum(map(len, contents(tmp_path).values())))
    assert sizes[1] - sizes[0] == pytest.approx(60 * IMAGES[0].nbytes, abs=3000)


@pytest.mark.parametrize("format", FILES)
def test_files_match_in_their_runtimes_and_name_their_classes(model, tmp_path, format):
    path = tmp_path / FILES[format]
    model.export(path, format=format, class_names=NAMES, verbose=False)
    for size in (1, 7):
        np.testing.assert_allclose(run_file(path, IMAGES[:size]), model(IMAGES[:size]), atol=1e-5)
    if format == "onnx":
        metadata = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
        assert json.loads(metadata["class_names"]) == NAMES
    else:
        with zipfile.ZipFile(path) as archive:
            assert archive.read("labels.txt").decode().splitlines() == NAMES
    assert [entry.name for entry in tmp_path.iterdir()] == [path.name]


@pytest.mark.parametrize("format", FILES)
def test_a_chunked_mixed_precision_model_becomes_a_float32_file(tmp_path, format):
    mixed = kcm.KCM(network("mixed_bfloat16"), 0.1, 6, chunk_size=4)
    plain = kcm.KCM(network(), 0.1, 6)
    mixed.export(tmp_path / FILES[format], format=format, verbose=False)
    expected_shape = plain(IMAGES).shape
    plain.set_weights(mixed.get_weights())
    answer = run_file(tmp_path / FILES[format], IMAGES)
    assert answer.shape == expected_shape
    np.testing.assert_allclose(answer, plain(IMAGES), atol=1e-5)
    assert mixed.base.get_layer("logits").dtype_policy.name == "mixed_bfloat16"


@pytest.mark.parametrize("format", FILES)
def test_random_inference_is_refused_at_any_depth(tmp_path, format):
    block = kcm.layers.KernelConvoluted(keras.layers.Dense(2), 0.1, inference="random")
    nested = keras.Sequential([keras.Input((3,)), keras.Sequential([block])])
    with pytest.raises(ValueError, match='inference="fixed"'):
        kcm.export_model(nested, tmp_path / FILES[format], format)
    for model in (kcm.KCM(nested, 0.1), kcm.KCM(network(), 0.1, inference="random")):
        with pytest.raises(ValueError, match='inference="fixed"'):
            model.export(tmp_path / FILES[format], format=format)
    assert not list(tmp_path.iterdir())


def test_random_inference_exports_as_a_saved_model(tmp_path):
    kcm.KCM(network(), 0.1, inference="random").export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert not np.array_equal(loaded.serve(IMAGES), loaded.serve(IMAGES))


def test_a_file_that_does_not_run_is_not_written(tmp_path):
    noisy = keras.layers.Lambda(lambda x: x + tf.random.stateless_normal(tf.shape(x), (1, 2)))
    path = tmp_path / "model.onnx"
    path.write_bytes(b"earlier")
    with pytest.raises(RuntimeError, match="nothing was written"):
        kcm.export_model(keras.Sequential([keras.Input((3,)), noisy]), path, "onnx")
    assert contents(tmp_path) == {"model.onnx": b"earlier"}


def test_named_inputs_keep_their_names_and_dtypes(tmp_path):
    inputs = {
        "table": keras.Input((2,), name="table"),
        "token": keras.Input((), dtype="int32", name="token"),
    }
    base = keras.Model(inputs, inputs["table"] ** 2 + keras.layers.Embedding(3, 2)(inputs["token"]))
    model = kcm.KCM(base, {"table": 0.1, "token": None})
    x = {"table": tf.ones((3, 2)), "token": tf.range(3)}
    model.export(tmp_path, verbose=False)
    (answer,) = tf.saved_model.load(tmp_path).signatures["serving_default"](**x).values()
    np.testing.assert_allclose(answer, model(x), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "pickle"}, "`format` must be one of"),
        ({"format": "litert"}, r"must end in '\.tflite'"),
        ({"class_names": ["one", "two"]}, "Got 2 `class_names`"),
        ({"model": keras.Sequential([keras.layers.Dense(1)])}, "Train or call it"),
    ],
)
def test_bad_arguments_are_refused(model, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        kcm.export_model(**{"model": model, "path": tmp_path / "out", **options})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("export", [kcm.export_model, kcm.export_reusable])
def test_a_failed_export_leaves_the_earlier_one_whole(model, folder, export, monkeypatch):
    def disk_full(_, path, **__):
        tf.io.write_file(f"{path}/saved_model.pb", "half")
        raise OSError("No space left on device")

    before = contents(folder.parent)
    monkeypatch.setattr(tf.saved_model, "save", disk_full)
    monkeypatch.setattr(type(keras.export.ExportArchive()), "write_out", disk_full)
    with pytest.raises(OSError, match="No space"):
        export(model, folder)
    assert contents(folder.parent) == before


@pytest.mark.parametrize("format", ["tf_saved_model", "reusable", *FILES])
def test_inputs_of_any_size_get_one_answer(tmp_path, format):
    steps = [keras.layers.Conv2D(3, 1, activation="tanh"), keras.layers.GlobalMaxPooling2D()]
    base = keras.Sequential([keras.Input((None, None, 3), name="pixels"), *steps])
    model = kcm.KCM(base, 0.3, 4)
    fit(model)
    path = tmp_path / FILES.get(format, "1")
    if format == "reusable":
        kcm.export_reusable(model, path)
    else:
        model.export(path, format, verbose=False)
    serve = (lambda x: run_file(path, x)) if format in FILES else kcm.layers.Reusable(path)
    offsets = model.get_weights()[0]
    for rows, height, width in (2, 24, 40), (1, 1, 1):
        x = np.random.default_rng(0).random((rows, height, width, 3), np.float32)
        tiled = np.tile(offsets, (1, 1, 2, 1))[:, :height, :width]
        np.testing.assert_allclose(serve(x), np.mean([base(x - u) for u in tiled], 0), atol=1e-5)


@pytest.mark.parametrize(
    ("step", "batch"),
    [
        (lambda: keras.layers.SimpleRNN(1, stateful=True), 2),
        (lambda: keras.layers.Lambda(lambda x: tf.reshape(x, (2, 3))), 2),
        (keras.layers.Flatten, None),
    ],
)
def test_the_signature_has_a_batch_size_only_if_the_model_needs_it(tmp_path, step, batch):
    model = kcm.KCM(keras.Sequential([keras.Input((3, 1), 2), step()]), 0.1)
    model.export(tmp_path, verbose=False)
    loaded, x = tf.saved_model.load(tmp_path), tf.ones((batch or 5, 3, 1))
    (spec,) = loaded.signatures["serving_default"].structured_input_signature[1].values()
    assert spec.shape == (batch, 3, 1)
    np.testing.assert_allclose(loaded.serve(x), model(x), atol=1e-6)


@pytest.mark.parametrize("format", FILES)
def test_keras_own_export_of_random_inference_is_refused(tmp_path, format):
    block = kcm.layers.KernelConvoluted(keras.layers.Dense(2), 0.1, inference="random")
    model = keras.Sequential([keras.Input((3,)), block])
    model(tf.ones((1, 3)))
    with pytest.raises(ValueError, match='inference="fixed"'):
        model.export(str(tmp_path / FILES[format]), format)
    assert not list(tmp_path.iterdir())


def test_a_recurrent_base_names_the_signature_that_litert_needs(tmp_path):
    base = keras.Sequential([keras.Input((3, 2), name="pixels"), keras.layers.LSTM(2)])
    model, path, x = kcm.KCM(base, 0.1), tmp_path / "model.tflite", IMAGES[:1, 0, :3, :2]
    with pytest.raises(RuntimeError, match=r"`input_signature`.*\(1, 3, 2\)"):
        model.export(path, "litert")
    model.export(path, "litert", False, [tf.TensorSpec((1, 3, 2), name="pixels")])
    np.testing.assert_allclose(run_file(path, x), model(x), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("as_dict", [False, True])
def test_which_output_is_which_head(tmp_path, as_dict):
    inputs, x = keras.Input((3,), name="x"), IMAGES[:, 0, 0]
    heads = {name: keras.layers.Dense(2, "softmax", name=name)(inputs) for name in "dbca"}
    base = keras.Model(inputs, heads if as_dict else list(heads.values()))
    model = kcm.KCM(base, 0.1, 6, chunk_size=2)
    expected = model(x) if as_dict else {f"output_{i}": y for i, y in enumerate(model(x))}
    for format, name in {"tf_saved_model": "1", **FILES}.items():
        model.export(tmp_path / name, format, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    names = [output.name for output in session.get_outputs()] if as_dict else list(expected)
    for served in (
        tf.saved_model.load(tmp_path / "1").signatures["serving_default"](x=x),
        Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()(x=x),
        dict(zip(names, session.run(None, {"x": x}), strict=True)),
    ):
        assert served.keys() == expected.keys()
        for key, value in expected.items():
            np.testing.assert_allclose(served[key], value, atol=1e-5)


def test_files_added_to_an_export_outlive_the_next_one(tmp_path):
    lookup = keras.layers.StringLookup(vocabulary=["a"])
    model = keras.Sequential([keras.Input((), dtype="string"), lookup])
    kcm.export_model(model, tmp_path, verbose=False)
    added = {"assets/labels.txt": b"cat", "variables/notes/a.md": b"mine", "assets.extra/x": b""}
    for name, content in added.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    kcm.export_model(model, tmp_path, verbose=False)
    assert added.items() <= contents(tmp_path).items()
