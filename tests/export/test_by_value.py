"""An export that answers otherwise than its model is refused, and no other is."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers, ops

import keras_kcm as kcm
from tests.export.models import FILES, FORMATS, IMAGES, export, network, run_file

DIFFERS = "differs from the model.*nothing was written"
QUANTISED = {"optimizations": [tf.lite.Optimize.DEFAULT]}


def chain(*steps, shape=(6, 6, 3), **declared):
    return keras.Sequential([keras.Input(shape, name="pixels", **declared), *steps])


class Miscompiled(keras.Layer):
    """The identity in Keras, and `wrong` in a graph: a converter's bug, for any format."""

    def __init__(self, wrong):
        super().__init__(autocast=False)
        self.wrong = wrong

    def call(self, x):
        return x if tf.executing_eagerly() else self.wrong(x)

    def compute_output_spec(self, x):
        return keras.tree.map_structure(lambda y: keras.KerasTensor(y.shape, y.dtype), x)


def mirror(x):
    return tf.reverse(x, [1])


def bias(*values):
    return keras.initializers.Constant(np.float32(values))


HEADS = {
    "logits": lambda: [layers.Dense(3)],
    "saturated": lambda: [layers.Dense(3, "softmax", bias_initializer=bias(40, 0, 0))],
    "hardly varying": lambda: [layers.Dense(3, "tanh"), layers.Rescaling(1e-3, 1)],
    "tiny": lambda: [layers.Dense(3), layers.Rescaling(1e-12)],
    "masked": lambda: [layers.Dense(3, bias_initializer=bias(0, -1e30, -np.inf))],
    "integers": lambda: [layers.Dense(9), layers.Lambda(lambda x: tf.argmax(x, 1))],
}


@pytest.mark.parametrize("head", HEADS)
def test_a_resizing_that_onnx_gets_wrong_is_refused(tmp_path, head):
    def model(method):
        steps = [layers.UnitNormalization((1, 2, 3)), layers.Rescaling(10.0, -1.0)]
        resizing = layers.Resizing(4, 4, method)
        return chain(resizing, *steps, layers.Flatten(), *HEADS[head](), shape=(14, 14, 3))

    path = tmp_path / "model.onnx"
    path.write_bytes(b"earlier")
    with pytest.raises(ValueError, match=f'{DIFFERS}.*format="tf_saved_model"'):
        kcm.export_model(model("area"), path, "onnx")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]
    export(model("area"), tmp_path, "tf_saved_model")
    export(model("bilinear"), tmp_path, "onnx")


@pytest.mark.parametrize("format", [*FORMATS, "vote"])
def test_every_kind_of_export_is_compared(tmp_path, format):
    model = kcm.KCM(chain(Miscompiled(mirror), layers.Dense(3), shape=(4,)), 0.1)
    with pytest.raises(ValueError, match=DIFFERS):
        export(model, tmp_path, format)
    assert not list(tmp_path.iterdir())


def embedding(count):
    return layers.Embedding(count, 2, "normal")


def words(**options):
    return layers.StringLookup(vocabulary=["sun", "moon", "star"], **options)


