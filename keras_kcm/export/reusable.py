"""Writes TensorFlow Hub's Reusable SavedModel interface, which other projects can fine-tune."""

import os
from typing import Any

import keras
import tensorflow as tf

from keras_kcm._adapters.agreement import require_agreement
from keras_kcm._adapters.portable import for_a_cpu, serving_function, signature_runner
from keras_kcm._adapters.signature import as_predicted, build_for, signature
from keras_kcm._adapters.unwrap import needing_a_graph, network_of, smoothing_layer
from keras_kcm._core.export_mode import exporting
from keras_kcm._core.images import has_spatial_axes
from keras_kcm._core.keras_internals import all_layers
from keras_kcm._core.staging import staged
from keras_kcm._core.types import Specs, Tensors
from keras_kcm.export.saved_model import annotate
from keras_kcm.layers._draws.stored import restoring
from keras_kcm.layers.reusable import Reusable


def export_reusable(
    model: keras.Layer,
    path: str | os.PathLike[str],
    *,
    output_layer: str | int | None = None,
    input_signature: Specs = None,
    examples: Tensors = None,
) -> None:
    """Writes a SavedModel that `kcm.layers.Reusable` and `hub.KerasLayer` can fine-tune.

    The loaded object has `__call__(inputs, training=False)`, `variables`, `trainable_variables`,
    `regularization_losses` and a `serving_default` signature, and needs only TensorFlow. With
    `training=True` it draws fresh noise and updates BatchNormalization. Mixup and the optimiser
    belong to the training step, and are left out. The export is compared with the model before it
    is moved to `path`, so a failed one leaves an earlier one whole.

    Args:
        model: A built Keras model or layer.
        path: A local folder that is new, empty or holds an earlier export.
        output_layer: The name, path or index of the layer to stop at, to leave out the head. For a
            `KCM` it is a layer of the base, and its output is averaged over the same noise.
        input_signature: As in `keras.Model.export`. Default: the model's inputs.
        examples: A batch of inputs to compare the export on. Default: made-up ones.

    Raises:
        ValueError: If a trainable model has activity regularisers or `add_loss` terms, or the
            export answers otherwise than the model.
    """
    specs = signature(model, input_signature)
    if len(specs) != 1:
        raise ValueError(
            f"A reusable model takes one argument, got a signature of {len(specs)}. Nest several "
            "inputs in a list or dict: `input_signature=[[first, second]]`."
        )
    if output_layer is not None:
        model = _without_head(model, output_layer, specs)
    model = as_predicted(model)
    with staged(path) as scratch, for_a_cpu(model):
        with exporting(), needing_a_graph(model, specs[0]):
            root = _interface(model, specs[0])
            serve = serving_function(lambda inputs: root.__call__(inputs, False), specs)
            traced = serve.get_concrete_function()
            annotate(root, model, serve)
            tf.saved_model.save(root, str(scratch), signatures=serve)
        require_agreement(model, traced, signature_runner(scratch, traced), examples)


class _Root(tf.Module):
    # Plain attributes are saved with the object; the properties that they replace are not.
    variables: Any = ()
    trainable_variables: Any = ()


def _interface(model: keras.Layer, spec: Specs) -> Any:
    def call(inputs: Tensors, training: bool = False) -> Tensors:
        with exporting(training=training):
            return model(inputs, training=training)

    root: Any = _Root()
    root.__call__ = tf.function(call, autograph=False)
    traces = [root.__call__.get_concrete_function(spec, training) for training in (False, True)]
    root.trainable_variables = [weight.value for weight in model.trainable_weights]
    used = (variable for trace in traces for variable in trace.variables)
    variables = (*(weight.value for weight in model.weights), *used)
    root.variables = list({id(variable): variable for variable in variables}.values())
    root.regularization_losses = _regularization_losses(model)
    root.resources = _resources(model)
    return root


def _regularization_losses(model: keras.Layer) -> list[Any]:
    """One function without arguments for each regularised weight. Call it just after a trace."""

    def penalty(weight: keras.Variable) -> Any:
        return tf.function(lambda: weight.regularizer(weight), input_signature=[], autograph=False)

    losses = [penalty(w) for w in model.trainable_weights if w.regularizer is not None]
    for layer in all_layers(model):
        if isinstance(layer, Reusable):
            losses += layer.regularization_losses
    if model.trainable_weights and len(model.losses) > len(losses):
        raise ValueError(
            f"'{model.name}' has activity regularisers or `add_loss` terms, and the reusable "
            "interface carries weight regularisers only, so fine-tuning would drop them. Remove "
            "them, set `trainable = False` to export it frozen, or share a `.keras` file."
        )
    return losses


def _resources(model: keras.Layer) -> list[Any]:
    """The lookup tables that the functions capture, which must be saved with them."""
    kind = tf.saved_model.experimental.TrackableResource
    owners = [layer for layer in all_layers(model) if not isinstance(layer, keras.Model)]
    found = (item for owner in owners for item in tf.train.TrackableView(owner).descendants())
    return list({id(item): item for item in found if isinstance(item, kind)}.values())


def _without_head(model: keras.Layer, output_layer: str | int, specs: list[Specs]) -> keras.Layer:
    smoothed = smoothing_layer(model)
    backbone = network_of(model).up_to(output_layer)
    if smoothed is None:
        return backbone
    try:
        wrapper = smoothed.around(backbone, outputs=None, early_exit=None)
    except ValueError as error:
        raise ValueError(
            f"The noise comes after `output_layer`, at '{smoothed.at}'. Export `model.base`."
        ) from error
    features = keras.tree.flatten(getattr(backbone, "outputs", None))[0]
    if features is not None and has_spatial_axes(features.shape):
        wrapper = wrapper.around(backbone, outputs="aligned")
    with restoring():  # What the model's own head reads is averaged as it is.
        build_for(wrapper, specs)
    store: dict[str, Any] = {}
    smoothed.save_own_variables(store)
    wrapper.load_own_variables(store)
    return wrapper
