"""What a search needs of a way to train: the recipe's run folders, or the user's own `fit`."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import tensorflow as tf

from keras_kcm._compare.candidates import Candidate
from keras_kcm._compare.inputs import Inputs
from keras_kcm._compare.judge import Judge
from keras_kcm._core.files import Json
from keras_kcm._runs.options import Options
from keras_kcm._runs.run_folder import History
from keras_kcm._runs.task import Task
from keras_kcm.models import KCM


@dataclasses.dataclass(frozen=True)
class Trained:
    """A finished run.

    Attributes:
        weights: The file that holds them.
        model: Returns it as it would be served.
    """

    folder: Path
    history: History
    weights: Path
    model: Callable[[], KCM]


class Trials(Protocol):
    """Trains candidates into `out/CANDIDATE/seed-K`.

    Attributes:
        task: For a model that gives each example one class.
        held_out: The "validation" batches and any "test" batches.
    """

    out: Path
    is_chief: bool
    inputs: Inputs
    task: Task | None
    held_out: dict[str, tf.data.Dataset]

    def filled(self) -> Options:
        """Every option of training, so that a later change of a default does not reach a resume."""

    def judge(self, monitor: str | None, mode: str) -> Judge: ...

    def wrap(self, candidate: Candidate) -> KCM:
        """An untrained model. Raises if the candidate does not suit it."""

    def begin(
        self, options: Options, runs: Sequence[tuple[Candidate, int]], overwrite: bool
    ) -> None:
        """Checks what `out` holds, and stores the options there."""

    def train(self, candidate: Candidate, seed: int) -> Trained | None:
        """Passes over a finished run. Only the chief gets it."""

    def describe(self) -> Json:
        """The "settings" and the "data", for the report."""
