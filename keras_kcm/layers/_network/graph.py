"""The calls in a Functional or Sequential model, and in the models nested within it."""

import difflib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import keras

from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.types import Specs, Tensors
from keras_kcm.layers._network.inputs import with_plain_dicts

# A model that declares one of these would round the noise away as it reads its input.
_NARROW = ("uint8", "float16", "bfloat16")


@dataclass(frozen=True, eq=False)
class Step:
    """One call of a layer or operation in a model's graph."""

    operation: keras.Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Specs

    @property
    def reads(self) -> list[keras.KerasTensor]:
        return symbolic((self.args, self.kwargs))

    @property
    def writes(self) -> list[keras.KerasTensor]:
        return symbolic(self.outputs)


@dataclass(frozen=True)
class Graph:
    """A model's calls in order, on symbolic tensors of their own."""

    name: str
    inputs: Specs
    steps: list[Step]
    outputs: Specs


# The way to one call: a step of the model, a step of the model that this step calls, and so on.
Route: TypeAlias = list[tuple[Graph, Step]]


def symbolic(nest: Tensors) -> list[keras.KerasTensor]:
    return [x for x in keras.tree.flatten(nest) if isinstance(x, keras.KerasTensor)]


def is_its_graph(model: object) -> bool:
    """Whether the calls of its layers are all that a Functional or Sequential model does."""
    if not isinstance(model, keras.Sequential | keras.Function) or not isinstance(
        model, keras.Model
    ):
        return False
    owner = next(cls for cls in type(model).__mro__ if "call" in vars(cls))
    return owner.__module__.startswith("keras.") and model.activity_regularizer is None


def record(model: keras.Model) -> Graph:
    steps = []

    def call(operation: keras.Operation, *args: Any, **kwargs: Any) -> Specs:
        steps.append(Step(operation, args, kwargs, operation(*args, **kwargs)))
        return steps[-1].outputs

    if not isinstance(model, keras.Sequential):
        graph = _bare(model)
        clone = keras.models.clone_model(graph, clone_function=lambda op: op, call_function=call)
        return Graph(model.name, clone.input, steps, clone.output)
    if not getattr(model, "inputs", None):
        raise ValueError(f"The graph of '{model.name}' is unknown. Begin it with a `keras.Input`.")
    (declared,) = model.inputs
    inputs = x = keras.Input(batch_shape=declared.shape, dtype=declared.dtype, name=declared.name)
    for layer in model.layers:
        x = call(layer, x)
    return Graph(model.name, inputs, steps, x)


def _bare(model: keras.Model) -> keras.Model:
    """A Functional twin with plain dicts as inputs. It is not compiled, so nor is its clone."""
    return keras.Model(with_plain_dicts(model.input), model.output, name=model.name)


def paths(model: keras.Model) -> Iterator[tuple[str, keras.Operation]]:
    """Every layer or operation that a graph calls, after the names of the models that it is in."""
    for layer in model.layers if isinstance(model, keras.Sequential) else model.operations:
        yield layer.name, layer
        for path, inner in paths(layer) if is_its_graph(layer) else ():
            yield f"{layer.name}/{path}", inner


