"""Runs an export beside its model, and refuses it if they answer differently."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._adapters import probes
from keras_kcm._core.errors import UsageError
from keras_kcm._core.graphs import operation_types
from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.types import Tensors

_UNSEEDED = ("NonDeterministicInts", "Random", "Multinomial", "TruncatedNormal", "Parameterized")
_REPEATS, _STANDARD_ERRORS = 16, 6
# Runtimes compute these to an absolute accuracy, however small the result is.
_APPROXIMATED = {"Sigmoid", "Tanh", "Erf", "Erfc", "Softplus", "Elu", "Selu"}


@dataclass(frozen=True)
class Tolerance:
    """How far an example's answer may be off, in root mean square, and how many may be further.

    Attributes:
        of_spread: As a share of how that output varies between examples. For integers and
            strings, the share of its values that may differ.
        of_size: And as a share of the output's size, which is what rounding depends on.
        outliers: The share of examples let off, since rounding can tip a tie either way.
    """

    of_spread: float
    of_size: float
    outliers: float


FLOAT32 = Tolerance(1e-3, 1e-5, 0.04)
HALF = Tolerance(0.05, 0.01, 0.25)
QUANTISED = Tolerance(0.5, 0.03, 0.25)


def require_agreement(
    model: keras.Layer,
    traced: Any,
    run: Callable[..., Tensors],
    examples: Tensors = None,
    *,
    function: Callable[..., Tensors] | None = None,
    calibration: list[probes.Batch] | None = None,
    tolerance: Tolerance | None = None,
    remedy: str = "Make its `call` compute the same in a `tf.function` as it does eagerly.",
) -> None:
    """Compares an export with the model's eager answers, on the CPU. The model keeps its state.

    Args:
        model: What was exported.
        traced: The concrete function that was exported.
        run: The export, as a function of its flat inputs.
        examples: The user's inputs, if any.
        function: What `traced` is a trace of. Default: the model's inference pass.
        calibration: Batches to use if there are no `examples`. Default: made-up ones.
        tolerance: Default: that of the model's own precision.
        remedy: What to do about a difference.
    """
    specs, operations = list(traced.structured_input_signature[0]), operation_types(traced.graph)
    tolerance = max(tolerance or FLOAT32, _own_tolerance(model), key=lambda t: t.of_spread)
    repeats = _REPEATS if any(name.startswith(_UNSEEDED) for name in operations) else 1
    failures: list[Exception] = []

    def original(*flat: tf.Tensor) -> Tensors:
        inputs = tf.nest.pack_sequence_as(specs, flat)
        return function(*inputs) if function else model(*inputs, training=False)

    def accepts(batch: probes.Batch) -> bool:
        try:
            return all(np.isfinite(y).any() for y in _answers(original, batch, 1).values())
        except Exception as error:  # The user's code, on inputs that may not suit it.
            failures.append(error)
            return False

    with tf.device("CPU:0"):
        with _keeping_state(model, traced):
            given = calibration if examples is None else probes.given(examples, specs)
            if given:
                groups = [list(filter(accepts, given))]
            else:
                groups = list(filter(None, probes.made_up(model, tf.nest.flatten(specs), accepts)))
        if not any(groups):
            raise UsageError(
                f"'{model.name}' gave no finite answer to the inputs that were tried, so its "
                "export cannot be checked, and nothing was written. Pass a few inputs that it "
                "takes as `examples`."
            ) from (failures[0] if failures else None)
        with _keeping_state(model, traced):
            expected = [[_answers(original, batch, repeats) for batch in g] for g in groups]
        found = [[_answers(run, batch, repeats) for batch in g] for g in groups]

    for name in expected[0][0]:
        off = np.concatenate(
            [
                _off([y[name] for y in a], [y.get(name) for y in b], tolerance, operations)
                for a, b in zip(expected, found, strict=True)
            ]
        )
        if off.mean() > tolerance.outliers:
            advice = "" if given else " If made-up inputs do not suit it, pass real `examples`."
            raise UsageError(
                f"The export differs from the model '{model.name}' in '{name}', on {off.sum()} of "
                f"{off.size} inputs, so nothing was written. {remedy}{advice}"
            )


def _own_tolerance(model: keras.Layer) -> Tolerance:
    layers = all_layers(model)
    if any(layer.quantization_mode for layer in layers):
        return QUANTISED
    return HALF if any("float16" in layer.compute_dtype for layer in layers) else FLOAT32


@contextlib.contextmanager
def _keeping_state(model: keras.Layer, traced: Any) -> Iterator[None]:
    # An exported trace holds no seeds of ours, and a model does not list Keras's global one.
    variables = [*(variable.value for variable in model.variables), *traced.variables]
    saved = [(variable, tf.identity(variable)) for variable in variables if not variable.trainable]
    try:
        yield
    finally:
        for variable, value in saved:
            variable.assign(value)


def _answers(
    function: Callable[..., Tensors], batch: probes.Batch, repeats: int
) -> dict[str, np.ndarray]:
    """Each output, by its name in a signature, as numbers of shape `(repeats, rows, ...)`."""

    def named(outputs: Tensors) -> Mapping[str, Any]:
        outputs = outputs._asdict() if hasattr(outputs, "_asdict") else outputs
        if isinstance(outputs, Mapping):
            return outputs
        return {f"output_{i}": y for i, y in enumerate(tf.nest.flatten(outputs))}

    def numbers(output: Any) -> np.ndarray:
        y = np.atleast_1d(keras.ops.convert_to_numpy(output))
        if y.dtype.kind in "OSU":
            return np.vectorize(lambda text: zlib.crc32(tf.compat.as_bytes(text)), [np.int64])(y)
        return y if y.dtype.kind in "iub" else y.astype(np.result_type(y, np.float64))

    calls = [named(function(*map(tf.constant, batch))) for _ in range(repeats)]
    return {name: np.stack([numbers(call[name]) for call in calls]) for name in calls[0]}


@np.errstate(all="ignore")
def _off(
    expected: list[np.ndarray], found: list[Any], tolerance: Tolerance, operations: set[str]
) -> np.ndarray:
    """Which examples are answered differently, given one output for each batch of one range."""
    if [y.shape for y in expected] != list(map(np.shape, found)):
        return np.ones(sum(y.shape[1] for y in expected), bool)
    is_discrete = expected[0].dtype.kind in "iub"
    floor = 1e-6 if operations & _APPROXIMATED else 0.0
    is_softmax = "Softmax" in operations and np.allclose(expected[0].sum(-1), 1) and not is_discrete
    if is_softmax and tolerance is FLOAT32:  # Where it is saturated, only its logarithm varies.
        expected, found = ([np.log(np.maximum(y, 1e-30)) for y in ys] for ys in (expected, found))
        floor += tolerance.of_size  # Rounding by a share of a value shifts its logarithm by that.

    alike = np.concatenate([y.mean(0) for y in expected if y.shape[2:] == expected[0].shape[2:]])
    alike = np.ma.masked_invalid(alike.reshape(len(alike), -1))
    spread = _rms(alike.std(0).compressed())
    # A constant, such as a masked logit, says nothing of the size of the others.
    size = _rms((alike[:, alike.ptp(0).filled(0) > 0] if spread else alike).compressed())

    def off(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        chance = _STANDARD_ERRORS * np.sqrt((a.var(0) + b.var(0)) / max(len(a) - 1, 1))
        a, b = a.mean(0), b.mean(0)
        slack = chance + (
            0 if is_discrete else floor + tolerance.of_size * np.maximum(abs(a), size)
        )
        excess = np.where(np.isfinite(a), np.maximum(abs(a - b) - slack, 0), 0).reshape(len(a), -1)
        if is_discrete:
            return np.mean(excess != 0, 1) > tolerance.of_spread
        return ~(np.sqrt(np.mean(excess**2, 1)) <= tolerance.of_spread * spread)

    return np.concatenate(list(map(off, expected, found)))


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(abs(values) ** 2))) if values.size else 0.0
