"""The training, validation and test examples of some runs."""

import dataclasses
import functools

from keras_kcm._core.errors import UsageError
from keras_kcm._data import census
from keras_kcm._data.census import Census
from keras_kcm._data.dataset import Dataset, Split
from keras_kcm._data.pipeline import Source

ARGUMENTS = {"train": "x_train", "validation": "validation", "test": "x_test"}


@dataclasses.dataclass(frozen=True)
class Examples:
    """By split: "train", and "validation" or "test" or both.

    Attributes:
        class_names: If the targets are positions in this list.
        dataset: What they were taken from, if the commands could read the same.
        is_split: Whether the validation examples were taken from the training examples here.
        verbose: Whether a long pass over them shows its progress.
    """

    splits: dict[str, Source]
    class_names: list[str] | None
    dataset: Dataset | None = None
    is_split: bool = False
    verbose: bool = False

    @functools.cached_property
    def census(self) -> dict[str, Census]:
        found = {k: Census.of(ARGUMENTS[k], own, self.verbose) for k, own in self.splits.items()}
        for name, source in self.held_out.items():
            again = found[name] if isinstance(source, Split) else Census.of(name, source)
            if again.checksum != found[name].checksum:
                raise UsageError(
                    f"`{ARGUMENTS[name]}` yields other examples at each pass. Leave out its "
                    "augmentation and shuffling: a `shuffle` before `take` or `skip` also mixes it "
                    "with the training examples, unless `reshuffle_each_iteration=False`."
                )
        return found

    @property
    def held_out(self) -> dict[str, Source]:
        return {name: source for name, source in self.splits.items() if name != "train"}

    def rows(self, name: str) -> int:
        source = self.splits[name]
        return len(source) if isinstance(source, Split) else self.census[name].rows

    def require_unseen(self) -> list[str]:
        """Raises if a given split has copies of training rows. Returns notes on a few strays."""
        given = [name for name in self.held_out if name == "test" or not self.is_split]
        found = (census.shared_rows(k, self.census["train"], self.census[k]) for k in given)
        return list(filter(None, found))
