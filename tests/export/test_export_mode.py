"""What differs while a model is traced for export: no GPU operations, and no stored seed."""

import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_kcm as kcm
from keras_kcm._core.export_mode import exporting, is_exporting
from keras_kcm._core.graphs import compiled, operation_types
from keras_kcm.robustness import fgsm
from tests.export.models import FILES, FORMATS, IMAGES, export, run_file
from tests.helpers import assert_mean, python


def test_the_mode_is_of_one_thread_and_ends():
    with pytest.raises(KeyError), exporting(), ThreadPoolExecutor(1) as other:
        with exporting():
            assert not other.submit(is_exporting).result()
        assert is_exporting()
        raise KeyError
    assert not is_exporting()


@pytest.mark.parametrize("format", [*FORMATS, "vote", "keras"])
def test_every_exported_graph_is_traced_in_the_mode(tmp_path, format):
    class Asking(keras.Layer):
        def call(self, x):
            if not tf.executing_eagerly():
                seen.add(is_exporting())
            return x

    seen = set()
    model = keras.Sequential([keras.Input((2,)), Asking(), layers.Dense(2)])
    seen.clear()
    export(model, tmp_path, format, **{"noise": 0.1} if format == "vote" else {})
    assert seen == ({False, True} if format == "vote" else {True})  # It also analyses the base.


@pytest.fixture
def beside_a_gpu(monkeypatch):
    """Keras believes in a GPU, and there is none to run what it then traces."""
    found = {"_is_gpu_available": lambda: True, "_cpu_only": lambda: False}
    for module in [m for n, m in sys.modules.items() if n.startswith("keras.src.backend.tensorf")]:
        for name in found.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, found[name])
    return monkeypatch


@pytest.mark.parametrize(
    "format", ["onnx", *(pytest.param(f, marks=pytest.mark.slow) for f in [*FORMATS[:3], "vote"])]
)
def test_a_recurrent_model_exported_beside_a_gpu_serves_on_a_cpu(tmp_path, beside_a_gpu, format):
    steps = [layers.GRU(2, return_sequences=True, use_cudnn=True)] * (format != "vote")
    steps += [layers.Bidirectional(layers.LSTM(2)), layers.Dense(2)]
    base = keras.Sequential([keras.Input((3, 2), name="pixels"), *steps])
    model, x = kcm.KCM(base, 0.1), IMAGES[:1, 0, :3, :2]
    spec = tf.TensorSpec(x.shape, name="pixels")
    path = export(model, tmp_path, format, input_signature=[spec])
    assert "CudnnRNNV3" in operation_types(compiled(base, spec).graph)
    assert steps[-2].forward_layer.use_cudnn == "auto"
    assert format == "vote" or steps[0].use_cudnn is True

    beside_a_gpu.undo()
    steps[0].use_cudnn = False
    if format in FILES:
        answer = run_file(path, x)
    else:
        assert b"CudnnRNN" not in (path / "saved_model.pb").read_bytes()
        answer = kcm.layers.Reusable(path)(x)
    if format == "vote":
        assert answer["label"].shape == (1,)
    else:
        np.testing.assert_allclose(answer, model(x), atol=1e-5)


def test_channels_first_exported_beside_a_gpu_serves_on_a_cpu(tmp_path, beside_a_gpu):
    step = layers.DepthwiseConv2D(2, data_format="channels_first", use_bias=False)
    model = keras.Sequential([keras.Input((6, 6, 3)), step])
    path = export(model, tmp_path, "tf_saved_model")
    assert "NCHW" in str(compiled(model, tf.TensorSpec(IMAGES.shape)).graph.as_graph_def())
    beside_a_gpu.undo()
    loaded = tf.saved_model.load(path)
    assert "NCHW" not in str(loaded.serve.concrete_functions[0].graph.as_graph_def())
    np.testing.assert_allclose(loaded.serve(IMAGES), model(IMAGES), atol=1e-6)


def noisy_identity(size=2000):
    block = kcm.layers.KernelConvoluted(layers.Identity(), 0.5, inference="random", seed=0)
    return keras.Sequential([keras.Input((size,)), block])


@pytest.mark.parametrize("format", ["tf_saved_model", "reusable", "keras"])
def test_random_inference_is_fresh_in_every_copy_of_an_export(tmp_path, format):
    path, draws = export(noisy_identity(), tmp_path, format), []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        draws.append(kcm.layers.Reusable(path)(np.zeros((1, 2000))).numpy()[0])
    assert_mean(draws[0] ** 2, 0.25)
    assert_mean(draws[0] * draws[1], 0)
    assert not kcm.layers.Reusable(path).supports_jit


@pytest.mark.slow
def test_random_inference_is_fresh_in_every_process(tmp_path):
    path = export(noisy_identity(4), tmp_path, "tf_saved_model")
    code = "import sys, tensorflow as tf; tf.random.set_seed(0); "
    code += "print(tf.saved_model.load(sys.argv[1]).serve(tf.zeros((1, 4))))"
    assert python("-c", code, path).stdout != python("-c", code, path).stdout


def test_the_model_and_fine_tuning_keep_their_seeds(tmp_path):
    model, x = noisy_identity(4), np.zeros((1, 4), "float32")
    path = export(model, tmp_path, "reusable")
    np.testing.assert_array_equal(model(x), noisy_identity(4)(x))
    first, second = (kcm.layers.Reusable(path)(x, training=True) for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_fresh_noise_is_refused_under_xla():
    with exporting(), pytest.raises(ValueError, match=r'XLA.*inference="fixed"'):
        tf.function(noisy_identity(4), jit_compile=True, autograph=False)(tf.zeros((1, 4)))


def test_an_attack_averages_over_the_fresh_noise_of_an_export(tmp_path):
    # One draw's gradient has either sign. Their mean is that of a sine, scaled down.
    base = keras.Sequential([keras.Input((1,)), layers.Lambda(keras.ops.sin)])
    loaded = tf.saved_model.load(export(kcm.KCM(base, 1.5, inference="random"), tmp_path))
    x, y = np.zeros((100, 1), "float32"), np.ones(100)
    moved = fgsm(loaded, x, y, 0.25, eot_samples=200, from_logits=True)
    np.testing.assert_array_equal(moved, x - 0.25)
