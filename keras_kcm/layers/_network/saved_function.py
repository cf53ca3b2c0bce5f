"""One way to call a loaded SavedModel, whichever interface it was saved with."""

import inspect
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._core import graphs
from keras_kcm._core.types import Tensors
from keras_kcm.layers._network.inputs import with_plain_dicts


def is_saved_model(value: Any) -> bool:
    """Whether `value` came from `tf.saved_model.load`, or is one of its signatures."""
    return hasattr(value, "signatures") or isinstance(value, tf.types.experimental.ConcreteFunction)


class SavedFunction:
    """The forward pass of a loaded SavedModel, as `function(inputs, training)`.

    It is the first that exists of `__call__` (a Reusable SavedModel), `serve` (a Keras export) and
    the `serving_default` signature. Inputs are cast to the saved dtypes, and a signature's
    dictionary of one output is unwrapped.

    Attributes:
        traces: The saved concrete functions.
        input_specs: The `tf.TensorSpec` of the inputs, nested like them.
    """

    def __init__(self, loaded: Any) -> None:
        self._function = _forward_pass(loaded)
        self.traces = list(getattr(self._function, "concrete_functions", [self._function]))
        args, kwargs = self.traces[0].structured_input_signature
        args = [arg for arg in args if _holds_specs(arg)]
        kwargs = {name: arg for name, arg in kwargs.items() if _holds_specs(arg)}
        self._keywords = [] if args else list(kwargs)
        self._num_arguments = len(args or kwargs)
        self.input_specs = args or kwargs
        if self._num_arguments == 1:
            (self.input_specs,) = args or kwargs.values()
        self._takes_training = "training" in inspect.signature(self._function).parameters
        self._with_logits = getattr(loaded, "with_logits", None)
        self._moves_state: dict[bool, bool] = {}

    def moves_state(self, training: bool) -> bool:
        """Whether a call in this mode assigns to a variable, such as a seed or a moving mean."""
        if training not in self._moves_state:
            other_mode = not training

            def matches(trace: Any) -> bool:
                arguments = tf.nest.flatten(trace.structured_input_signature)
                return not any(argument is other_mode for argument in arguments)

            types = (graphs.operation_types(t.graph) for t in self.traces if matches(t))
            self._moves_state[training] = any(map(graphs.writes_variables, types))
        return self._moves_state[training]

    def __call__(self, inputs: Tensors, training: bool = False) -> Tensors:
        inputs = self._conform(inputs)
        if self._keywords:
            named = inputs if self._num_arguments > 1 else {self._keywords[0]: inputs}
            outputs = self._function(**named)
            if isinstance(outputs, dict) and len(outputs) == 1:
                (outputs,) = outputs.values()
            return outputs
        args = inputs if self._num_arguments > 1 else [inputs]
        return self._function(*args, **({"training": training} if self._takes_training else {}))

    def outputs_and_logits(self, inputs: Tensors) -> tuple[Tensors, dict[str, tf.Tensor]]:
        """The inference pass, and by flat position the logits that the export kept."""
        if self._with_logits is None:
            return self(inputs), {}
        inputs = self._conform(inputs)
        return self._with_logits(*(inputs if self._num_arguments > 1 else [inputs]))

    def _conform(self, inputs: Tensors) -> Tensors:
        inputs = with_plain_dicts(inputs)
        specs, tensors = tf.nest.flatten(self.input_specs), keras.tree.flatten(inputs)
        both_named = isinstance(inputs, dict) and isinstance(self.input_specs, dict)
        if (
            len(specs) != len(tensors)
            or (both_named and set(inputs) != set(self.input_specs))
            or not all(
                spec.shape[1:].is_compatible_with(tensor.shape[1:])
                for spec, tensor in zip(specs, tensors, strict=True)
            )
        ):
            raise ValueError(
                f"The SavedModel takes {_shapes(self.input_specs)}, got {_shapes(inputs)}. "
                "Pass inputs like those it was exported with."
            )
        cast = [tf.cast(tensor, spec.dtype) for spec, tensor in zip(specs, tensors, strict=True)]
        return tf.nest.pack_sequence_as(self.input_specs, cast)


def _forward_pass(loaded: Any) -> Any:
    if isinstance(loaded, tf.types.experimental.ConcreteFunction):
        return loaded
    for name in ("__call__", "serve"):
        function = getattr(loaded, name, None)
        if getattr(function, "concrete_functions", None):
            return function
    if "serving_default" not in loaded.signatures:
        raise ValueError(
            "The SavedModel has no `__call__`, `serve` or `serving_default` function; its "
            f"signatures are {sorted(loaded.signatures)}. Export it with `export_reusable`."
        )
    return loaded.signatures["serving_default"]


def _holds_specs(argument: Any) -> bool:
    return any(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(argument))


def _shapes(structure: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: str(leaf.shape), structure)
