"""`kcm.compare` and the command line on pretrained models. `make test-hub` runs these."""

import keras
import keras_hub as hub
import numpy as np
import pytest
from sklearn.datasets import load_sample_images

import keras_kcm as kcm
from tests.commands import run
from tests.compare.problems import rows_of

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore")]

CROPS = [(i % 2, slice(9 * i, 9 * i + 32)) for i in range(24)]
PHOTOS = np.float32([load_sample_images().images[k][part, part] for k, part in CROPS])
LABELS = np.arange(24) % 2
SENTENCES = [f"{'a fine' if y else 'a dull'} film of {i} parts" for i, y in enumerate(LABELS)]


def frozen_resnet():
    task = hub.models.ImageClassifier.from_preset("hf://timm/resnet18.a1_in1k", num_classes=2)
    task.preprocessor.image_size, task.backbone.trainable = (32, 32), False
    return task, PHOTOS, {}


def minilm_with_lora():
    name = "hf://sentence-transformers/all-MiniLM-L6-v2"
    task = hub.models.BertTextClassifier.from_preset(name, num_classes=2)
    task.preprocessor.sequence_length = 12
    task.backbone.enable_lora(2)
    for layer in task._flatten_layers():  # The order of the rows must not matter.
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    return task, SENTENCES, {"at": "embeddings_layer_norm"}


@pytest.mark.parametrize("make", [frozen_resnet, minilm_with_lora])
def test_a_task_gets_the_verdict_of_its_own_fit(make, tmp_path):
    task, x, options = make()
    task.compile(keras.optimizers.SGD(0.01), keras.losses.SparseCategoricalCrossentropy(True))
    before = task.get_weights()
    options |= {"noise": 1e-4, "alpha": 0, "seeds": 1, "epochs": 2, "epsilon": 0, "out": tmp_path}
    options |= {"validation": (x[16:], LABELS[16:]), "monitor": "loss", "verbose": False}
    kcm.compare(task, x[:16], LABELS[:16], corruptions=[], **options)
    assert all(map(np.array_equal, before, task.get_weights()))
    untrained = task.evaluate(x[16:], LABELS[16:], verbose=0)[0]
    task.fit(x[:16], LABELS[:16], 16, epochs=2, verbose=0)
    expected = task.evaluate(x[16:], LABELS[16:], verbose=0)[0]
    for row in rows_of(tmp_path):
        assert abs(row["validation"][0] - expected) < 0.05 * abs(untrained - expected)


def test_a_saved_task_gets_its_pixels_on_the_command_line(tmp_path, capsys):
    task, pixels = frozen_resnet()[0], np.uint8(PHOTOS)
    task.save(tmp_path / "task.keras")
    np.savez(tmp_path / "a.npz", x_train=pixels, y_train=LABELS, x_test=pixels, y_test=LABELS)
    command = ["train", "--data", tmp_path / "a.npz", "--model", tmp_path / "task.keras"]
    command += ["--rule", "erm", "--epochs", 1, "--learning-rate", 0, "--out", tmp_path / "run"]
    assert run(*command) == 1 and "--pixel-max 255" in capsys.readouterr().err
    assert run(*command, "--pixel-max", 255) == 0 and "weights train" in capsys.readouterr().out
    trained = keras.saving.load_model(tmp_path / "run/model.keras")
    task.set_weights(trained.base.layers[-1].get_weights())  # Its statistics have moved.
    np.testing.assert_allclose(trained(PHOTOS / 255), task.predict(PHOTOS, verbose=0), atol=1e-3)
