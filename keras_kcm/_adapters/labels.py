"""Reads class labels, in any of the forms that users keep them."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from keras_kcm._core.errors import UsageError

_MAX_CLASSES = 100_000
_RARE = 0.05  # The share of the test examples that may be of classes with no training example.


@dataclasses.dataclass(frozen=True)
class Labels:
    """One label for each example.

    Attributes:
        values: Shape `(n,)`: names, or whole numbers as int64.
        width: The number of columns, if they were given as rows.
    """

    values: np.ndarray
    width: int | None = None

    @property
    def are_names(self) -> bool:
        return self.values.dtype.kind == "U"


def read(name: str, y: ArrayLike, *, soft: bool = False) -> Labels:
    """Takes names or whole numbers of shape `(n,)` or `(n, 1)`, in any dtype, or one-hot rows.

    With `soft`, any row that sums to 1 stands for its largest entry.
    """
    y = np.asarray(y)
    if y.dtype.kind == "O" and all(isinstance(value, str) for value in y.flat):
        y = y.astype(str)
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim == 1 and y.dtype.kind in "SU":
        return Labels(as_text(y))
    problem = f"{name} does not give one class per example"
    if y.dtype.kind not in "biuf" or y.ndim not in (1, 2):
        raise UsageError(
            f"{problem}: it is {y.dtype} of shape {y.shape}. Use whole numbers, names or "
            "one-hot rows."
        )
    if not np.isfinite(y).all():
        raise UsageError(f"{name} contains NaN or infinity. Drop the examples that have no label.")
    if y.ndim == 1:
        if (fractions := y[y % 1 != 0]).size:
            raise UsageError(
                f"{problem}: the label {fractions[0]:g} does not match a class. Use whole numbers."
            )
        return Labels(y.astype(np.int64))
    allowed = y >= 0 if soft else np.isin(y, (0, 1))
    if not (allowed.all() and np.allclose(y.sum(axis=1), 1, atol=0.01)):
        raise UsageError(f"{problem}. Each row of one-hot labels must sum to 1, with a single 1.")
    return Labels(y.argmax(axis=1), y.shape[1])


def as_text(values: ArrayLike) -> np.ndarray:
    """Strings, UTF-8 bytes or numbers as a flat array of strings."""
    values = np.asarray(values).ravel()
    try:
        return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)
    except UnicodeDecodeError as error:
        raise UsageError(f"The name {error.object!r} is not UTF-8. Save it as a string.") from None


def class_indices(y: ArrayLike, num_examples: int, num_classes: int) -> np.ndarray:
    """The labels for a model with `num_classes` outputs, as int64 of shape `(num_examples,)`.

    Takes indices of shape `(n,)` or `(n, 1)` in any numeric dtype, rows that sum to 1 (the largest
    entry is the class) and, for two classes, -1 and +1.
    """
    y = np.asarray(y)
    if y.dtype.kind not in "biuf":
        raise UsageError(f"Labels must be numbers, got dtype {y.dtype}. Encode them as indices.")
    if y.shape[:1] != (num_examples,):
        raise UsageError(f"Expected one label for each of {num_examples} inputs, got {y.shape}.")
    rows = y.reshape(num_examples, -1)
    if rows.shape[1] not in (1, num_classes):
        raise UsageError(
            f"Labels of shape {y.shape} do not match the model's {num_classes} classes. "
            "Pass class indices, or one column for each class."
        )
    values = read("`y`", rows, soft=True).values
    if num_classes == 2 and (np.abs(values) == 1).all():
        values = np.maximum(values, 0)
    if (wrong := values[(values < 0) | (values >= num_classes)]).size:
        raise UsageError(
            f"The label {wrong[0]} does not match the model's {num_classes} classes. "
            f"Pass indices from 0 to {num_classes - 1}, or one-hot rows."
        )
    return values


def encode(
    train: Labels, test: Labels, class_names: ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The class indices of both splits, and the names in order: as given, or else sorted."""
    _require_one_numbering(train, test)
    if class_names is not None:
        names = as_text(class_names).tolist()
        _require_one_reading(train, test, names)
        indices = _positions("y_train", train, names), _positions("y_test", test, names)
    else:
        _require_known_classes(train, test)
        found, codes = np.unique(np.concatenate([train.values, test.values]), return_inverse=True)
        names, size = as_text(found).tolist(), len(train.values)
        indices = codes[:size], codes[size:]
    if not 2 <= (count := len(np.unique(indices[0]))) <= _MAX_CLASSES:
        raise UsageError(f"y_train names {count} class(es); training needs 2 to {_MAX_CLASSES}.")
    return *indices, names


def _require_one_numbering(train: Labels, test: Labels) -> None:
    if (test.values == -1).all():
        raise UsageError(
            "y_test is -1 throughout, as withheld labels are. Hold out labelled examples instead."
        )
    if not train.are_names and train.values.min() == -1 and train.values.max() > 1:
        raise UsageError(
            "y_train has -1, which often marks an example without a label. Drop those examples, or "
            "if -1 is a class, add 1 to all labels."
        )
    if train.width == test.width:
        return
    rows, other = (train, test) if train.width else (test, train)
    if other.width:
        raise UsageError(
            f"y_train has {train.width} columns but y_test has {test.width}. Give both the same."
        )
    if not other.are_names and (other.values.min() != 0 or other.values.max() >= (rows.width or 0)):
        raise UsageError(
            f"One split has one-hot rows of {rows.width} columns, and the other the labels "
            f"{other.values.min()} to {other.values.max()}. Give both in one form."
        )


def _require_known_classes(train: Labels, test: Labels) -> None:
    """A rare class may fall wholly in the test split. Anything more is another labelling."""
    seen, tested = train.values, test.values
    if train.are_names != test.are_names:
        seen, tested = as_text(seen), as_text(tested)
    unseen = tested[~np.isin(tested, seen)]
    if not unseen.size:
        return
    is_other = len(unseen) > _RARE * len(tested) or train.are_names != test.are_names
    if not (is_other or test.are_names):
        is_shifted = tested.min() - seen.min() == tested.max() - seen.max() != 0
        is_other = is_shifted or unseen.min() < 0
    if is_other:
        raise UsageError(
            f"y_test has the label {unseen[0].item()!r}, which y_train lacks. Label both in one "
            "way, and drop test examples that are unlabelled or of another class. An .npz file can "
            "also list every class, as class_names."
        )


def _require_one_reading(train: Labels, test: Labels, names: list[str]) -> None:
    """Where classes are named by numbers, a label could be a name or a position."""
    for labels in (train, test):
        if labels.are_names or labels.width:
            return
    found = np.union1d(train.values, test.values)
    is_either = set(as_text(found)) < set(names) and found[0] > 0 and found[-1] < len(names)
    if is_either and any(names[label] != str(label) for label in found):
        raise UsageError(
            f"The label {found[0]} could be that one of class_names, or the position of another. "
            "Save the labels as strings, or number the classes from 0."
        )


def _positions(name: str, labels: Labels, names: list[str]) -> np.ndarray:
    found, codes = np.unique(labels.values, return_inverse=True)
    if labels.are_names and set(found) <= set(names):
        return np.array([names.index(value) for value in found])[codes]
    if not labels.are_names and found[0] >= 0 and found[-1] < len(names):
        return labels.values
    raise UsageError(
        f"{name} runs from {found[0]} to {found[-1]}, which the {len(names)} class_names do not "
        "cover. Number the classes from 0, or leave class_names out."
    )
