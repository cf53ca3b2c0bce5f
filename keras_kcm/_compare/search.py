"""The search for the best learning rule on a user's data."""

import dataclasses
import functools
from collections import Counter
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._compare import scoring, shortlist
from keras_kcm._compare.candidates import Candidate
from keras_kcm._compare.judge import Judge
from keras_kcm._compare.outcomes import training_cost
from keras_kcm._compare.python_line import python_line
from keras_kcm._compare.scoring import Scorer, Scores
from keras_kcm._compare.study import Study
from keras_kcm._compare.verdict import reach_verdict
from keras_kcm._core import digests, files
from keras_kcm._core.errors import UsageError, refusals
from keras_kcm._core.progress import on_terminal, say, share_done
from keras_kcm._core.store import Store
from keras_kcm._data import census
from keras_kcm._reports.numbers import NUMBERS, Numbers
from keras_kcm._reports.rows import Row
from keras_kcm._runs import identity, settings, trainer
from keras_kcm._runs.folder import run_folder
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.options import Options
from keras_kcm._runs.problem import Problem
from keras_kcm._runs.run import Run
from keras_kcm._runs.settings import VARIED
from keras_kcm.layers._network.network import Network
from keras_kcm.layers._network.preprocessor import has_text
from keras_kcm.models import KCM
from keras_kcm.noise import config as noise_config

_FUNCTIONS = "functions of the user's"  # In place of those, which cannot be stored.
_ROWS_TO_RECALL = 256


