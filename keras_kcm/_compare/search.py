"""The search for the best learning rule on a user's data."""

import dataclasses
from pathlib import Path

from keras_kcm._compare.candidates import Candidate, grid
from keras_kcm._compare.sweep import VARIED, Sweep, shared_options, stored_runs
from keras_kcm._compare.verdict import reach_verdict
from keras_kcm._core import arguments, files
from keras_kcm._core.errors import UsageError
from keras_kcm._core.progress import say
from keras_kcm._reports.numbers import NUMBERS, STUDY, Numbers, claim
from keras_kcm._runs import recipe, settings
from keras_kcm._runs.options import Options
from keras_kcm._runs.run_folder import RunFolder

DEFAULT_VALIDATION, DEFAULT_SEEDS = 0.2, 3
# In the options of a search, each of these is a list of values to try. "seeds" counts the seeds.
SEARCHED = ("noise", "num_samples", "alpha")
_MAX_RUNS = 10_000


def checked(given: Options) -> Options:
    """The options of a search that are not None. Raises if one is out of range."""
    given = {name: value for name, value in given.items() if value is not None}
    lists: Options = {
        name: [settings.checked({name: value})[name] for value in given.pop(name)]
        for name in SEARCHED
        if name in given
    }
    if "seeds" in given:
        lists["seeds"] = arguments.count("seeds", given.pop("seeds"))
    return settings.checked(given) | lists


def stored_options(out: Path, given: Options) -> Options:
    """The options of the search that `out` holds, if any."""
    claim(out, "compare")
    if (out / STUDY).exists():
        stored = files.read_versioned(out / STUDY)["options"]
    else:
        stored = shared_options(out) | _searched_before(out)
    if not set(given.get("noise", ())) <= set(stored.get("noise", ())):
        stored.pop("noise_units", None)  # A new value is in the units that it would be in anywhere.
    return {name: value for name, value in stored.items() if value is not None}


def search(sweep: Sweep, overwrite: bool) -> Numbers:
    """Trains what is not yet finished. The chief writes the numbers; other workers get none.

    The sweep's options are those of a search.
    """
    options = _filled(sweep)
    shared = {k: v for k, v in options.items() if k not in (*SEARCHED, "seeds", "seed")}
    sweep = dataclasses.replace(sweep, options=shared)
    candidates = _candidates(options)
    seeds = list(range(options["seed"], options["seed"] + options["seeds"]))
    runs = [sweep.run(candidate, seeds[-1]).settings for candidate in candidates]
    sweep = _begin(sweep, options, [(c, seed) for c in candidates for seed in seeds], overwrite)
    is_chief = sweep.devices.is_chief
    say(f"Comparing {len(runs)} settings over {len(seeds)} seed(s).", sweep.verbose and is_chief)

    # The candidate with the most settings goes first, so that a mistake in them shows at once.
    rows = [sweep.train(candidate, seeds) for candidate in reversed(candidates)][::-1]
    if not is_chief:
        return {}
    record = sweep.record(rows[-1])
    for run, row in zip(runs, rows, strict=True):
        row["code"] = recipe.python_line(run, record["data"]["std"])
        row["inference_passes"] = recipe.inference_passes(run)
    numbers = {
        "format_version": files.FORMAT_VERSION,
        "name": "compare",
        "settings": {key: value for key, value in record["settings"].items() if key not in VARIED},
        "data": {**record["data"], "test_examples": len(sweep.data.test)},
        "versions": record["versions"],
        "seeds": seeds,
        "rows": rows,
    }
    numbers["verdict"] = dataclasses.asdict(reach_verdict(numbers))
    files.write_json(sweep.out / NUMBERS, numbers)
    return numbers


def _searched_before(out: Path) -> Options:
    """The values and seeds of a search that has runs but no `study.json`."""
    runs = [folder.stored_options() for folder in stored_runs(out)]
    if not runs:
        return {}
    rules = {"noise": "kcm", "num_samples": "kcm", "alpha": "mixup"}
    found = {
        k: sorted({run[k] for run in runs if rule in run["rule"]}) for k, rule in rules.items()
    }
    found = {
        name: values or [0] for name, values in found.items() if values or name != "num_samples"
    }
    seeds = [run["seed"] for run in runs]
    # Until a second candidate has begun, the runs do not show how many seeds were asked for.
    is_known = len(runs) > len(set(seeds))
    count = {"seeds": max(seeds) - min(seeds) + 1} if is_known else {}
    return found | {"seed": min(seeds)} | count


def _filled(sweep: Sweep) -> Options:
    """Every option of the search, so that a later change of a default does not reach it."""
    given: Options = {"validation": DEFAULT_VALIDATION, "seeds": DEFAULT_SEEDS, "seed": 0}
    given |= sweep.options
    if not given["validation"]:
        raise UsageError(
            "The best setting is chosen on held-out examples. Set `validation` above 0."
        )
    plain = {name: value for name, value in given.items() if name not in (*SEARCHED, "seeds")}
    erm = dataclasses.replace(sweep, options=plain).run(Candidate(), given["seed"])
    defaults = dataclasses.asdict(erm.settings)
    defaults |= {name: [defaults[name]] for name in SEARCHED}
    defaults["noise_units"] = "pixels" if "noise" in given else "normalised"
    del defaults["rule"]
    return defaults | given


def _candidates(options: Options) -> list[Candidate]:
    noises, counts, alphas = (options[name] for name in SEARCHED)
    total = options["seeds"] * (1 + len(noises) * len(counts)) * (1 + len(alphas))
    if total > _MAX_RUNS:
        raise UsageError(
            f"That is {total:,} runs, above the limit of {_MAX_RUNS:,}. Try fewer values or seeds."
        )
    candidates = grid(noises, counts, alphas)
    if len(candidates) == 1:
        raise UsageError("There is nothing to compare with ERM. Give `noise` or `alpha` above 0.")
    return candidates


def _begin(
    sweep: Sweep, options: Options, runs: list[tuple[Candidate, int]], overwrite: bool
) -> Sweep:
    """Checks the stored runs, and stores the options.

    An overwrite also stores which runs it has yet to replace, so that it resumes if it is repeated.
    """
    claim(sweep.out, "compare")
    file, names = sweep.out / STUDY, [sweep.name(*run) for run in runs]
    own = sweep.own.fingerprint if sweep.own else None
    study = {"format_version": files.FORMAT_VERSION, "name": "compare", "options": options}
    study["fingerprints"] = [sweep.data.fingerprint, own]
    before = files.read_versioned(file) if file.exists() else {}
    pending: list[str] = []
    if overwrite:
        is_same = all(before.get(key) == value for key, value in study.items())
        pending = (is_same and before["to_replace"]) or names
    else:
        for name, run in zip(names, runs, strict=True):
            if (folder := RunFolder(sweep.out / name)).files() and not folder.successor.finished:
                folder.check_resumable(sweep.run(*run).identity)
    left = list(pending)

    def on_finished(name: str) -> None:
        if name in left:
            left.remove(name)
            files.write_json(file, study | {"to_replace": left})

    if sweep.devices.is_chief:
        sweep.out.mkdir(parents=True, exist_ok=True)
        files.write_json(file, study | {"to_replace": left})
    return dataclasses.replace(sweep, overwrite=set(pending), on_finished=on_finished)
