"""A user's `tf.data` set or `PyDataset`, which has batches of its own."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.errors import UsageError
from keras_kcm._core.types import Tensors

STREAMED = (tf.data.Dataset, keras.utils.PyDataset)


class Stream:
    """It yields `(x,)`, `(x, y)` or `(x, y, weights)`.

    Attributes:
        steps: The batches of an epoch, where `batches` joins the epochs; None where it leaves them
            to `fit`.
    """

    def __init__(self, name: str, data: Any) -> None:
        self.steps: int | None = None
        is_sequence = isinstance(data, keras.utils.PyDataset)
        count = data.num_batches if is_sequence else data.cardinality()
        if count is None or count == tf.data.INFINITE_CARDINALITY:
            raise UsageError(f"`{name}` repeats for ever. Pass one epoch of it, as by `take`.")
        if count == 0:
            raise UsageError(f"`{name}` is empty. Give it examples.")
        if is_sequence:
            self.steps = count
        elif not isinstance(data.element_spec, tuple):
            data = data.map(lambda x: (x,))
        self._data = data
        _check(name, self.batches().element_spec)

    def batches(self, seed: int | None = None, epochs: range = range(1)) -> tf.data.Dataset:
        """With a seed, a `PyDataset`'s batches are shuffled in each epoch, as `fit` does it."""
        if (steps := self.steps) is None:
            return self._data

        def read(index: int) -> Tensors:
            batch = keras.tree.lists_to_tuples(self._data[int(index)])
            return batch if isinstance(batch, tuple) else (batch,)

        def generate() -> Iterator[Tensors]:
            for epoch in epochs:
                self._data.on_epoch_begin()
                rng = np.random.default_rng([seed or 0, epoch])
                yield from map(read, range(steps) if seed is None else rng.permutation(steps))
                self._data.on_epoch_end()

        specs = keras.tree.map_structure(_spec, *map(read, {0, steps // 2, steps - 1}))
        batches = tf.data.Dataset.from_generator(generate, output_signature=specs)
        options = tf.data.Options()
        options.autotune.enabled = False  # It would read into the next epoch.
        count = tf.data.experimental.assert_cardinality(steps * len(epochs))
        return batches.apply(count).with_options(options)


def _spec(*parts: Any) -> tf.TensorSpec:
    """From a few batches. Sequences may be padded to a length of each batch's own."""
    tensors = list(map(tf.constant, parts))
    axes = zip(*(tensor.shape[1:] for tensor in tensors), strict=True)
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]
    return tf.TensorSpec(
        [None, *([None, shape[1]] if len(shape) == 2 else shape)], tensors[0].dtype
    )


def _check(name: str, specs: Any) -> None:
    flat = tf.nest.flatten(specs)
    if len(specs) > 3:
        raise UsageError(f"`{name}` must yield (x, y) or (x, y, sample_weight), got {specs}.")
    if not all(isinstance(spec, tf.TensorSpec) for spec in flat):
        raise UsageError(f"`{name}` yields ragged or sparse tensors. Pad them to dense ones.")
    sizes = {spec.shape[:1].num_elements() if spec.shape.rank != 0 else 0 for spec in flat}
    if 0 in sizes or len(sizes - {None}) > 1:
        raise UsageError(f"`{name}` yields single examples. Batch it, as for `fit`.")
