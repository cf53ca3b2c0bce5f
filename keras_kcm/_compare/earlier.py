"""Reads the folder of a comparison, and brings one of format 1 or 2 into today's form."""

from pathlib import Path

from keras_kcm._compare.candidates import Candidate
from keras_kcm._core import digests, files
from keras_kcm._core.files import FORMAT_VERSION, Json
from keras_kcm._reports.numbers import STUDY
from keras_kcm._runs import settings
from keras_kcm._runs.folder.run_folder import RunFolder, shared_options, stored_runs
from keras_kcm._runs.options import Options


def study_in(out: Path) -> Json:
    """The content of its `study.json`, which is empty in a new folder."""
    has_file = (out / STUDY).exists()
    study = files.read_versioned(out / STUDY) if has_file else {"options": _options_of_runs(out)}
    if "unseen" in study:
        return study
    options = study["options"] and {"copies_together": False} | study["options"]
    for record in out.glob("*/seed-*/fit.json") if "token" in study else ():
        _to_a_run(RunFolder(record.parent), files.read_versioned(record), study, options)
    is_unseen = "token" in study or (options.get("model") == "your own" and options["keep_weights"])
    unseen = ["a model from an earlier release"] * is_unseen
    return {"options": options, "unseen": unseen, "to_replace": []}


def _to_a_run(folder: RunFolder, fit: Json, study: Json, options: Options) -> None:
    """Format 2 kept a finished `fit` as `fit.json` and its weights, under the study's token."""
    token, fields = fit.get("run", (None, {}))
    if token != study["token"] or folder.finished or not folder.weights_file.exists():
        return
    candidate = Candidate(**{k: v for k, v in fields.items() if k not in ("rule", "label")})
    shared = {k: v for k, v in options.items() if k in settings.OPTIONS.keys() - settings.VARIED}
    own = candidate.applied_to(shared) | {"seed": int(folder.path.name.removeprefix("seed-"))}
    sizes = next(value for key, value in study["identity"].items() if "examples" in key)
    record = {
        "format_version": FORMAT_VERSION,
        "settings": settings.checked(shared | own),
        "data": {},
    }
    record["identity"] = {"the examples": {name: found[:2] for name, found in sizes.items()}}
    folder.write_json(folder.record_file, record | {"compiled": "optimizer" not in options})
    folder.write_json(folder.history_file, fit["history"])
    result = {
        "model_file": folder.weights_file.name,
        "model_sha256": digests.of_file(folder.weights_file),
    }
    folder.write_json(folder.result_file, {"format_version": FORMAT_VERSION, **result})


def _options_of_runs(out: Path) -> Options:
    """Format 1 had no `study.json`."""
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
    return shared_options(out) | found | {"seed": min(seeds)} | count
