"""`kcm.compare` from end to end. A score must be what Keras gives for the stored weights."""

import itertools

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import keras_kcm as kcm
from keras_kcm._data import census
from keras_kcm._runs.task import of_a_compiled_model
from tests.compare.problems import BRIEF, VALUES, X, Y, regressor, rows_of, stream, trained
from tests.helpers import assert_same_weights, dense_net, sparse_loss
from tests.runs.test_own_model import Subclassed


def categorical_by_hand(y, logits):
    return keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)


@pytest.mark.parametrize(
    ("last", "loss", "label", "logits"),
    [
        (None, sparse_loss(), 1, True),
        (None, categorical_by_hand, 1, True),
        (keras.layers.Rescaling(2.0), sparse_loss(), 1, True),
        (keras.layers.Softmax(), "sparse_categorical_crossentropy", 1, False),
        (None, sparse_loss(ignore_class=-1), -1, None),
        (None, "mse", 1, None),
    ],
)
def test_a_compiled_classifiers_outputs_are_read_as_what_they_are(last, loss, label, logits):
    model = keras.Sequential([dense_net(4, 3), last or keras.layers.Identity()])
    held_out = stream(X, np.append(Y[1:], label))
    task = of_a_compiled_model(model, loss, next(iter(held_out)), [held_out])
    assert (task and task.logits) == logits


@pytest.mark.slow
def test_batches_of_several_lengths_and_a_layer_as_a_corruption():
    steps = [keras.layers.Conv1D(2, 1), keras.layers.GlobalMaxPooling1D()]
    model = keras.Sequential([keras.Input((None, 4)), *steps])
    model.compile("sgd", sparse_loss())
    rows = tf.data.Dataset.range(1, 30).map(lambda i: (tf.constant(X)[:i], i % 2))
    data, held = rows.take(15).padded_batch(5), rows.skip(15).padded_batch(5)
    verdict = kcm.compare(
        model, data, validation=held, corruptions=keras.layers.GaussianNoise(1.0), **BRIEF
    )
    assert verdict.scores["log_loss"] == pytest.approx(verdict.score, rel=1e-5)
    assert "attacked" not in verdict.scores and verdict.scores["corrupted"] != verdict.score


def multi_label():
    model = dense_net(4, 3, activation="sigmoid")
    model.compile("adam", "binary_crossentropy", metrics=["binary_accuracy"])
    return model, X, X[:, :3] > 0


def segmentation():
    model = keras.Sequential(
        [keras.Input((5, 5, 1)), keras.layers.Conv2D(2, 1, activation="softmax")]
    )
    iou = keras.metrics.MeanIoU(2, sparse_y_pred=False)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=[iou])
    x = np.random.default_rng(0).normal(size=(160, 5, 5, 1))
    return model, x, (x[..., 0] > 0).astype("uint8")


def frames_by_name():
    inputs = [keras.Input((1,), name="age"), keras.Input((1,), dtype="string", name="town")]
    lookup = keras.layers.StringLookup(output_mode="one_hot")
    lookup.adapt(["Ely", "Rye", "Rye"])
    joined = keras.layers.Concatenate()([inputs[0], keras.ops.cast(lookup(inputs[1]), "float32")])
    model = keras.Model(inputs, [keras.layers.Dense(1, name=name)(joined) for name in "pq"])
    model.compile("adam", {"p": "mse", "q": "mae"}, metrics={"q": "mse"})
    x = pd.DataFrame({"town": np.where(Y, "Ely", "Rye"), "unused": 0, "age": X[:, 1]})
    return model, x, pd.DataFrame({"q": X[:, 0], "p": X[:, 1]})


def text():
    vectorize = keras.layers.TextVectorization(output_sequence_length=3)
    vectorize.adapt(["good film", "bad film"])
    steps = [keras.layers.Embedding(5, 2, name="words"), keras.layers.Flatten()]
    model = keras.Sequential(
        [keras.Input((), dtype="string"), vectorize, *steps, keras.layers.Dense(2)]
    )
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    return model, np.where(X[:, 1] > 0, "good film", "bad film"), Y


