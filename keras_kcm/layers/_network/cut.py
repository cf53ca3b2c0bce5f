"""Cuts a Functional or Sequential model in two, after one of its layers. The halves share them."""

import dataclasses

import keras

from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.types import Specs, Tensors
from keras_kcm.layers._network.graph import Route, Step, routes, symbolic
from keras_kcm.layers._network.inputs import is_keras


def cut(model: keras.Model, layer: keras.Layer) -> tuple[keras.Model, keras.Model]:
    """`front` and `back`, where `back(front(x))` is what the model computes.

    `front` returns the output of `layer` and, in a list after it, whatever bypasses that layer.
    """
    found = list(routes(model, layer))
    if len(found) != 1:
        reason = f"is called {len(found)} times"
    elif len(points := found[0][-1][1].writes) > 1:
        reason = f"returns {len(points)} tensors"
    elif "float" not in points[0].dtype or points[0].sparse or points[0].ragged:
        reason = f"returns {points[0].dtype} of shape {points[0].shape}, not dense floats"
    elif not _is_read(found[0]):
        raise ValueError(
            f"No layer reads the output of '{layer.name}'. Pass an earlier one as `at`."
        )
    else:
        return _halves(found[0])
    raise ValueError(
        f"The model cannot be cut at '{layer.name}', which {reason}. Pass a later layer as `at`, "
        "or add a `keras.layers.Identity` where you mean."
    )


def _is_read(route: Route) -> bool:
    """Whether the call's result reaches an output of the outermost model, through a later call."""
    distances = [0]  # For each result of a step, the most calls since that one; -1 for none.
    for graph, step in reversed(route):
        known = {id(x): far for x, far in zip(step.writes, distances, strict=True) if far >= 0}
        for later in graph.steps:
            if before := [known[id(x)] for x in later.reads if id(x) in known]:
                known |= dict.fromkeys(map(id, later.writes), max(before) + 1)
        distances = [known.get(id(y), -1) for y in symbolic(graph.outputs)]
    return max(distances) > 0


def _halves(route: Route) -> tuple[keras.Model, keras.Model]:
    (graph, step), *rest = route
    steps = graph.steps
    if rest:  # A nested model gives way to its own halves, which Keras calls as it called that.
        first, second = _halves(rest)
        mode = {key: value for key, value in step.kwargs.items() if key == "training"}
        opened = dataclasses.replace(
            step, operation=first, outputs=first(*step.args, **step.kwargs)
        )
        index, closed = steps.index(step), Step(second, (opened.outputs,), mode, step.outputs)
        steps, step = [*steps[:index], opened, closed, *steps[index + 1 :]], opened
    later, crossing = _divide(steps, step.writes[0], graph.outputs)
    entries = [
        keras.Input(batch_shape=x.shape, dtype=x.dtype, sparse=x.sparse, ragged=x.ragged)
        for x in crossing
    ]
    values = dict(zip(map(id, crossing), entries, strict=True))

    def renewed(nest: Tensors) -> Tensors:
        return keras.tree.map_structure(lambda x: values.get(id(x), x), nest)

    for step in later:
        results = step.operation(*renewed(step.args), **renewed(step.kwargs))
        values.update(zip(map(id, step.writes), symbolic(results), strict=True))
    for x in symbolic(graph.outputs):
        if any(values[id(x)] is entry for entry in entries):  # Keras 3.13 needs a layer between.
            values[id(x)] = keras.layers.Identity(autocast=False)(values[id(x)])
    several = len(crossing) > 1
    front = keras.Model(
        graph.inputs, crossing if several else crossing[0], name=f"{graph.name}_front"
    )
    back = keras.Model(entries if several else entries[0], renewed(graph.outputs), name=graph.name)
    return front, back


def _divide(
    steps: list[Step], point: keras.KerasTensor, outputs: Specs
) -> tuple[list[Step], list[keras.KerasTensor]]:
    """The steps of the second half, and the tensors that it needs from the first."""
    later: set[Step] = set()
    changed = {id(point)}
    for step in steps:
        if changed & set(map(id, step.reads)):
            later.add(step)
            changed |= set(map(id, step.writes))
    needed = {id(x): x for step in steps if step in later for x in step.reads}
    heads = {id(x): x for x in symbolic(outputs)}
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
        is_keras(part) and not (part.activity_regularizer or part.non_trainable_variables)
        for part in all_layers(operation)
    )


def _may_attach_logits(layer: keras.Layer) -> bool:
    heads = (keras.activations.sigmoid, keras.activations.softmax)
    is_head = isinstance(layer, keras.layers.Softmax) or getattr(layer, "activation", None) in heads
    return is_head or not is_keras(layer)
