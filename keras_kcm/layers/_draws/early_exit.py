"""Answers the easy examples by their plain view, and runs the other views on the rest alone."""

import math
from collections.abc import Callable

import keras
import tensorflow as tf

from keras_kcm._core.keras_internals import (
    ThrowawayScope,
    get_logits,
    get_mask,
    under_xla,
    with_mask,
)
from keras_kcm._core.types import Tensors
from keras_kcm.layers._draws import probabilities
from keras_kcm.layers._network.facts import Facts
from keras_kcm.layers._network.rows import Rows

NOT_A_CLASSIFIER = "`early_exit` is for a classifier that gives each example one class, but"


def check(outputs: Tensors, facts: Facts) -> None:
    """Raises unless the real or symbolic `outputs` are class scores, of independent rows."""
    shapes = [tuple(y.shape[1:]) for y in keras.tree.flatten(outputs)]
    if len(shapes) != 1 or len(shapes[0]) != 1:
        raise ValueError(f"{NOT_A_CLASSIFIER} its outputs have the shapes {shapes}. Leave it out.")
    activation = _activation(facts)
    if activation == "sigmoid" and shapes != [(1,)]:
        raise ValueError(f"{NOT_A_CLASSIFIER} it has a sigmoid for each label. Leave it out.")
    if shapes == [(1,)] and activation not in ("sigmoid", "linear"):
        raise ValueError(
            "`early_exit` cannot tell whether the model's one output is a probability or a logit. "
            "End the model in a Dense layer or a sigmoid."
        )
    if facts.rows is Rows.MIXED:
        raise ValueError(
            "`early_exit` runs the model on a part of each batch, but its answer for one row "
            "depends on the others, or on their number. Leave it out."
        )


def _activation(facts: Facts) -> str | None:
    if 0 in facts.class_axes:
        return "softmax" if facts.class_axes[0] else "sigmoid"
    return facts.activations.get(0)


def is_hard(outputs: Tensors, threshold: float, facts: Facts) -> tf.Tensor:
    """For each row, whether no class has a probability of `threshold`."""
    check(outputs, facts)
    y, activation = keras.tree.flatten(outputs)[0], _activation(facts)
    rounding = 0.02 if y.dtype.size == 2 else 1e-3
    y = y if y.dtype == tf.float64 else tf.cast(y, tf.float32)
    if y.shape[1] == 1:
        y = tf.sigmoid(y) if activation == "linear" else y
        y = tf.concat([y, 1 - y], 1)
    elif activation == "linear":
        y = tf.nn.softmax(y)
    elif activation is None:  # Scaled logits, say, or the mean of an ensemble's probabilities.
        is_whole = tf.abs(tf.reduce_sum(y, 1, keepdims=True) - 1) < rounding
        y = tf.where(is_whole & (tf.reduce_min(y, 1, keepdims=True) >= 0), y, tf.nn.softmax(y))
    return ~(tf.reduce_max(y, 1) >= threshold)


def answers(
    inputs: Tensors,
    plain: Tensors,
    every_view: Callable[[Tensors, Tensors], Tensors],
    threshold: float,
    facts: Facts,
) -> Tensors:
    """`every_view` takes some rows of the `inputs` and of their `plain` outputs."""
    hard, (easy,) = is_hard(plain, threshold, facts), keras.tree.flatten(plain)
    # XLA needs the number of rows in advance, so there a batch takes every view or none.
    taken = tf.ones_like(hard) if under_xla() else hard
    easy_parts = [easy, *[part for part in [get_logits(easy)] if part is not None]]

    def marked(y: tf.Tensor, logits: tf.Tensor | None = None) -> tf.Tensor:
        return y if logits is None else probabilities.averaged(y, logits, axes)

    def later(_: tf.Tensor, parts: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        rows = tf.range(tf.size(hard)) if under_xla() else tf.reshape(tf.where(hard), [-1])
        some = keras.tree.map_structure(lambda x: _gathered(x, rows), inputs)
        first = marked(*(_gathered(part, rows) for part in parts))
        with ThrowawayScope():
            (y,) = keras.tree.flatten(every_view(some, keras.tree.pack_sequence_as(plain, [first])))
        places = tf.maximum(tf.cumsum(tf.cast(taken, tf.int32)) - 1, 0)
        return tf.constant(False), [
            tf.ensure_shape(
                tf.where(tf.expand_dims(hard, 1), _gathered(own, places), part), part.shape
            )
            for own, part in zip([y, get_logits(y)], parts, strict=False)
        ]

    axes = (-1,) if easy.shape[1] != 1 else ()
    # No runtime is handed a batch of no rows, which some layers cannot reshape. The branch is a
    # loop of at most one round, since ONNX's converter loses the weights' shapes in a `tf.cond`.
    state = tf.reduce_any(hard), easy_parts
    result = marked(*tf.while_loop(lambda go, _: go, later, state, maximum_iterations=1)[1])
    return keras.tree.pack_sequence_as(plain, [with_mask(result, get_mask(easy))])


def _gathered(x: tf.Tensor | None, rows: tf.Tensor) -> tf.Tensor | None:
    if not isinstance(x, tf.Tensor):
        return None if x is None else tf.gather(x, rows)
    # Along axis 0 the gradient would be sparse.
    count, *shape = keras.ops.shape(x)
    flat = tf.gather(tf.reshape(x, [1, count, math.prod(shape)]), rows, axis=1)
    return with_mask(tf.reshape(flat, [tf.size(rows), *shape]), _gathered(get_mask(x), rows))
