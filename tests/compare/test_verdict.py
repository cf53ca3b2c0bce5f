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
    assert verdict.score == pytest.approx(0.41, abs=0.01)
    assert verdict.table[1][0] == "rmse" and verdict.table[1][-1] == "better"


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
        readings = {line[0]: line[-1] for line in verdict.table[1:3]}
        assert readings == {"accuracy": "worse", "accuracy on corrupted inputs": "better"}


def test_it_reads_as_a_sentence_a_table_and_a_line_and_a_name_stays_text():
    verdict = reach_verdict(numbers(**{"ERM": at(0.5, 0.5), "<b>far": at(0.9, 0.9)}))
    sentence, table, notes, line = str(verdict).split("\n\n")
    assert sentence == "Use <b>far: it beat ERM by more than chance in validation accuracy."
    assert table.splitlines()[2].split()[:3] == [
        "accuracy",
        f"{verdict.erm_scores['score']:.2%}",
        f"{verdict.score:.2%}",
    ]
    assert "Each run started from" in notes and line.strip() == verdict.code
    page = verdict._repr_html_()
    assert "<table>" in page and "<b>" not in page and f"{verdict.score:.2%}" in page


@pytest.mark.parametrize("spreads", [[1] * 7 + [10], [1] * 6 + [10] * 2, [1] * 5 + [30] * 3])
def test_two_seeds_of_unequal_spread_leave_erm_once_in_twenty(spreads):
    trials = 6000
    draws = np.random.default_rng(0).normal(size=(trials, 8, 2, 1)) * np.c_[spreads][:, None]
    wins = np.mean([any(beyond_chance(scores[1:] - scores[0])) for scores in draws])
    assert wins < 0.05 + 3 * np.sqrt(0.05 * 0.95 / trials)
