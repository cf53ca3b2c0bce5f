"""A folder's results are returned only for what made them."""

import shutil

import keras
import numpy as np
import pytest

import keras_kcm as kcm
from keras_kcm._runs import epochs
from tests.compare.problems import BRIEF, CLASSES, CLEAN, VALUES, regressor, rows_of
from tests.runs.test_own_model import Subclassed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, kcm.compare(regressor(), *VALUES, out=out, **BRIEF | {"epochs": 3})


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "out")


def with_other_weights():
    model = regressor()
    model.set_weights([2 * weight for weight in model.get_weights()])
    return model


def test_the_same_call_trains_nothing_and_new_corruptions_are_scored(finished, out, monkeypatch):
    monkeypatch.setattr(keras.Model, "fit", None)
    assert kcm.compare(regressor(), *VALUES, out=out) == finished[1]
    same = kcm.compare(regressor(), *VALUES, out=out, corruptions=lambda x: x)
    assert same.scores["corrupted"] == same.score == pytest.approx(finished[1].score)
    with pytest.raises(ValueError, match="Pass them again"):
        kcm.compare(regressor(), *VALUES, out=out)
    with pytest.raises(ValueError, match=r"corruptions in your own Python.*`resume=True`"):
        kcm.compare(regressor(), *VALUES, out=out, corruptions=lambda x: x)
    loss = kcm.compare(regressor(), *VALUES, out=out, monitor="loss", corruptions=[], resume=True)
    assert loss.score == pytest.approx(same.score**2)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"activation": "tanh"}, {}, "the model"),
        ({"kernel_regularizer": "l2"}, {}, "the model"),
        ({"kernel_constraint": "non_neg"}, {}, "the model"),
        ({"rate": 0.1}, {}, "the optimiser"),
        ({"loss": "mae"}, {}, "the loss"),
        ({}, {"epochs": 2}, "`epochs` was 3"),
        ({}, {"sample_weight": 1 + VALUES[1] ** 2}, "the examples"),
        ({}, {"callbacks": [keras.callbacks.EarlyStopping()]}, "`callbacks`"),
    ],
)
def test_a_change_that_can_be_seen_is_refused_whatever_is_stated(out, model, options, message):
    with pytest.raises(ValueError, match=f"other settings: .*{message}"):
        kcm.compare(regressor(**model), *VALUES, out=out, resume=True, **options)


def test_an_interrupted_fit_goes_on_exactly_from_the_stored_start(finished, tmp_path, monkeypatch):
    begun, begin = [], epochs._Recorder.on_epoch_begin

    def interrupting(recorder, epoch, logs):
        begun.append(epoch)
        if len(begun) == 3:
            raise KeyboardInterrupt
        begin(recorder, epoch)

    monkeypatch.setattr(epochs._Recorder, "on_epoch_begin", interrupting)
    with pytest.raises(KeyboardInterrupt):
        kcm.compare(regressor(), *VALUES, out=tmp_path, **BRIEF | {"epochs": 3})
    with pytest.raises(ValueError, match=r"the starting weights.*`resume=True`"):
        kcm.compare(model := with_other_weights(), *VALUES, out=tmp_path)
    verdict = kcm.compare(model, *VALUES, out=tmp_path, resume=True)
    assert verdict.table == finished[1].table and verdict.scores == finished[1].scores
    assert "the weights stored when" in str(verdict)
    assert begun == [0, 1, 2, 2, 0, 1, 2]
    np.testing.assert_array_equal(model.get_weights()[0], with_other_weights().get_weights()[0])


def test_a_callback_in_python_needs_the_users_word_and_an_overwrite_resumes(finished, out):
    class Rates:
        value = 1e-5

        def rate(self, epoch, _):
            fits.append(epoch)
            if len(fits) == 2:
                raise KeyboardInterrupt
            return self.value

    def compare(**options):
        callbacks = [keras.callbacks.LearningRateScheduler(rates.rate)]
        return kcm.compare(regressor(), *VALUES, callbacks=callbacks, out=out, **BRIEF, **options)

    rates, fits = Rates(), []
    with pytest.raises(KeyboardInterrupt):
        compare(overwrite=True)
    with pytest.raises(ValueError, match="other settings"):
        compare(resume=True)
    assert compare(overwrite=True, resume=True).score > finished[1].score
    assert len(fits) == 3 and rows_of(out)[1]["test"] != rows_of(finished[0])[1]["test"]
    rates.value = 0.1
    with pytest.raises(ValueError, match="callbacks in your own Python"):
        compare()
    fits.clear()  # From here on, nothing but the overwrite tells the old runs from the new.
    with pytest.raises(KeyboardInterrupt):
        compare(overwrite=True)
    with pytest.raises(ValueError, match="the overwrite that it belongs to"):
        compare(resume=True)


def test_the_recipe_notices_another_activation_or_a_compile(tmp_path, monkeypatch):
    verdict = kcm.compare(Subclassed, *CLASSES, out=tmp_path, **CLEAN)
    monkeypatch.setattr(keras.Model, "fit", None)
    assert kcm.compare(Subclassed, *CLASSES, out=tmp_path) == verdict
    (model := Subclassed()).compile("sgd", keras.losses.SparseCategoricalCrossentropy(True))
    with pytest.raises(ValueError, match="used the recipe"):
        kcm.compare(model, *CLASSES, out=tmp_path)
    monkeypatch.setattr(Subclassed, "activation", staticmethod(keras.ops.tanh))
    with pytest.raises(ValueError, match="differs in the model"):
        kcm.compare(Subclassed, *CLASSES, out=tmp_path)


def test_a_run_killed_after_its_last_epoch_still_ends_with_its_moving_average(
    tmp_path, monkeypatch
):
    def build():
        model = regressor()
        model.compile(keras.optimizers.SGD(0.1, use_ema=True), "mse")
        return model

    def interrupt(*args):
        raise KeyboardInterrupt

    options = BRIEF | {"corruptions": []}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(epochs._Recorder, "on_train_end", interrupt)
        kcm.compare(build, *VALUES, out=tmp_path, **options)
    assert kcm.compare(build, *VALUES, out=tmp_path) == kcm.compare(build, *VALUES, **options)
