"""Each private hook still does what the package relies on."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_kcm._core import keras_internals as hooks
from tests.helpers import dense_net, graph


def test_masks_reach_losses():
    masked = keras.layers.Masking()(tf.constant([[[2.0], [0.0]]]))
    y_pred = hooks.with_mask(masked + 1, hooks.get_mask(masked))
    assert keras.losses.MeanAbsoluteError()(tf.zeros((1, 2, 1)), y_pred) == 3


def test_logits_reach_losses():
    probabilities = keras.activations.softmax(tf.constant([[50.0, 0.0]]))
    y_pred = hooks.with_logits(probabilities + 0, hooks.get_logits(probabilities))
    loss = keras.losses.sparse_categorical_crossentropy(tf.constant([1]), y_pred)
    assert float(loss[0]) == pytest.approx(50)


def test_layers_within_plain_layers_are_listed():
    inner = keras.layers.Dense(1)
    assert inner in hooks.all_layers(keras.Sequential([keras.layers.TimeDistributed(inner)]))


def test_optimizer_state_follows_the_order_of_building():
    optimizer, weights = keras.optimizers.SGD(), dense_net().trainable_weights
    optimizer.build(weights)
    assert [hooks.variable_index(optimizer, weight) for weight in weights] == [0, 1, 2, 3]


def test_throwaway_scope_inherits_values_and_discards_updates():
    variable = keras.Variable(np.float32(1))
    with keras.StatelessScope([(variable, 2.0)]):
        with hooks.ThrowawayScope():
            assert variable.value == 2
            variable.assign(3.0)
        assert variable.value == 2


def test_keras_still_has_the_overridden_build_step():
    assert callable(keras.Model._maybe_symbolic_build)


def test_a_scope_passes_no_gradient_through_an_assignment():
    variable = keras.Variable(np.float32(3))
    with tf.GradientTape() as tape, hooks.ThrowawayScope():
        variable.assign(variable**2)
        value = 5 * variable
    assert (value, tape.gradient(value, variable), variable.value) == (45, 5, 3)


def test_the_functions_of_calls_loops_and_branches_are_found():
    inner = graph(lambda x: tf.while_loop(lambda y: y < 9, lambda y: [tf.exp(y)], [x]))
    outer = graph(lambda x: inner(x)).get_concrete_function(tf.TensorSpec(())).graph
    (call,) = (op for op in outer.get_operations() if op.type == "PartitionedCall")
    (loop,) = (op for op in hooks.function_graph(call, "f").get_operations() if "While" in op.type)
    assert "Exp" in {op.type for op in hooks.function_graph(loop, "body").get_operations()}


def test_a_compiled_loss_without_its_list_fails_loudly():
    model = dense_net()
    model.compile(loss="mse")
    assert hooks.compiled_losses(model) == []
    del model._compile_loss._flat_losses
    with pytest.raises(AttributeError):
        hooks.compiled_losses(model)


def test_preprocessing_layers_are_told_from_others():
    layers = keras.layers.Rescaling(1.0), keras.layers.Equalization(), keras.layers.Dense(1)
    assert list(map(hooks.is_preprocessing, layers)) == [True, True, False]


def test_a_layer_knows_if_it_is_trained_within_another():
    class Asking(keras.Layer):
        def call(self, x):
            return x * 0 + float(hooks.is_trained_within_another(self))

    layer, x = Asking(), tf.ones((1, 1))
    outer = keras.Sequential([layer])
    with tf.GradientTape():
        assert (layer(x), outer(x)) == (0, 1)
    assert outer(x) == 0


def test_a_weight_can_be_replaced():
    layer = keras.layers.BatchNormalization()
    layer.build((None, 2))
    new = keras.Variable(np.zeros(3), trainable=False)
    hooks.replace_weight(layer, layer.moving_mean, new)
    layer.moving_mean = new
    assert [tuple(weight.shape) for weight in layer.non_trainable_weights] == [(3,), (2,)]


def test_xla_is_seen_while_tracing():
    for jit_compile in (False, True):
        assert (
            graph(lambda: tf.constant(hooks.under_xla()), jit_compile=jit_compile)() == jit_compile
        )


def test_compiled_losses_are_intercepted_and_put_back():
    inputs, y = keras.Input((1,)), [tf.ones((1, 1))] * 2
    model = keras.Model(inputs, [inputs + 1, inputs + 2])
    model.compile(loss=["mse", "mae"], loss_weights=[1, 10])
    y_pred = [tf.fill((1, 1), 3.0)] * 2
    for _ in range(2):  # Keras builds its losses in the first call.
        with hooks.intercepting_losses(model, lambda loss, *args: 2 * loss(*args)):
            assert model.compute_loss(None, y, y_pred) == 48
        assert model.compute_loss(None, y, y_pred) == 24
    assert [loss.fn.__name__ for loss in hooks.compiled_losses(model)] == [
        "mean_squared_error",
        "mean_absolute_error",
    ]


def test_an_archive_saves_its_root(tmp_path):
    archive = keras.export.ExportArchive()
    archive.add_endpoint("serve", lambda x: x, [tf.TensorSpec(())])
    hooks.saved_root(archive).answer = graph(lambda: tf.constant(7), input_signature=[])
    archive.write_out(str(tmp_path), verbose=False)
    assert tf.saved_model.load(tmp_path).answer() == 7


def test_compile_arguments_are_the_objects_that_were_given():
    model, metric = dense_net(), keras.metrics.AUC()
    model.compile("sgd", abs, metrics=[metric], jit_compile=False)
    found = hooks.compile_arguments(model)
    assert found["loss"] is abs and found["metrics"][0] is metric
    assert found["optimizer"] is model.optimizer and found["jit_compile"] is False


@pytest.mark.parametrize("format", ["tf_saved_model", "litert"])
def test_keras_own_export_is_seen_while_tracing(tmp_path, format):
    seen = []
    asking = keras.layers.Lambda(lambda x: seen.append(hooks.in_keras_export()) or x, (1,))
    model = keras.Sequential([keras.Input((1,)), asking])
    model(tf.ones((1, 1)))
    model.export(str(tmp_path / "model.tflite"), format, verbose=False)
    assert not seen[0] and seen[-1]


def test_convolutions_can_be_traced_for_a_cpu(monkeypatch):
    def layouts():
        layer = keras.layers.DepthwiseConv2D(1, data_format="channels_first")
        traced = graph(layer).get_concrete_function(tf.TensorSpec((1, 2, 3, 3)))
        operations = traced.graph.get_operations()
        return {op.get_attr("data_format") for op in operations if "Depthwise" in op.type}

    if layouts() == {b"NCHW"}:
        pytest.skip("This Keras traces the same layout for every device.")
    for name, module in list(sys.modules.items()):
        if name.startswith("keras.src.backend.tensorflow") and "_cpu_only" in vars(module):
            monkeypatch.setattr(module, "_cpu_only", lambda: False)
    with hooks.cpu_convolutions():
        assert layouts() == {b"NHWC"}
    assert layouts() == {b"NCHW"}


def test_input_names_are_those_of_the_signature(tmp_path):
    specs = {"z": tf.TensorSpec((), name="Z.1"), "a": tf.TensorSpec(())}
    traced = graph(lambda x: x["z"] - x["a"]).get_concrete_function(specs)
    tf.saved_model.save(tf.Module(), str(tmp_path), signatures=traced)
    inputs = dict(zip(hooks.input_names(traced), tf.constant([1.0, 3.0]), strict=True))
    assert tf.saved_model.load(tmp_path).signatures["serving_default"](**inputs)["output_0"] == 2
