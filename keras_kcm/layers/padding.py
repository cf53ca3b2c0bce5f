"""Where an input is padding that a `Masking` layer will look for, and so must be left as it is."""

from dataclasses import dataclass

import keras
import tensorflow as tf

from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.types import Tensors
from keras_kcm.layers.dataflow import Dataflow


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
