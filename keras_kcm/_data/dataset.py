"""Examples in memory."""

import dataclasses
import functools
import hashlib
import math

import keras
import numpy as np

from keras_kcm._core.errors import UsageError
from keras_kcm._core.types import Tensors

MAX_BYTES = 8 * 2**30
_CLASSES_SHOWN = 20


@dataclasses.dataclass(frozen=True)
class Split:
    """Inputs, targets and sample weights: each an array, a dict or tuple of them, or None.

    Attributes:
        as_given: False where bytes stand for pixels in [0, 1], as in all that the commands read.
    """

    x: Tensors
    y: Tensors = None
    weights: Tensors = None
    as_given: bool = False

    def __len__(self) -> int:
        return len(keras.tree.flatten(self.x)[0])

    def take(self, rows: slice | np.ndarray) -> "Split":
        def chosen(part: np.ndarray | None) -> np.ndarray | None:
            return None if part is None else part[rows]

        x, y, weights = keras.tree.map_structure(chosen, (self.x, self.y, self.weights))
        return Split(x, y, weights, self.as_given)

    def evenly_spaced(self, count: int) -> "Split":
        """Up to `count` of the examples."""
        count = min(count, len(self))
        return self.take(np.arange(count) * len(self) // count)

    def inputs(self, rows: slice | np.ndarray = slice(None)) -> Tensors:
        """What a model takes."""
        return self.batch(rows)[0]

    def batch(self, rows: slice | np.ndarray) -> tuple[Tensors, ...]:
        """`(x,)`, `(x, y)` or `(x, y, weights)`, as `fit` takes them."""
        some = self.take(rows)
        x = some.x if self.as_given or some.x.dtype != np.uint8 else some.x / np.float32(255)
        return tuple(part for part in (x, some.y, some.weights) if part is not None)

    def hold_out(
        self, fraction: float, groups: np.ndarray | None = None, strata: np.ndarray | None = None
    ) -> tuple["Split", "Split"]:
        """Sets aside the same share of every class, or of `strata`; always the same rows.

        Rows with the same number in `groups` stay together.
        """
        order = np.random.default_rng(0).permutation(len(self))
        groups = np.arange(len(self)) if groups is None else groups
        strata = self.y if strata is None else strata
        firsts = order[np.sort(np.unique(groups[order], return_index=True)[1])]
        chosen = []
        for label in np.unique(strata[firsts]):
            rows = firsts[strata[firsts] == label]
            chosen.append(rows[: min(math.ceil(fraction * len(rows)), len(rows) - 1)])
        held = np.isin(groups, groups[np.concatenate(chosen)])
        if not held.any():
            raise UsageError("No class has two examples, so none can be held out. Add more data.")
        return self.take(order[~held[order]]), self.take(order[held[order]])

    def subset(self, size: int) -> "Split":
        """The first `size` rows. If those would slight a class, a share of each class."""
        classes, codes, counts = np.unique(self.y, return_inverse=True, return_counts=True)
        if size < len(classes):
            raise UsageError(f"`train_size` is {size}, for {len(classes)} classes. Raise it.")
        is_sorted = np.count_nonzero(np.diff(codes)) == len(classes) - 1
        if not is_sorted and len(np.unique(codes[:size])) == len(classes):
            return self.take(slice(size))
        rank = np.empty(len(self))
        rank[np.argsort(codes, kind="stable")] = np.concatenate([np.arange(n) / n for n in counts])
        return self.take(np.sort(np.argsort(rank, kind="stable")[:size]))


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Training and test examples of classes: images, channels last, or a float32 table.

    Attributes:
        mirrors: Whether an image's mirror is known to be of its class.
        notes: Sentences on how it was read, and on what was passed over.
        whites: What image files of more than 8 bits were divided by, for each kind.
    """

    train: Split
    test: Split
    class_names: list[str]
    mirrors: bool = False
    notes: tuple[str, ...] = ()
    whites: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def example_shape(self) -> tuple[int, ...]:
        return self.train.x.shape[1:]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells a resume whether the data is the same, wherever it is now kept."""
        digest = hashlib.sha256(repr(self.example_shape).encode())
        for array in (self.train.x, self.train.y, self.test.x, self.test.y):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]

    def describe(self) -> list[str]:
        """What was read, for the user to check before training."""
        total = len(self.class_names)
        counts = [np.bincount(split.y, minlength=total) for split in (self.train, self.test)]
        classes = [f"{name}: {a}+{b}" for name, a, b in zip(self.class_names, *counts, strict=True)]
        if total > _CLASSES_SHOWN:
            rest = counts[0][_CLASSES_SHOWN:]
            classes[_CLASSES_SHOWN:] = [
                f"and {len(rest)} more, each with at least {rest.min()} training examples"
            ]
        lines = [
            f"Read {len(self.train):,} training and {len(self.test):,} test examples of shape "
            f"{self.example_shape}, in {total} classes.",
            f"In the order of the outputs, with training+test counts: {', '.join(classes)}.",
            *self.notes,
        ]
        seen = {hash(example.tobytes()) for example in self.train.x}
        if repeats := sum(hash(example.tobytes()) in seen for example in self.test.x):
            lines.append(f"{repeats:,} of the test examples are also among the training examples.")
        return lines


def check_size(source: str, size: int) -> None:
    """Refuses data that would not fit, before it is read."""
    if size > MAX_BYTES:
        raise UsageError(
            f"{source} would take {size / 2**30:.1f} GiB of memory, above the limit of "
            f"{MAX_BYTES // 2**30}. Use fewer or smaller examples, or `kcm.KCM` with `tf.data`."
        )