def find(model: keras.Layer, name: object, argument: str) -> keras.Layer:
    """The layer with that path, or else the only one whose path ends so."""
    if not isinstance(name, str):
        raise TypeError(
            f"`{argument}` must be the name of a layer, got {name!r}. Pass `layer.name`."
        )
    if not is_its_graph(model):
        raise ValueError(
            f"`{argument}` needs a Functional or Sequential model, but '{model.name}' has a `call` "
            "of its own, or a regulariser. Build its earlier layers as a model of their own, and "
            "put `kcm.layers.KernelConvoluted` around its later ones."
        )
    layers = dict(paths(model))
    found = [name] if name in layers else [path for path in layers if path.endswith(f"/{name}")]
    if len({id(layers[path]) for path in found}) > 1:
        raise ValueError(f"Several layers are named '{name}'. Pass one of {found} as `{argument}`.")
    if found and isinstance(layers[found[0]], keras.layers.InputLayer):
        raise ValueError(f"'{name}' is an input. Leave out `{argument}`, or pass a later layer.")
    if found:
        return layers[found[0]]
    for path, outer in reversed(layers.items()):
        parts = all_layers(outer)[1:] if isinstance(outer, keras.Layer) else []
        if any(part.name == name.rpartition("/")[2] for part in parts):
            if is_its_graph(outer):
                break
            raise ValueError(
                f"'{name}' is inside '{outer.name}', which has a `call` of its own. Pass "
                f"`{argument}='{path}'`."
            )
    nearest = difflib.get_close_matches(name, layers, 5, cutoff=0)
    raise ValueError(
        f"'{model.name}' has no layer '{name}' for `{argument}`. The nearest are {nearest}."
    )


def routes(model: keras.Model, layer: keras.Layer) -> Iterator[Route]:
    """Those to the calls of `layer`. An embedding that is tied to the head counts as its lookup."""
    graph = record(model)
    for step in graph.steps:
        if step.operation is layer:
            is_embedding = isinstance(layer, keras.layers.Embedding)
            if not is_embedding or len(step.writes[0].shape) > len(step.reads[0].shape):
                yield [(graph, step)]
        elif is_its_graph(step.operation) and layer in all_layers(step.operation):
            for rest in routes(step.operation, layer):
                yield [(graph, step), *rest]


def up_to(route: Route) -> keras.Model:
    """The model that ends with that call. Its nested models keep their names."""
    (graph, step), *rest = route
    if rest:
        outputs = up_to(rest)(*step.args, **step.kwargs)
    else:  # So that the last layer can be cut at.
        outputs = keras.layers.Identity(autocast=False)(step.outputs)
    return keras.Model(graph.inputs, outputs, name=graph.name)


def before_the_head(model: keras.Model) -> str | None:
    """The path of the layer that feeds the last one with a kernel, if there is one."""
    steps = record(model).steps
    for step in reversed(steps):
        if any(weight.ndim > 1 for weight in getattr(step.operation, "weights", ())):
            if is_its_graph(step.operation) and (inner := before_the_head(step.operation)):
                return f"{step.operation.name}/{inner}"
            feeding = (s.operation for s in steps if any(x is step.reads[0] for x in s.writes))
            return next((operation.name for operation in feeding), None)
    return None


def reading_floats(layer: keras.Layer) -> keras.Layer:
    """`layer`, or a twin with the same weights that does not round its inputs."""
    if not isinstance(layer, keras.Sequential | keras.Function) or not getattr(layer, "inputs", 0):
        return layer
    is_narrow = any(spec.dtype in _NARROW for spec in layer.inputs)
    is_ordered = isinstance(layer, keras.Function) and isinstance(layer.input, OrderedDict)
    if not (is_narrow or is_ordered):
        return layer
    if not is_its_graph(layer):
        raise ValueError(
            f"'{layer.name}' has a `call` or a regulariser of its own, and takes "
            f"{'an input that would round noise away' if is_narrow else 'an OrderedDict'}. Declare "
            "each `keras.Input` as float32, and hold several in a list or a plain dict."
        )

    def widened(spec: keras.KerasTensor) -> keras.KerasTensor:
        dtype = "float32" if spec.dtype in _NARROW else spec.dtype
        return keras.Input(batch_shape=spec.shape, dtype=dtype, name=spec.name)

    if isinstance(layer, keras.Sequential):
        x = inputs = widened(layer.inputs[0])  # A new Sequential would reset `trainable`.
        for part in layer.layers:
            x = reading_floats(part)(x)
        return keras.Model(inputs, x, name=layer.name)
    graph = _bare(layer)
    if not is_narrow:
        return graph
    inputs = keras.tree.map_structure(widened, graph.input)
    return keras.models.clone_model(graph, inputs, clone_function=reading_floats)
