"""Numerical forms: a kernel fixed to a number of features, evaluated a block at a time."""

import abc
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_kcm.regression._kernels.profiles import Tables, closed_form, look_up, squared_distances

TILE = 1024  # Rows and columns of the largest block.
_BATCH_ENTRIES = 2**17
_COMPILE_ABOVE = 2**23  # Evaluations in a job from which XLA repays its compile time.


def fold(
    combine: Callable[..., tf.Tensor],
    term: Callable[[int | tf.Tensor], tf.Tensor],
    count: int | tf.Tensor,
) -> tf.Tensor:
    """Combines `term(0), ..., term(count - 1)`, holding one term at a time, in a graph too."""
    first = term(0)
    if isinstance(count, int) and count == 1:
        return first
    return tf.while_loop(
        lambda index, _: index < count,
        lambda index, total: (index + 1, tf.ensure_shape(combine(total, term(index)), first.shape)),
        (1, first),
        parallel_iterations=1,
    )[1]


class Form(abc.ABC):
    """Evaluates `K / exp(log_scale)`.

    A smoothed kernel can be 1e-10 at its peak, so that factor is kept apart.
    """

    log_scale = 0.0
    cost = 1  # Elementary kernels evaluated for one entry.
    stationary = True
    _peak: float | None = None

    @abc.abstractmethod
    def block(self, x1: tf.Tensor, x2: tf.Tensor, compiled: bool = False) -> tf.Tensor:
        """`(n1, D), (n2, D) -> (n1, n2)`. `compiled` needs eager blocks of at most `TILE`."""

    @abc.abstractmethod
    def coordinates(self, x: np.ndarray | tf.Tensor) -> tf.Tensor:
        """The rows where plain distance says roughly how alike the kernel finds them."""

    def diagonal(self, x: tf.Tensor) -> tf.Tensor:
        """`K(row, row)` for each row; only one value if they are all the same."""
        x = tf.zeros((1, x.shape[1]), x.dtype) if self.stationary else x
        return tf.linalg.diag_part(self.block(x, x))

    def worth_compiling(self, entries: int) -> bool:
        """Whether a job of this many entries should go through XLA."""
        return entries * self.cost > _COMPILE_ABOVE

    def matrix(
        self, x1: np.ndarray | tf.Tensor, x2: np.ndarray | tf.Tensor, compiled: bool | None = None
    ) -> tf.Tensor:
        """The whole `(n1, n2)` matrix, assembled from blocks."""
        if compiled is None:
            compiled = self.worth_compiling(len(x1) * len(x2))
        panels = []
        for rows in tiles(x1):
            panels.append(tf.concat([self.block(rows, part, compiled) for part in tiles(x2)], 1))
        return tf.concat(panels, 0)

    def expand(self, x: np.ndarray, centers: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """`K(x, centers) @ weights`, holding one block at a time."""
        compiled = self.worth_compiling(len(x) * len(centers))
        parts = list(zip(tiles(centers), tiles(weights), strict=True))
        result = np.zeros((len(x), weights.shape[1]))
        for start in range(0, len(x), TILE):
            rows = tf.constant(x[start : start + TILE])
            for columns, part in parts:
                result[start : start + TILE] += (self.block(rows, columns, compiled) @ part).numpy()
        return result

    def peak(self, x: np.ndarray) -> float:
        """The largest `K(row, row)` over the rows of `x`."""
        if self._peak is None or not self.stationary:
            chunks = tiles(x[:1] if self.stationary else x, 64)
            self._peak = max(float(tf.reduce_max(self.block(rows, rows))) for rows in chunks)
        return self._peak


def tiles(array: np.ndarray | tf.Tensor, size: int = TILE) -> list[tf.Tensor]:
    """Splits the rows into tensors of at most `size`; no rows give one empty tensor."""
    return [tf.constant(array[start : start + size]) for start in range(0, len(array) or 1, size)]


def pad_rows(x: tf.Tensor, size: int) -> tf.Tensor:
    """Repeats the last row until there are `size`."""
    return x if len(x) == size else tf.gather(x, np.minimum(np.arange(size), len(x) - 1))


def _run(
    function: tf.types.experimental.PolymorphicFunction,
    x1: tf.Tensor,
    x2: tf.Tensor,
    compiled: bool,
    *arguments: object,
) -> tf.Tensor:
    # XLA compiles once for each shape, so it only ever sees full tiles.
    if not compiled or 8 * len(x1) * len(x2) < TILE**2:
        return function.python_function(x1, x2, *arguments)
    block = function(pad_rows(x1, TILE), pad_rows(x2, TILE), *arguments)
    return block if len(x1) == len(x2) == TILE else block[: len(x1), : len(x2)]


class Terms(NamedTuple):
    """The M terms of a `Mixture`."""

    weights: np.ndarray | tf.Tensor  # (M,)
    inverse_scales: np.ndarray | tf.Tensor  # (M, D)
    table_index: np.ndarray | tf.Tensor  # (M, D) for products, else (M, 1)


@tf.function(jit_compile=True, autograph=False)
def _mixture(
    x1: tf.Tensor, x2: tf.Tensor, terms: Terms, profile: float | Tables, product: bool
) -> tf.Tensor:
    # A small block takes many terms at once, along a leading axis that is summed at the end.
    count, (n1, num_features), n2 = terms.weights.shape[0], x1.shape, x2.shape[0]
    size = None if None in (n1, n2) else n1 * n2 + (n1 + n2) * num_features
    batch = min(count, _BATCH_ENTRIES // size) if size else 1
    if batch > 1:
        count = -(-count // batch)
        terms = Terms(*(_in_groups(part, count, batch) for part in terms))

    def term(index: int | tf.Tensor) -> tf.Tensor:
        weights, scales, table_index = (tf.gather(part, index) for part in terms)

        def shape(squared: tf.Tensor, feature: int | tf.Tensor) -> tf.Tensor:
            if isinstance(profile, Tables):
                return look_up(
                    profile, _per_block(tf.gather(table_index, feature, axis=-1)), squared
                )
            return closed_form(profile, squared)

        def factor(feature: int | tf.Tensor) -> tf.Tensor:
            difference = tf.expand_dims(x1[:, feature], 1) - x2[:, feature]
            return shape(
                tf.square(difference * _per_block(tf.gather(scales, feature, axis=-1))), feature
            )

        if product:
            values = fold(tf.multiply, factor, num_features)
        else:
            values = shape(squared_distances(x1, x2, tf.expand_dims(scales, -2)), 0)
        values *= _per_block(weights)
        return tf.reduce_sum(values, 0) if batch > 1 else values

    return fold(tf.add, term, count)


def _per_block(values: tf.Tensor) -> tf.Tensor:
    """`values[..., None, None]`, which as a slice would not convert to ONNX."""
    return tf.expand_dims(tf.expand_dims(values, -1), -1)


def _in_groups(rows: tf.Tensor, count: int, size: int) -> tf.Tensor:
    """Reshapes to `(count, size, ...)`, filling up with zeros."""
    padding = [(0, count * size - rows.shape[0])] + [(0, 0)] * (len(rows.shape) - 1)
    return tf.reshape(tf.pad(rows, padding), (count, size, *rows.shape[1:]))


class Mixture(Form):
    """A weighted sum of radial kernels, or of products of one-dimensional ones.

    `profile` is the order of a Matern kernel with a closed form, or tables.
    """

    def __init__(
        self, terms: Terms, profile: float | Tables, product: bool, log_scale: float = 0.0
    ) -> None:
        self.terms, self.profile, self.product = terms, profile, product
        self.log_scale = log_scale
        self.cost = terms.table_index.size

    def block(self, x1: tf.Tensor, x2: tf.Tensor, compiled: bool = False) -> tf.Tensor:
        terms = Terms(*map(tf.constant, self.terms))
        profile = self.profile
        if isinstance(profile, Tables):
            profile = Tables(*map(tf.constant, profile))
        return _run(_mixture, x1, x2, compiled, terms, profile, self.product)

    def coordinates(self, x: np.ndarray | tf.Tensor) -> tf.Tensor:
        return tf.multiply(x, self.terms.weights @ self.terms.inverse_scales)


@tf.function(jit_compile=True, autograph=False)
def _tangent(x1: tf.Tensor, x2: tf.Tensor, inverse_scales: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    def polar(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        extended = tf.concat([x * inverse_scales, bias * tf.ones_like(x[:, :1])], 1)
        norm = tf.norm(extended, axis=1, keepdims=True)
        return norm, tf.math.divide_no_nan(extended, norm)

    (norm1, unit1), (norm2, unit2) = polar(x1), polar(x2)
    # The two chords give the angle accurately near 0 and pi, where arccos loses half the digits.
    near = tf.sqrt(tf.maximum(squared_distances(unit1, unit2), 1e-300))
    far = tf.sqrt(tf.maximum(squared_distances(unit1, -unit2), 1e-300))
    sine, cosine = near * far / 2, (far * far - near * near) / 4
    supplement = 2 * tf.atan2(far, near)
    return norm1 * tf.transpose(norm2) * (sine + 2 * supplement * cosine) / math.pi


class Tangent(Form):
    """The neural tangent kernel of a two-layer ReLU network."""

    stationary = False

    def __init__(self, inverse_scales: np.ndarray, bias: float) -> None:
        self.inverse_scales, self.bias = inverse_scales, np.float64(bias)

    def block(self, x1: tf.Tensor, x2: tf.Tensor, compiled: bool = False) -> tf.Tensor:
        scales, bias = tf.constant(self.inverse_scales), tf.constant(self.bias)
        return _run(_tangent, x1, x2, compiled, scales, bias)

    def coordinates(self, x: np.ndarray | tf.Tensor) -> tf.Tensor:
        return tf.multiply(x, self.inverse_scales)


class Average(Form):
    """The mean of `base(x1 + a, x2 + b)` over all pairs `a`, `b` of rows of `offsets`."""

    def __init__(self, base: Form, offsets: np.ndarray) -> None:
        self.base, self.offsets = base, offsets
        self.log_scale, self.stationary = base.log_scale, base.stationary
        self.cost = base.cost * len(offsets) ** 2

    def block(self, x1: tf.Tensor, x2: tf.Tensor, compiled: bool = False) -> tf.Tensor:
        offsets = tf.constant(self.offsets)
        num_offsets, num_features = self.offsets.shape
        n1, n2 = tf.shape(x1)[0], tf.shape(x2)[0]
        # As many offsets at once as keep the shifted copies within one tile.
        step1, step2 = (tf.maximum(TILE // tf.maximum(n, 1), 1) for n in (n1, n2))
        groups1, groups2 = (num_offsets - 1) // step1 + 1, (num_offsets - 1) // step2 + 1

        def term(index: int | tf.Tensor) -> tf.Tensor:
            a = offsets[index // groups2 * step1 :][:step1]
            b = offsets[index % groups2 * step2 :][:step2]
            values = self.base.block(
                tf.reshape(a[:, None] + x1, (-1, num_features)),
                tf.reshape(b[:, None] + x2, (-1, num_features)),
                compiled,
            )
            count1, count2 = tf.shape(a)[0], tf.shape(b)[0]
            values = tf.reduce_sum(tf.reshape(values, (count1, n1, count2 * n2)), 0)
            values = tf.reduce_sum(tf.reshape(values, (n1, count2, n2)), 1)
            return tf.ensure_shape(values, (x1.shape[0], x2.shape[0]))

        return fold(tf.add, term, groups1 * groups2) / num_offsets**2

    def coordinates(self, x: np.ndarray | tf.Tensor) -> tf.Tensor:
        return self.base.coordinates(x)


class Blend(Form):
    """`(1 - share) base(x1, x2) + share base(x1 @ metric, x2 @ metric)`."""

    def __init__(self, base: Form, metric: np.ndarray, share: float) -> None:
        self.base, self.metric, self.share = base, metric, share
        self.log_scale, self.stationary, self.cost = base.log_scale, base.stationary, 2 * base.cost

    def block(self, x1: tf.Tensor, x2: tf.Tensor, compiled: bool = False) -> tf.Tensor:
        mapped = self.base.block(tf.matmul(x1, self.metric), tf.matmul(x2, self.metric), compiled)
        return (1 - self.share) * self.base.block(x1, x2, compiled) + self.share * mapped

    def coordinates(self, x: np.ndarray | tf.Tensor) -> tf.Tensor:
        plain, mapped = self.base.coordinates(x), self.base.coordinates(tf.matmul(x, self.metric))
        return tf.concat([math.sqrt(1 - self.share) * plain, math.sqrt(self.share) * mapped], 1)