class Search:
    """Checks the options of a comparison, and lists its candidates. It writes nothing.

    Args:
        given: The options that were given or stored.
    """

    def __init__(
        self, problem: Problem, given: Options, out: Path, corruptions: Any = None
    ) -> None:
        self._problem, self._out, self._given = problem, out, given
        self._erm = Run(problem, Candidate().applied_to(problem.options))
        self._options = options = self._filled() | given
        is_absolute = given.keys() & {"noise", "at"} or given.get("inference_noise")
        options["noise_units"] = given.get("noise_units", "pixels" if is_absolute else "normalised")
        if not problem.inputs.facts.is_traced:
            raise UsageError(
                "The model runs only eagerly, and its scores need a graph. Write its `call` with "
                "`keras.ops`, and a branch on a tensor with `keras.ops.cond`."
            )
        if not problem.inputs.quantities and "at" not in given:
            raise UsageError(
                "The model reads all its inputs as indices, flags or text, which take no noise. "
                "Pass the name of its embedding as `at`, or declare an image input as float32."
            )
        trains = options["epochs"] and options.get("copies_together", True)
        self._notes = problem.examples.require_unseen() if trains else []
        self._held_out = {name: self._batches(name) for name in problem.examples.held_out}
        self._scorer = self._make_scorer(corruptions)
        shortlist.check_size(len(options.get("candidates", [None])), options["seeds"])
        self._seeds = list(range(options["seed"], options["seed"] + options["seeds"]))
        settings.checked({"seed": self._seeds[-1]})
        if "candidates" in options:
            self._candidates = [Candidate(**fields) for fields in options["candidates"]]
        else:
            self._candidates = shortlist.candidates(options, problem.inputs, self._suits)
        options["candidates"] = list(map(dataclasses.asdict, self._candidates))
        self.rows = self._rows()

    def carry_out(self, *, overwrite: bool, resume: bool = False, verbose: bool = True) -> Numbers:
        """Trains and scores what is not yet finished. Only the chief gets the numbers."""
        problem, scorer = self._problem, self._scorer
        study = Study(self._out, problem, overwrite, resume)
        if problem.is_own and problem.examples.is_split and "keep_weights" not in self._given:
            self._require_untrained()
        if problem.fit.is_compiled and problem.fit.is_kept:
            problem.identity[identity.LOSS] = scorer.judge.digest
        runs = {
            _name(c, seed): self._run(c, seed) for c in self._candidates for seed in self._seeds
        }
        unseen = ["corruptions"] * (self._options["corruptions"] == _FUNCTIONS)
        unseen = [f"{name} in your own Python" for name in problem.in_users_python() + unseen]
        study.begin(self._options, runs, unseen)
        verbose, others = verbose and problem.devices.is_chief, len(self.rows) - 1
        say(f"Comparing {others} setting(s) with ERM over {len(self._seeds)} seed(s).", verbose)

        with share_done("Comparing", verbose and (problem.in_python or on_terminal())) as bar:
            for candidate, row in zip(self._candidates, self.rows, strict=True):
                for seed in self._seeds:
                    name, before = _name(candidate, seed), bar.n
                    folder, erm = (
                        RunFolder(self._out / _name(c, seed)) for c in (candidate, Candidate())
                    )
                    is_trained = folder.finished or folder.successor.finished
                    is_new = name in study.to_replace or not is_trained
                    if trainer.train(
                        runs[name],
                        folder,
                        overwrite=name in study.to_replace,
                        verbose=verbose,
                        advance=lambda share: bar.update(0.8 * share / len(runs)),
                        like=erm if candidate.inference_only else None,
                    ):
                        study.finished(name)
                        self._add(row, runs[name], folder, is_new)
                        value = f"validation {scorer.judge.metric} {row['validation'][-1]:.4g}"
                        say(f"{row['label']}, seed {seed}: {value}", verbose and is_new)
                    bar.update(before + 1 / len(runs) - bar.n)
                runs[name].forget()
        return self._numbers() if problem.devices.is_chief else {}

    def _filled(self) -> Options:
        """Every option of training, so that a later change of a default does not reach a resume."""
        problem, full = self._problem, self._erm.settings
        options = {k: v for k, v in self._erm.stored_settings.items() if k not in VARIED}
        is_single = full.at and full.sampling != "antithetic" and not full.consistency
        options["num_samples"] = [1 if is_single else full.num_samples]
        if full.flip or not problem.in_python:
            options["mirrors"] = full.flip or getattr(problem.examples.dataset, "mirrors", False)
        return options

    def _run(self, candidate: Candidate, seed: int) -> Run:
        return Run(self._problem, candidate.applied_to(self._problem.options) | {"seed": seed})

    def _suits(self, candidate: Candidate) -> bool:
        try:
            self._served(candidate)
        except UsageError:
            return False
        return True

    def _served(self, candidate: Candidate) -> KCM:
        """Raises unless its model takes examples like these."""
        model = self._run(candidate, self._seeds[0]).for_serving()
        if candidate.outputs:
            with refusals():
                model(keras.tree.map_structure(lambda x: x[:1], self._problem.probe[0]))
        return model

    def _batches(self, name: str) -> tf.data.Dataset:
        problem = self._problem
        batches = problem.batches(name, problem.evaluation_batch, problem.task)
        preprocessed = Network(problem.serving_base).preprocessed
        if preprocessed and has_text(problem.probe[0]):  # A language model's labels are made of it.
            return batches.map(
                lambda *batch: tuple(p for p in preprocessed.preprocess(*batch) if p is not None)
            )
        return batches

    def _make_scorer(self, corruptions: Any) -> Scorer:
        problem, options = self._problem, self._options
        model, batch = self._erm.for_serving(), next(iter(self._held_out["validation"]))
        compiled = problem.compile_arguments()
        judge = Judge(compiled, model, batch, options.get("monitor"), options["mode"])
        problem.start.borrow_too(judge.held)
        if corruptions is None and options.get("corruptions") == _FUNCTIONS:
            raise UsageError(
                f"{self._out} was scored with your own `corruptions`. Pass them again."
            )
        chosen = options.get("corruptions") if corruptions is None else corruptions
        damages = scoring.corruptions_for(problem.inputs, chosen)
        is_named = all(isinstance(entry, str) for entry in keras.tree.flatten(chosen or []))
        options["corruptions"] = chosen if is_named else _FUNCTIONS
        if options["choose_by"] != "clean" and not damages:
            raise UsageError(
                f"`choose_by={options['choose_by']}` needs some `corruptions`. Give them."
            )
        size = len(keras.tree.flatten(batch)[0])
        scorer = Scorer(judge, problem.inputs, problem.task, damages, options.get("epsilon"), size)
        if options.get("epsilon") and not scorer.attacks:
            raise UsageError(
                "`epsilon` is for a classifier of one class an example, whose inputs are "
                "quantities of one shape. Leave it out."
            )
        return scorer

    def _require_untrained(self) -> None:
        """Raises if the weights may have seen the rows that we hold out."""
        problem = self._problem

        def last_bias(seed: int) -> list[float]:
            problem.start.reset(seed)
            biases = [w for w in problem.base_of(seed).weights if w.name == "bias"]
            return biases[-1].numpy().ravel().tolist() if biases else [1.0]

        # Training does not leave that at 0, and no seed changes one that was loaded.
        if problem.start.kind == "fresh" or last_bias(1) != (bias := last_bias(0)) or not any(bias):
            return
        rows = self._batches("train").take(-(-_ROWS_TO_RECALL // problem.evaluation_batch))
        if self._scorer.beats_a_constant(self._erm.for_serving(), rows):
            raise UsageError(
                "The model is already trained, perhaps on the rows that would be held out. Pass "
                + "examples that it has not seen as `validation=(x, y)`, " * problem.in_python
                + "`keep_weights=True` if it has seen none of these, or `keep_weights=False` to "
                "start its trainable layers afresh."
            )

    def _rows(self) -> list[Row]:
        """Without their scores. Labels that would be equal are numbered."""
        rows: list[Row] = []
        labels = Counter(candidate.label for candidate in self._candidates)
        for index, candidate in enumerate(self._candidates):
            model = self._served(candidate)
            layer, noise = model.smoothed, model.noise or model.inference_noise
            draws = 1 if model.noise is None else layer.num_samples
            row: Row = candidate.describe() | {"runs": [], "histories": [], "scores": []}
            row["label"] += f" #{index}" * (labels[candidate.label] > 1)
            row["noise_config"] = noise_config.serialize(noise) if candidate.custom_noise else None
            row["code"] = python_line(model)
            row["inference_passes"] = 1 if model.inference_noise is None else layer.inference_draws
            row["training_cost"] = training_cost(draws, layer.gradient_samples)
            rows.append(row)
        return rows

    def _add(self, row: Row, run: Run, folder: RunFolder, is_in_hand: bool) -> None:
        """The run's scores, which are kept for those weights and that scorer."""
        choose_by = self._options["choose_by"]
        reported = "test" if "test" in self._held_out else "validation"

        def measure() -> dict[str, Scores]:
            model = run.for_serving(None if is_in_hand else folder.trained_file)
            return {
                name: self._scorer.scores(
                    model,
                    data,
                    corrupt=name == reported or choose_by != "clean",
                    attack=name == reported,
                )
                for name, data in self._held_out.items()
            }

        key = [self._scoring_digest, choose_by == "clean", folder.result()["model_sha256"]]
        scores = folder.step(folder.path / "scores.json", measure, key)
        row["runs"].append(folder.path.relative_to(self._out).as_posix())
        row["histories"].append(folder.history())
        row["scores"].append(scores)
        for split, found in scores.items():
            row.setdefault(split, []).append(found["score"][0])
        if "passes" in scores[reported]:
            passes = [own[reported]["passes"] for own in row["scores"]]
            row["inference_passes"] = sum(passes) / len(passes)

    @functools.cached_property
    def _scoring_digest(self) -> str:
        """A corruption also counts by what it does to one batch."""
        scorer, data = self._scorer, self._held_out["validation"]
        damaged = [next(scorer.batches(data, kind))[0] for kind in scorer.corruptions]
        return digests.digest(scorer.describe(), list(map(census.row_hashes, damaged)))

    def _numbers(self) -> Numbers:
        problem, examples = self._problem, self._problem.examples
        shown = {k: v for k, v in self._erm.stored_settings.items() if k not in VARIED}
        del shown["noise_units"]
        if problem.fit.is_compiled:
            optimizer = problem.start.model.optimizer
            shown["optimizer"] = type(getattr(optimizer, "inner_optimizer", optimizer)).__name__
        shown["class_weight"] = problem.fit.class_weight and str(problem.fit.class_weight)
        shown["callbacks"] = [type(own).__name__ for own in problem.fit.callbacks.given] or None
        sizes = {f"{name}_examples": examples.rows(name) for name in examples.splits}
        numbers = {"format_version": files.FORMAT_VERSION, "name": "compare", "settings": shown}
        numbers["data"] = {"class_names": examples.class_names, **sizes}
        numbers["start"] = "stored" if problem.start.is_replaced else problem.start.kind
        numbers["scoring"] = self._scorer.describe() | {"choose_by": self._options["choose_by"]}
        numbers |= {"notes": self._notes, "versions": run_folder.versions(), "seeds": self._seeds}
        numbers["rows"] = self.rows
        numbers["verdict"] = reach_verdict(numbers).as_json()
        Store(self._out).write_json(self._out / NUMBERS, numbers)
        return numbers


def _name(candidate: Candidate, seed: int) -> str:
    return f"{candidate.folder_name}/seed-{seed}"
