"""As noise and budget go to 0, each entry point gives the base's answer, or a remedy that does.

`REFUSED` lists every refusal, so that a new one fails the test. `make test-hub` runs the KerasHub
bases.
"""

from dataclasses import replace

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import keras_kcm as kcm
from keras_kcm import robustness
from tests.entry_points.remedies import REMEDIES
from tests.models.zoo import BATCH, ZOO

NOISE = 1e-7
FILES = {"tf_saved_model": "1", "litert": "model.tflite", "onnx": "model.onnx"}
# These are in the zoo for what they do in training, and are slow to trace. Each goes through a
# third of the entry points, and with `pytest --exhaustive` through all.
FOR_TRAINING = {"dropouts", "recurrent_dropout", "convolutional_rnn", "recurrent_cells", "cut_mix"}
FOR_TRAINING |= {name for name in ZOO if "augmentations" in name or "loss" in name}
# By the words of the advice, the entry points at which a base gets it.
REFUSED = {
    "Export `model.base`": {
        "at_with_tensors_that_bypass": "backbone",
    },
    "Pass `noise=`": {
        "at_an_embedding_with_state_before_and_after": "certify vote",
        "at_in_a_keras_hub_task": "certify vote",
        "at_with_tensors_that_bypass": "certify",
    },
    "`batch_size=1`": {
        "a_softmax_over_the_rows": "certify vote",
        "eager_only": "vote",
        "operations_across_rows": "certify vote",
        "subclassed_across_rows": "certify vote",
    },
    '`format="tf_saved_model"`': {
        "at_with_tensors_that_bypass": "litert",
        "dropout_at_inference": "litert onnx",
        "global_generator": "litert onnx",
        "penalties": "onnx",
        "stateful_and_unbuilt": "onnx",
        "stateful_rnn": "onnx",
        "text_beside_a_table": "litert onnx",
    },
    "`stateful=False`": {
        "stateful_and_unbuilt": "attack certify vote",
        "stateful_rnn": "attack certify vote",
    },
    "`trainable = False`": {
        "at_with_tensors_that_bypass": "backbone reusable",
        "custom_state": "backbone reusable",
        "penalties": "backbone reusable",
    },
    "a deterministic base": {
        "dropout_at_inference": "vote",
        "global_generator": "vote",
    },
    "any number of rows": {
        "fixed_batch_size": "certify vote",
    },
    "as a model of their own": {
        "subclassed_across_rows": "backbone",
    },
    "constant inside the model": {
        "at_with_tensors_that_bypass": "certify vote",
        "inputs_in_an_ordered_dict": "certify vote",
        "several_inputs_and_outputs": "certify vote",
        "text_beside_a_table": "attack certify vote",
        "tokens_beside_a_table": "certify vote",
    },
    "pass `input_signature`": {
        "convolutional_rnn": "litert",
        "recurrent_dropout": "litert",
    },
    "returns `(n, classes)`": {
        "aligned_masks": "attack certify vote",
        "ctc_loss": "attack certify vote",
        "masked_timesteps": "attack certify vote",
    },
    "shape in `input_signature`": {
        "aligned_masks": "vote",
        "masked_timesteps": "vote",
    },
    "the part after": {
        "at_an_embedding_with_state_before_and_after": "attack certify vote",
    },
    "with `keras.ops`": {
        "eager_only": "attack backbone certify litert onnx reusable tf_saved_model unwrapped vote",
    },
}

pytestmark = pytest.mark.filterwarnings("ignore")


def wrapped(base):
    noise = keras.tree.map_structure(lambda on: NOISE if on is not False else None, base.noisy)
    return kcm.KCM(base.model, base.noise(noise), at=base.at, **base.options)


def additive(base):
    return wrapped(replace(base, noise=lambda scale: scale, options={}))


