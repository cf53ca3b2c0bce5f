"""What has to be known of a network before it is run on noisy or mixed inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import keras
import tensorflow as tf

from keras_kcm._core import graphs
from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.types import Tensors
from keras_kcm.layers import dataflow, padding, precision, probabilities
from keras_kcm.layers.inspection import is_stock
from keras_kcm.layers.reusable import Reusable

# The operations of `tf.random` that keep a seed of their own.
_UNREPEATABLE = ("Random", "TruncatedNormal", "Multinomial", "ParameterizedTruncated", "Rng")


@dataclass(frozen=True)
class Survey:
    """The facts about one network in one mode.

    Attributes:
        padding: For each input, what marks its padding.
        masks: For each input, the positions of the inputs that mask it.
        class_axes: By position, the outputs that are probabilities with logits attached.
        in_float32: The 16-bit layers that have to compute in float32 for the noise to survive.
        output_dtypes: By position, the dtypes that the outputs have without that.
        unrepeatable: What the network does that a second pass could not repeat, if anything.
    """

    padding: list[padding.Padding | None]
    masks: list[list[int]]
    class_axes: dict[int, probabilities.ClassAxes]
    in_float32: list[keras.Layer]
    output_dtypes: dict[int, tf.DType]
    unrepeatable: str | None


class Surveyor:
    """Surveys a network once for each mode and precision."""

    def __init__(self, network: keras.Layer, noisy: Sequence[bool]) -> None:
        self._network, self._noisy = network, noisy
        self._surveys: dict[object, Survey] = {}

    def __call__(self, inputs: Tensors, training: bool) -> Survey:
        layers, flat = all_layers(self._network), keras.tree.flatten(inputs)
        mode = (
            training,
            tuple(map(id, precision.narrow_layers(layers))),
            tuple(layer.trainable for layer in layers),
            tuple(x is None for x in flat),
        )
        # A trace that failed may have failed on these shapes only.
        failed = (mode, tuple(None if x is None else str(x.shape) for x in flat))
        if known := self._surveys.get(mode) or self._surveys.get(failed):
            return known
        flow = dataflow.trace(self._network, inputs, training)
        with tf.init_scope():
            survey = self._survey(flow, inputs, training)
        self._surveys[mode if flow else failed] = survey
        return survey

    def _survey(self, flow: dataflow.Dataflow | None, inputs: Tensors, training: bool) -> Survey:
        layers = all_layers(self._network)
        narrow, pads = precision.narrow_layers(layers), padding.find(self._network, inputs, flow)
        if flow is None:
            return Survey(pads, [[] for _ in pads], {}, narrow, {}, None)
        outputs = {i: y for i, y in enumerate(flow.outputs) if isinstance(y, tf.Tensor)}
        axes = {i: probabilities.traced_class_axes(flow, y) for i, y in outputs.items()}
        return Survey(
            pads,
            padding.given_masks(flow),
            {index: found for index, found in axes.items() if found is not None},
            self._widened(flow, inputs, training, narrow),
            {index: y.dtype for index, y in outputs.items()},
            None if all(map(is_stock, layers)) else _unrepeatable(flow, layers),
        )

    def _widened(
        self, flow: dataflow.Dataflow, inputs: Tensors, training: bool, narrow: list[keras.Layer]
    ) -> list[keras.Layer]:
        if not narrow:
            return []
        noisy = [x for x, has_noise in zip(flow.inputs, self._noisy, strict=True) if has_noise]
        entries = precision.narrow_layers(precision.entry_layers(flow, noisy))
        with precision.in_float32(entries):
            # Custom code may add a tensor that is now float32 to one that is not.
            runs = not entries or dataflow.trace(self._network, inputs, training)
        return entries if runs else narrow


def _unrepeatable(flow: dataflow.Dataflow, layers: list[keras.Layer]) -> str | None:
    types = graphs.operation_types(flow.graph)
    if any(name.startswith(_UNREPEATABLE) for name in types):
        return "draws from `tf.random`. Use `keras.random` with a `keras.random.SeedGenerator`"
    if graphs.writes_variables(types) and not any(isinstance(part, Reusable) for part in layers):
        return (
            "assigns to a `tf.Variable`. Make that with `add_weight`, or load a SavedModel with "
            "`kcm.layers.Reusable`"
        )
    return None
