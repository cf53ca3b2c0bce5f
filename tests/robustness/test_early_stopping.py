"""Certificates that stop early, and those in L1, on linear classifiers."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import integrate, stats

import keras_kcm as kcm
from keras_kcm.robustness import certify, radii


def first_feature(x):
    return x[:, :1]


def at(distances):
    return np.column_stack([distances, np.zeros(len(distances))])


def test_the_wealth_is_the_mixtures_likelihood_ratio():
    def ratio(q):
        return (q / 0.8) ** 45 * ((1 - q) / 0.2) ** 5 * stats.beta.pdf(q, 0.5, 0.5)

    assert np.exp(radii.log_wealth(45, 50, 0.8)) == pytest.approx(integrate.quad(ratio, 0, 1)[0])


def test_a_share_just_below_the_threshold_is_rarely_certified():
    """Looking as often with Clopper and Pearson's bound would certify two in five."""
    count, level = 2000, 0.1
    options = {"noise": 1.0, "radius": 1.0, "num_samples": 2000, "failure_probability": level}
    found = certify(first_feature, at([0.999] * count), seed=0, **options)
    assert 0 < np.mean(found.radii > 0.999) < level
    assert 0 < np.mean(found.radii >= 1) < level


def test_clear_cases_stop_at_once_and_passes_stay_full():
    sizes = []

    def watched(x):
        done = tf.numpy_function(
            lambda size: sizes.append(size) or size, [tf.shape(x)[0]], tf.int32
        )
        return first_feature(x) + 0 * tf.cast(done, x.dtype)

    distances = np.array([2.0, -2, 0.1, 0.3, 0.2, 0.25] * 2)
    options = {"noise": 0.25, "radius": 0.25, "batch_size": 60, "selection_samples": 50}
    found = certify(watched, at(distances), num_samples=20_000, from_logits=True, seed=0, **options)
    np.testing.assert_array_equal(found.radii >= 0.25, abs(distances) > 0.25)
    assert (found.radii < abs(distances)).all()
    assert found.draws[:2].max() < 80 and found.draws[5] == 20_000 > found.draws[3] > 200
    counted = sizes[11:]  # The first are trials: one of the outputs, and ten of the rows.
    assert sum(counted) == found.draws.sum() + 12 * 50 and sum(s < 60 for s in counted) <= 2


@pytest.mark.parametrize("noise", [kcm.noise.Uniform(1.0), kcm.noise.Laplace([0.5, 2.0])])
def test_l1_radii_are_tight(noise):
    distances = np.array([0.1, -0.4, 0.8])
    found = certify(first_feature, at(distances), noise=noise, norm=1, num_samples=400_000, seed=0)
    gaps = abs(distances) - found.radii
    # Eight standard errors of a share, times the slope of the radius.
    assert (gaps > 0).all() and (gaps < 8 * 0.5 / np.sqrt(400_000) * 3).all()
    assert found.norm == "l1" and type(noise).__name__ in found.classifier
    assert found.average_radius([1, 1, 1]) == pytest.approx(0.3, abs=0.01)
    early = certify(first_feature, at(distances), noise=noise, norm=1, radius=0.3, seed=0)
    assert list(early.radii >= 0.3) == [False, True, True] and early.draws.max() < 20_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": 1.0}, "settle no more than 0.9"),
        ({"radius": -1}, "`radius` must be"),
        ({"noise": kcm.noise.Uniform(0.25), "norm": 1, "radius": 0.25}, "settle no more"),
        ({"noise": kcm.noise.Epanechnikov(0.25), "norm": 1}, "`Uniform` and `Laplace`"),
        ({"norm": np.inf}, "must be 1 or 2"),
    ],
)
def test_what_cannot_be_certified_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        certify(first_feature, at([1.0]), **{"noise": 0.25} | options)