@pytest.mark.slow
@pytest.mark.parametrize("problem", [multi_label, segmentation, frames_by_name, text])
def test_any_task(problem, tmp_path):
    model, x, y = problem()
    at = {"at": "words"} if problem is text else {}
    options = BRIEF | at | {"alpha": 0.2, "out": tmp_path}
    verdict = kcm.compare(model, x[:100], y[:100], x[100:], y[100:], **options)
    x, y = x[100:], y[100:]
    if problem is frames_by_name:
        x, y = [x["age"].to_numpy(), tf.constant(list(x["town"]))], [y["p"].values, y["q"].values]
    x = tf.constant(x) if problem is text else x
    expected = trained(model, tmp_path).evaluate(x, y, verbose=0, return_dict=True)
    assert verdict.score == pytest.approx(expected[verdict.metric], rel=1e-5)
    assert "loss" not in verdict.metric and (verdict.accuracy is None) == (problem is not text)
    assert [row["rule"] for row in rows_of(tmp_path)] == ["erm", "kcm", "mixup", "mixup+kcm"]


def with_lambda():
    return dense_net(4, 2, keras.layers.Lambda(lambda x: x * np.float32(2)))


def flattened():
    return keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(1, "sigmoid"), keras.layers.Flatten()]
    )


@pytest.mark.slow
@pytest.mark.parametrize("build", [Subclassed, with_lambda, flattened])
def test_an_uncompiled_classifier_gets_the_recipe(build, tmp_path):
    names = pd.Series(np.where(Y, "yes", "no"), dtype="string")
    options = (
        BRIEF
        | {"class_weight": {"no": 1, "yes": 1}}
        | {"epochs": 6, "learning_rate": 0.2, "out": tmp_path}
    )
    verdict = kcm.compare(build(), X[:100], names[:100], X[100:], names[100:], **options)
    assert verdict.accuracy > 0.8 and rows_of(tmp_path)[1]["test"][0] > 0.8
    assert (tmp_path / "erm/seed-0/model.keras").exists()


@pytest.mark.slow
def test_a_real_gain_is_found_and_its_line_scores_as_reported(tmp_path):
    """The second feature is a small, exact copy of the first, which noise drowns."""
    rng = np.random.default_rng(0)
    y = rng.normal(size=900).astype("float32")
    x = np.column_stack([y + 0.3 * rng.normal(size=900), 0.3 * y, np.zeros((900, 2))])

    def shaken(batch):
        return batch + [0, 1, 0, 0] * np.random.normal(size=batch.shape)

    options = {"noise": [[0, 1, 0, 0]], "corruptions": shaken, "choose_by": "corrupted"}
    options |= {"seeds": 3, "epochs": 8, "out": tmp_path}
    verdict = kcm.compare(regressor(), x[:600], y[:600], x[600:], y[600:], **BRIEF | options)
    assert verdict.noise == kcm.noise.Gaussian([0, 1, 0, 0]) and verdict.interval[0] > 0
    assert verdict.scores["corrupted"] < 0.5 * verdict.erm_scores["corrupted"]
    row, scope = rows_of(tmp_path)[1], {"kcm": kcm, "base": regressor()}
    exec(verdict.code, scope)
    errors = trained(scope["model"], tmp_path, row["runs"][0])(x[600:]).numpy()[:, 0] - y[600:]
    assert row["test"][0] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)


