"""How much of the input a map covers. By its shape, half the size may be a stride or a crop.

Convolutions without padding, slices and gathers cut places off, and padding adds some. Whatever
else changes a map's size rescales it. Spatial axes count from the last, so that a rank may change.
"""

import contextlib

import numpy as np
import tensorflow as tf

from keras_kcm._core.images import has_spatial_axes
from keras_kcm.layers._network.trace import Trace

_AXES = 3
_WINDOWS = {"AvgPool", "AvgPool3D", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "MaxPool"}
_WINDOWS |= {"ExtractImagePatches", "MaxPool3D"}
_TRANSPOSED = {"Conv2DBackpropInput", "Conv3DBackpropInputV2"}
_BLOCKS = {"SpaceToBatchND": 1, "BatchToSpaceND": -1}  # A dilated convolution lies between them.
_CUTS = {"ConcatV2", "MirrorPad", "Pad", "PadV2", "Slice", "StridedSlice"}
_CUTS |= {"GatherV2", "Split", "SplitV"}
_STRIDED = _WINDOWS | _TRANSPOSED
_KNOWN = _STRIDED | _BLOCKS.keys() | _CUTS
# These may take any part of a map, whatever their shapes are.
_OPAQUE = {
    "CropAndResize",
    "EagerPyFunc",
    "ImageProjectiveTransformV3",
    "PyFunc",
    "PyFuncStateless",
}


def of_outputs(trace: Trace, places: dict[int, slice]) -> list[float]:
    """For each, the share along its worst axis, by the best way through the network.

    1 is whole, and infinity is unknown.

    Args:
        places: By rank, the spatial axes of a tensor, where its channels are not last.
    """
    maps = (x for x in trace.inputs if x is not None and has_spatial_axes(x.shape))
    known = {id(x): np.ones(_AXES) for x in maps}

    def share(x: tf.Tensor) -> np.ndarray | None:
        *_, source = trace.history(x, ())
        return known.get(id(source))

    for op in trace.operations:
        sources = [(x, own) for x in op.inputs if (own := share(x)) is not None]
        for y in op.outputs:
            found = [own * _kept(trace, x, y, places) for x, own in sources if _is_a_map(y, x)]
            if found:
                known[id(y)] = np.array([min(way, key=_error) for way in np.transpose(found)])
    return [
        1.0 if own is None else float(max(own, key=_error)) for own in map(share, trace.outputs)
    ]


def _error(share: float) -> float:
    return abs(np.log(share))


def _is_a_map(y: tf.Tensor, source: tf.Tensor) -> bool:
    """It may be flattened, but not pooled to a vector."""
    is_whole = y.shape.num_elements() == source.shape.num_elements()
    return y.dtype.is_floating and (y.shape.rank is None or has_spatial_axes(y.shape) or is_whole)


def _kept(trace: Trace, x: tf.Tensor, y: tf.Tensor, places: dict[int, slice]) -> np.ndarray:
    """The extent of `y` over that of `x`, from which one operation makes it."""
    op, rank = y.op, x.shape.rank
    if op.type in _OPAQUE:
        return np.full(_AXES, np.inf)
    if op.type not in _KNOWN or not rank or y.shape.rank != rank:
        return np.ones(_AXES)
    steps, spatial = np.ones(rank), places.get(rank, slice(1, -1))
    if op.type in _STRIDED:
        steps = np.array(op.get_attr("strides"), float) ** (-1 if op.type in _TRANSPOSED else 1)
        is_first = op.node_def.attr["data_format"].s.startswith(b"NC")
        spatial = slice(2, None) if is_first else slice(1, -1)
    elif op.type in _BLOCKS:
        block = tf.get_static_value(op.inputs[1])
        steps[1 : 1 + len(block)] = np.array(block, float) ** _BLOCKS[op.type]
    elif op.type == "StridedSlice":
        given = np.abs(tf.get_static_value(op.inputs[3]))
        mask = op.get_attr("ellipsis_mask")
        at = mask.bit_length() if mask else len(given)
        steps = np.insert(given, at, [1] * (rank - len(given)))
    elif op.type == "GatherV2":
        axis = tf.get_static_value(op.inputs[2])
        steps[axis] = (x.shape[axis] or 1) / (y.shape[axis] or 1)
        with contextlib.suppress(ValueError):  # Places that the data choose are no fixed crop.
            at = np.unique(trace.evaluate(op.inputs[1], {}))
            steps[axis] = (np.ptp(at) + np.diff(at).min()) / (y.shape[axis] or 1)
    ratios = [b * step / a if a and b else 1 for a, b, step in zip(x.shape, y.shape, steps)]  # noqa: B905
    return np.array([*[1] * _AXES, *ratios[spatial]][-_AXES:])
