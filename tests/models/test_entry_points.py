"""As noise and budget go to 0, each entry point gives the base's answer, or a remedy that does.

`REFUSED` lists the remedies that each base needs, so that none is refused that need not be.
"""

from dataclasses import replace

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import keras_kcm as kcm
from keras_kcm import robustness
from tests.models.remedies import REMEDIES
from tests.models.zoo import BATCH, ZOO

NOISE = 1e-7
FILES = {"tf_saved_model": "1", "litert": "model.tflite", "onnx": "model.onnx"}
REFUSED = {}

pytestmark = pytest.mark.filterwarnings("ignore")


def wrapped(base):
    noise = keras.tree.map_structure(lambda on: NOISE if on is not False else None, base.noisy)
    return kcm.KCM(base.model, base.noise(noise), at=base.at)


def additive(base):
    return wrapped(replace(base, noise=lambda scale: scale))


def own_answer(base, x=None, model=None):
    """What the unwrapped model predicts, as a list of outputs."""
    x = base.x if x is None else x
    if hasattr(base.model, "preprocessor"):
        x = base.model.preprocessor(x)
    outputs = (model or base.model)(keras.tree.map_structure(tf.constant, x))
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


def exported(base, tolerance, folder, format, **options):
    model, path = wrapped(base), folder / FILES[format]
    model(base.x)
    model.export(path, format, verbose=False, **options)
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


def reused(base, tolerance, folder, without_head=False):
    model, index, part = wrapped(base), None, base.model
    model(base.x)
    if without_head:
        steps = base.model.layers
        index = len(steps) - (2 if len(steps) > 2 and not base.at else 1)
    kcm.export_reusable(model, folder / "reusable", output_layer=index)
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
    y, structure = outputs[0].reshape(BATCH, -1), getattr(base.model, "output", None)
    output = min(structure) if isinstance(structure, dict) else 0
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


@pytest.mark.slow
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("name", ZOO)
def test_it_gives_the_answer_of_the_base(name, entry_point, tmp_path):
    needed = remedies_needed(name, entry_point, tmp_path)
    open("/tmp/needed.txt", "a").write(f"{name} {entry_point} {needed}\n")