def own_answer(base, x=None, model=None):
    """What the unwrapped model predicts, as a list of outputs."""
    x = base.x if x is None else x
    if hasattr(base.model, "preprocessor"):
        x = base.model.preprocessor(x)
    outputs = (model or base.model)(keras.tree.map_structure(tf.constant, x), training=False)
    return [np.float32(y) for y in keras.tree.flatten(outputs)]


def assert_close(found, expected, tolerance):
    for a, b in zip(keras.tree.flatten(found), expected, strict=True):
        np.testing.assert_allclose(np.float32(a), b, tolerance, tolerance)


def named(base, specs):
    """The inputs by the names in a signature, in its dtypes."""
    flat = keras.tree.flatten(base.x if not isinstance(base.x, dict) else dict(base.x))
    names = [x.name for x in getattr(base.model, "inputs", None) or []]
    if isinstance(base.x, dict):
        names = sorted(base.x)
    names = names if set(names) == set(specs) else sorted(specs)
    return {name: np.asarray(x).astype(specs[name]) for name, x in zip(names, flat, strict=True)}


def in_order(outputs):
    return [outputs[key] for key in sorted(outputs, key=lambda key: (len(key), key))]


def served(base, path):
    loaded = tf.saved_model.load(path)
    serve = loaded.signatures["serving_default"]
    specs = {k: s.dtype.as_numpy_dtype for k, s in serve.structured_input_signature[1].items()}
    return serve(**{name: tf.constant(x) for name, x in named(base, specs).items()})


def exported(base, tolerance, folder, format, unwrapped=False, **options):
    model, path = wrapped(base), folder / FILES[format]
    model(base.x)
    kcm.export_model(model.base if unwrapped else model, path, format, verbose=False, **options)
    expected = own_answer(base)  # From the state and the seeds that were exported.
    if format == "litert":
        run = Interpreter(str(path)).get_signature_runner()
        specs = {name: entry["dtype"] for name, entry in run.get_input_details().items()}
        found = in_order(run(**named(base, specs)))
    elif format == "onnx":
        session, dtypes = onnxruntime.InferenceSession(path), {"float": "float32", "string": str}
        specs = {x.name: dtypes.get(x.type[7:-1], x.type[7:-1]) for x in session.get_inputs()}
        found = session.run(None, named(base, specs))
    else:
        found = in_order(served(base, path))
    assert_close(found, expected, tolerance)


def reused(base, tolerance, folder, without_head=False, unwrapped=False):
    model, index, part = wrapped(base), None, base.model
    model(base.x)
    if without_head:
        steps = base.model.layers
        inner = [i for i, step in enumerate(steps) if not isinstance(step, layers.InputLayer)]
        index = inner[-2 if len(inner) > 2 and not base.at else -1]
    kcm.export_reusable(model.base if unwrapped else model, folder / "reusable", output_layer=index)
    if without_head:
        part = up_to(base.model, steps[index])
    found = kcm.layers.Reusable(folder / "reusable")(base.x)
    assert_close(found, own_answer(base, model=part), tolerance)


def up_to(model, last):
    if isinstance(model, keras.Sequential):
        return keras.Sequential(model.layers[: model.layers.index(last) + 1])
    return keras.Model(
        model.input, last(model.input) if isinstance(last, keras.Model) else last.output
    )


def own_classes(base, outputs):
    """Those of the first output, and the arguments that pick it and say what it is."""
    y = outputs[0].reshape(BATCH, -1)
    output = min(base.y) if isinstance(base.y, dict) else 0
    classes = y.argmax(1) if y.shape[1] > 1 else np.int64(y[:, 0] > 0)
    return classes, {"output": output, "from_logits": True if y.shape[1] == 1 else None}


def is_random(base):
    return not np.array_equal(own_answer(base)[0], own_answer(base)[0])


