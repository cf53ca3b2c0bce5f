"""The search for the best learning rule on a user's data."""

import dataclasses
import hashlib
from collections import Counter
from pathlib import Path
from typing import Any

import keras

from keras_kcm._compare import scoring, shortlist
from keras_kcm._compare.candidates import Candidate
from keras_kcm._compare.outcomes import CRITERIA, training_cost
from keras_kcm._compare.python_line import python_line
from keras_kcm._compare.recipe_trials import options_of_runs
from keras_kcm._compare.scoring import Scorer, Scores
from keras_kcm._compare.trials import Trained, Trials
from keras_kcm._compare.verdict import reach_verdict
from keras_kcm._core import arguments, digests, files
from keras_kcm._core.errors import UsageError
from keras_kcm._core.progress import say
from keras_kcm._reports.numbers import NUMBERS, STUDY, Numbers, claim
from keras_kcm._reports.rows import Row
from keras_kcm._runs import run_folder, settings
from keras_kcm._runs.options import Options
from keras_kcm.models import KCM
from keras_kcm.noise import config as noise_config

DEFAULTS: Options = {"validation": 0.2, "seeds": 3, "seed": 0, "choose_by": "clean", "mode": "auto"}
# In the options of a search, each of these is a list of values to try. "seeds" counts the seeds.
SEARCHED = ("noise", "num_samples", "alpha")
_SCORES = "scores.json"
_FUNCTIONS = "functions of the user's"  # In place of those, which cannot be stored.


def checked(given: Options) -> Options:
    """The options of a search that are not None. Raises if one is out of range."""
    given = {name: value for name, value in given.items() if value is not None}
    own: Options = {
        k: given.pop(k) for k in list(given) if k in SEARCHED or k not in settings.OPTIONS
    }
    for name in filter(own.get, SEARCHED):
        own[name] = [
            value if isinstance(value, dict | list) else settings.checked({name: value})[name]
            for value in own[name]
        ]
    if "seeds" in own:
        own["seeds"] = arguments.count("seeds", own["seeds"])
    if "epsilon" in own:
        own["epsilon"] = arguments.number("epsilon", own["epsilon"])
    arguments.choice("choose_by", own.get("choose_by", "clean"), CRITERIA)
    return settings.checked(given) | own


def stored_options(out: Path, given: Options) -> Options:
    """The options of the search that `out` holds, if any."""
    claim(out, "compare")
    has_study = (out / STUDY).exists()
    stored = files.read_versioned(out / STUDY)["options"] if has_study else options_of_runs(out)
    if any(value not in stored.get("noise", ()) for value in given.get("noise", ())):
        stored.pop("noise_units", None)  # A new value is in the units that it would be in anywhere.
    if given.keys() & {*SEARCHED, "noise_units"}:
        stored.pop("candidates", None)
    if given.get("monitor", stored.get("monitor")) != stored.get("monitor"):
        stored.pop("mode", None)
    return {name: value for name, value in stored.items() if value is not None}


def search(
    trials: Trials, given: Options, overwrite: bool, verbose: bool, corruptions: Any = None
) -> Numbers:
    """Trains and scores what is not yet finished. The chief writes the numbers; others get none."""
    options = trials.filled() | given
    is_absolute = "noise" in given or "at" in given
    options["noise_units"] = given.get("noise_units", "pixels" if is_absolute else "normalised")
    scorer = _scorer(trials, options, corruptions)
    candidates = _candidates(trials, options)
    rows = _rows(candidates, list(map(trials.wrap, candidates)))
    options["candidates"] = list(map(dataclasses.asdict, candidates))
    seeds = list(range(options["seed"], options["seed"] + options["seeds"]))
    settings.checked({"seed": seeds[-1]})
    key = scorer.digest(next(iter(trials.held_out["validation"])))
    claim(trials.out, "compare")
    trials.begin(options, [(c, seed) for c in candidates for seed in seeds], overwrite)
    verbose = verbose and trials.is_chief
    say(f"Comparing {len(rows)} settings over {len(seeds)} seed(s).", verbose)

    # The candidate with the most settings goes first, so that a mistake in them shows at once.
    for candidate, row in reversed(list(zip(candidates, rows, strict=True))):
        for seed in seeds:
            if trained := trials.train(candidate, seed):
                scores, is_new = _scores(trials, scorer, trained, key, options["choose_by"])
                row["runs"].append(trained.folder.relative_to(trials.out).as_posix())
                row["histories"].append(trained.history)
                row["scores"].append(scores)
                for split, found in scores.items():
                    row.setdefault(split, []).append(found["score"][0])
                value = f"validation {scorer.judge.metric} {row['validation'][-1]:.4g}"
                say(f"{row['label']}, seed {seed}: {value}", verbose and is_new)
    if not trials.is_chief:
        return {}
    numbers = {"format_version": files.FORMAT_VERSION, "name": "compare", **trials.describe()}
    numbers["scoring"] = scorer.describe() | {"choose_by": options["choose_by"]}
    numbers |= {"versions": run_folder.versions(), "seeds": seeds, "rows": rows}
    numbers["verdict"] = reach_verdict(numbers).as_json()
    files.write_json(trials.out / NUMBERS, numbers)
    return numbers


