"""The examples that `kcm.compare` was given, in any of the forms that `fit` takes."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_kcm._adapters import labels
from keras_kcm._core.errors import UsageError
from keras_kcm._core.types import Tensors
from keras_kcm._data import arrays, census
from keras_kcm._data.dataset import Dataset, Split
from keras_kcm._data.examples import ARGUMENTS, Examples
from keras_kcm._data.pipeline import Source
from keras_kcm._data.streams import STREAMED, Stream
from keras_kcm._runs.options import Options
from keras_kcm._runs.task import as_a_classifier
from keras_kcm.layers._network.inputs import declared_inputs


def read(
    model: keras.Model, given: dict[str, tuple[Any, ...]], options: Options, by_recipe: bool
) -> Examples:
    """`given` has `(x, y, weights)` by split. For the recipe, numbers are class names too."""
    splits = {name: _source(model, name, given) for name in given}
    with as_a_classifier() if by_recipe else contextlib.nullcontext():
        names = _encode_classes(splits, by_recipe)
    data = _as_commands_read(splits, names) if by_recipe else None
    if options.get("epochs") == 0:
        return Examples(splits | {"validation": splits["train"]}, names)
    if "validation" in splits:
        return Examples(splits, names, data)
    if not isinstance(train := splits["train"], Split):
        raise UsageError(
            "A stream is not split, so pass a set of its own as `validation`. It must share no "
            "example with `x_train`."
        )
    strata = train.y if by_recipe and names else _strata(train)
    share, together = options["validation"], options.get("copies_together", True)
    splits["train"], splits["validation"] = census.hold_out(train, share, together, strata)
    return Examples(splits, names, data, is_split=True)


def _strata(split: Split) -> np.ndarray:
    """Targets of few values keep their shares."""
    targets = keras.tree.flatten(split.y)[0]
    if targets is not None and targets.ndim <= 2:
        values, codes = np.unique(targets.reshape(len(split), -1), axis=0, return_inverse=True)
        if len(values) <= len(split) / 10:
            return codes.ravel()
    return np.zeros(len(split), int)


def _as_commands_read(splits: dict[str, Source], names: list[str] | None) -> Dataset | None:
    """So that `attack` and `certify` know the same arrays in an `.npz` file."""
    found = []
    for split in splits["train"], splits.get("test"):
        if not (names and isinstance(split, Split) and isinstance(split.x, np.ndarray)):
            return None
        if split.x.dtype.kind not in "biuf":
            return None
        x = split.x.astype(np.float32, copy=False)
        found.append(Split(x if x.ndim > 1 else x[:, None], split.y))
    return Dataset(found[0], found[1], names or [])


def _source(model: keras.Model, split: str, given: dict[str, tuple[Any, ...]]) -> Source:
    name, columns = ARGUMENTS[split], [getattr(p, "columns", None) for p in given["train"]]
    x, y, weights = keras.utils.unpack_x_y_sample_weight(given[split])
    if isinstance(x, STREAMED):
        if y is not None or weights is not None:
            raise UsageError(f"`{name}` yields its own targets and weights. Leave those out.")
        return Stream(name, x)
    declared = declared_inputs(model)
    specs = [] if declared is None else keras.tree.flatten(declared)
    inputs = sorted(declared) if isinstance(declared, Mapping) else [spec.name for spec in specs]
    x = _as_arrays(name, x, inputs or None, columns[0])
    if declared is None and getattr(x, "ndim", 0) == 1 and x.dtype.kind == "f":
        x = x[:, None]
    if y is None and (weights is not None or given["train"][1] is not None):
        raise UsageError(f"`{name}` has no targets. Pass them as arrays beside it.")
    outputs = getattr(model, "output_names", None)
    outputs = outputs if outputs and outputs[1:] else None
    y = None if y is None else _as_arrays(name, y, outputs, columns[1])
    weights = None if weights is None else _as_arrays(name, weights, None)
    if weights is not None and keras.tree.is_nested(y) and not keras.tree.is_nested(weights):
        weights = keras.tree.map_structure(lambda _: weights, y)
    is_double = any(spec.dtype == "float64" for spec in specs)

    def narrowed(part: np.ndarray) -> np.ndarray:
        is_plain = part.dtype == np.float64 and not is_double and np.isfinite(part).all()
        rows = part.reshape(len(part), -1) if part.ndim < 2 else part
        return arrays.as_float32(name, rows).reshape(part.shape) if is_plain and part.size else part

    parts = keras.tree.map_structure(narrowed, [p for p in (x, y, weights) if p is not None])
    lengths = [len(part) for part in keras.tree.flatten(parts)]
    if len(set(lengths)) > 1 or not lengths[0]:
        raise UsageError(
            f"The inputs and targets of `{name}` have {lengths} rows. Give one of each per example."
        )
    return dataclasses.replace(Split(*parts), as_given=True)


def _as_arrays(name: str, value: Any, names: list[str] | None, columns: Any = None) -> Tensors:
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
    is_text = isinstance(value, list) and value and isinstance(value[0], str)
    array = np.asarray(value, object if is_text else None)  # Others pad each to the longest.
    if array.ndim == 0:
        raise TypeError(
            f"`{name}` must be arrays, a DataFrame, a `tf.data` set or a `keras.utils.PyDataset`, "
            f"got {type(value).__name__}."
        )
    if array.dtype.kind == "O" and all(isinstance(entry, str | bytes) for entry in array.flat):
        return array.astype(bytes) if isinstance(next(array.flat, ""), bytes) else array
    try:
        return array.astype(np.float64) if array.dtype.kind == "O" else array
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"`{name}` has missing values, or text beside numbers ({error}). Fill or encode them."
        ) from None


def _encode_classes(splits: dict[str, Any], always: bool) -> list[str] | None:
    """Turns labels into their sorted positions, if they are names or the recipe reads them."""
    if not all(isinstance(getattr(split, "y", None), np.ndarray) for split in splits.values()):
        return None
    if not always and splits["train"].y.dtype.kind not in "OSU":
        return None
    read = {k: labels.read(f"The target of `{ARGUMENTS[k]}`", s.y) for k, s in splits.items()}
    found = {name: labels.encode(read["train"], own)[1:] for name, own in read.items()}
    # The recipe gives an output to a rare class that only held-out examples have.
    names = max((own for _, own in found.values()), key=len) if always else found["train"][1]
    for name, (codes, own) in found.items():
        if not set(own) <= set(names):
            raise UsageError(
                f"`{ARGUMENTS[name]}` has a class that `x_train` lacks. Add some of it."
            )
        positions = {label: index for index, label in enumerate(names)}
        splits[name] = dataclasses.replace(
            splits[name], y=np.array([*map(positions.get, own)])[codes]
        )
    return names


def class_weights(given: Any, class_names: list[str] | None) -> dict[int, float] | None:
    """By index, from keys that are the labels as the user has them."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise TypeError(f"`class_weight` must be a dict from a class to its weight, got {given!r}.")
    if class_names is None:
        return {int(key): float(weight) for key, weight in given.items()}
    keys = [key if isinstance(key, str) else str(int(key)) for key in given]
    if set(keys) <= set(class_names):
        return {class_names.index(k): float(w) for k, w in zip(keys, given.values(), strict=True)}
    if set(keys) <= set(map(str, range(len(class_names)))):
        return class_weights(given, None)
    raise UsageError(
        f"`class_weight` has the keys {list(given)}, but the classes are {class_names}."
    )
