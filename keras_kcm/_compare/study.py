"""The options of a comparison, and what its folder keeps of them for a resume."""

import dataclasses
import json
from pathlib import Path

from keras_kcm._compare import earlier
from keras_kcm._compare.outcomes import CRITERIA
from keras_kcm._core import arguments, files
from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._core.store import Store
from keras_kcm._reports.numbers import STUDY, claim
from keras_kcm._runs import settings, trainer
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.options import Options
from keras_kcm._runs.problem import Problem
from keras_kcm._runs.run import Run

DEFAULTS: Options = {"validation": 0.2, "seeds": 3, "seed": 0, "choose_by": "clean", "mode": "auto"}
# In the options of a comparison, each of these is a list of values to try.
SEARCHED = ("noise", "num_samples", "alpha", "early_exit")
_START = "start.npz"


def checked(given: Options) -> Options:
    """The options of a comparison that are not None. Raises if one is out of range."""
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


def stored_options(out: Path, given: Options, overwrite: bool) -> Options:
    """Those of the comparison in `out` that still hold beside the given ones."""
    claim(out, "compare")
    stored = earlier.study_in(out)["options"]
    if any(value not in stored.get("noise", ()) for value in given.get("noise", ())):
        stored.pop("noise_units", None)  # A new value is in the units that it would be in anywhere.
    if given.keys() & {*SEARCHED, "inference_noise", "noise_units", "outputs"}:
        stored.pop("candidates", None)
    if given.get("monitor", stored.get("monitor")) != stored.get("monitor"):
        stored.pop("mode", None)
    return {name: value for name, value in stored.items() if value is not None and not overwrite}


def merged(stored: Options, given: Options) -> Options:
    options = DEFAULTS | ({"seeds": 1} if given.get("epochs") == 0 else {}) | stored | given
    if not options["validation"]:
        raise UsageError(
            "The best setting is chosen on held-out examples. Set `validation` above 0."
        )
    return options


@dataclasses.dataclass
class Study:
    """`study.json`, and the starting weights of a model from Python.

    Attributes:
        resume: The user states that their Python is what it was.
        to_replace: The runs that an overwrite has yet to replace, so that it can resume.
    """

    out: Path
    problem: Problem
    overwrite: bool
    resume: bool

    def __post_init__(self) -> None:
        self._store, self._before = Store(self.out), earlier.study_in(self.out)
        self._is_unseen = bool(self._before["unseen"]) and not self.resume
        if self._is_unseen and not self.overwrite:
            raise UsageError(
                f"{self.out} holds a comparison with {' and '.join(self._before['unseen'])}, in "
                "which a change cannot be seen. If there is none, pass `resume=True`. Otherwise "
                "choose another `out`, or pass `overwrite=True`."
            )
        goes_on = self.resume and (not self.overwrite or self._before["to_replace"])
        if goes_on and self._has_own_weights and (self.out / _START).exists():
            self.problem.start.load(self.out / _START)

    @property
    def _has_own_weights(self) -> bool:
        problem = self.problem
        trains = problem.in_python and problem.fit.is_kept and problem.settings.epochs > 0
        return trains and problem.start.kind == "weights"

    def begin(self, options: Options, runs: dict[str, Run], unseen: list[str]) -> None:
        """Checks the stored runs. `unseen` names the user's Python that the results depend on."""
        data = self.problem.examples.dataset
        marks = {"options": options, "identity": [self.problem.identity, data and data.fingerprint]}
        marks = json.loads(json.dumps(marks))
        is_same = marks.items() <= self._before.items() and not self._is_unseen
        left = self._before["to_replace"] * is_same
        self.to_replace = (left or list(runs)) if self.overwrite else []
        # An overwrite may be for a change in that Python, and no run from before it then counts.
        generation = self._before.get("generation", 0) + (self.overwrite and not left)
        if self.problem.in_users_python():
            self.problem.identity["the overwrite that it belongs to"] = generation
        for name, run in runs.items():
            if not self.overwrite and not (folder := RunFolder(self.out / name)).successor.finished:
                trainer.check(run, folder)
        self._content: Json = {"format_version": files.FORMAT_VERSION, "name": "compare", **marks}
        self._content |= {"unseen": unseen, "generation": generation, "to_replace": self.to_replace}
        if not self.problem.devices.is_chief:
            return
        if self._has_own_weights and not is_same:
            with self._store.writing(self.out / _START) as partial:
                self.problem.start.save(partial)
        self._store.write_json(self.out / STUDY, self._content)

    def finished(self, run: str) -> None:
        if run in self.to_replace:
            self.to_replace.remove(run)
            self._store.write_json(self.out / STUDY, self._content)
