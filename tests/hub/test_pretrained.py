"""Real pretrained models, downloaded by name. `make test-hub` runs these."""

import keras
import keras_hub as hub
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from sklearn.datasets import load_sample_images

import keras_kcm as kcm
from keras_kcm import robustness
from keras_kcm.layers._network.rows import Rows
from keras_kcm.noise import Empirical

pytestmark = pytest.mark.hub

PHOTOS = np.float32(load_sample_images().images)[:, 100:356:4, 200:456:4]
SENTENCES = ["a fine film", "a dull and tedious mess of a film", "wonderful", "bad acting"]
LABELS = [1, 0, 1, 0]


def served(path, x):
    loaded = tf.saved_model.load(path)
    (answer,) = loaded.signatures["serving_default"](tf.constant(x)).values()
    return answer


def in_onnx(path, x):
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {name: np.asarray(part) for name, part in x.items()})
    return dict(zip((y.name for y in session.get_outputs()), outputs, strict=True))


def shares_a_pass(model):
    placed = model.smoothed.placement
    return placed.facts(placed.specs).rows is Rows.ALONE


@pytest.fixture(scope="module")
def resnet():
    task = hub.models.ImageClassifier.from_preset("hf://timm/resnet18.a1_in1k")
    task.preprocessor.image_size = (48, 48)
    return task


def test_resnet_is_smoothed_before_its_preprocessor(resnet):
    model = kcm.KCM(resnet, Empirical([-8.0, 8.0]), seed=0)
    model.compile(jit_compile=True)  # As "auto" is beside a GPU. XLA has no bicubic resize.
    assert resnet.preprocessor.image_converter.interpolation == "bicubic"
    answer = model.predict(PHOTOS, verbose=0)
    expected = [resnet.predict(PHOTOS - u, verbose=0) for u in model.get_weights()[0]]
    np.testing.assert_allclose(answer, np.mean(expected, 0), atol=1e-3)
    assert shares_a_pass(model)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_its_backbone_is_exported_with_the_preprocessor(resnet, is_wrapped, tmp_path):
    model = kcm.KCM(resnet, 1e-5, inference_samples=1) if is_wrapped else resnet
    kcm.export_reusable(model, tmp_path, output_layer="pooler")
    expected = resnet.pooler(resnet.backbone(resnet.preprocessor(PHOTOS)))
    layer = kcm.layers.Reusable(tmp_path)
    np.testing.assert_allclose(layer(PHOTOS), expected, atol=1e-3)
    assert len(layer.trainable_weights) == len(resnet.backbone.trainable_weights)


def test_the_bare_task_is_served_attacked_and_certified_on_raw_pixels(resnet, tmp_path):
    expected = resnet.predict(PHOTOS, verbose=0)
    kcm.export_model(resnet, tmp_path, verbose=False)
    np.testing.assert_allclose(served(tmp_path, PHOTOS), expected, atol=1e-3)
    classes = expected.argmax(1)
    found = robustness.certify(resnet, PHOTOS, noise=1e-3, num_samples=20, selection_samples=4)
    np.testing.assert_array_equal(found.labels, classes)
    moved = robustness.pgd(resnet, PHOTOS, classes, 8.0, steps=3, clip=(0, 255), seed=0)
    assert not np.any(resnet.predict(moved, verbose=0).argmax(1) == classes)


def test_it_reaches_onnx_with_its_bicubic_resize_and_litert_without(resnet, tmp_path, monkeypatch):
    model = kcm.KCM(resnet, 1e-5, inference_samples=1)
    expected, ready = model.predict(PHOTOS, verbose=0), resnet.preprocessor(PHOTOS)
    model.export(tmp_path / "model.onnx", "onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (answer,) = session.run(None, {session.get_inputs()[0].name: PHOTOS})
    np.testing.assert_allclose(answer, expected, atol=0.02 * expected.std())
    with pytest.raises(RuntimeError, match=r"task\.preprocessor = None"):
        kcm.export_model(resnet, tmp_path / "model.tflite", "litert")
    monkeypatch.setattr(resnet, "preprocessor", None)
    kcm.export_model(resnet, tmp_path / "model.tflite", "litert", verbose=False)
    np.testing.assert_allclose(model.predict(ready, verbose=0), expected, atol=1e-2)
    unaware = kcm.KCM(resnet, 1e-5)
    monkeypatch.undo()
    with pytest.raises(ValueError, match="gained a preprocessor"):
        unaware(PHOTOS)


def test_its_quantised_backbone_passes_the_check(resnet, tmp_path):
    options = {"optimizations": [tf.lite.Optimize.DEFAULT], "verbose": False}
    kcm.export_model(resnet.backbone, tmp_path / "model.tflite", "litert", **options)
    assert (tmp_path / "model.tflite").stat().st_size < 1.2 * resnet.backbone.count_params()


def test_dinov2_is_cut_inside_its_backbone():
    backbone = hub.models.Backbone.from_preset(
        "hf://facebook/dinov2-small", image_shape=(56, 56, 3)
    )
    pixels, x = keras.Input((56, 56, 3), name="pixels"), PHOTOS[:, :56, :56] / 128 - 1
    base = keras.Model(pixels, keras.layers.Dense(3)(backbone({"images": pixels})[:, 0]))
    offset = np.float32(np.random.default_rng(0).normal(0, 0.1, 384))
    model = kcm.KCM(base, Empirical([offset]), at=f"{backbone.name}/embeddings")
    hidden = backbone.encoder(backbone.embeddings(x) - offset)
    hidden = backbone.layernorm(hidden[0] if isinstance(hidden, tuple) else hidden)
    expected = base.layers[-1](hidden[:, 0])
    np.testing.assert_allclose(model(x), expected, atol=1e-3)
    assert shares_a_pass(model)


@pytest.fixture(scope="module")
def minilm():
    """Trained with LoRA on a list of strings, and its losses."""
    name = "hf://sentence-transformers/all-MiniLM-L6-v2"
    task = hub.models.BertTextClassifier.from_preset(name, num_classes=2, dropout=0.0)
    task.preprocessor.sequence_length = 12
    task.backbone.enable_lora(2)
    frozen = [weight.numpy() for weight in task.non_trainable_weights]
    model = kcm.KCM(task, 0.05, mixup=0.2, at="embeddings_layer_norm", seed=0)
    model.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True))
    model.fit(SENTENCES, LABELS, epochs=12, verbose=0)
    assert frozen and all(map(np.array_equal, frozen, task.non_trainable_weights))
    return model, model.predict(SENTENCES, verbose=0)


