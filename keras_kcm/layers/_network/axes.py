"""For each operation that is known to treat rows alone, the axis on which it leaves them."""

import itertools
import string
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

_ELEMENTWISE = set(
    """
    Abs Acos Acosh Add AddN AddV2 Angle Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor
    Bucketize Cast Ceil CheckNumerics ClipByValue Complex ComplexAbs Cos Cosh Digamma Div DivNoNan
    Elu EnsureShape Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual
    Identity Imag IsFinite IsInf IsNan LeakyRelu Less LessEqual Lgamma Log Log1p LogicalAnd
    LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow Real RealDiv
    Reciprocal Relu Relu6 Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign
    Bitcast Sqrt Square SquaredDifference StopGradient Sub Tan Tanh Xdivy Xlog1py Xlogy ZerosLike
    """.split()  # noqa: SIM905
)
# These take the batch as the first axis of one input. A dilation is between the two last.
_BATCHED = set(
    """
    AdjustContrastv2 AdjustHue AdjustSaturation AvgPool AvgPool3D BiasAdd Conv2D Conv3D
    DepthToSpace DepthwiseConv2dNative ExtractImagePatches FusedBatchNormV3 LRN MaxPool MaxPool3D
    ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate SpaceToDepth
    SpaceToBatchND BatchToSpaceND
    """.split()  # noqa: SIM905
)
SIZED = {"Conv2DBackpropInput", "Conv3DBackpropInputV2", "Slice"}  # These are told the batch size.
_REDUCTIONS = {
    "All",
    "Any",
    "ArgMax",
    "ArgMin",
    "EuclideanNorm",
    "Max",
    "Mean",
    "Min",
    "Prod",
    "Sum",
}
# By type, how many of the last axes it works on.
_ON_LAST = dict.fromkeys(("HSVToRGB", "LogSoftmax", "RFFT", "RGBToHSV", "Softmax", "TopKV2"), 1)
_ON_LAST["MatrixBandPart"] = 2
# By type, the input that names the axes that it works on.
_ALONG = {"ConcatV2": -1, "Cumprod": 1, "Cumsum": 1, "ReverseV2": 1, "Roll": 2, "Split": 0}
_ALONG["SplitV"] = 2

Value = Callable[[int], np.ndarray]


class MixesRows(Exception):
    """An operation combines the rows of a batch."""


def after(op: tf.Operation, positions: Sequence[int | None], value: Value) -> int:
    """The rows' axis in the outputs, from that in each input. `value` reads a constant input.

    Raises:
        MixesRows: If the operation is known to combine rows.
        LookupError: If it is not known to keep them apart.
    """
    name = op.type
    if name in _ELEMENTWISE:
        return _broadcast(op, positions)
    if name in ("Einsum", "MatMul") or name.startswith("BatchMatMul"):
        return _product(op, positions)
    if name in ("GatherV2", "ResourceGather"):
        return _gathered(op, positions, value)
    source, axis = next((i, axis) for i, axis in enumerate(positions) if axis is not None)
    if name.startswith("TensorList"):
        return _listed(op, positions, axis)
    is_joined = name in ("ConcatV2", "Pack")
    others = positions[: op.get_attr("N")] if is_joined else positions[source + 1 :]
    _require(all(other == (axis if is_joined else None) for other in others))
    rank = len(op.inputs[source].shape)
    if name in _BATCHED | SIZED - {"Slice"}:
        _apart(name != "FusedBatchNormV3" or not op.get_attr("is_training"))
        _require(axis == 0 and source == (2 if name in SIZED else 0))
        return 0
    _require(source == int(name == "Split"))
    if name in _REDUCTIONS:
        reduced = set(np.ravel(_axes(value(1), rank)))
        _apart(axis not in reduced)
        is_kept = not name.startswith("Arg") and op.get_attr("keep_dims")
        return axis if is_kept else axis - sum(other < axis for other in reduced)
    if name in _ON_LAST:
        _apart(axis < rank - _ON_LAST[name])
    elif name in _ALONG:
        _require(axis not in np.ravel(_axes(value(_ALONG[name]), rank)))
    elif name in ("MirrorPad", "Pad", "PadV2"):
        _require(not value(1)[axis].any())
    elif name == "Slice":
        _require(value(1)[axis] == 0 and op.outputs[0].shape[axis] is None and value(2)[axis] < 0)
    else:
        return _moved(op, axis, rank, value)
    return axis


