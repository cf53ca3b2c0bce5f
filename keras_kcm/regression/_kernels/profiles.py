"""Kernel values as functions of squared distance: closed forms and interpolation tables."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

CLOSED_ORDERS = (0.5, 1.5, 2.5, math.inf)

# Quintic pieces of this width in log distance are accurate to about 1e-12.
_CELL = 1 / 16
_KNOTS = (1 - np.cos(np.linspace(0, np.pi, 6))) / 2
_TO_POWERS = np.linalg.inv(np.vander(_KNOTS))


def squared_distances(x1: tf.Tensor, x2: tf.Tensor, scales: float | tf.Tensor = 1.0) -> tf.Tensor:
    """`(..., n1, D), (..., n2, D) -> (..., n1, n2)`, after multiplying features by `scales`."""
    origin = tf.reduce_mean(x2, -2, keepdims=True)
    x1, x2 = (x1 - origin) * scales, (x2 - origin) * scales
    if x1.shape[-1] in (1, 2, 3):
        pairs = zip(tf.unstack(x1, axis=-1), tf.unstack(x2, axis=-1), strict=True)
        return tf.add_n(
            [tf.square(tf.expand_dims(a, -1) - tf.expand_dims(b, -2)) for a, b in pairs]
        )
    norms = tf.reduce_sum(x1 * x1, -1, True) + tf.expand_dims(tf.reduce_sum(x2 * x2, -1), -2)
    squared = norms - 2 * tf.matmul(x1, x2, transpose_b=True)
    # Rounding leaves 1e-16 between equal rows, which a square root would turn into 1e-8.
    return tf.where(squared < 2e-15 * norms, tf.zeros((), squared.dtype), squared)


def closed_form(nu: float, squared: tf.Tensor) -> tf.Tensor:
    """The Matern kernel of unit length scale, for `nu` in `CLOSED_ORDERS`."""
    if nu == math.inf:
        return tf.exp(-0.5 * squared)
    z = tf.sqrt(tf.maximum(2 * nu * squared, 1e-300))
    if nu == 0.5:
        return tf.exp(-z)
    return (1 + z if nu == 1.5 else 1 + z + z * z / 3) * tf.exp(-z)


class Tables(NamedTuple):
    """Piecewise polynomials in `log1p(squared / floor)`, stored end to end."""

    coefficients: np.ndarray | tf.Tensor  # (6, cells), highest power first
    floors: np.ndarray | tf.Tensor  # (tables,)
    starts: np.ndarray | tf.Tensor  # (tables,)
    lengths: np.ndarray | tf.Tensor  # (tables,); the last cell of each is zero


def tabulate(mixtures: Iterable[tuple[np.ndarray, np.ndarray]]) -> Tables:
    """One table of `sum(weights * exp(-squared / (2 variances)))` per `(weights, variances)`."""
    pieces, floors = [], []
    for weights, variances in mixtures:
        floor = variances.min()
        cells = math.ceil(math.log1p(80 * variances.max() / floor) / _CELL)
        squared = floor * np.expm1((np.arange(cells)[:, None] + _KNOTS) * _CELL)
        values = np.zeros((cells + 1, len(_KNOTS)))
        for start in range(0, len(weights), 256):
            part = slice(start, start + 256)
            exponents = np.maximum(squared[..., None] * (-0.5 / variances[part]), -60)
            values[:-1] += np.einsum("ckn,n->ck", np.exp(exponents), weights[part])
        piece = np.einsum("pk,ck->pc", _TO_POWERS, values - values[:, :1])
        piece[-1] = values[:, 0]
        pieces.append(piece)
        floors.append(floor)
    lengths = np.array([piece.shape[1] for piece in pieces], np.int32)
    # Padding lets tables of different lengths share one compiled program.
    padding = np.zeros((len(_KNOTS), -lengths.sum() % 2048))
    starts = np.cumsum(lengths, dtype=np.int32) - lengths
    return Tables(np.hstack([*pieces, padding]), np.array(floors), starts, lengths)


def look_up(tables: Tables, index: tf.Tensor, squared: tf.Tensor) -> tf.Tensor:
    """Evaluates the tables numbered `index`, which broadcasts against `squared`."""
    last = tf.gather(tables.lengths, index) - 1
    position = tf.math.log(1 + squared / tf.gather(tables.floors, index)) / _CELL
    position = tf.minimum(position, tf.cast(last, tf.float64))
    cell = tf.clip_by_value(tf.cast(position, tf.int32), 0, last)
    within = position - tf.cast(cell, tf.float64)
    cell += tf.gather(tables.starts, index)
    highest, *others = tf.unstack(tables.coefficients)
    value = tf.gather(highest, cell)
    for coefficient in others:
        value = value * within + tf.gather(coefficient, cell)
    return value
