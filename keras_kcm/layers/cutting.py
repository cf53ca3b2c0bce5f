"""Cuts a Functional or Sequential model in two, after one of its layers. The halves share them."""

import difflib
from dataclasses import dataclass
from typing import Any

import keras

from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.types import Specs, Tensors
from keras_kcm.layers import inspection
from keras_kcm.layers.dataflow import masks_among
from keras_kcm.layers.network import bare_graph, preprocessing_as


@dataclass(frozen=True)
class Cut:
    """`back(front(x))` is what the model computes.

    Attributes:
        front: Returns the named layer's output, and after it whatever bypasses that layer.
        back: Takes those tensors, in a list if there are several.
        is_mask: For each of them, whether it only says where another is padding.
    """

    front: keras.Layer
    back: keras.Model
    is_mask: list[bool]


@dataclass(frozen=True, eq=False)
class _Step:
    """One call of a layer or operation in a model's graph."""

    operation: keras.Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Specs

    @property
    def reads(self) -> list[keras.KerasTensor]:
        return _symbolic((self.args, self.kwargs))

    @property
    def writes(self) -> list[keras.KerasTensor]:
        return _symbolic(self.outputs)


def check_name(model: keras.Layer, name: object) -> None:
    """Raises unless `name` is that of a layer in the graph of `model`."""
    if not isinstance(name, str):
        raise TypeError(f"`at` must be the name of a layer, got {name!r}. Pass `layer.name`.")
    if not inspection.is_its_graph(model):
        raise ValueError(
            f"`at` needs a Functional or Sequential model, but '{model.name}' has a `call` of its "
            "own, or a regulariser. Put `kcm.layers.KernelConvoluted` around its later layers."
        )
    layers = {layer.name: layer for layer in model.layers}
    if isinstance(layers.get(name), keras.layers.InputLayer):
        raise ValueError(f"'{name}' is an input. Leave out `at`, and give each input its `noise`.")
    if name in layers:
        return
    for outer in layers.values():
        if any(part.name == name for part in all_layers(outer)):
            raise ValueError(
                f"'{name}' is inside '{outer.name}', and only the model's own layers can be cut "
                f"at. Pass `at='{outer.name}'`, or build the model without that nesting."
            )
    nearest = difflib.get_close_matches(name, layers, 5, cutoff=0)
    raise ValueError(f"'{model.name}' has no layer '{name}' for `at`. The nearest are {nearest}.")


def cut(model: keras.Model, name: str) -> Cut:
    inputs, steps, outputs = _record(model)
    point = _point(steps, name, outputs)
    later, crossing = _divide(steps, point, outputs)
    entries = [
        keras.Input(batch_shape=x.shape, dtype=x.dtype, sparse=x.sparse, ragged=x.ragged)
        for x in crossing
    ]
    values = dict(zip(map(id, crossing), entries, strict=True))

    def renewed(nest: Tensors) -> Tensors:
        return keras.tree.map_structure(lambda x: values.get(id(x), x), nest)

    masks = set()
    for step in later:
        results = step.operation(*renewed(step.args), **renewed(step.kwargs))
        values.update(zip(map(id, step.writes), _symbolic(results), strict=True))
        masks |= {id(x) for x in _symbolic(masks_among(step.kwargs))}
    for x in _symbolic(outputs):
        if any(values[id(x)] is entry for entry in entries):  # Keras 3.13 needs a layer between.
            values[id(x)] = keras.layers.Identity(dtype=x.dtype)(values[id(x)])
    several = len(crossing) > 1
    front = keras.Model(inputs, crossing if several else point, name=f"{model.name}_front")
    back = keras.Model(entries if several else entries[0], renewed(outputs), name=model.name)
    return Cut(preprocessing_as(model, front), back, [id(x) in masks for x in crossing])


def _record(model: keras.Model) -> tuple[Specs, list[_Step], Specs]:
    """The model's calls in order, on symbolic tensors of their own."""
    steps = []

    def call(operation: keras.Operation, *args: Any, **kwargs: Any) -> Specs:
        steps.append(_Step(operation, args, kwargs, operation(*args, **kwargs)))
        return steps[-1].outputs

    if not isinstance(model, keras.Sequential):
        graph = bare_graph(model)
        clone = keras.models.clone_model(graph, clone_function=lambda op: op, call_function=call)
        return clone.input, steps, clone.output
    if (declared := inspection.declared_inputs(model)) is None:
        raise ValueError(f"`at` needs the graph of '{model.name}'. Begin it with a `keras.Input`.")
    inputs = x = keras.Input(batch_shape=declared.shape, dtype=declared.dtype, name=declared.name)
    for layer in model.layers:
        x = call(layer, x)
    return inputs, steps, x


