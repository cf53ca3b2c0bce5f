"""The choice and its words, on scores that are drawn at random."""

import numpy as np
import pytest

from keras_kcm._compare.candidates import Candidate
from keras_kcm._compare.verdict import reach_verdict
from keras_kcm._reports.intervals import Interval, beyond_chance

GROUPS = 20


def jackknife(by_group):
    """From each group's mean along the last axis: the whole mean, and that without each."""
    total = by_group.sum(-1, keepdims=True)
    return np.concatenate([total / GROUPS, (total - by_group) / (GROUPS - 1)], -1)


def luck(rng, settings, examples, seeds, both):
    """Scores of equally good settings over three seeds, with these standard errors."""
    scores = examples * GROUPS**0.5 * rng.normal(size=(settings, 1, GROUPS))
    scores = scores + both * GROUPS**0.5 * rng.normal(size=(settings, 3, GROUPS))
    return jackknife(scores + seeds * rng.normal(size=(settings, 3, 1)))


@pytest.mark.parametrize("errors", [(1, 0, 0.1), (0, 0, 1), (1, 1, 1), (0.3, 2, 1), (0.1, 1, 0.1)])
def test_chance_wins_about_once_in_twenty_and_intervals_cover(errors):
    rng, trials = np.random.default_rng(0), 1000
    draws = [luck(rng, 8, *errors) for _ in range(trials)]
    wins = np.mean([any(beyond_chance(scores[1:] - scores[0])) for scores in draws])
    error = np.sqrt(0.05 * 0.95 / trials)
    assert 0.015 < wins < 0.05 + 3 * error
    intervals = [Interval.jackknifed(scores[1] - scores[0]) for scores in draws]
    assert 0.005 < np.mean([abs(i.mean) > i.margin for i in intervals]) < 0.05 + 3 * error


def numbers(metric="accuracy", sign=1, choose_by="clean", seeds=3, **settings):
    """Each setting is `(validation, test)`, each a dict of true values. Errors are about 0.003."""
    rng, rows = np.random.default_rng(0), []
    for index, (label, splits) in enumerate(settings.items()):
        drawn = {
            split: {k: v + luck(rng, 1, 0.002, 0.001, 0.002)[0] for k, v in values.items()}
            for split, values in zip(("validation", "test"), splits, strict=True)
        }
        scores = [
            {split: {k: v[seed] for k, v in found.items()} for split, found in drawn.items()}
            for seed in range(seeds)
        ]
        row = Candidate(0.1 * index or None, index or None).describe() | {"label": label}
        costs = {"training_cost": 1 + index, "inference_passes": 1 + index, "code": label}
        rows.append(row | costs | {"scores": scores, "test": []})
    return {"rows": rows, "scoring": {"metric": metric, "sign": sign, "choose_by": choose_by}}


def at(validation, test):
    return {"score": validation}, {"score": test}


def test_a_lead_within_noise_or_on_test_examples_keeps_erm():
    verdict = reach_verdict(numbers(ERM=at(0.8, 0.8), near=at(0.802, 0.8), lucky=at(0.78, 0.99)))
    assert (verdict.label, verdict.gain, verdict.inference_passes) == ("ERM", 0, 1)
    assert "near came first of 3" in str(verdict)


def test_one_seed_keeps_erm():
    verdict = reach_verdict(numbers(seeds=1, ERM=at(0.5, 0.5), far=at(0.9, 0.9)))
    assert verdict.rule == "erm" and verdict.interval is None and "One seed" in str(verdict)


def test_an_error_is_minimised():
    found = numbers("rmse", -1, ERM=at(0.5, 0.5), high=at(0.9, 0.9), low=at(0.4, 0.41))
    verdict = reach_verdict(found)
    assert (verdict.label, verdict.metric, verdict.accuracy) == ("low", "rmse", None)
    assert verdict.interval[0] < -0.09 < verdict.interval[1] < 0
    assert verdict.score == pytest.approx(0.41, abs=0.01) and "gains in rmse" in str(verdict)


@pytest.mark.parametrize(
    ("choose_by", "label"), [("clean", "ERM"), ("corrupted", "strong"), ("both", "mild")]
)
def test_the_criterion_decides_and_losses_are_named(choose_by, label):
    pairs = {"ERM": (0.9, 0.5), "mild": (0.85, 0.7), "strong": (0.6, 0.8)}
    settings = {k: [{"score": a, "corrupted": b}] * 2 for k, (a, b) in pairs.items()}
    verdict = reach_verdict(numbers(choose_by=choose_by, **settings))
    assert verdict.label == label
    assert verdict.erm_scores["corrupted"] == pytest.approx(0.5, abs=0.01)
    if label != "ERM":
        assert "gains in accuracy on corrupted" in str(verdict)
        assert "loses in accuracy (" in str(verdict) and "times ERM's work" in str(verdict)
