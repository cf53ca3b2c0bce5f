"""Scores against `evaluate`, scikit-learn and closed forms."""

import io

import keras
import numpy as np
import pytest
from PIL import Image
from scipy import special
from sklearn import metrics

import keras_kcm as kcm
from keras_kcm._compare import scoring
from keras_kcm._compare.judge import Judge
from keras_kcm._core.keras_internals import compile_arguments
from keras_kcm._data.inputs import Inputs
from keras_kcm._runs.task import Task
from tests.compare.problems import X, Y, regressor, stream
from tests.helpers import dense_net


def scorer(model, data, monitor=None, mode="auto", task=None, corruptions=(), **options):
    judge = Judge(compile_arguments(model), model, next(iter(data)), monitor, mode)
    inputs = Inputs(model, (batch[0] for batch in data))
    damages = scoring.corruptions_for(inputs, corruptions)
    return scoring.Scorer(judge, inputs, task, damages, **options)


def scores(model, data, *arguments, **options):
    return scorer(model, data, *arguments, **options).scores(model, data, corrupt=True, attack=True)


def test_the_jackknife_leaves_out_each_group_in_any_order():
    model, y = regressor(), X[:, 1]
    found = scores(model, stream(X, y))["score"]
    errors, groups = model(X).numpy()[:, 0] - y, scoring._groups((X, y))
    expected = [np.sqrt(np.mean(errors[groups != group] ** 2)) for group in range(21)]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert len(set(groups)) == 20
    shuffled = stream(X, y).unbatch().shuffle(160).batch(53)
    np.testing.assert_allclose(scores(model, shuffled)["score"], expected, rtol=1e-5)


def two_heads():
    inputs = keras.Input((5,), dtype="int32")
    steps = keras.layers.Embedding(4, 3, mask_zero=True, embeddings_regularizer="l2")(inputs)
    tags = keras.layers.Dense(3, "softmax", name="tags")(steps)
    size = keras.layers.Dense(1, name="size")(keras.layers.GlobalAveragePooling1D()(steps))
    model = keras.Model(inputs, [tags, size])
    losses = {"tags": "sparse_categorical_crossentropy", "size": "mse"}
    model.compile("sgd", losses, {"tags": 2.0, "size": 1.0}, weighted_metrics={"tags": "accuracy"})
    tokens = np.random.default_rng(0).integers(1, 4, (40, 5)) * (np.arange(5) < 3)
    return model, stream(tokens.astype("int32"), (tokens % 3, X[:40, :1]))


@pytest.mark.parametrize(("monitor", "sign"), [("val_loss", -1), ("tags_accuracy", 1)])
def test_masks_penalties_and_heads_count_as_in_evaluate(monitor, sign):
    model, data = two_heads()
    judged = scorer(model, data, monitor)
    expected = model.evaluate(data, verbose=0, return_dict=True)[monitor.removeprefix("val_")]
    found = judged.scores(model, data, corrupt=True, attack=True)
    assert found["score"][0] == pytest.approx(expected, rel=1e-5) and judged.judge.sign == sign


def test_a_metric_is_found_by_name_and_never_guessed_at():
    def closeness(y, outputs):
        return -abs(y - outputs)

    model, data = dense_net(4, 1, activation="sigmoid"), stream(X, Y.astype("float32")[:, None])
    keras.metrics.AUC()
    model.compile("sgd", "binary_crossentropy", metrics=[keras.metrics.AUC(5000), closeness])
    expected = metrics.roc_auc_score(Y, model(X))
    assert scores(model, data, "AUC")["score"][0] == pytest.approx(expected, abs=2e-3)
    model.compile("sgd", "binary_crossentropy", metrics=["mse", "accuracy", closeness])
    assert scorer(model, data).judge.metric == "mse"
    with pytest.raises(ValueError, match="whether a higher closeness"):
        scorer(model, data, "closeness")
    with pytest.raises(ValueError, match=r"closeness.*got 'f1'"):
        scorer(model, data, "f1")


