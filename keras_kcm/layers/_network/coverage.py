"""How much of the input a map covers. By its shape, half the size may be a stride or a crop.

The shifted axes are followed through the graph, each with the share of the input that it covers.
Convolutions without padding, slices and gathers cut places off, and padding adds some. Whatever
else changes an axis's size rescales it. A share of NaN marks an axis that is not a shifted one,
and infinity one whose extent is unknown.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from keras_kcm.layers._network import sizes
from keras_kcm.layers._network.axes import through_slice
from keras_kcm.layers._network.trace import READ_NO_VALUES, Trace, kind

_WINDOWS = {"AvgPool", "AvgPool3D", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "MaxPool"}
_WINDOWS |= {"Dilation2D", "ExtractImagePatches", "MaxPool3D", "MaxPoolWithArgmax"}
_TRANSPOSED = {"Conv2DBackpropInput", "Conv3DBackpropInputV2"}
_DILATED = {"Cast", "ExpandDims", "Squeeze", *_WINDOWS}  # From SpaceToBatchND to BatchToSpaceND.
_CUTS = {"ConcatV2", "MirrorPad", "Pad", "PadV2", "Slice", "Split", "SplitV"}
# These may take any part of a map, whatever their shapes are.
_OPAQUE = {"CropAndResize", "EagerPyFunc", "ImageProjectiveTransformV3", "PyFunc"}
_OPAQUE |= {"PyFuncStateless", "XlaCallModule"}


@dataclass(frozen=True)
class _Tensor:
    """`gone` is the share of the axes that it has lost, as a step of a loop has lost time."""

    known: sizes.Known
    shares: Sequence[float] = ()
    gone: float = np.nan

    @property
    def dims(self) -> np.ndarray:
        return np.array(list(self.known.shape) if self.known.shape.rank else [], float)

    @property
    def value(self) -> np.ndarray | None:
        return self.known.numpy() if isinstance(self.known, tf.Tensor) else None


def of_outputs(trace: Trace, shifted: Sequence[Collection[int]]) -> list[float]:
    """For each, the share along its worst axis, by the best way through the network.

    Args:
        shifted: Those axes of each input.
    """
    seen = {
        id(x): _Tensor(sizes.spec_of(x), [1 if a in axes else np.nan for a in range(x.shape.rank)])
        for x, axes in zip(trace.inputs, shifted, strict=True)
        if axes and x is not None
    }
    starts = [np.array(x.shares) for x in seen.values()]
    if starts:
        _follow(trace, trace.graph, seen)

    def share(y: tf.Tensor) -> float:
        own = np.array(seen[id(y)].shares if id(y) in seen else [])
        # With the input's axes, it has places where that has them, whatever its channels came from.
        own = next((own * start for start in starts if len(start) == len(own)), own)
        return _worst([*own, 1.0])

    return list(map(share, trace.outputs))


def _worst(shares: Iterable[float]) -> float:
    return max((s for s in shares if not np.isnan(s)), key=_error, default=np.nan)


def _best(shares: Iterable[float]) -> float:
    return min((s for s in shares if not np.isnan(s)), key=_error, default=np.nan)


def _error(share: float) -> float:
    return abs(np.log(share)) if share else np.inf


def _follow(trace: Trace, graph: tf.Graph, seen: dict[int, _Tensor]) -> None:
    """Adds every tensor of `graph` to `seen`, by its `id`."""
    for op in graph.get_operations():
        inputs = [seen.get(id(x)) or _Tensor(sizes.spec_of(x)) for x in op.inputs]
        if trace.bodies(op):
            outputs = _called(trace, op, inputs)
        elif op.type == "IdentityN":
            outputs = inputs
        else:
            known = sizes.inferred(op, [x.known for x in inputs])
            if op.type == "BatchToSpaceND":  # A dilated convolution is taken as one step.
                *_, start = trace.history(op.inputs[0], _DILATED)
                inputs = [seen[id(x)] for x in start.op.inputs[:1] if id(x) in seen]
            outputs = _made(op, inputs, known)
        for y, found in zip(op.outputs, outputs, strict=False):
            seen.setdefault(id(y), found)


def _called(trace: Trace, op: tf.Operation, inputs: list[_Tensor]) -> list[_Tensor]:
    """Of a function, a loop's one step, or the worse of the branches that may run."""
    bodies, each = trace.bodies(op), []
    if kind(op) == "If" and inputs[0].value is not None:
        bodies = [bodies[0 if inputs[0].value else 1]]
    if kind(op) == "While":  # Its values hold for the first step alone, and its steps are its own.
        inputs = [_Tensor(sizes.spec_of(x.known), x.shares) for x in inputs]
    for body in bodies:
        given = inputs[len(inputs) - len(body.inputs) :]
        seen = dict(zip(map(id, body.inputs), given, strict=True))
        _follow(trace, body, seen)
        each.append([seen[id(y)] for y in body.outputs])
    return [
        max(ways, key=lambda y: np.nan_to_num(_error(_worst(y.shares)), nan=-1))
        for ways in zip(*each, strict=True)
    ]