def test_minilm_learns_and_is_smoothed_after_its_embedding(minilm):
    model, answer = minilm
    task, backbone = model.base, model.base.backbone
    assert answer.argmax(1).tolist() == LABELS and shares_a_pass(model)
    assert any(np.any(w) for w in task.trainable_weights if "lora_kernel_b" in w.name)
    tokens = task.preprocessor(SENTENCES)
    embedded = keras.Model(backbone.input, backbone.embeddings_layer_norm.output)(tokens)

    def by_hand(x):
        for layer in backbone.transformer_layers:
            x = layer(x, padding_mask=tokens["padding_mask"])
        return task.output_dense(backbone.pooled_dense(x[:, 0]))

    draws = [by_hand(embedded - offsets[:12]) for offsets in model.get_weights()[0]]
    np.testing.assert_allclose(answer, np.mean(draws, 0), atol=1e-4)


def test_minilm_saves(minilm, tmp_path):
    minilm[0].save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    np.testing.assert_allclose(loaded(SENTENCES), minilm[1], atol=1e-4)


def test_minilm_is_served_from_strings(minilm, tmp_path):
    minilm[0].export(tmp_path, verbose=False)
    np.testing.assert_allclose(served(tmp_path, SENTENCES), minilm[1], atol=1e-4)


def test_minilm_reaches_onnx_from_token_ids(minilm, tmp_path):
    model, expected = minilm
    model.export(tmp_path / "model.onnx", "onnx", verbose=False)
    tokens = {k: np.int32(v) for k, v in model.base.preprocessor(SENTENCES).items()}
    (answer,) = in_onnx(tmp_path / "model.onnx", tokens).values()
    np.testing.assert_allclose(answer, expected, atol=1e-4)


def test_bert_is_cut_at_its_token_embedding_and_mixes_real_tokens_alone():
    task = hub.models.BertTextClassifier(
        hub.models.BertBackbone(9, 1, 2, 4, 4, 0.0, 4), 2, dropout=0.0
    )
    ids = np.int32([[1, 2, 3, 4], [5, 6, 0, 0], [7, 0, 0, 0], [8, 2, 1, 0]])

    def loss(padding):
        model = kcm.KCM(task, mixup=4.0, at="token_embedding", seed=0)
        model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
        x = {"token_ids": np.where(ids, ids, padding), "segment_ids": 0 * ids}
        return model.train_on_batch(x | {"padding_mask": np.sign(ids)}, np.zeros((4, 2)))

    assert loss(padding=0) == pytest.approx(loss(padding=8), 1e-6)


def small_gpt():
    tokenizer = hub.models.GPT2Tokenizer.from_preset("hf://distilbert/distilgpt2")
    preprocessor = hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=6)
    task = hub.models.GPT2CausalLM(
        hub.models.GPT2Backbone(tokenizer.vocabulary_size(), 1, 2, 8, 8, 0.0, 8), preprocessor
    )
    task.compile(keras.optimizers.SGD(0.0), sampler="greedy")
    return task


def test_a_causal_model_is_cut_at_its_lookup_and_still_generates(tmp_path):
    task, text = small_gpt(), ["a b a", "b", "a a"]
    model = kcm.KCM(task, 1e-7, at="token_embedding", inference_noise=None)
    model.compile(keras.optimizers.SGD(0.0), task.loss)
    loss = model.fit(text, verbose=0).history["loss"][0]
    assert loss == pytest.approx(task.evaluate(text, verbose=0, return_dict=True)["loss"], 1e-4)
    expected = task.predict(text, verbose=0)
    np.testing.assert_allclose(model.predict(text, verbose=0), expected, atol=1e-6)
    untouched = small_gpt()
    untouched.set_weights(task.get_weights())
    assert task.generate("a", max_length=6) == untouched.generate("a", max_length=6)
    for export, exported in (kcm.export_model, model), (kcm.export_reusable, task):
        export(exported, tmp_path / export.__name__)
        np.testing.assert_allclose(served(tmp_path / export.__name__, text), expected, atol=1e-6)
