"""A folder's results are returned only for what made them."""

import shutil

import keras
import pytest

import keras_kcm as kcm
from tests.compare.problems import BRIEF, CLASSES, VALUES, regressor, rows_of
from tests.runs.test_own_model import Subclassed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, kcm.compare(regressor(), *VALUES, out=out, **BRIEF)


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "out")


def test_the_same_call_trains_nothing_and_new_corruptions_are_scored(finished, out, monkeypatch):
    monkeypatch.setattr(keras.Model, "fit", None)
    assert kcm.compare(regressor(), *VALUES, out=out) == finished[1]
    same = kcm.compare(regressor(), *VALUES, out=out, corruptions=lambda x: x)
    assert same.scores["corrupted"] == same.score == pytest.approx(finished[1].score)
    with pytest.raises(ValueError, match="Pass them again"):
        kcm.compare(regressor(), *VALUES, out=out)
    loss = kcm.compare(regressor(), *VALUES, out=out, monitor="loss", corruptions=[]).score
    assert loss == pytest.approx(same.score**2)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"activation": "tanh"}, {}, "the model"),
        ({"kernel_regularizer": "l2"}, {}, "the model"),
        ({"kernel_constraint": "non_neg"}, {}, "the model"),
        ({"rate": 0.1}, {}, "the optimiser"),
        ({"loss": "mae"}, {}, "the loss"),
        ({}, {"epochs": 2}, "`epochs`"),
        ({}, {"validation": 0.3}, "the examples"),
        ({}, {"sample_weight": 1 + VALUES[1] ** 2}, "the examples"),
        ({}, {"callbacks": [keras.callbacks.EarlyStopping()]}, "`callbacks`"),
    ],
)
def test_any_change_is_refused(out, model, options, message):
    with pytest.raises(ValueError, match=f"differs in .*{message}"):
        kcm.compare(regressor(**model), *VALUES, out=out, **options)


def test_an_interrupted_overwrite_resumes_and_keeps_nothing_old(finished, out):
    fits = []

    def begin(logs):
        fits.append(len(fits))
        if len(fits) == 2:
            raise KeyboardInterrupt

    callbacks = [keras.callbacks.LambdaCallback(on_train_begin=begin)]
    options = BRIEF | {"callbacks": callbacks, "out": out, "overwrite": True}
    with pytest.raises(KeyboardInterrupt):
        kcm.compare(regressor(0.001), *VALUES, **options)
    assert kcm.compare(regressor(0.001), *VALUES, **options).score > finished[1].score
    assert len(fits) == 3 and rows_of(out)[1]["test"] != rows_of(finished[0])[1]["test"]


def test_the_recipe_notices_another_activation_or_a_compile(tmp_path, monkeypatch):
    verdict = kcm.compare(Subclassed(), *CLASSES, out=tmp_path, **BRIEF)
    monkeypatch.setattr(keras.Model, "fit", None)
    assert kcm.compare(Subclassed(), *CLASSES, out=tmp_path) == verdict
    (model := Subclassed()).compile("sgd", keras.losses.SparseCategoricalCrossentropy(True))
    with pytest.raises(ValueError, match="used the recipe"):
        kcm.compare(model, *CLASSES, out=tmp_path)
    monkeypatch.setattr(Subclassed, "activation", staticmethod(keras.ops.tanh))
    with pytest.raises(ValueError, match="`model` is no longer"):
        kcm.compare(Subclassed(), *CLASSES, out=tmp_path)
