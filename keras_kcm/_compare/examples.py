"""The examples that `kcm.compare` was given, as training, validation and test batches."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._adapters import labels
from keras_kcm._compare.tasks import as_a_classifier
from keras_kcm._core import arguments
from keras_kcm._core.errors import UsageError
from keras_kcm._core.types import Tensors
from keras_kcm._data import arrays, streams
from keras_kcm._data.streams import STREAMED, Arrays, Census
from keras_kcm.layers._network.inputs import declared_inputs

_ARGUMENTS = {"train": "x_train", "validation": "validation", "test": "x_test"}


@dataclasses.dataclass(frozen=True)
class Examples:
    """By split: "train", "validation" and perhaps "test".

    Attributes:
        class_names: If the labels were names, which have become their positions in this list.
    """

    splits: dict[str, Arrays | tf.data.Dataset]
    class_names: list[str] | None

    @classmethod
    def read(
        cls, model: keras.Model, given: dict[str, tuple[Any, ...]], fraction: float, classes: bool
    ) -> "Examples":
        """`given` has `(x, y, weights)` by split. With `classes`, numbers are class names too."""
        splits = {name: read_split(model, name, given) for name in given}
        with as_a_classifier() if classes else contextlib.nullcontext():
            names = _encode_classes(splits, classes)
        if "validation" not in splits:
            if not isinstance(train := splits["train"], Arrays):
                raise UsageError(
                    "A stream is not split, so pass a set of its own as `validation`. It must "
                    "share no example with `x_train`."
                )
            if not arguments.number("validation", fraction, maximum=0.9):
                raise UsageError(
                    "The best setting is chosen on held-out examples. Set `validation` above 0."
                )
            splits["train"], splits["validation"] = train.hold_out(fraction)
        return cls(splits, names)

    def batches(self, name: str, size: int, seed: int | None = None) -> tf.data.Dataset:
        split = self.splits[name]
        return split.batches(size, seed) if isinstance(split, Arrays) else split

    def census(self, size: int) -> dict[str, Census]:
        found = {k: Census.of(_ARGUMENTS[k], self.batches(k, size)) for k in self.splits}
        for name in found.keys() - {"train"}:
            split = self.splits[name]
            if not isinstance(split, Arrays) and Census.of(_ARGUMENTS[name], split) != found[name]:
                raise UsageError(
                    f"`{_ARGUMENTS[name]}` yields other examples at each pass. Leave out its "
                    "augmentation and shuffling: a `shuffle` before `take` or `skip` also mixes it "
                    "with the training examples, unless `reshuffle_each_iteration=False`."
                )
        return found


def read_split(
    model: keras.Model, split: str, given: dict[str, tuple[Any, ...]]
) -> Arrays | tf.data.Dataset:
    name, columns = _ARGUMENTS[split], [getattr(p, "columns", None) for p in given["train"]]
    x, y, weights = keras.utils.unpack_x_y_sample_weight(given[split])
    if isinstance(x, STREAMED):
        if y is not None or weights is not None:
            raise UsageError(f"`{name}` yields its own targets and weights. Leave those out.")
        return streams.stream(name, x)
    declared = declared_inputs(model)
    specs = [] if declared is None else keras.tree.flatten(declared)
    inputs = sorted(declared) if isinstance(declared, Mapping) else [spec.name for spec in specs]
    x = streams.as_arrays(name, x, inputs or None, columns[0])
    if y is None:
        raise UsageError(f"`{name}` has no targets. Pass them as arrays beside it.")
    outputs = getattr(model, "output_names", None)
    y = streams.as_arrays(name, y, outputs if outputs and outputs[1:] else None, columns[1])
    weights = None if weights is None else streams.as_arrays(name, weights, None)
    if weights is not None and keras.tree.is_nested(y) and not keras.tree.is_nested(weights):
        weights = keras.tree.map_structure(lambda _: weights, y)
    is_double = any(spec.dtype == "float64" for spec in specs)

    def narrowed(part: np.ndarray) -> np.ndarray:
        is_plain = part.dtype == np.float64 and not is_double and np.isfinite(part).all()
        rows = part.reshape(len(part), -1) if part.ndim < 2 else part
        return arrays.as_float32(name, rows).reshape(part.shape) if is_plain and part.size else part

    result = Arrays(
        *keras.tree.map_structure(narrowed, keras.utils.pack_x_y_sample_weight(x, y, weights))
    )
    streams.check_lengths(name, result)
    return result


def _encode_classes(splits: dict[str, Any], always: bool) -> list[str] | None:
    targets: Tensors = getattr(splits["train"], "y", None)
    if not all(isinstance(split, Arrays) for split in splits.values()):
        return None
    if not isinstance(targets, np.ndarray) or not (always or targets.dtype.kind in "SU"):
        return None
    read = {
        name: labels.read(f"The target of `{_ARGUMENTS[name]}`", s.y) for name, s in splits.items()
    }
    names = labels.encode(read["train"], read["train"])[2]
    for name, split in splits.items():
        _, codes, found = labels.encode(read["train"], read[name])
        if found != names:
            raise UsageError(
                f"`{_ARGUMENTS[name]}` has a class that `x_train` lacks. Add some of it."
            )
        splits[name] = dataclasses.replace(split, y=codes)
    return names