def attacked(base, tolerance, folder):
    expected = own_answer(base)
    (classes, options), model = own_classes(base, expected), wrapped(base)
    accuracy = robustness.accuracy(model, base.x, classes, **options)
    if is_random(base):  # It has no one answer, so only the budget can be checked.
        moved = robustness.pgd(model, base.x, classes, 1e-6, **options)
        assert 0 < np.abs(moved - base.x).max() <= 1e-6
        return
    assert accuracy == 1
    for attack in robustness.fgsm, robustness.pgd:
        moved = attack(model, base.x, classes, 1e-6, seed=0, **options)
        moved = keras.tree.map_structure(np.asarray, moved)
        if getattr(base.x, "dtype", None) == np.uint8:
            moved = np.round(moved).astype(np.uint8)
        assert_close(own_answer(base, moved), expected, 10 * tolerance)


def classes_of_votes(base, batch_size):
    if batch_size is None:
        return own_classes(base, own_answer(base))
    alone = [own_answer(base, base.x[row : row + 1])[0] for row in range(BATCH)]
    classes, options = own_classes(base, [np.concatenate(alone)])
    return (0 * classes if alone[0].shape == (1, 1) else classes), options | {"from_logits": None}


def certified(base, tolerance, folder, batch_size=None, **options):
    classes, chosen = classes_of_votes(base, batch_size)
    options |= chosen | {"num_samples": 20, "batch_size": batch_size, "seed": 0}
    found = robustness.certify(additive(base), base.x, selection_samples=3, **options)
    if not is_random(base):
        np.testing.assert_array_equal(found.labels, classes)
        return
    # The share of the chosen class is the base's own, within five standard errors of both.
    share = np.mean([own_classes(base, own_answer(base))[0] for _ in range(100)], 0)
    found = robustness.certify(additive(base), base.x, **options | {"num_samples": 400})
    lead = np.abs(found.votes / 400 - 0.5)
    np.testing.assert_allclose(lead, np.abs(share - 0.5), atol=5 * np.sqrt(0.25 / 100 + 0.25 / 400))


def voted(base, tolerance, folder, batch_size=None, **options):
    (classes, chosen), model = classes_of_votes(base, batch_size), additive(base)
    model(base.x)
    options |= chosen | {"selection_samples": 3, "batch_size": batch_size, "verbose": False}
    robustness.export_vote(model, folder / "vote", 20, **options)
    np.testing.assert_array_equal(served(base, folder / "vote")["label"], classes)


ENTRY_POINTS = {
    **{name: (exported, {"format": name}) for name in FILES},
    "unwrapped": (exported, {"format": "tf_saved_model", "unwrapped": True}),
    "reusable": (reused, {}),
    "backbone": (reused, {"without_head": True}),
    "attack": (attacked, {}),
    "certify": (certified, {}),
    "vote": (voted, {}),
}


def remedies_needed(name, entry_point, folder):
    base, (run, options), needed = ZOO[name].make(), ENTRY_POINTS[entry_point], []
    base.x = keras.tree.map_structure(lambda x: np.asarray(x)[:BATCH], base.x)
    if not base.model.built:
        base.model(base.x)
    while True:
        try:
            run(base, ZOO[name].tolerance, folder, **options)
        except (RuntimeError, TypeError, ValueError) as error:
            advice = next((a for a in REMEDIES if a in str(error) and a not in needed), None)
            if advice is None:
                raise
            base, options = REMEDIES[advice](base, options)
            needed.append(advice)
        else:
            return needed


def check(name, entry_point, folder):
    expected = {a for a, bases in REFUSED.items() if entry_point in bases.get(name, "").split()}
    assert set(remedies_needed(name, entry_point, folder)) == expected


def pytest_generate_tests(metafunc):
    cases, is_exhaustive = [], metafunc.config.getoption("exhaustive")
    for row, name in enumerate(name for name in ZOO if "keras_hub" not in name):
        step = 3 if name in FOR_TRAINING and not is_exhaustive else 1
        cases += [(name, entry_point) for entry_point in list(ENTRY_POINTS)[row % step :: step]]
    metafunc.parametrize(("name", "entry_point"), cases)


@pytest.mark.slow
def test_it_gives_the_answer_of_the_base(name, entry_point, tmp_path):
    check(name, entry_point, tmp_path)