def _scorer(trials: Trials, options: Options, corruptions: Any) -> Scorer:
    """It notes the corruptions in `options`."""
    judge = trials.judge(options.get("monitor"), options["mode"])
    if corruptions is None and options.get("corruptions") == _FUNCTIONS:
        raise UsageError(f"{trials.out} was scored with your own `corruptions`. Pass them again.")
    chosen = options.get("corruptions") if corruptions is None else corruptions
    damages = scoring.corruptions_for(trials.inputs, chosen)
    is_named = all(isinstance(entry, str) for entry in keras.tree.flatten(chosen or []))
    options["corruptions"] = chosen if is_named else _FUNCTIONS
    if options["choose_by"] != "clean" and not damages:
        raise UsageError(f"`choose_by={options['choose_by']}` needs some `corruptions`. Give them.")
    scorer = Scorer(judge, trials.inputs, trials.task, damages, options.get("epsilon"))
    if options.get("epsilon") and not scorer.attacks:
        raise UsageError(
            "`epsilon` is for a classifier of one class an example, whose inputs are quantities "
            "without padding. Leave it out."
        )
    return scorer


def _candidates(trials: Trials, options: Options) -> list[Candidate]:
    def suits(candidate: Candidate) -> bool:
        try:
            return trials.wrap(candidate) is not None
        except UsageError:
            return False

    if "candidates" not in options:
        return shortlist.candidates(options, trials.inputs, suits)
    shortlist.check_size(len(options["candidates"]), options["seeds"])
    return [Candidate(**fields) for fields in options["candidates"]]


def _rows(candidates: list[Candidate], models: list[KCM]) -> list[Row]:
    """Without their scores. Labels that would be equal are numbered."""
    rows: list[Row] = []
    labels = Counter(candidate.label for candidate in candidates)
    for index, (candidate, model) in enumerate(zip(candidates, models, strict=True)):
        layer, smooths = model.smoothed, model.noise is not None
        draws = layer.num_samples if smooths else 1
        row: Row = candidate.describe() | {"runs": [], "histories": [], "scores": []}
        row["label"] += f" #{index}" * (labels[candidate.label] > 1)
        row["noise_config"] = (
            noise_config.serialize(model.noise) if candidate.custom_noise else None
        )
        row["code"] = python_line(model)
        row["inference_passes"] = 1 if model.inference_noise is None else layer.inference_draws
        row["training_cost"] = training_cost(draws, layer.gradient_samples)
        rows.append(row)
    return rows


def _scores(
    trials: Trials, scorer: Scorer, trained: Trained, key: str, choose_by: str
) -> tuple[dict[str, Scores], bool]:
    """By split, and whether they are new. They are kept for those weights and that scorer."""
    with trained.weights.open("rb") as weights:
        key = digests.digest(
            key, choose_by == "clean", hashlib.file_digest(weights, "sha256").digest()
        )
    files.claim_json(file := trained.folder / _SCORES)
    if file.exists() and (stored := files.read_versioned(file))["key"] == key:
        return stored["scores"], False
    model, reported = trained.model(), "test" if "test" in trials.held_out else "validation"
    scores = {
        name: scorer.scores(
            model, data, corrupt=name == reported or choose_by != "clean", attack=name == reported
        )
        for name, data in trials.held_out.items()
    }
    files.write_json(file, {"format_version": files.FORMAT_VERSION, "key": key, "scores": scores})
    return scores, True