def _moved(op: tf.Operation, axis: int, rank: int, value: Value) -> int:
    """After an operation that adds, drops or reorders other axes."""
    if op.type == "Transpose":
        return list(_axes(value(1), rank)).index(axis)
    if op.type == "StridedSlice":
        return _sliced(op, axis, rank, value)
    if op.type in ("ExpandDims", "OneHot", "Pack"):
        added = value(1).item() if op.type == "ExpandDims" else op.get_attr("axis")
        return axis + int(_axes(added, rank + 1) <= axis)
    dropped = np.ravel(op.get_attr({"Squeeze": "squeeze_dims", "Unpack": "axis"}[op.type]))
    _require(dropped.size > 0 and axis not in _axes(dropped, rank))
    return axis - int(np.sum(_axes(dropped, rank) < axis))


def _broadcast(op: tf.Operation, positions: Sequence[int | None]) -> int:
    if len(positions) == 1 and positions[0] is not None:
        return positions[0]
    pairs = list(zip(op.inputs, positions, strict=True))
    from_end = {axis - len(x.shape) for x, axis in pairs if axis is not None}
    _apart(len(from_end) == 1)
    (last,) = from_end
    _require(all(len(x.shape) < -last or x.shape[last] == 1 for x, axis in pairs if axis is None))
    return max(len(x.shape) for x in op.inputs) + last


def _product(op: tf.Operation, positions: Sequence[int | None]) -> int:
    if op.type == "Einsum":
        equation = op.get_attr("equation").decode()
    else:
        flips = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        a, b = (pair[:: -1 if op.get_attr(f) else 1] for pair, f in zip(("ij", "jk"), flips))  # noqa: B905
        equation = f"...{a},...{b}->...ik"

    def labels(term: str, x: tf.Tensor) -> str:  # The axes of an ellipsis count from its end.
        return term.replace("...", string.digits[: len(x.shape) - len(term) + 3][::-1])

    terms, result = equation.split("->")
    operands = list(
        zip(map(labels, terms.split(","), op.inputs), op.inputs, positions, strict=True)
    )
    found = {term[axis] for term, _, axis in operands if axis is not None}
    result = labels(result, op.outputs[0])
    _apart(len(found) == 1 and (label := min(found)) in result)
    for term, x, axis in operands:
        _require(all(i == axis or x.shape[i] == 1 for i, own in enumerate(term) if own == label))
    return result.index(label)


def _gathered(op: tf.Operation, positions: Sequence[int | None], value: Value) -> int:
    table, indices, shared = *positions[:2], op.get_attr("batch_dims")
    along = int(_axes(value(2), len(op.inputs[0].shape))) if op.type == "GatherV2" else 0
    if table is None:
        _require(indices is not None and not shared)
        return along + (indices or 0)
    _require(table == indices and table < shared if indices is not None else not shared)
    _require(table != along)
    return table if table < along else table + len(op.inputs[1].shape) - 1


def _listed(op: tf.Operation, positions: Sequence[int | None], axis: int) -> int:
    """A loop's list holds the rows on the axis on which each of its items does."""
    _require(positions[1] is None and {*positions} <= {axis, None})
    step = {"FromTensor": -1, "GetItem": 0, "SetItem": 0, "Stack": 1}[op.type[len("TensorList") :]]
    _require(axis + step >= 0)
    return axis + step


def _sliced(op: tf.Operation, axis: int, rank: int, value: Value) -> int:
    entry, written = through_slice(op, rank)[axis]
    if entry is not None:
        is_whole = (op.get_attr("begin_mask") & op.get_attr("end_mask")) >> entry & 1
        _require(is_whole and written is not None and value(3)[entry] == 1)
    return written or 0


def through_slice(op: tf.Operation, rank: int) -> list[tuple[int | None, int | None]]:
    """For each axis of a `StridedSlice`'s input, its entry in the index and its axis in the output.

    The first is None if the index does not name it, and the second if one place of it is taken.
    """
    dots, new, one = (op.get_attr(f"{n}_mask") for n in ("ellipsis", "new_axis", "shrink_axis"))
    count, written = op.inputs[1].shape[0], itertools.count()
    found: list[tuple[int | None, int | None]] = []
    for entry in range(count):
        if dots >> entry & 1:
            found += [(None, next(written)) for _ in range(rank - count + 1 + new.bit_count())]
        elif new >> entry & 1:
            next(written)
        else:
            found.append((entry, None if one >> entry & 1 else next(written)))
    return found + [(None, next(written)) for _ in range(rank - len(found))]


def _axes(axes: np.ndarray | int, rank: int) -> np.ndarray:
    return np.arange(rank)[axes]


def _require(condition: bool) -> None:
    if not condition:
        raise LookupError("The operation may read other rows.")


def _apart(condition: bool) -> None:
    if not condition:
        raise MixesRows
