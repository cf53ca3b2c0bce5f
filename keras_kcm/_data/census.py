"""What one pass over some examples shows: how many they are, and which are copies of others."""

import dataclasses
from typing import Self

import keras
import numpy as np
import tensorflow as tf
from scipy import stats

from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._core.progress import progress
from keras_kcm._core.types import Tensors
from keras_kcm._data import pipeline
from keras_kcm._data.dataset import Split

MAX_BATCHES = 100_000  # Of a set that does not know its length.
_SAMPLE_VALUES, _SAMPLE_COLUMNS, _LETTERS = 2**21, 1024, 256


def row_hashes(batch: Tensors) -> tf.Tensor:
    """An int64 for each example, which does not depend on its place."""
    hashes = [tf.fingerprint(part) for part in keras.tree.flatten(batch)]
    return tf.bitcast(tf.fingerprint(tf.concat(hashes, 1)), tf.int64)


@dataclasses.dataclass(frozen=True)
class Census:
    """Of a source.

    Attributes:
        checksum: Of its examples in any order.
        inputs, examples: A hash for each row, without and with its target, whatever their dtypes.
        sample: Some values of its first rows.
    """

    batches: int
    checksum: int
    has_one_shape: bool
    inputs: np.ndarray
    examples: np.ndarray
    sample: np.ndarray

    @classmethod
    def of(cls, name: str, source: pipeline.Source, verbose: bool = False) -> Self:
        data = pipeline.in_blocks(source)
        total = int(data.cardinality()) if data.cardinality() >= 0 else None
        summarise = tf.autograph.experimental.do_not_convert(_summary)
        hashes: list[np.ndarray] = []
        sample: list[np.ndarray] = []
        shapes, room = set(), _SAMPLE_VALUES
        with progress(total, f"Reading {name}", " batches", verbose) as bar:
            for found, values, shape, is_finite in data.map(summarise).as_numpy_iterator():
                if not is_finite:
                    raise UsageError(f"`{name}` holds NaN or infinity. Fill or drop such rows.")
                if total is None and len(hashes) == MAX_BATCHES:
                    raise UsageError(
                        f"`{name}` has not ended after {MAX_BATCHES:,} batches. Pass one epoch of "
                        "it, as by `take`, or state its length with `assert_cardinality`."
                    )
                hashes.append(found)
                shapes.add(shape.tobytes())
                if room > 0 and (not sample or values.shape[1] == sample[0].shape[1]):
                    sample.append(values)
                    room -= values.size
                bar.update()
        if not sample:
            raise UsageError(f"`{name}` is empty. Give it examples.")
        exact, inputs, examples = np.concatenate(hashes).T
        checksum = int(exact.astype(np.uint64).sum())
        return cls(len(hashes), checksum, len(shapes) == 1, inputs, examples, np.vstack(sample))

    @property
    def rows(self) -> int:
        return len(self.inputs)

    def with_rows_of(self, other: "Census") -> "Census":
        joined: Json = {
            k: np.append(getattr(self, k), getattr(other, k)) for k in ("inputs", "examples")
        }
        return dataclasses.replace(self, **joined)

    def has_copies(self) -> bool:
        """Whether some rows are equal, and chance cannot explain it."""
        inputs, examples = (
            np.unique(h, return_counts=True)[1] for h in (self.inputs, self.examples)
        )
        # Equal inputs with other targets are separate observations, and so are a few categories.
        has_other_targets = len(examples) - len(inputs) > np.sum(inputs > 1) / 20
        if examples.max() == 1 or has_other_targets or len(inputs) <= min(50, self.rows / 5):
            return False
        # Chance that repeats whole rows also repeats their most varied half, in rows that differ.
        _, firsts, counts = np.unique(
            row_hashes(self.sample).numpy(), return_index=True, return_counts=True
        )
        distinct = self.sample[firsts]
        variety = np.log1p(np.count_nonzero(np.diff(np.sort(distinct, 0), axis=0), 0))
        order = np.argsort(-variety, kind="stable")
        half = order[: 1 + np.searchsorted(variety[order].cumsum(), variety.sum() / 2)]
        near = len(distinct) - len(np.unique(row_hashes(distinct[:, half])))
        return bool(near <= np.sum(counts > 1) / 2)


def _summary(*batch: Tensors) -> tuple[tf.Tensor, ...]:
    def plain(part: tf.Tensor) -> tf.Tensor:
        return part if part.dtype == tf.string else tf.cast(part, tf.float64)

    def columns(part: tf.Tensor) -> tf.Tensor:
        if part.dtype == tf.string:
            part = tf.io.decode_raw(part, tf.uint8, fixed_length=_LETTERS)
        return tf.cast(tf.reshape(part, [tf.shape(part)[0], -1]), tf.float32)

    def rounded(part: tf.Tensor) -> tf.Tensor:
        return plain(tf.cast(part, tf.float32) if part.dtype.is_floating else part)

    flat, same = keras.tree.flatten(batch), keras.tree.map_structure(rounded, batch[:2])
    hashes = tf.stack([row_hashes(batch), row_hashes(same[0]), row_hashes(same)], 1)
    values = tf.concat(list(map(columns, keras.tree.flatten(batch[:2]))), 1)
    values = values[:, :: 1 + (tf.shape(values)[1] - 1) // _SAMPLE_COLUMNS]
    zeros = [tf.reduce_sum(plain(0 * part)) for part in flat if part.dtype.is_floating]
    shape = tf.concat([tf.shape(part)[1:] for part in flat], 0)
    return hashes, values, shape, tf.math.is_finite(sum(zeros, np.float64(0)))


def hold_out(
    split: Split, fraction: float, copies_together: bool, strata: np.ndarray | None = None
) -> tuple[Split, Split]:
    """As `Split.hold_out`. A copy of a training row would be scored as if it were unseen."""
    found = Census.of("x_train", split) if copies_together else None
    if found is None or not found.has_copies():
        return split.hold_out(fraction, None, strata)
    # Where each class is one input, as a category is, there is no other to test on.
    has_others = len(set(found.inputs)) > len(set(split.y if strata is None else strata))
    return split.hold_out(fraction, found.inputs if has_others else None, strata)


def shared_rows(name: str, train: Census, held_out: Census) -> str | None:
    """Raises if held-out rows are copies of training rows. Returns a sentence on a few strays."""
    shared = int(np.isin(held_out.examples, train.examples).sum())
    if not shared:
        return None
    # By chance, a new row is in the training set as often as one of its own rows is there twice.
    counts = np.unique(train.examples, return_counts=True)[1]
    rate, share = (counts[counts > 1].sum() + 1) / (train.rows + 2), shared / held_out.rows
    is_too_many = share > 2 * rate and stats.binom.sf(shared - 1, held_out.rows, rate) < 1e-6
    if not is_too_many and not train.with_rows_of(held_out).has_copies():
        return None
    found = f"{shared:,} of the {held_out.rows:,} {name} examples are also training examples"
    if share < 0.01 and not is_too_many:  # As in many public sets.
        return f"{found}."
    raise UsageError(
        f"{found}, more than chance explains, so they would reward learning by heart. Remove the "
        "copies from one side. A `shuffle` before `take` or `skip` needs "
        "`reshuffle_each_iteration=False`."
    )