@pytest.mark.slow
def test_callbacks_start_afresh_and_leave_the_users_files(tmp_path):
    (theirs := tmp_path / "best.weights.h5").write_text("mine")
    stopper = keras.callbacks.EarlyStopping(patience=1)
    stopper.best = 0.0  # As a fit leaves it.

    class Reloading(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            self.model.load_weights(theirs)
            self.model.save_weights(theirs)

    saving = keras.callbacks.ModelCheckpoint(theirs, save_weights_only=True)
    callbacks = [stopper, saving, Reloading()]
    options = BRIEF | {"epochs": 4, "callbacks": callbacks, "out": tmp_path / "out"}
    kcm.compare(regressor(0.01), *VALUES, **options)
    assert [len(row["histories"][0]) for row in rows_of(tmp_path / "out")] == [4, 4]
    assert theirs.read_text() == "mine"
    assert (tmp_path / "out/erm/seed-0/callbacks/best.weights.h5").exists()


PAIRS = tf.data.Dataset.from_tensor_slices(VALUES[:2])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([PAIRS.batch(8)], {}, "a set of its own as `validation`"),
        ([PAIRS], {"validation": PAIRS}, "Batch it"),
        ([PAIRS.batch(8).repeat()], {"validation": PAIRS.batch(8)}, "repeats for ever"),
        ([PAIRS.batch(8)], {"validation": PAIRS.shuffle(99).take(9).batch(8)}, "other examples"),
        ([PAIRS.batch(8)], {"validation": VALUES[2:], "batch_size": 4}, "its own batches"),
        ([X, np.where(Y, np.nan, 1)], {}, "`x_train` holds NaN"),
        ([X, Y[:9]], {}, r"\[160, 9\] rows"),
        (VALUES, {"corruptions": ["jpeg"]}, "those for these inputs are"),
        (VALUES, {"corruptions": [], "choose_by": "both"}, "needs some `corruptions`"),
        (VALUES, {"epsilon": 0.1}, "`epsilon` is for a classifier"),
        (VALUES, {"epochs": 0, "alpha": 1}, "Leave `alpha` out"),
        (VALUES[:2], {"epochs": 0, "validation": VALUES[2:]}, "Leave `validation` out"),
        (VALUES[:1], {}, "needs a compiled loss and targets"),
        (VALUES, {"learning_rate": 0.1}, "compile the model, and pass"),
        (VALUES, {"noise": kcm.noise.Flip()}, "Name its `axes`"),
    ],
)
def test_refusals_come_before_any_training(data, options, message, monkeypatch):
    monkeypatch.setattr(keras.Model, "fit", None)
    with pytest.raises(ValueError, match=message):
        kcm.compare(regressor(), *data, **options)


def test_a_generator_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr(census, "MAX_BATCHES", 50)
    specs = PAIRS.batch(8).element_spec
    endless = tf.data.Dataset.from_generator(
        lambda: itertools.repeat((X, X[:, 0])), output_signature=specs
    )
    with pytest.raises(ValueError, match="not ended after 50 batches"):
        kcm.compare(regressor(), endless, validation=VALUES[2:], verbose=False)


def mirror_problem():
    """The class is the mean's sign. The model reads the left half, and the mirror adds the rest."""
    x = np.random.default_rng(0).normal(size=(900, 4, 4, 1)).astype("float32")
    model = keras.Sequential(
        [keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(1)]
    )
    model.set_weights([np.tile([1.0, 1, 0, 0], 4)[:, None], np.zeros(1)])
    model.compile(keras.optimizers.SGD(1e-6), keras.losses.BinaryCrossentropy(from_logits=True))
    return model, x, x.mean((1, 2, 3)) > 0


def test_without_training_the_views_that_help_are_found(monkeypatch, tmp_path):
    monkeypatch.setattr(keras.Model, "fit", None)
    model, x, y = mirror_problem()
    options = {"epochs": 0, "corruptions": [], "epsilon": 0, "verbose": False, "out": tmp_path}
    verdict = kcm.compare(model, x[:450], y[:450], x[450:], y[450:], **options)
    assert verdict.noise == kcm.noise.Flip() and verdict.accuracy == 1 and verdict.interval[1] < 0
    assert verdict.erm_scores["score"] == pytest.approx(model.evaluate(x[450:], y[450:], verbose=0))
    exec(verdict.code, scope := {"kcm": kcm, "base": model})
    np.testing.assert_allclose(scope["model"](x)[:, 0], x.sum((1, 2, 3)) / 2, atol=1e-5)
    model.set_weights([-weight for weight in model.get_weights()])
    with pytest.raises(ValueError, match="differs in the starting weights"):
        kcm.compare(model, x[:450], y[:450], x[450:], y[450:], resume=True, **options)


@pytest.mark.slow
def test_a_candidate_at_inference_takes_erms_weights(tmp_path):
    (model, x, y), fits = mirror_problem(), []
    model.optimizer.learning_rate = 0.01
    counting = keras.callbacks.LambdaCallback(on_train_begin=fits.append)
    options = BRIEF | {"noise": 0, "inference_noise": kcm.noise.Flip(), "seeds": 2, "out": tmp_path}
    verdict = kcm.compare(model, x, y, callbacks=[counting], corruptions=[], **options)
    assert len(fits) == 2 and "at inference" in verdict.label
    for runs in zip(*(row["runs"] for row in rows_of(tmp_path)), strict=True):
        assert_same_weights(*(trained(mirror_problem()[0], tmp_path, run) for run in runs), atol=0)
