"""Views for masks, and early exits."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_kcm as kcm
from keras_kcm.noise import Compose, Flip, Resize
from tests.compare.problems import CLEAN, rows_of

X = np.random.default_rng(0).normal(size=(120, 16, 16, 1)).astype("float32")
PADDED = np.pad(X[..., 0], [(0, 0), (0, 0), (1, 1)])
MASKS = (PADDED[..., :-2] + PADDED[..., 2:] > 0).astype("int32")
DATA = X[:60], MASKS[:60], X[60:], MASKS[60:]
UNTRAINED = {"epochs": 0, "corruptions": [], "verbose": False}


def segmenter(size=None):
    """The mask is the sign of a pixel's two neighbours. It reads one, and the mirror the other."""
    inputs = keras.Input((size, size, 1))
    scores = layers.Conv2D(2, (1, 3), padding="same", use_bias=False)(inputs)
    nothing = layers.UpSampling2D(4)(layers.AveragePooling2D(4)(0 * scores))
    model = keras.Model(inputs, scores + nothing)
    model.set_weights([np.reshape([[-1.0, 1], [0, 0], [0, 0]], (1, 3, 1, 2))])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    iou = keras.metrics.MeanIoU(2, "iou", sparse_y_pred=False)
    model.compile(keras.optimizers.SGD(1e-6), loss, metrics=[iou])
    return model


def mean_iou(found, true):
    return np.mean([np.sum((found == c) & (true == c)) / np.sum((found == c) | (true == c))
                    for c in (0, 1)])  # fmt: skip


def built(code, base):
    exec(code, scope := {"kcm": kcm, "base": base})
    return scope["model"]


@pytest.mark.slow
def test_a_segmenter_is_offered_the_mirror_and_sizes_that_it_takes(tmp_path):
    base = segmenter()
    verdict = kcm.compare(base, *DATA, outputs="aligned", out=tmp_path, **UNTRAINED)
    assert verdict.noise == Flip() and verdict.scores["score"] == 1
    assert verdict.erm_scores["score"] == pytest.approx(mean_iou(PADDED[60:, :, :-2] > 0, DATA[3]))
    rows = rows_of(tmp_path)
    sized = {row["code"]: row["test"][0] for row in rows if "Resize" in row["code"]}
    assert len(sized) == 4 and [row["inference_passes"] for row in rows] == [1, 2, 3, 6, 6, 6]
    for code, score in sized.items():
        found = built(code, base).predict(DATA[2], verbose=0).argmax(-1)
        assert score == pytest.approx(mean_iou(found, DATA[3]), abs=1e-3)


def test_a_segmenter_of_one_size_gets_the_mirror_once_its_output_is_stated(tmp_path):
    with pytest.raises(ValueError, match='outputs="aligned"'):
        kcm.compare(segmenter(16), *DATA, **UNTRAINED)
    verdict = kcm.compare(segmenter(16), *DATA, outputs="aligned", out=tmp_path, **UNTRAINED)
    assert len(rows_of(tmp_path)) == 2 and verdict.scores["score"] == 1
    np.testing.assert_array_equal(np.argmax(built(verdict.code, segmenter())(X), -1), MASKS)


@pytest.mark.slow
def test_views_of_masks_in_training_resume(tmp_path, monkeypatch):
    views = {"noise": Flip(), "inference_noise": Compose(Flip(), Resize(1, 2))}
    options = CLEAN | views | {"outputs": "aligned", "epsilon": None, "out": tmp_path}
    kcm.compare(segmenter(), *DATA, keep_weights=True, **options)
    scores = {row["label"]: row["test"][0] for row in rows_of(tmp_path)}
    assert len(scores) == 3 and scores["KCM (Flip, N 1)"] > 0.999 > 0.7 > scores["ERM"]
    monkeypatch.setattr(keras.Model, "fit", None)
    kcm.compare(segmenter(), *DATA, out=tmp_path, verbose=False)
    assert {row["label"]: row["test"][0] for row in rows_of(tmp_path)} == scores


def test_an_early_exit_reports_its_mean_passes(tmp_path):
    x = X[:, :4, :4]
    base = keras.Sequential([keras.Input((4, 4, 1)), layers.Flatten(), layers.Dense(1, "sigmoid")])
    base.set_weights([np.tile([1.0, 1, 0, 0], 4)[:, None], np.zeros(1)])
    base.compile("sgd", "binary_crossentropy", metrics=["accuracy"])
    y, options = x.mean((1, 2, 3)) > 0, UNTRAINED | {"epsilon": 0, "out": tmp_path}
    kcm.compare(base, x[:60], y[:60], x[60:], y[60:], noise=Flip(), early_exit=0.9, **options)
    plain, mirrored = (1 / (1 + np.exp(-h.sum((1, 2, 3)))) for h in np.split(x[60:], 2, 2))
    is_hard = np.abs(plain - 0.5) < 0.4
    answers = np.where(is_hard, (plain + mirrored) / 2, plain) > 0.5
    _, exiting, every = rows_of(tmp_path)
    assert exiting["inference_passes"] == pytest.approx(1 + is_hard.mean())
    assert exiting["test"][0] == pytest.approx(np.mean(answers == y[60:]))
    assert built(exiting["code"], base).smoothed.early_exit == 0.9
    assert every["inference_passes"] == 2
    with pytest.raises(ValueError, match="no draws to skip"):
        kcm.compare(base, x, y, noise=0.1, early_exit=0.9, epochs=1, verbose=False)