def _point(steps: list[_Step], name: str, outputs: Specs) -> keras.KerasTensor:
    """The tensor to cut at."""
    calls = [step for step in steps if step.operation.name == name]
    point = calls[0].writes[0]
    if len(calls) > 1:
        reason = f"is called {len(calls)} times"
    elif len(calls[0].writes) > 1:
        reason = f"returns {len(calls[0].writes)} tensors"
    elif "float" not in point.dtype or point.sparse or point.ragged:
        reason = f"returns {point.dtype} of shape {point.shape}, not dense floats"
    elif not any(x is point for step in steps for x in step.reads):
        raise ValueError(f"No layer reads the output of '{name}'. Pass an earlier one as `at`.")
    else:
        return point
    raise ValueError(
        f"The model cannot be cut at '{name}', which {reason}. Pass a later layer as `at`, or add "
        "a `keras.layers.Identity` where you mean."
    )


def _divide(
    steps: list[_Step], point: keras.KerasTensor, outputs: Specs
) -> tuple[list[_Step], list[keras.KerasTensor]]:
    """The steps of the second half, and the tensors that it needs from the first."""
    later: set[_Step] = set()
    changed = {id(point)}
    for step in steps:
        if changed & set(map(id, step.reads)):
            later.add(step)
            changed |= set(map(id, step.writes))
    needed = {id(x): x for step in steps if step in later for x in step.reads}
    heads = {id(x): x for x in _symbolic(outputs)}
    needed |= heads

    def lacks_batch(x: keras.KerasTensor) -> bool:
        return not x.shape or x.shape[0] not in (None, point.shape[0])

    # What has no rows cannot be stacked or mixed, and a head would leave its logits behind. So the
    # second half makes those itself, unless the first needs them too and they can run only once.
    earlier = {id(point)}
    for step in reversed(steps):
        if step in later:
            continue
        wanted = [x for x in step.writes if id(x) in needed and x is not point]
        is_early = any(id(x) in earlier for x in step.writes)
        is_head = any(id(x) in heads for x in wanted)
        if is_head or any(map(lacks_batch, wanted)):
            if not is_early or _can_run_twice(step.operation):
                later.add(step)
                needed |= {id(x): x for x in step.reads}
            elif is_head and any(map(_may_attach_logits, all_layers(step.operation))):
                raise ValueError(
                    f"'{step.operation.name}' is an output and also comes before the layer named "
                    "in `at`, but can run only once. Return it through a `keras.layers.Identity`."
                )
        if is_early or (wanted and step not in later):
            earlier |= set(map(id, step.reads))
    made = {id(x) for step in later for x in step.writes} | {id(point)}
    bypassing = [x for key, x in needed.items() if key not in made]
    if shapes := [x.shape for x in bypassing if lacks_batch(x)]:
        raise ValueError(
            f"A tensor of shape {shapes[0]} passes by the layer named in `at`, and has no row for "
            "each example. Cut where the two have been joined."
        )
    return [step for step in steps if step in later], [point, *bypassing]


def _can_run_twice(operation: keras.Operation) -> bool:
    """Whether it certainly has no state to move and no loss to add."""
    return not isinstance(operation, keras.Layer) or all(
        inspection.is_stock(part)
        and not (part.activity_regularizer or part.non_trainable_variables)
        for part in all_layers(operation)
    )


def _may_attach_logits(layer: keras.Layer) -> bool:
    heads = (keras.activations.sigmoid, keras.activations.softmax)
    is_head = isinstance(layer, keras.layers.Softmax) or getattr(layer, "activation", None) in heads
    return is_head or not inspection.is_stock(layer)


def _symbolic(nest: Tensors) -> list[keras.KerasTensor]:
    return [x for x in keras.tree.flatten(nest) if isinstance(x, keras.KerasTensor)]
