"""Reads class labels, in any of the forms that users keep them."""

from typing import Any

import numpy as np


def class_indices(y: Any, num_examples: int, num_classes: int) -> np.ndarray:
    """Converts any form of label to int64 indices of shape `(num_examples,)`.

    Takes indices of shape `(n,)` or `(n, 1)` in any numeric dtype, rows that sum to 1 (the largest
    entry is the class) and, for two classes, -1 and +1.
    """
    y = np.asarray(y)
    if y.dtype.kind not in "biuf":
        raise ValueError(f"Labels must be numbers, got dtype {y.dtype}. Encode them as indices.")
    if y.shape[:1] != (num_examples,):
        raise ValueError(f"Expected one label for each of {num_examples} inputs, got {y.shape}.")
    rows = y.reshape(num_examples, -1).astype(np.float64)
    if not np.isfinite(rows).all():
        raise ValueError("Labels contain NaN or infinity. Drop the examples that have no label.")
    if rows.shape[1] > 1:
        if rows.shape[1] != num_classes:
            raise ValueError(
                f"Labels of shape {y.shape} do not match the model's {num_classes} classes. "
                "Pass class indices, or one column for each class."
            )
        if (rows < 0).any() or not np.allclose(rows.sum(axis=1), 1, atol=0.01):
            raise ValueError(
                "Each row of one-hot labels must sum to 1. Pass one class for each example."
            )
        return rows.argmax(axis=1)
    values = rows[:, 0]
    if num_classes == 2 and (np.abs(values) == 1).all():
        values = np.maximum(values, 0)
    wrong = (values != np.round(values)) | (values < 0) | (values >= num_classes)
    if wrong.any():
        raise ValueError(
            f"The label {values[wrong][0]:g} does not match the model's {num_classes} classes. "
            f"Pass indices from 0 to {num_classes - 1}, or one-hot rows."
        )
    return values.astype(np.int64)
