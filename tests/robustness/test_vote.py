"""Serving and attacking the majority vote."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import keras_kcm as kcm
from keras_kcm.robustness import certify, export_vote, pgd, predict
from tests.robustness.models import convnet, linear

NORMAL = np.float32([[3], [4]]) / 5


def at(distances):
    return np.float32(distances)[:, None] * NORMAL.T


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    keras.utils.set_random_seed(0)
    path, model = tmp_path_factory.mktemp("vote"), kcm.KCM(linear(NORMAL, "sigmoid"), 0.25)
    export_vote(model, path, 500, batch_size=333, class_names=["no", "yes"], verbose=False)
    return path


def test_the_export_has_scipys_bound_on_binomial_votes(exported):
    loaded = tf.saved_model.load(exported)
    found = loaded.serve(at([0.3] * 400))
    bounds = stats.beta.ppf(0.001, np.arange(1, 501), 500 - np.arange(1, 501) + 1)
    errors = abs(found["radius"].numpy()[:, None] - 0.25 * stats.norm.ppf(bounds))
    votes, share = 1 + errors.argmin(1), stats.norm.cdf(0.3 / 0.25)
    variance = 500 * share * (1 - share)
    assert (
        errors.min(1).max() < 1e-7 and abs(votes.mean() - 500 * share) < 5 * (variance / 400) ** 0.5
    )
    assert votes.var() == pytest.approx(variance, rel=5 * (2 / 400) ** 0.5)

    edges = loaded.serve(at([-9, np.nan, np.inf, 9]))
    assert list(edges["label"]) == [0, -1, -1, 1] and list(edges["radius"][1:3]) == [0, 0]
    assert list(edges["class_name"]) == [b"no", b"", b"", b"yes"]
    assert np.mean(loaded.serve(at([0] * 50))["label"] == -1) > 0.9
    assert loaded.serve(at([]))["label"].shape == (0,)


@pytest.mark.slow
def test_the_noise_is_fresh_at_every_call_in_every_process(exported, tmp_path):
    np.save(tmp_path / "x.npy", at([0.3] * 30))
    radii = []
    for name in ("a.npz", "b.npz"):
        client = Path(__file__).with_name("vote_client.py")
        subprocess.run(
            [sys.executable, client, exported, tmp_path / "x.npy", tmp_path / name], check=True
        )
        radii += np.load(tmp_path / name)["radius"].tolist()
    assert len(set(map(tuple, radii))) == 6 and 0.2 < np.mean(radii) < 0.3


def test_an_export_in_l1_of_a_base_with_state(tmp_path):
    model, x = (
        kcm.KCM(convnet(), kcm.noise.Uniform(0.5)),
        np.random.default_rng(0).random((6, 6, 6, 3)),
    )
    export_vote(model, tmp_path, 4000, norm=1, verbose=False)
    expected = certify(model, x, norm=1, num_samples=4000, seed=0)
    loaded = tf.saved_model.load(tmp_path)
    found = loaded.serve(x.astype("float32"))
    np.testing.assert_allclose(found["radius"], expected.radii, atol=5 * np.sqrt(2 * 0.25 / 4000))
    assert expected.radii.max() > 0.1 and set(found["norm"].numpy()) == {1}


def test_what_cannot_be_served_is_refused(tmp_path):
    inputs = keras.Input((2,))
    dropping = keras.Model(inputs, keras.layers.Dropout(0.5)(inputs, training=True))
    any_size = keras.Sequential([keras.Input((None, 2)), keras.layers.GlobalAveragePooling1D()])
    for base, message in (dropping, "random numbers at inference"), (any_size, "needs the shape"):
        with pytest.raises(ValueError, match=message):
            export_vote(base, tmp_path, noise=0.1)
    with pytest.raises(ValueError, match="always abstain"):
        export_vote(linear(NORMAL), tmp_path, 8, noise=0.1)
    assert not list(tmp_path.iterdir())


def test_mixed_precision_does_not_round_the_vote(tmp_path):
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    steps = [keras.layers.Rescaling(1.0, -200.2), keras.layers.Dense(1, kernel_initializer="ones")]
    model, x = kcm.KCM(keras.Sequential([keras.Input((1,)), *steps]), 0.1), np.float32([[200.4]])
    export_vote(model, tmp_path, verbose=False)
    loaded, found = tf.saved_model.load(tmp_path), certify(model, x, num_samples=1000, seed=0)
    assert found.labels == loaded.serve(x)["label"].numpy() == 1 and 0.15 < found.radii < 0.2


def test_a_vote_that_would_be_of_something_else_is_refused():
    class Shifted(kcm.KCM):
        def call(self, x, training=None):
            return super().call(x - 0.5, training=training)

    with pytest.raises(ValueError, match="a `call` of its own"):
        certify(Shifted(linear(NORMAL), 0.1), at([1]))
    with pytest.raises(ValueError, match="Subtract an offset"):
        certify(linear(NORMAL), [[2**24 + 0.9, 0]], noise=0.1)


def test_the_attack_turns_a_linear_vote_just_past_its_distance():
    model, x = kcm.KCM(linear(20 * NORMAL, "sigmoid"), 0.25), at([0.2, 0.3, -0.2, -0.3])
    moved = pgd(model, x, [1, 1, 0, 0], 0.25, norm=2, vote=True, eot_samples=256, seed=0)
    assert list(predict(model, moved, num_samples=20_000, seed=0)) == [0, 1, 1, 0]
    again = pgd(model, x, [1, 1, 0, 0], 0.25, norm=2, vote=True, eot_samples=256, seed=0)
    np.testing.assert_array_equal(moved, again)
    with pytest.raises(ValueError, match="Add `vote=True`"):
        pgd(model, x, [1, 1, 0, 0], 0.25, noise=0.1)


def test_no_attack_changes_the_vote_inside_a_certified_radius():
    """The same attacks do change it a little further out, so they are strong enough to tell."""

    def wavy(x):
        return 5 * (x[:, :1] + 0.3 * tf.sin(4 * x[:, 1:]))

    x, radius = np.random.default_rng(0).uniform(-0.7, 0.7, (300, 2)), 0.3
    voting = {"noise": 0.25, "seed": 0}
    proved = certify(wavy, x, radius=radius, num_samples=5000, **voting)
    inside, y = proved.radii >= radius, np.maximum(proved.labels, 0)

    def turned(budget, **options):
        labels = predict(wavy, pgd(wavy, x, y, budget, norm=2, seed=0, **options), **voting)
        return np.sum(inside & (labels == 1 - y))

    allowed = stats.binom.isf(1e-4, inside.sum(), 2 * 0.001)
    assert max(turned(radius, vote=True, noise=0.25), turned(radius)) <= allowed
    assert turned(1.5 * radius, vote=True, noise=0.25) > 3 * allowed