# For each: a mistake that only some inputs show, and a model around it.
MISTAKES = {
    "bytes": (lambda x: tf.minimum(x, 100), lambda m: chain(m, dtype="uint8")),
    "above 1": (lambda x: tf.minimum(x, 1), chain),
    "below 1": (tf.floor, chain),
    "one row": (lambda x: x + tf.cast(tf.shape(x)[0] == 1, "float32"), chain),
    "other rows": (lambda x: x[:1] + 0 * x, chain),
    "odd sizes": (
        lambda x: x + tf.cast(tf.shape(x)[1] % 2, "float32"),
        lambda m: chain(m, shape=(None, 2)),
    ),
    "large sizes": (mirror, lambda m: chain(m, layers.Conv1D(2, 70), shape=(None, 1))),
    "ids": (lambda x: x % 2, lambda m: chain(m, embedding(5), shape=(3,), dtype="int32")),
    "float ids": (lambda x: x % 2, lambda m: chain(m, embedding(20), shape=(3,))),
    "looked-up ids": (
        mirror,
        lambda m: chain(
            m, layers.IntegerLookup(vocabulary=[9001, 9002]), shape=(3,), dtype="int64"
        ),
    ),
    "padding": (
        lambda x: x + 1e-9,
        lambda m: chain(m, layers.Masking(), layers.GlobalAveragePooling1D(), shape=(4, 9)),
    ),
    "flags": (mirror, lambda m: chain(m, shape=(4,), dtype="bool")),
    "words": (mirror, lambda m: chain(m, words(), shape=(2,), dtype="string")),
    "known words": (
        mirror,
        lambda m: chain(m, words(num_oov_indices=0), shape=(2,), dtype="string"),
    ),
    "text out": (mirror, lambda m: chain(m, words(invert=True), shape=(9,), dtype="int64")),
    "not a number": (lambda x: x * np.nan, chain),
    "shape": (lambda x: x[:, :1], chain),
    "16 bits": (mirror, lambda m: chain(m, layers.Dense(3, dtype="mixed_bfloat16"))),
    "noisy": (mirror, lambda m: kcm.KCM(chain(m), 0.1, inference="random")),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_inputs_are_valid_and_show_a_mistake(tmp_path, name):
    wrong, model = MISTAKES[name]
    with pytest.raises(ValueError, match=DIFFERS):
        export(model(Miscompiled(wrong)), tmp_path, "tf_saved_model")
    export(model(Miscompiled(tf.identity)), tmp_path, "tf_saved_model")


@pytest.mark.parametrize("format", ["tf_saved_model", *FILES])
def test_each_input_gets_its_own_values_and_each_output_its_own_place(tmp_path, format):
    def model(on_ids, on_outputs):
        ids, segments = (keras.Input((None,), dtype="int32", name=n) for n in ("Z.ids", "a"))
        x = embedding(300)(Miscompiled(on_ids)(ids)) + embedding(2)(segments)
        heads = [layers.Dense(2)(x) for _ in range(11)]
        return keras.Model([ids, segments], Miscompiled(on_outputs)(heads))

    export(model(tf.identity, list), tmp_path, format)
    for mistakes in (lambda x: tf.minimum(x, 99), list), (tf.identity, lambda y: y[::-1]):
        with pytest.raises(ValueError, match=DIFFERS):
            export(model(*mistakes), tmp_path, format)


@pytest.mark.parametrize("format", ["tf_saved_model", "reusable", "vote"])
def test_a_model_that_answers_no_made_up_input_needs_examples(tmp_path, format):
    def model(wrong):
        logarithm = layers.Lambda(lambda x: ops.log(x - 1000))
        return kcm.KCM(chain(logarithm, Miscompiled(wrong), layers.Dense(2), shape=(3,)), 0.1)

    examples = 1010 + 100 * IMAGES[:, 0, 0]
    with pytest.raises(ValueError, match=r"no finite answer.*`examples`"):
        export(model(tf.identity), tmp_path, format)
    with pytest.raises(ValueError, match=DIFFERS):
        export(model(mirror), tmp_path, format, examples=examples)
    for bad in examples[:1], examples[:, :2], {"x": examples}:
        with pytest.raises(ValueError, match="`examples` must"):
            export(model(tf.identity), tmp_path, format, examples=bad)
    export(model(tf.identity), tmp_path, format, examples=examples.tolist())


@pytest.mark.parametrize("format", ["tf_saved_model", "reusable"])
def test_the_check_moves_no_state_in_the_model_or_the_export(tmp_path, format):
    inputs = keras.Input((3, 1), 2)
    steps = layers.SimpleRNN(4, stateful=True)(inputs)
    base = keras.Model(inputs, layers.Dropout(0.5)(steps, training=True))
    for model in base, kcm.KCM(base, 0.1, inference="random"):
        x = tf.ones((2, 3, 1))
        model(x)
        before = [variable.numpy() for variable in model.variables]
        path = export(model, tmp_path, format)
        assert all(map(np.array_equal, model.variables, before))
        if model is base:
            np.testing.assert_allclose(kcm.layers.Reusable(path)(x), model(x), atol=1e-6)


@pytest.mark.parametrize("format", ["tf_saved_model", "reusable", "vote"])
def test_the_check_runs_inside_a_strategys_scope(tmp_path, mirrored, format):
    with mirrored.scope():
        assert export(kcm.KCM(chain(layers.Dense(2), shape=(3,)), 0.1), tmp_path, format).exists()


def test_a_file_that_forgets_its_state_is_refused(tmp_path):
    model = chain(layers.SimpleRNN(2, stateful=True, unroll=True), shape=(2, 1), batch_size=2)
    with pytest.raises(ValueError, match=DIFFERS):
        export(model, tmp_path, "onnx")


def calibrated(images, kind):
    return QUANTISED | {
        "representative_dataset": lambda: ([image[None]] for image in images),
        "target_spec": {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]},
        "inference_input_type": kind,
        "inference_output_type": kind,
    }


@pytest.mark.parametrize(
    "options",
    [
        QUANTISED,
        QUANTISED | {"target_spec": {"supported_types": [tf.float16]}},
        calibrated(IMAGES - 3, tf.int8),
        calibrated(IMAGES - 3, tf.uint8),
        calibrated(IMAGES - 3, tf.float32),
    ],
    ids=["weights", "float16", "int8", "uint8", "float32"],
)
def test_quantisation_is_allowed_and_hides_no_mistake_of_the_converter(tmp_path, options):
    def model(wrong):
        steps = [layers.Rescaling(1.0, 2.5), layers.Flatten(), layers.Dense(32, "relu")]
        return chain(Miscompiled(wrong), *steps, layers.Dense(5))

    path = export(model(tf.identity), tmp_path, "litert", **options)
    kinds = {entry["dtype"] for entry in Interpreter(str(path)).get_tensor_details()}
    assert kinds & {np.int8, np.float16}
    with pytest.raises(ValueError, match=f"{DIFFERS}.*The converter changes"):
        export(model(lambda x: 1.01 * x), tmp_path, "litert", **options)


