"""Certificates against published values, SciPy, and the exact geometry of linear classifiers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import stats

import keras_kcm as kcm
from keras_kcm.robustness import certified_radius, certify, predict
from tests.robustness.models import linear

NORMAL = np.float32([[3], [4]]) / 5
DISTANCES = np.float32([0.1, -0.25, 0.5])
POINTS = DISTANCES[:, None] * NORMAL.T


def signed_distance(x):
    return x @ NORMAL


def test_radii_of_known_counts():
    radii = certified_radius([1000, 990, 510, 0], 1000, 0.25, 0.001)
    np.testing.assert_allclose(radii, [0.61582, 0.49450, 0, 0], atol=5e-6)


@pytest.mark.parametrize("votes", [70, 93, 100])
def test_the_bound_is_clopper_pearson(votes):
    bound = stats.binomtest(votes, 100, alternative="greater").proportion_ci(0.99).low
    assert certified_radius(votes, 100, 2.0, 0.01) == pytest.approx(2 * stats.norm.ppf(bound))


def test_the_radius_approaches_the_distance_to_a_linear_boundary_from_below():
    gaps = []
    for draws in (1000, 1_000_000):
        result = certify(signed_distance, POINTS, noise=0.25, num_samples=draws, seed=0)
        np.testing.assert_array_equal(result.labels, [1, 0, 1])
        share = stats.norm.cdf(np.abs(DISTANCES) / 0.25)
        error = np.sqrt(share * (1 - share) / draws)
        assert (np.abs(result.votes / draws - share) < 4 * error).all()
        gaps.append(np.abs(DISTANCES) - result.radii)
    assert (gaps[1] > 0).all()
    assert (gaps[1] < gaps[0]).all()
    assert (gaps[1] < 8 * 0.25 * error / stats.norm.pdf(DISTANCES / 0.25)).all()


def test_certificates_fail_no_more_often_than_stated():
    # With many selection draws and few others, reusing the former would break this.
    x = np.repeat(POINTS[:1], 2000, axis=0)
    result = certify(
        signed_distance,
        x,
        noise=0.25,
        num_samples=50,
        failure_probability=0.2,
        batch_size=77,
        seed=0,
    )
    share = stats.norm.cdf(0.1 / 0.25)
    assert np.mean(result.radii > 0.1) < 0.2 + 4 * np.sqrt(0.2 * 0.8 / 2000)
    variance = 50 * share * (1 - share)
    assert result.votes.var() == pytest.approx(variance, rel=0.25)


def test_selection_and_estimation_use_separate_draws():
    # On the boundary, a class chosen on the estimation draw itself would always get its vote.
    x = np.zeros((4000, 2))
    result = certify(signed_distance, x, noise=1, num_samples=1, selection_samples=1, seed=0)
    assert abs(result.votes.mean() - 0.5) < 4 * 0.5 / np.sqrt(4000)


def test_abstaining_counts_as_an_error():
    result = certify(
        signed_distance, [[0, 0], [9, 9], [9, 9]], noise=0.25, num_samples=1000, seed=0
    )
    np.testing.assert_array_equal(result.labels, [-1, 1, 1])
    np.testing.assert_allclose(result.radii, [0, 0.61582, 0.61582], atol=5e-6)
    np.testing.assert_allclose(result.accuracy([-1, 1, -1], [0, 0.6, 0.7]), [1 / 3, 1 / 3, 0])
    assert "majority vote" in result.classifier
    assert result.norm == "l2"


def test_a_smoothed_model_votes_with_its_base_and_noise():
    options = {"num_samples": 2000, "seed": 3}
    expected = certify(signed_distance, POINTS, noise=0.25, **options)
    probabilities = linear(NORMAL, "sigmoid")
    models = [
        kcm.KCM(probabilities, 0.25, 8),
        kcm.KCM(linear(np.hstack([-NORMAL, NORMAL]), "softmax"), tfp.distributions.Normal(0, 0.25)),
        kcm.layers.KernelConvoluted(probabilities, kcm.noise.Gaussian(0.25)),
    ]
    for model in models:
        np.testing.assert_array_equal(certify(model, POINTS, **options).votes, expected.votes)


def test_scales_that_differ_certify_the_smallest():
    noise = kcm.noise.Gaussian([0.5, 0.1])
    result = certify(signed_distance, POINTS[2:], noise=noise, num_samples=100_000, seed=0)
    share = stats.norm.cdf(0.5 / np.linalg.norm(NORMAL[:, 0] * [0.5, 0.1]))
    assert abs(result.votes[0] / 1e5 - share) < 4 * np.sqrt(share * (1 - share) / 1e5)
    assert result.radii == pytest.approx(certified_radius(result.votes, 100_000, 0.1))


def test_prediction_abstains_on_the_boundary():
    x = np.vstack([POINTS, [[0, 0]]])
    np.testing.assert_array_equal(predict(signed_distance, x, noise=0.25, seed=0), [1, 0, 1, -1])


def test_prediction_uses_the_two_sided_binomial_test():
    p_value = stats.binomtest(10, 10).pvalue
    for level, label in ((1.01 * p_value, 1), (0.99 * p_value, -1)):
        options = {"noise": 0.1, "num_samples": 10, "failure_probability": level}
        assert predict(signed_distance, [[9, 9]], **options) == [label]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise": None}, "A certificate needs noise"),
        ({"noise": kcm.noise.Laplace(0.25)}, "Gaussian noise only"),
        ({"noise": tfp.distributions.Normal(1.0, 0.25)}, "centred Gaussian noise only"),
        ({"num_samples": 0}, "`num_samples` must be"),
        ({"batch_size": 0}, "`batch_size` must be"),
        ({"failure_probability": 1}, "strictly between 0 and 1"),
        ({"x": [[np.nan, 0]]}, "NaN"),
        ({"x": {"a": POINTS, "b": POINTS}, "model": lambda x: x["a"]}, "one input array"),
        ({"model": tf.sqrt}, "returned NaN"),
    ],
)
def test_bad_input_is_refused(change, message):
    arguments = {"model": signed_distance, "x": POINTS, "noise": 0.25, "num_samples": 10}
    with pytest.raises(ValueError, match=message):
        certify(**{**arguments, **change})


def test_a_base_that_declares_bytes_votes_in_floats(tmp_path):
    base = keras.Sequential([keras.Input((1,), dtype="uint8"), keras.layers.Rescaling(1.0, -0.1)])
    x = np.zeros((1, 1), "uint8")
    found = certify(kcm.KCM(base, 0.2), x, num_samples=4000, from_logits=True, seed=0)
    share = stats.norm.cdf(0.5)
    assert abs(found.votes[0] / 4000 - share) < 5 * np.sqrt(share * (1 - share) / 4000)
    kcm.export_model(base, tmp_path, verbose=False)
    with pytest.raises(ValueError, match="round the noise away"):
        certify(tf.saved_model.load(tmp_path), x, noise=0.2)


def test_segmentation_is_refused():
    model = keras.Sequential([keras.Input((4, 4, 3)), keras.layers.Conv2D(2, 1)])
    with pytest.raises(ValueError, match=r"\(4, 4, 2\).*segmentation"):
        certify(model, np.zeros((1, 4, 4, 3)), noise=0.1)
