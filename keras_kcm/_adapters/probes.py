"""Batches of inputs to try a model on: the user's examples, or made-up ones that it accepts."""

import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.errors import UsageError
from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.types import Specs, Tensors

# One array for each flat input.
Batch: TypeAlias = list[np.ndarray]

# For axes of unknown size. A U-Net takes the first, Inception the third, a short context the last.
_SIZES = (32, 96, 224, 8, 2)
_MOST_ROWS, _VALUES_PER_BATCH = 12, 2**17
_SIGNED = np.append(0, np.linspace(-3, 3, 10_000))  # As standardised features are.
_SENTENCES = ["It is a good day.", "no", "We saw 2 of them, and one was not there"]


def given(examples: Tensors, specs: list[Specs]) -> list[Batch]:
    """The first of the user's `examples`, in batches that `specs` allow."""
    flat, nested = tf.nest.flatten(specs), specs[0] if len(specs) == 1 else specs
    problem = f"`examples` must be a batch of at least two inputs like {nested}."
    try:
        arrays = tf.nest.flatten(keras.tree.map_structure_up_to(nested, np.asarray, examples))
        count = min(map(len, arrays))
        sizes = _batch_sizes(flat, min(count, _MOST_ROWS))
        rows = np.split(np.arange(sum(sizes)) % max(count, 1), np.cumsum(sizes)[:-1])
        batches = [[_as(x[at], s) for x, s in zip(arrays, flat, strict=True)] for at in rows]
    except (ValueError, TypeError, IndexError) as error:
        raise UsageError(f"{problem} {error}") from error
    fits = (s.shape.is_compatible_with(x.shape) for s, x in zip(flat, batches[0], strict=True))
    if count < 2 or not all(fits):
        raise UsageError(f"{problem} Got the shapes {[x.shape for x in arrays]}.")
    return batches


def made_up(
    model: keras.Layer, specs: list[tf.TensorSpec], accepts: Callable[[Batch], bool]
) -> Iterator[list[Batch]]:
    """Batches in a narrow range, such as [0, 1], in the widest that each input takes, and signed.

    Nothing tells which range a model is for, nor an id from a mask, except what it accepts.
    """
    lookups = [x.get_vocabulary() for x in all_layers(model) if hasattr(x, "get_vocabulary")]
    known = [token for vocabulary in lookups for token in list(vocabulary)[:100]]
    choices = [_pools(spec.dtype, known) for spec in specs]
    narrow, wide = ([pools[end] for pools in choices] for end in (0, -1))
    has_free_axes = not all(spec.shape[1:].is_fully_defined() for spec in specs)
    sizes = _SIZES if has_free_axes else _SIZES[:1]

    def batches(pools: list[np.ndarray], size: int) -> Iterator[Batch]:
        rng = np.random.default_rng(0)
        values = sum(int(np.prod(_shape(spec, 1, size))) for spec in specs)
        first, *others = _batch_sizes(
            specs, int(np.clip(_VALUES_PER_BATCH // values, 3, _MOST_ROWS))
        )

        def draw(rows: int, size: int) -> Batch:
            pairs = zip(pools, specs, strict=True)
            return [_as(_sample(pool, _shape(s, rows, size), rng), s) for pool, s in pairs]

        yield draw(first, size)
        for rows in others:
            yield draw(rows, size)
        if has_free_axes:
            yield draw(others[0], size + 1)

    def works(pools: list[np.ndarray], size: int) -> bool:
        return accepts(next(batches(pools, size)))

    for size, start in itertools.product(sizes, (narrow, wide)):
        if works(start, size):
            break
    else:
        return
    yield list(filter(accepts, batches(start, size)))
    if start is narrow:
        if not works(wide, size):
            wide = list(narrow)
            for i, pools in enumerate(choices):
                tries = ([*wide[:i], pool, *wide[i + 1 :]] for pool in pools[:0:-1])
                wide = next((tried for tried in tries if works(tried, size)), wide)
        yield list(filter(accepts, batches(wide, size)))
        signed = [
            _SIGNED if s.dtype.is_floating else own for s, own in zip(specs, narrow, strict=True)
        ]
        if any(pool is _SIGNED for pool in signed):
            yield list(filter(accepts, batches(signed, size)))


def _pools(dtype: tf.DType, known: list[str | int]) -> list[np.ndarray]:
    """Sets of values for one input, from the narrowest. The first value of each is padding."""
    if dtype == tf.string:
        words = [token for token in known if isinstance(token, str) and token]
        return [np.array(text, object) for text in (words or ["0", "1"], ["", *words, *_SENTENCES])]
    if dtype == tf.bool:
        return [np.arange(2)]
    counts = [np.arange(count) for count in (4, 16, 256)]
    if not dtype.is_integer:
        return [np.linspace(0, 1, 10_000), np.arange(2), *counts]
    ids = [token for token in known if not isinstance(token, str) and token >= 0]
    return [np.arange(2), *counts, *([np.array(ids)] if ids else [])]


def _sample(pool: np.ndarray, shape: list[int], rng: np.random.Generator) -> np.ndarray:
    # Rows of white noise all look alike to a network, so each gets its own level and contrast.
    ends = rng.beta(0.5, 0.5, (2, *shape[:1], *[1] * len(shape[1:])))
    shares = ends[0] + (ends[1] - ends[0]) * rng.random(shape)
    if len(shape) > 1:
        shares[1::4, (shape[1] + 1) // 2 :] = 0
    return pool[np.minimum(shares * len(pool), len(pool) - 1).astype(int)]


def _batch_sizes(specs: list[tf.TensorSpec], rows: int) -> list[int]:
    fixed = next((spec.shape[0] for spec in specs if spec.shape.rank and spec.shape[0]), None)
    return [fixed] * max(2, rows // fixed) if fixed else [rows, 1]


def _shape(spec: tf.TensorSpec, rows: int, size: int) -> list[int]:
    known = [None, None] if spec.shape.rank is None else spec.shape.as_list()
    return [n or (size if axis else rows) for axis, n in enumerate(known)]


def _as(values: np.ndarray, spec: tf.TensorSpec) -> np.ndarray:
    return np.asarray(values).astype(spec.dtype.as_numpy_dtype)
