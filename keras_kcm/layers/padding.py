"""Where an input is padding, for a `Masking` layer or a mask argument, and must be left alone."""

from dataclasses import dataclass

import keras
import tensorflow as tf

from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.types import Tensors
from keras_kcm.layers.dataflow import Dataflow
from keras_kcm.layers.inspection import is_stock


@dataclass(frozen=True)
class Padding:
    """What marks padding in one input.

    Attributes:
        values: The values that padding may have.
        by_timestep: Padding fills the last axis. Otherwise the input is rearranged before it is
            masked, and any entry with one of the values may be padding.
    """

    values: tuple[float, ...]
    by_timestep: bool

    def of(self, x: tf.Tensor) -> tf.Tensor:
        """True at padding, in a shape that broadcasts against `x`."""
        found = [x == tf.cast(value, x.dtype) for value in self.values]
        if self.by_timestep:
            found = [tf.reduce_all(equal, -1, keepdims=True) for equal in found]
        return tf.reduce_any(found, 0)


def masking_layers(layer: keras.Layer) -> list[keras.layers.Masking]:
    return [part for part in all_layers(layer) if isinstance(part, keras.layers.Masking)]


def find(network: keras.Layer, inputs: Tensors, flow: Dataflow | None) -> list[Padding | None]:
    """For each input, its padding; None if it reaches no `Masking` layer."""
    flat, masks = keras.tree.flatten(inputs), masking_layers(network)
    if not masks:
        return [None] * len(flat)
    if flow is None or any(mask in flow.nested and not _wrapper(flow, mask) for mask in masks):
        anywhere = Padding(tuple(mask.mask_value for mask in masks), by_timestep=True)
        return [anywhere if x is not None and len(x.shape) > 2 else None for x in flat]
    return [None if x is None else _padding(flow, x) for x in flow.inputs]


def _wrapper(flow: Dataflow, mask: keras.layers.Masking) -> bool:
    wrappers = (call.layer for call in flow.calls if isinstance(call.layer, keras.layers.Wrapper))
    return any(mask in all_layers(wrapper) for wrapper in wrappers)


def _padding(flow: Dataflow, x: tf.Tensor) -> Padding | None:
    reached = {op.name for op in flow.reached([x])} | {x.op.name}
    values, by_timestep = [], len(x.shape) > 1
    for call in flow.calls:
        if not isinstance(call.layer, keras.layers.Masking | keras.layers.Wrapper):
            continue
        seen, masks = call.argument, masking_layers(call.layer)
        if not masks or seen.op.name not in reached:
            continue
        values += [mask.mask_value for mask in masks]
        if (seen.op.inputs[0] if seen.op.type == "Cast" else seen) is not x:
            values.append(0)  # The layers before may turn zeros into the value that is masked.
            same_steps = seen.shape[:-1].is_compatible_with(x.shape[:-1])
            by_timestep &= same_steps and (seen.shape[-1] or 0) >= (x.shape[-1] or 0)
    return Padding(tuple(values), by_timestep) if values else None


def given_masks(flow: Dataflow) -> list[list[int]]:
    """For each input, the inputs that are a mask argument of a layer that it reaches."""
    takers = {
        (index, call)
        for index, x in enumerate(flow.inputs)
        for call in flow.calls
        if x is not None and any(x is mask for mask in call.masks)
        if is_stock(call.layer) or not x.dtype.is_floating  # Custom code may add a float one.
    }

    def masks_of(x: tf.Tensor | None) -> list[int]:
        calls = {call for op in flow.reached([x]) for call in flow.owners(op)} if takers else ()
        return sorted({i for i, call in takers if call in calls and flow.inputs[i] is not x})

    return list(map(masks_of, flow.inputs))


def marked_by(mask: tf.Tensor, x: tf.Tensor) -> tf.Tensor | None:
    """True at the positions of `x` that a mask argument hides; None if it is not of `x`'s steps."""
    hidden = ~tf.cast(mask, tf.bool)
    if len(x.shape) == 3 and len(mask.shape) > 2:  # Of attention: the steps that no query sees.
        hidden = tf.reduce_all(hidden, range(1, len(mask.shape) - 1))
    if len(hidden.shape) < 2 or not hidden.shape.is_compatible_with(x.shape[: len(hidden.shape)]):
        return None
    return on_steps(hidden, tf.shape(x)[1]) if len(hidden.shape) == 2 else hidden


def on_steps(padded: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    """`(rows, steps)`: `padded` if it turns out to have that length, and otherwise all False."""
    return tf.pad(padded, [[0, 0], [0, steps]])[:, :steps] & (tf.shape(padded)[1] == steps)
