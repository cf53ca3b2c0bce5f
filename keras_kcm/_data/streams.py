"""Whatever `fit` takes, as batches that are read one at a time."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.errors import UsageError
from keras_kcm._core.types import Tensors
from keras_kcm._data.dataset import Split

STREAMED = (tf.data.Dataset, keras.utils.PyDataset)


@dataclasses.dataclass(frozen=True)
class Arrays:
    """Inputs, targets and perhaps sample weights, each an array or a dict or tuple of them."""

    x: Tensors
    y: Tensors
    weights: Tensors = None

    def __len__(self) -> int:
        return len(keras.tree.flatten(self.y)[0])

    @property
    def parts(self) -> tuple[Tensors, ...]:
        return keras.utils.pack_x_y_sample_weight(self.x, self.y, self.weights)

    def take(self, rows: np.ndarray) -> "Arrays":
        return Arrays(*keras.tree.map_structure(lambda part: part[rows], self.parts))

    def hold_out(self, fraction: float) -> tuple["Arrays", "Arrays"]:
        """At random, and always the same rows. Targets of few values keep their shares."""
        targets = keras.tree.flatten(self.y)[0].reshape(len(self), -1)
        strata = np.zeros(len(self), int)
        if keras.tree.flatten(self.y)[0].ndim <= 2:
            values, codes = np.unique(targets, axis=0, return_inverse=True)
            strata = codes.ravel() if len(values) <= len(self) / 10 else strata
        kept, held = Split(np.arange(len(self)), strata).hold_out(fraction)
        return self.take(kept.x), self.take(held.x)

    def batches(self, size: int, seed: int | None = None) -> tf.data.Dataset:
        """With a seed, in an order that is new at each pass."""
        parts = keras.tree.map_structure(tf.constant, self.parts)
        rows = tf.data.Dataset.range(len(self))
        rows = rows if seed is None else rows.shuffle(len(self), seed)
        batches = rows.batch(size).map(
            lambda r: tf.nest.map_structure(lambda p: tf.gather(p, r), parts)
        )
        options = tf.data.Options()
        options.autotune.enabled = False  # The end of a pass would wait for the tuner.
        return batches.with_options(options)


def stream(name: str, data: Any) -> tf.data.Dataset:
    """A `tf.data` set or a `PyDataset`, checked."""
    if isinstance(data, keras.utils.PyDataset):
        data = _from_sequence(data)
    specs = data.element_spec
    if data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UsageError(f"`{name}` repeats for ever. Pass one epoch of it, as by `take`.")
    if not isinstance(specs, tuple) or len(specs) not in (2, 3):
        raise UsageError(f"`{name}` must yield (x, y) or (x, y, sample_weight), got {specs}.")
    if not all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(specs)):
        raise UsageError(f"`{name}` yields ragged or sparse tensors. Pad them to dense ones.")
    sizes = {
        spec.shape[:1].num_elements() if spec.shape.rank != 0 else 0
        for spec in tf.nest.flatten(specs)
    }
    if 0 in sizes or len(sizes - {None}) > 1:
        raise UsageError(f"`{name}` yields single examples. Batch it, as for `fit`.")
    return data


def _from_sequence(data: keras.utils.PyDataset) -> tf.data.Dataset:
    def read(index: int) -> Tensors:
        return keras.tree.lists_to_tuples(data[index])

    def epoch() -> Iterator[Tensors]:
        data.on_epoch_begin()
        yield from map(read, range(len(data)))
        data.on_epoch_end()

    def spec(part: Any) -> tf.TensorSpec:
        tensor = tf.constant(part)
        lengths = [None] * (tensor.shape.rank - 2) if tensor.shape.rank == 3 else tensor.shape[1:-1]
        return tf.TensorSpec([None, *lengths, *tensor.shape[1:][-1:]], tensor.dtype)

    specs = keras.tree.map_structure(spec, read(0))
    batches = tf.data.Dataset.from_generator(epoch, output_signature=specs)
    return batches.apply(tf.data.experimental.assert_cardinality(len(data)))


def as_arrays(name: str, value: Any, names: list[str] | None, columns: Any = None) -> Tensors:
    """An array for each input or output of a model.

    Args:
        names: Those of the model's inputs or outputs, if it declares them. A DataFrame that has a
            column for each is read by name.
        columns: The order in which the training examples have a DataFrame's columns.
    """
    if hasattr(value, "columns"):
        if columns is not None and set(value.columns) != set(columns):
            raise UsageError(
                f"`{name}` has the columns {list(value.columns)}, and not {list(columns)}."
            )
        if names and set(names) <= set(value.columns):
            return {key: _array(name, value[key]) for key in names}
        return _array(name, value if columns is None else value[columns])
    if isinstance(value, Mapping):
        return {key: _array(name, part) for key, part in value.items()}
    has_arrays = isinstance(value, list | tuple) and value and getattr(value[0], "shape", ())
    if has_arrays and (names is None or len(value) == len(names)):
        parts = tuple(_array(name, part) for part in value)
        return parts if len(parts) > 1 else parts[0]
    return _array(name, value)


def _array(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.ndim == 0:
        raise TypeError(
            f"`{name}` must be arrays, a DataFrame, a `tf.data` set or a `keras.utils.PyDataset`, "
            f"got {type(value).__name__}."
        )
    if array.dtype.kind == "O" and all(isinstance(entry, str | bytes) for entry in array.flat):
        return array.astype(type(array.flat[0]))
    try:
        return array.astype(np.float64) if array.dtype.kind == "O" else array
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"`{name}` has missing values, or text beside numbers ({error}). Fill or encode them."
        ) from None


def check_lengths(name: str, arrays: Arrays) -> None:
    lengths = [len(part) for part in keras.tree.flatten(arrays.parts)]
    if len(set(lengths)) > 1 or not lengths[0]:
        raise UsageError(
            f"The inputs and targets of `{name}` have {lengths} rows. Give one of each per example."
        )


def row_hashes(batch: Tensors) -> np.ndarray:
    """A uint64 for each example, which does not depend on its place."""
    hashes = [tf.fingerprint(part) for part in keras.tree.flatten(batch)]
    return tf.fingerprint(tf.concat(hashes, 1)).numpy().view(np.uint64)[:, 0]


@dataclasses.dataclass(frozen=True)
class Census:
    """What one pass over a set holds. The order of its examples does not matter."""

    rows: int
    batches: int
    checksum: int
    has_one_shape: bool

    @classmethod
    def of(cls, name: str, data: tf.data.Dataset) -> "Census":
        rows = batches = checksum = 0
        shapes = set()
        for batch in data:
            floats = [part for part in keras.tree.flatten(batch) if part.dtype.is_floating]
            if not all(math.isfinite(tf.reduce_sum(0 * part)) for part in floats):
                raise UsageError(f"`{name}` holds NaN or infinity. Fill or drop such rows.")
            hashes = row_hashes(batch)
            shapes.add(str([part.shape[1:] for part in keras.tree.flatten(batch)]))
            rows, batches = rows + len(hashes), batches + 1
            checksum = (checksum + int(hashes.sum())) % 2**64
        if not rows:
            raise UsageError(f"`{name}` is empty. Give it examples.")
        return cls(rows, batches, checksum, len(shapes) == 1)
