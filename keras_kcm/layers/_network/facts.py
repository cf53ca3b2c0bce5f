"""What has to be known of a network before it is run on noisy, mixed or attacked inputs."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core import graphs
from keras_kcm._core.types import Specs, Tensors
from keras_kcm.layers._draws.pairing import to_rank
from keras_kcm.layers._draws.probabilities import ClassAxes
from keras_kcm.layers._network import indices, outputs, padding, precision, rows, tf32
from keras_kcm.layers._network.inputs import is_keras, is_stateful
from keras_kcm.layers._network.padding import Padding
from keras_kcm.layers._network.rows import Rows
from keras_kcm.layers._network.trace import Trace
from keras_kcm.layers.reusable import Reusable

# The operations of `tf.random` that keep a seed of their own.
_OWN_SEEDS = ("Random", "TruncatedNormal", "Multinomial", "ParameterizedTruncated", "Rng")
DRAWS = "draws from `tf.random`. Use `keras.random` with a `keras.random.SeedGenerator`"


@dataclass(frozen=True)
class Facts:
    """About one network in one mode. Lists are by input, and dicts by output, both flattened.

    Attributes:
        discrete: Whether it is read as indices, flags or text: one bool, or one for each column.
        padding: What marks its padding.
        masks: The positions of the inputs that mask it.
        uncentred: Whether it reaches a kernel with nothing subtracted.
        in_float32: The 16-bit layers that have to compute in float32 for noise to survive.
        output_dtypes: Those that the outputs have without that.
        class_axes: Of the outputs that are probabilities with logits attached.
        activations: `"softmax"`, `"sigmoid"`, `"linear"` or None.
        flattened: The positions of the outputs that are maps with their axes merged.
        rows: What a row's output depends on.
        width: The most values for one row in any tensor, as far as their shapes are known.
        is_random: Whether it draws random numbers.
        unrepeatable: What it does that a second pass could not repeat, if anything.
        is_traced: False if it runs only eagerly.
        is_provisional: True if it could neither be traced nor run on made-up inputs, so that its
            indices are not known until real inputs come.
        takes_any_batch: False if it works for one batch size only.
    """

    discrete: list[np.ndarray]
    padding: list[Padding | None]
    masks: list[list[int]]
    uncentred: list[bool]
    in_float32: list[keras.Layer]
    output_dtypes: dict[int, tf.DType]
    class_axes: dict[int, ClassAxes] = field(default_factory=dict)
    activations: dict[int, str | None] = field(default_factory=dict)
    flattened: frozenset[int] = frozenset()
    rows: Rows = Rows.UNKNOWN
    width: int = 1
    is_random: bool = False
    unrepeatable: str | None = None
    is_traced: bool = False
    is_provisional: bool = False
    takes_any_batch: bool = False

    def fit(self, inputs: list[Tensors]) -> bool:
        """Whether the columns that they single out are those of these flattened inputs."""
        pairs = zip(inputs, self.discrete, strict=True)
        return all(flags.size == x.shape[-1] for x, flags in pairs if flags.ndim)

    def padded(self, index: int, inputs: list[Tensors]) -> tf.Tensor | None:
        """True where one of the flattened inputs is padding, if it can be. It broadcasts."""
        x, own = inputs[index], self.padding[index]
        steps = [padding.marked_by(inputs[mask], x) for mask in self.masks[index]]
        found = [to_rank(marked, len(x.shape)) for marked in steps if marked is not None]
        found += [] if own is None else [own.of(x)]
        return functools.reduce(tf.logical_or, found) if found else None

    def require_known(self, name: str) -> None:
        """Call it once the network has run, so that a fault of its own is reported first."""
        if self.is_provisional:
            raise ValueError(
                f"'{name}' can neither be traced nor run apart from this graph, so where it reads "
                "indices or padding is unknown. Make its `call` work in a plain `tf.function`."
            )


def from_a_trace(
    function: Callable[[Tensors], Tensors],
    layers: Sequence[keras.Layer],
    trace: Trace,
    specs: Specs,
    noisy: Sequence[bool],
) -> Facts:
    """`trace` is that of `function` on `specs`. Call it in the thread that made that."""
    discrete = [
        np.array(not is_quantity(spec))
        if x is None or not x.dtype.is_floating
        else indices.read_as_indices(trace, x)
        for x, spec in zip(trace.inputs, keras.tree.flatten(specs), strict=True)
    ]
    quantities = [None if np.all(d) else x for x, d in zip(trace.inputs, discrete, strict=True)]
    dense = {i: y for i, y in enumerate(trace.outputs) if isinstance(y, tf.Tensor)}
    axes = {i: outputs.class_axes(trace, y) for i, y in dense.items()}
    types = {op.type for op in trace.operations}
    batched = [x for x in (*trace.inputs, *dense.values()) if x is not None and x.shape.rank]
    takes_any_batch = not is_stateful(layers) and all(x.shape[0] is None for x in batched)
    sources = [x for x, has_noise in zip(trace.inputs, noisy, strict=True) if has_noise]
    reach = rows.read(trace) if takes_any_batch else Rows.MIXED
    is_custom = not layers or not all(map(is_keras, layers))
    if reach is Rows.ALONE and is_custom and rows.counts_in_python(function, specs, trace):
        reach = Rows.MIXED
    return Facts(
        discrete=discrete,
        padding=[None if x is None else padding.find(trace, x) for x in quantities],
        masks=padding.given_masks(trace, discrete),
        uncentred=[x is not None and tf32.reaches_a_kernel(trace, x) for x in quantities],
        in_float32=_widened(function, layers, trace, specs, sources),
        output_dtypes={index: y.dtype for index, y in dense.items()},
        class_axes={index: found for index, found in axes.items() if found is not None},
        activations={index: outputs.activation(trace, y) for index, y in dense.items()},
        flattened=frozenset(i for i, y in dense.items() if outputs.unflattened(trace, y)),
        rows=reach,
        width=_width(trace),
        is_random=any("Random" in name or name.endswith("Multinomial") for name in types),
        unrepeatable=_unrepeatable(types, layers),
        is_traced=True,
        takes_any_batch=takes_any_batch,
    )


def is_quantity(spec: Specs) -> bool:
    """By its dtype alone. Bytes are an image's, and an input that is left out counts as one."""
    return spec is None or tf.as_dtype(spec.dtype).is_floating or spec.dtype == "uint8"


def _widened(
    function: Callable[[Tensors], Tensors],
    layers: Sequence[keras.Layer],
    trace: Trace,
    specs: Specs,
    noisy: list[tf.Tensor | None],
) -> list[keras.Layer]:
    narrow = precision.narrow_layers(layers)
    entries = precision.narrow_layers(precision.entry_layers(trace, noisy)) if narrow else []
    try:
        with precision.in_float32(entries):
            if entries:
                Trace(function, specs)
    except Exception:  # Custom code may add a tensor that is now float32 to one that is not.
        return narrow
    return entries


def _width(trace: Trace) -> int:
    shapes = (y.shape for op in trace.operations for y in op.outputs if y.shape.rank)
    return max((math.prod(filter(None, s)) for s in shapes if not s.is_fully_defined()), default=1)


def _unrepeatable(types: set[str], layers: Sequence[keras.Layer]) -> str | None:
    if any(name.startswith(_OWN_SEEDS) for name in types):
        return DRAWS
    if graphs.writes_variables(types) and not any(isinstance(part, Reusable) for part in layers):
        return (
            "assigns to a `tf.Variable`. Make that with `add_weight`, or load a SavedModel with "
            "`kcm.layers.Reusable`"
        )
    return None
