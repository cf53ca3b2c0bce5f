"""A labelled data set in memory, in the one form that training reads."""

import dataclasses
import functools
import hashlib
import math

import numpy as np

from keras_kcm._core.errors import UsageError

MAX_BYTES = 8 * 2**30
_CLASSES_SHOWN = 20


@dataclasses.dataclass(frozen=True)
class Split:
    """Images `(n, height, width, channels)` as uint8 or in [0, 1], or a float32 table."""

    x: np.ndarray
    y: np.ndarray

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: slice | np.ndarray) -> "Split":
        return Split(self.x[rows], self.y[rows])

    def evenly_spaced(self, count: int) -> "Split":
        """Up to `count` of the examples."""
        count = min(count, len(self))
        return self.take(np.arange(count) * len(self) // count)

    def inputs(self, rows: int | slice | np.ndarray = slice(None)) -> np.ndarray:
        """What a model takes: float32, with pixels in [0, 1]."""
        x = self.x[rows]
        return x / np.float32(255) if x.dtype == np.uint8 else x

    def hold_out(self, fraction: float) -> tuple["Split", "Split"]:
        """Sets aside the same share of every class; always the same rows."""
        order = np.random.default_rng(0).permutation(len(self))
        held = np.zeros(len(self), bool)
        for label in np.unique(self.y):
            rows = order[self.y[order] == label]
            held[rows[: min(math.ceil(fraction * len(rows)), len(rows) - 1)]] = True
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
    """Training and test examples.

    Attributes:
        mirrors: Whether an image's mirror is known to be of its class.
        notes: Sentences on how it was read, and on what was passed over.
    """

    train: Split
    test: Split
    class_names: list[str]
    mirrors: bool = False
    notes: tuple[str, ...] = ()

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