def test_a_linear_classifier_has_its_closed_forms():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
    weights = np.array([2, 0.5, -0.5, 0])
    model.set_weights([weights[:, None], np.zeros(1)])
    model.compile("sgd", "binary_crossentropy", metrics=["accuracy"])

    def negate(x):
        x *= -1
        return x

    found = scores(model, stream(X, Y), task=Task(1, logits=False), corruptions=[negate, abs])
    margins = (2 * Y - 1) * (X @ weights)
    assert found["log_loss"][0] == pytest.approx(metrics.log_loss(Y, special.expit(X @ weights)))
    assert found["accuracy"][0] == np.mean(margins > 0)
    assert found["attacked"][0] == np.mean(margins > 0.1 * X.std(0) @ abs(weights))
    kinds = {"negate": np.mean(margins < 0), "abs": np.mean((abs(X) @ weights > 0) == Y)}
    assert found["kinds"] == pytest.approx(kinds)
    assert found["corrupted"][0] == pytest.approx(np.mean(list(kinds.values())))


def damaged(model, x, kind):
    return Inputs(model, [x]).corrupted(x, kind, np.random.default_rng(0))


@pytest.mark.parametrize("kind", ["gaussian", "shot", "impulse", "jpeg", "blur", "contrast"])
def test_images_are_damaged_alike_in_any_units_and_layout(kind):
    x = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3)).astype("float32")
    passing = keras.Sequential([keras.layers.Flatten()])
    result = damaged(passing, x / 255, kind)
    assert 0.003 < abs(result - x / 255).mean() < 0.25 and 0 <= result.min() < result.max() <= 1
    np.testing.assert_allclose(damaged(passing, x - 128, kind), 255 * result - 128, atol=0.01)
    first = damaged(passing, np.moveaxis(x, 3, 1) / 255, kind)
    np.testing.assert_allclose(np.moveaxis(first, 1, 3), result, atol=1e-5)


def test_jpeg_is_pillows_at_quality_50():
    rows = np.linspace(0, 255, 32).astype("uint8")
    x = np.stack([np.add.outer(rows, 3 * rows)[..., None]] * 2)
    x[:, 0, :2, 0] = 0, 255
    Image.fromarray(x[0, ..., 0]).save(file := io.BytesIO(), "jpeg", quality=50)
    ours = damaged(keras.Sequential([keras.layers.Flatten()]), x.astype("float32"), "jpeg")[
        0, ..., 0
    ]
    assert abs(ours - np.asarray(Image.open(file))).mean() < 0.2 * abs(ours - x[0, ..., 0]).mean()


def test_indices_and_padding_are_never_corrupted():
    inputs = keras.Input((3,))
    embedded = keras.layers.Embedding(4, 2)(inputs[:, 0])
    table = keras.Model(inputs, keras.layers.Concatenate()([embedded, inputs[:, 1:]]))
    x = np.column_stack([np.arange(160) % 4, 100 * X[:, 0], X[:, 1]]).astype("float32")
    moved = (damaged(table, x, "gaussian") - x).std(0) / x.std(0)
    np.testing.assert_allclose(moved, [0, 0.3, 0.3], atol=4 * 0.3 / np.sqrt(320))

    padded = X.reshape(20, 8, 4) * (np.arange(8) < 5)[:, None].astype("float32")
    masking = keras.Sequential([keras.layers.Masking(), keras.layers.GlobalAveragePooling1D()])
    assert np.array_equal(damaged(masking, padded, "gaussian") == 0, padded == 0)


def test_the_loss_is_whole_in_a_strategys_scope(mirrored):
    expected = regressor().evaluate(X, X[:, 0], verbose=0)[0]
    with mirrored.scope():
        model = regressor()
        found = scorer(model, stream(X, X[:, 0]), "loss").scores(
            kcm.KCM(model), stream(X, X[:, 0]), corrupt=False, attack=False
        )
    assert found["score"][0] == pytest.approx(expected, rel=1e-5)


def test_padding_counts_in_no_spread():
    padded = np.where((np.arange(8) < 5)[:, None], X.reshape(20, 8, 4), np.float32(-999))
    masking = keras.Sequential(
        [keras.layers.Masking(-999.0), keras.layers.GlobalAveragePooling1D()]
    )
    (found,) = Inputs(masking, [padded[:7], padded[7:]]).each
    np.testing.assert_allclose(found.std, padded[:, :5].std((0, 1)), rtol=1e-5)
    np.testing.assert_allclose(found.low, padded[:, :5].min((0, 1)))
