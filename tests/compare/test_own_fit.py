"""ERM is what the user's `fit` would have given, and their model ends as it began."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.datasets import load_digits

import keras_kcm as kcm
from keras_kcm._compare.scoring import Scorer
from tests.compare import ways
from tests.compare.problems import BRIEF, CLASSES, CLEAN, X, Y, rows_of, stream
from tests.compare.ways import HELD_OUT, TRAIN, WAYS

# A noise of next to nothing, whose runs must then score as ERM's do.
OPTIONS = CLEAN | {"noise": 1e-7, "epochs": 3, "monitor": "loss"}
QUICK = {ways.frozen_parts, ways.a_callback_that_holds_a_layer}


def held_out(way):
    x, y = way.data(HELD_OUT)
    return x if y is None and not isinstance(x, np.ndarray) else (x,) if y is None else (x, y)


def compare(way, **options):
    options = OPTIONS | way.fit | way.options | options
    return kcm.compare(way.model, *way.data(TRAIN), validation=held_out(way), **options)


@pytest.mark.parametrize(
    "make", [pytest.param(w, marks=[pytest.mark.slow] * (w not in QUICK)) for w in WAYS]
)
def test_erm_is_the_users_fit_and_their_model_is_put_back(make, mirrored, tmp_path):
    way, twin = ways.built(make, mirrored), ways.built(make, mirrored)
    compare(way, seeds=2, out=tmp_path)
    assert ways.state(way) == ways.state(twin)

    logs = twin.model.fit(
        *twin.data(TRAIN), validation_data=held_out(twin), epochs=3, verbose=0, **twin.fit
    ).history
    x, y = twin.data(HELD_OUT)
    loss = twin.model.evaluate(x, y, twin.fit.get("batch_size"), verbose=0, return_dict=True)[
        "loss"
    ]
    for row in rows_of(tmp_path):
        for seed, history in enumerate(row["histories"]):
            found = [row["validation"][seed], *(epoch["loss"] for epoch in history)]
            is_same = np.allclose(found, [loss, *logs["loss"]], 1e-4, 1e-6)
            assert is_same == (seed == 0 or make is not ways.tf_data_with_dropout), row["label"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_the_model_is_put_back_after_an_error(error, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(Scorer, "scores", fail)
    way, twin = (ways.built(ways.a_callback_that_unfreezes_and_counts, None) for _ in range(2))
    with pytest.raises(error):
        compare(way)
    assert ways.state(way) == ways.state(twin)
    assert len(way.fit["callbacks"][0].losses) == 3


def test_an_optimiser_that_has_taken_steps_is_refused_unless_nothing_trains():
    model = ways.compiled(ways.network())
    model.train_on_batch(X, Y)
    with pytest.raises(ValueError, match=r"taken 1 steps.*new optimiser"):
        kcm.compare(model, *CLASSES, **BRIEF)
    verdict = kcm.compare(model, X, Y, epochs=0, noise=0.1, epsilon=0, verbose=False)
    assert verdict.erm_scores["score"] == pytest.approx(np.mean(np.argmax(model(X), 1) == Y))


def test_trained_weights_need_rows_that_they_have_not_seen():
    model = ways.loaded_weights().model
    for source in model, lambda: model:
        with pytest.raises(ValueError, match=r"already trained.*`validation=\(x, y\)`"):
            kcm.compare(source, *CLASSES, **BRIEF)
    kept, fresh = (kcm.compare(model, *CLASSES, keep_weights=k, **CLEAN) for k in (True, False))
    assert kept.erm_scores["log_loss"] < 0.3 < fresh.erm_scores["log_loss"]
    assert "the model's own weights" in str(kept) and "fresh trainable layers" in str(fresh)


@pytest.mark.parametrize("kind", [kcm.KCM, keras.Sequential])
def test_a_loss_that_the_runs_would_pass_over_is_refused(kind):
    class Doubling(kind):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    model = Doubling(ways.network() if kind is kcm.KCM else [ways.network()])
    with pytest.raises(ValueError, match="its own `compute_loss`"):
        kcm.compare(ways.compiled(model), *CLASSES, **BRIEF)


def test_another_strategys_scope_is_refused(mirrored):
    model = ways.compiled(ways.network())
    with mirrored.scope(), pytest.raises(ValueError, match="not made in the scope"):
        kcm.compare(model, *CLASSES, **BRIEF)


class Projection(keras.Layer):
    """Its seed shows in no variable."""

    def __init__(self):
        super().__init__()
        self.matrix = np.random.normal(size=(4, 4)).astype("float32")

    def call(self, x):
        return x @ self.matrix


@pytest.mark.slow
@pytest.mark.parametrize("front", [lambda: keras.layers.Dropout(0.3), Projection])
def test_a_function_trains_what_it_builds_under_each_seed(front, tmp_path):
    def build():
        return ways.compiled(ways.network(front()))

    train, held = stream(X[TRAIN], Y[TRAIN]), stream(X[HELD_OUT], Y[HELD_OUT])
    verdict = kcm.compare(build, train, validation=held, out=tmp_path, **OPTIONS | {"seeds": 2})
    assert "a model built under its seed" in str(verdict)
    for seed in range(2):
        keras.utils.set_random_seed(seed)
        (model := build()).fit(train, epochs=3, verbose=0)
        for row in rows_of(tmp_path):
            expected = model.evaluate(held, verbose=0)[0]
            assert row["validation"][seed] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_each_candidate_is_traced_once_and_keeps_to_the_batch_size():
    calls = []

    class Spy(keras.Layer):
        def call(self, x):
            calls.append(x.shape)
            tf.debugging.assert_less_equal(tf.shape(x)[0], 2 * 8)  # Two draws share a pass.
            return x

    def count(seeds):
        calls.clear()
        options = BRIEF | {"seeds": seeds, "batch_size": 8, "corruptions": "gaussian"}
        model = keras.Sequential([keras.Input((4,)), Spy(), keras.layers.Dense(2, "softmax")])
        kcm.compare(
            ways.compiled(model), X[:24], Y[:24], validation=(X[24:48], Y[24:48]), **options
        )
        return len(calls)

    assert count(1) == count(2)


@pytest.mark.slow
def test_a_py_dataset_that_is_stored_by_class_is_shuffled():
    x, y = load_digits(return_X_y=True)
    x, order = np.float32(x / 16), np.argsort(y[:1400], kind="stable")
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(10, "softmax")])
    ways.compiled(model, keras.optimizers.SGD(0.5))
    options = OPTIONS | {"monitor": "accuracy", "validation": (x[1400:], y[1400:])}
    assert kcm.compare(model, ways.Batches(x[order], y[order], 8), **options).score > 0.7


@pytest.mark.slow
def test_a_callback_that_ends_mixing_serves_every_candidate(tmp_path):
    class EndMixing(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            chances.append(self.model.mixup.probability)
            self.model.mixup.probability = 0.0

    chances, options = [], OPTIONS | {"noise": 0, "alpha": 1, "seeds": 2, "epochs": 2}
    kcm.compare(ways.compiled(ways.network()), *CLASSES, callbacks=[EndMixing()], **options)
    assert chances == [1, 0] * 4


@pytest.mark.slow
def test_x_test_changes_no_run(tmp_path):
    def run(out, *test):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        kcm.compare(model, X[:100], Y[:100], *test, out=tmp_path / out, **CLEAN)
        folder = tmp_path / out / "erm/seed-0"
        names = {path.name for path in folder.iterdir()}
        record = json.loads((folder / "run.json").read_text())
        return names, record["settings"], rows_of(tmp_path / out)[1]["validation"]

    assert run("with", X[100:], Y[100:]) == run("without")


@pytest.mark.parametrize("is_a_function", [False, True])
def test_fresh_weights_with_random_biases_are_not_taken_for_trained(is_a_function, monkeypatch):
    def build():
        """By luck it leans the right way: a little, or as a function a lot."""
        lean = keras.initializers.Constant(np.eye(4, 2) * [-1, 0] * (5 if is_a_function else 0.1))
        head = keras.layers.Dense(2, "softmax", True, lean, "random_normal")
        return ways.compiled(keras.Sequential([keras.Input((4,)), head]))

    def stop(*args, **kwargs):
        raise StopIteration

    monkeypatch.setattr(keras.Model, "fit", stop)
    with pytest.raises(StopIteration):
        kcm.compare(build if is_a_function else build(), *CLASSES, **BRIEF)