@pytest.mark.parametrize("calibrates", [False, True])
def test_quantisation_that_loses_the_answer_is_refused(tmp_path, calibrates):
    # One scale serves all features, so beside the first the others round to 0.
    model = chain(layers.Rescaling([1e4] + [1] * 63), layers.Lambda(abs), shape=(64,))
    model.add(layers.Dense(32))
    model.weights[0].assign(model.weights[0] * (np.arange(64) > 0)[:, None])
    x = np.random.default_rng(0).random((20, 64), np.float32)
    with pytest.raises(ValueError, match=f"{DIFFERS}.*leave out `optimizations`"):
        export(model, tmp_path, "litert", **calibrated(x, tf.int8) if calibrates else QUANTISED)
    np.testing.assert_allclose(run_file(export(model, tmp_path, "litert"), x), model(x), atol=1e-4)


@pytest.mark.parametrize("named", [False, True])
def test_calibration_data_for_several_inputs(tmp_path, named):
    a, b = keras.Input((3,), name="a"), keras.Input((3,), name="b")
    model = keras.Model([a, b], layers.Dense(4)(layers.Concatenate()([a, b])))
    order = Interpreter(str(export(model, tmp_path, "litert"))).get_input_details()
    rows = [{"a": x[:1] - 1, "b": x[1:2] + 1} for x in IMAGES.reshape(-1, 2, 3)]
    listed = [[row[entry["name"][-3]] for entry in order] for row in rows]
    options = {"representative_dataset": lambda: rows if named else listed}
    export(model, tmp_path, "litert", **calibrated(None, tf.int8) | options)


def test_a_missing_runtime_does_not_turn_the_check_off(tmp_path, monkeypatch):
    model = chain(Miscompiled(mirror), shape=(4,))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"pip install .*onnxruntime"):
        export(model, tmp_path, "onnx")
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    if hasattr(tf.lite, "Interpreter"):
        with pytest.raises(ValueError, match=DIFFERS):
            export(model, tmp_path, "litert")
        monkeypatch.delattr(tf.lite, "Interpreter")
    with pytest.raises(ImportError, match="pip install ai-edge-litert"):
        export(model, tmp_path, "litert")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", FILES)
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_exact_gelu_exports(tmp_path, format, chunk_size):
    base = chain(layers.Dense(4, "gelu"), layers.Dense(4, "gelu"), shape=(3,))
    model, x = kcm.KCM(base, 0.1, 8, chunk_size=chunk_size), 8 * IMAGES[:, 0, 0] - 4
    path = export(model, tmp_path, format)
    np.testing.assert_allclose(run_file(path, x), model(x), atol=2e-6)
    if format == "onnx":
        assert (b"Loop" in path.read_bytes()) == bool(chunk_size)


@pytest.mark.parametrize("format", FILES)
def test_softplus_does_not_overflow(tmp_path, format):
    path = export(chain(layers.Activation("softplus"), shape=(6,)), tmp_path, format)
    x = np.float32([[-200, -3, 0, 0.5, 89, 1e4]])
    np.testing.assert_allclose(run_file(path, x), np.logaddexp(0, x), rtol=1e-6, atol=1e-6)


def test_a_layers_constants_are_no_inputs_of_an_onnx_file(tmp_path):
    model = chain(layers.Normalization(mean=[1, 2, 3], variance=[4, 4, 4]))
    answer = run_file(export(model, tmp_path, "onnx"), IMAGES)
    np.testing.assert_allclose(answer, (IMAGES - [1, 2, 3]) / 2, atol=1e-6)


@pytest.mark.parametrize("format", ["tf_saved_model", "reusable"])
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_signature_returns_float32_for_16_bits(tmp_path, format, policy):
    model = kcm.KCM(network(policy), 0.1)
    loaded = tf.saved_model.load(export(model, tmp_path, format))
    (answer,) = loaded.signatures["serving_default"](tf.constant(IMAGES)).values()
    assert answer.dtype == tf.float32 != model(IMAGES).dtype
    np.testing.assert_allclose(answer, np.float32(model(IMAGES)), atol=0.02)


def test_a_difference_on_negative_inputs_alone_is_found(tmp_path):
    def two_faced(x):
        return x if tf.executing_eagerly() else ops.abs(x)

    model = keras.Sequential([keras.Input((3,)), layers.Lambda(two_faced, (3,))])
    with pytest.raises(ValueError, match="differs from the model"):
        export(model, tmp_path, "tf_saved_model")


def test_a_saturated_softmax_may_be_off_by_rounding_and_no_more(tmp_path):
    def model(error):
        head = layers.Dense(2, "softmax", kernel_initializer="zeros", bias_initializer=bias(400, 0))
        return chain(head, Miscompiled(lambda p: p * (1 - error)), shape=(3,))

    with pytest.raises(ValueError, match=DIFFERS):
        kcm.export_model(model(1e-3), tmp_path / "1", verbose=False)
    kcm.export_model(model(1e-7), tmp_path / "1", verbose=False)  # As one CPU's softmax rounds.
    loaded = tf.saved_model.load(tmp_path / "1")
    np.testing.assert_allclose(loaded.serve(np.ones((1, 3), "float32")), [[1, 0]], atol=1e-6)
