"""The set of inputs that an attack may reach: a norm ball cut by a box."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_kcm._adapters.examples import Examples
from keras_kcm._adapters.predictor import Predictor


class Budget:
    """The points `z` with `norm((z - x) / epsilon) <= 1` and `low <= z <= high`, row by row.

    Padding and indices stay as they are in `x`, also outside that range.
    """

    def __init__(self, predictor: Predictor, epsilon: Any, norm: Any, clip: Any) -> None:
        if norm not in ("inf", "linf", np.inf, 2, "2", "l2"):
            raise ValueError(f'`norm` must be "inf" or 2, got {norm!r}.')
        examples, facts = predictor.examples, predictor.facts
        self._has_fixed = predictor.has_padding or any(map(np.any, facts.discrete))
        self._predictor = predictor
        self.euclidean = norm in (2, "2", "l2")
        self.epsilon = examples.per_feature(examples.per_input(epsilon, "epsilon"), "epsilon")
        if not (np.isfinite(self.epsilon) & (self.epsilon >= 0)).all():
            raise ValueError(
                f"`epsilon` must be finite and not negative, got {epsilon!r}. It is the largest "
                "change allowed, in the units of `x`."
            )
        self.low, self.high = _box(examples, clip, self._fixed_in(examples.rows))

    def _fixed_in(self, rows: np.ndarray) -> np.ndarray:
        predictor = self._predictor
        return np.asarray(self._has_fixed and predictor.fixed(predictor.tensor(rows)))

    def start(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Uniform draws from the ball around each row, clipped to the box."""
        if self.euclidean:
            unit = rng.standard_normal(rows.shape, np.float32) * (self.epsilon > 0)
            length = rng.random((len(rows), 1)) ** (1 / max(int(np.count_nonzero(self.epsilon)), 1))
            unit *= length / np.maximum(np.linalg.norm(unit, axis=1, keepdims=True), 1e-30)
        else:
            unit = 2 * rng.random(rows.shape, np.float32) - 1
        moved = np.clip(rows + self.epsilon * unit, self.low, self.high)
        return np.where(self._fixed_in(rows), rows, moved)

    def ascend(
        self, origin: tf.Tensor, point: tf.Tensor, gradient: tf.Tensor, step: np.ndarray
    ) -> tf.Tensor:
        """Moves `point` by `step` in the norm's steepest direction, and projects it back."""
        epsilon, size, low, high = (
            tf.constant(value.astype(point.dtype.as_numpy_dtype))
            for value in (self.epsilon, step, self.low, self.high)
        )
        fixed, zeros = self._has_fixed and self._predictor.fixed(origin), tf.zeros_like(origin)
        gradient = tf.where(fixed, zeros, gradient)
        if self.euclidean:
            # A feature that presses against the box would waste its share of the step.
            blocked = tf.where(gradient > 0, point >= high, point <= low)
            direction = tf.where(blocked, tf.zeros_like(gradient), gradient * epsilon)
            # Dividing by the largest entry keeps the square of a tiny gradient from vanishing.
            largest = tf.reduce_max(tf.abs(direction), axis=1, keepdims=True)
            direction = tf.math.l2_normalize(tf.math.divide_no_nan(direction, largest), axis=1)
            # Clipping before the projection spends no budget on what the box would take away.
            change = tf.clip_by_value(point + size * direction, low, high) - origin
            change = tf.where(fixed, zeros, change)
            length = tf.norm(tf.math.divide_no_nan(change, epsilon), axis=1, keepdims=True)
            change = tf.where(epsilon > 0, change / tf.maximum(length, 1), tf.zeros_like(change))
        else:
            change = tf.clip_by_value(point + size * tf.sign(gradient) - origin, -epsilon, epsilon)
        return tf.where(fixed, origin, tf.clip_by_value(origin + change, low, high))

    def confine(self, origin: np.ndarray, point: np.ndarray) -> np.ndarray:
        """Projects in float64 and rounds towards `origin`, so that no rounding leaves the set."""
        change = np.clip(point, self.low, self.high).astype(np.float64) - origin
        fixed = self._fixed_in(origin)
        change = np.clip(np.where(fixed, 0, change), -self.epsilon, self.epsilon)
        if self.euclidean:
            unit = change / np.where(self.epsilon > 0, self.epsilon, 1)
            change /= np.maximum(np.linalg.norm(unit, axis=1, keepdims=True) * (1 + 1e-12), 1)
        result = (origin + change).astype(origin.dtype)
        too_far = np.abs(result.astype(np.float64) - origin) > np.abs(change)
        result[too_far] = np.nextafter(result[too_far], origin[too_far])
        return np.where(fixed, origin, np.clip(result, self.low, self.high))


def _box(examples: Examples, clip: Any, fixed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pairs = [(None, None) if pair is None else pair for pair in examples.per_input(clip, "clip")]
    try:
        lows = [-np.inf if low is None else low for low, _ in pairs]
        highs = [np.inf if high is None else high for _, high in pairs]
    except (TypeError, ValueError):
        raise ValueError(f"`clip` must be a tuple `(low, high)` or None, got {clip!r}.") from None
    rows = examples.rows
    low, high = (examples.per_feature(side, "clip").astype(rows.dtype) for side in (lows, highs))
    if not (low <= high).all():
        raise ValueError(f"`clip` must be `(low, high)` with low <= high, got {clip!r}.")
    if (((rows < low) | (rows > high)) & ~fixed).any():
        raise ValueError(
            f"`x` ranges from {rows.min():.9g} to {rows.max():.9g}, outside `clip` = {clip!r}. "
            "Give `clip` and `epsilon` in the units of `x`, or rescale `x`."
        )
    return low, high