def _made(op: tf.Operation, inputs: list[_Tensor], known: list[sizes.Known]) -> list[_Tensor]:
    outputs = list(map(_Tensor, known))
    sources = [i for i, x in enumerate(inputs) if not np.isnan([*x.shares, x.gone]).all()]
    if not sources or op.type in READ_NO_VALUES:
        return outputs

    def made(y: _Tensor) -> _Tensor:
        ways = [_carried(op, inputs, index, y.dims) for index in sources]
        shares = np.array([_best(own) for own in zip(*(way[:-1] for way in ways), strict=False)])
        shares[np.flatnonzero(y.dims == 1)] = np.nan
        return _Tensor(y.known, list(shares), _best(way[-1] for way in ways))

    return list(map(made, outputs))


def _carried(op: tf.Operation, inputs: list[_Tensor], index: int, after: np.ndarray) -> list[float]:
    """The shares of an output of sizes `after`, by way of one input; last, that of lost axes."""
    x = inputs[index]
    shares, before = np.array(x.shares, float), x.dims
    if op.type in _OPAQUE or kind(op) == "Case":
        return [*(shares * np.inf if len(before) == len(after) else [np.inf] * len(after)), np.inf]
    # A loop keeps its steps in a list, whose shares are those of the steps stacked.
    if op.type == "TensorListGetItem" and len(shares) == len(after) + 1:
        return [*shares[1:], _worst([shares[0], x.gone])]
    if op.type == "TensorListSetItem" and index == 2:
        return [x.gone, *shares, x.gone]
    if op.outputs[0].dtype == tf.variant or (not len(before) and len(shares) == len(after)):
        return [*shares, x.gone]
    if x.known.shape.rank is None or x.known.dtype == tf.variant:
        return [_worst([*shares, x.gone])] * (len(after) + 1)
    if op.type == "Transpose" and inputs[1].value is not None:
        return [*shares[inputs[1].value], x.gone]
    if op.type in ("ExpandDims", "Reshape", "Squeeze") and before.prod() == after.prod():
        old, new = np.cumprod([1, *before]), np.cumprod([1, *after])
        overlap = np.maximum.outer(new[:-1], old[:-1]) < np.minimum.outer(new[1:], old[1:])
        return [*(_worst(shares[row]) for row in overlap), x.gone]
    if op.type == "StridedSlice":
        return _sliced(op, x, inputs[3].value, after)
    if not len(before):
        return [np.nan] * (len(after) + 1)
    if len(before) != len(after) or op.type in ("Einsum", "Reshape", "Transpose"):
        return _by_size(x, after, op.type)
    if "MatMul" in op.type:  # The other factor gives that axis.
        shares[-1 - index] = np.nan
    steps = _steps(op, inputs, index, after)
    return [*(shares if steps is None else shares * _kept(before, after, steps)), x.gone]


def _kept(before: np.ndarray, after: np.ndarray, steps: np.ndarray | float) -> np.ndarray:
    return steps * np.nan_to_num(after / before, nan=np.inf)


def _steps(
    op: tf.Operation, inputs: list[_Tensor], index: int, after: np.ndarray
) -> np.ndarray | None:
    """How far apart the places are that it takes along each axis. None if it cuts none off."""
    steps = np.ones(len(after))
    if op.type in _WINDOWS | _TRANSPOSED:
        steps = np.array(op.get_attr("strides"), float) ** (-1 if op.type in _TRANSPOSED else 1)
        steps[1 if op.node_def.attr["data_format"].s.startswith(b"NC") else -1] = np.nan
    elif op.type == "BatchToSpaceND":
        steps[-1] = np.nan
    elif op.type == "ScaleAndTranslate" and (scale := inputs[2].value) is not None:
        steps[1:3] = 1 / scale
    elif op.type == "GatherV2" and index == 0 and (places := inputs[1].value) is not None:
        at, axis = np.unique(places), inputs[2].value
        steps[axis] = (np.ptp(at) + min(np.diff(at), default=1)) / after[axis]
    elif op.type not in _CUTS:  # Places that the data choose for a gather are no fixed crop.
        return None
    return steps


def _sliced(
    op: tf.Operation, x: _Tensor, steps: np.ndarray | None, after: np.ndarray
) -> list[float]:
    if steps is None:
        return [np.inf] * (len(after) + 1)
    shares, gone = [np.nan] * len(after), []
    for axis, (entry, written) in enumerate(through_slice(op, len(x.shares))):
        if written is None:
            gone.append(x.shares[axis])
        else:
            step = 1 if entry is None else abs(steps[entry])
            shares[written] = x.shares[axis] * float(_kept(x.dims[axis], after[written], step))
    return [*shares, _worst([*gone, x.gone])]


def _by_size(x: _Tensor, after: np.ndarray, made_by: str) -> list[float]:
    """An axis is taken for the one of its size in its place, or else for any other of its size."""
    shares, alike = np.array(x.shares), np.equal.outer(after, x.dims)
    for axis in np.flatnonzero(alike.diagonal()):
        alike[axis], alike[:, axis], alike[axis, axis] = False, False, True
    lost = _worst(shares[~alike.any(0)])
    other = {"Pack": x.gone, "Einsum": np.nan}.get(made_by, lost)
    return [*(_worst(shares[row]) if row.any() else other for row in alike), _worst([lost, x.gone])]
