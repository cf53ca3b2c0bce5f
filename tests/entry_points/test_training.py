"""The zoo through the entry points that train: `kcm.compare`, and the command line.

A quarter of the bases go through each, and with `pytest --exhaustive` all.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_kcm as kcm
from tests.commands import read, run
from tests.entry_points.test_zoo import NOISE, assert_close, own_answer
from tests.models.zoo import BATCH, ZOO

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
REFUSED = {"eager_only": "with `keras.ops`"}
UNSEEDED = {"global_generator"}  # Its draws depend on how often it was traced.
# The command line takes a file of stock layers, with one array in and two classes out.
FOR_COMMANDS = [
    "batch_norm",
    "other_norms",
    "penalties",
    "dropouts",
    "dropout_at_inference",
    "recurrent_dropout",
    "recurrent_cells",
    "convolutional_rnn",
    "geometric_augmentations",
    "colour_augmentations",
    "augmentations_across_rows",
    "masking_behind_other_layers",
    "masking_within_a_wrapper",
    "operations_across_rows",
    "mixed_precision",
    "a_softmax_over_the_rows",
    "views_and_the_fused_norm",
    "cut_mix",
    "attention",
]


def made(name):
    keras.utils.set_random_seed(0)
    base = ZOO[name].make()
    base.model.compile(keras.optimizers.SGD(0.05), base.loss)
    if not base.model.built:
        base.model(keras.tree.map_structure(lambda part: part[:BATCH], base.x))
    return base


def compared(name, folder):
    """ERM and a noise of next to nothing both train as the base's own `fit`."""
    base, twin = made(name), made(name)

    def half(rows):
        parts = keras.tree.lists_to_tuples((base.x,) if base.y is None else (base.x, base.y))
        some = keras.tree.map_structure(lambda part: np.asarray(part)[rows], parts)
        return tf.data.Dataset.from_tensors(some)

    train, held_out = half(slice(BATCH)), half(slice(BATCH, None))
    scales = keras.tree.map_structure(lambda on: None if on is False else NOISE, base.noisy)
    noise = keras.tree.map_structure(lambda s: s and kcm.noise.Gaussian(s), scales)
    options = {"noise": [noise], "at": base.at, "num_samples": 1, "alpha": 0, "corruptions": []}
    options |= {"seeds": 1, "epochs": 1, "epsilon": 0, "out": folder, "verbose": False}
    kcm.compare(base.model, train, validation=held_out, **options)
    for own, other in zip(base.model.variables, twin.model.variables, strict=True):
        np.testing.assert_array_equal(own, other)
    keras.utils.set_random_seed(0)
    logs = twin.model.fit(train, validation_data=held_out, verbose=0).history
    for row in read(folder / "numbers.json")["rows"] * (name not in UNSEEDED):
        found = [row["histories"][0][0][key] for key in ("loss", "validation_loss")]
        np.testing.assert_allclose(found, logs["loss"] + logs["val_loss"], 10 * ZOO[name].tolerance)


def pytest_generate_tests(metafunc):
    names = FOR_COMMANDS if "command" in metafunc.function.__name__ else list(ZOO)
    step = 1 if metafunc.config.getoption("exhaustive") else 4
    metafunc.parametrize("name", [name for name in names if "keras_hub" not in name][::step])


def test_compare_gives_the_bases_own_fit(name, tmp_path):
    if name in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[name]):
            compared(name, tmp_path)
    else:
        compared(name, tmp_path)


def test_a_command_leaves_a_frozen_base_with_its_answers(name, tmp_path):
    base = made(name)
    base.model.trainable, labels = False, np.arange(len(base.x)) % 2
    base.model.save(tmp_path / "a.keras")
    np.savez(tmp_path / "a.npz", x_train=base.x, y_train=labels, x_test=base.x, y_test=labels)
    files = ["--data", tmp_path / "a.npz", "--model", tmp_path / "a.keras", "--out", tmp_path / "a"]
    options = ["--rule", "kcm", "--noise", NOISE, "--num-samples", 1, "--pixel-max", 1]
    assert run("train", *files, *options, "--epochs", 1, "--learning-rate", 0) == 0
    found = keras.saving.load_model(tmp_path / "a/model.keras")(base.x)
    assert_close(found, own_answer(base), ZOO[name].tolerance)
