"""As noise and lambda go to 0, a wrapped model trains and predicts as its base does.

`make test` tries each light base in one way, and `make test-oldest` every base. `make test-slow`
adds their other modes, and `pytest --exhaustive` every set of options in every mode.
"""

import dataclasses
import functools
import inspect

import keras
import numpy as np
import pytest

import keras_kcm as kcm
from keras_kcm._core.keras_internals import all_layers
from tests.models.zoo import BATCH, EXCUSED, STATELESS, ZOO

NOISE = 1e-7
MODES = {
    "graph": {"jit_compile": False},
    "eager": {"run_eagerly": True},
    "xla": {"jit_compile": True},
}
OPTIONS = {
    "exact": {"num_samples": 3},
    "subsampled": {"num_samples": 6, "gradient_samples": 2, "chunk_size": 2},
    "looped": {"num_samples": 10, "inference": "random", "inference_samples": 3},
    "single": {"num_samples": 1},
}
HEAVY = {
    "aligned_masks",
    "at_with_tensors_that_bypass",
    "attention",
    "augmentations_across_rows",
    "colour_augmentations",
    "convolutional_rnn",
    "ctc_loss",
    "geometric_augmentations",
    "losses_on_classes",
    "losses_on_quantities",
    "mild_heads",
    "recurrent_dropout",
    "stateful_rnn",
    "text_beside_a_table",
    "views_and_the_fused_norm",
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class FaintMixup(kcm.layers.Mixup):
    """Real partners, with a share close to 0."""

    def pair(self, quantities):
        pairing = super().pair(quantities)
        return dataclasses.replace(pairing, share=NOISE * pairing.share, swapped=pairing.share < 0)


def pytest_generate_tests(metafunc):
    if "options" not in metafunc.fixturenames:
        return
    cases, ways = [], list(OPTIONS)
    for row, (name, entry) in enumerate(ZOO.items()):
        quick = "eager" if row % 3 or "graph" not in entry.modes else "graph"
        for column, mode in enumerate(entry.modes):
            chosen = ways[(row + row // 3 + column) % 3]
            for way in ways if metafunc.config.getoption("exhaustive") else [chosen]:
                is_first = (mode, way) == (quick, chosen)
                marks = [pytest.mark.oldest] * is_first
                marks += [pytest.mark.slow] * (name in HEAVY or not is_first)
                cases.append(pytest.param(name, mode, way, marks=marks))
    metafunc.parametrize(("name", "mode", "options"), cases)


def outcome(name, mode, wrap):
    """The logs of two steps, what the model then predicts, and all the state of its base."""
    keras.backend.clear_session(free_memory=False)  # The logs are named after the layers.
    keras.utils.set_random_seed(0)
    base = ZOO[name].make()
    if not base.model.built:
        base.model(base.x[:BATCH])
    model = wrap(base)
    keras.utils.set_random_seed(1)
    model.compile(keras.optimizers.SGD(0.02), base.loss, metrics=None, **MODES[mode])
    assert model.jit_compile == (mode == "xla")
    logs = model.fit(base.x, base.y, batch_size=BATCH, shuffle=False, verbose=0, **base.fit).history
    predictions = model.predict(base.x, batch_size=BATCH, verbose=0)
    values = {"logs": logs, "predictions": predictions, "state": base.model.variables}
    return {path: np.asarray(v, np.float64) for path, v in keras.tree.flatten_with_path(values)}


@functools.cache
def alone(name, mode):
    return outcome(name, mode, lambda base: base.model)


def test_a_wrapped_model_is_its_base(name, mode, options):
    def wrap(base):
        noise = keras.tree.map_structure(lambda on: NOISE if on is not False else None, base.noisy)
        mixup = FaintMixup() if base.mixer is kcm.layers.Mixup else base.mixer(1e-3, seed=0)
        own = OPTIONS[options] | base.options
        return kcm.KCM(base.model, base.noise(noise), mixup=mixup, at=base.at, **own)

    expected, actual = alone(name, mode), outcome(name, mode, wrap)
    assert actual.keys() == expected.keys()
    tolerance = ZOO[name].tolerance
    for path, value in expected.items():
        assert np.isfinite(value).all(), path
        relative = 0 if path[0] == "state" else tolerance  # A seed is large, and must be exact.
        np.testing.assert_allclose(actual[path], value, relative, tolerance, err_msg=str(path))


def test_no_keras_layer_is_forgotten():
    shown = set()
    for name in (name for name in ZOO if "keras_hub" not in name):
        shown |= {type(layer) for layer in all_layers(ZOO[name].make().model)}
    excused = {name for names in EXCUSED.values() for name in names.split()} | set(STATELESS)
    classes = {cls for _, cls in inspect.getmembers(keras.layers, inspect.isclass)}
    missing = {cls.__name__ for cls in classes - shown if issubclass(cls, keras.Layer)} - excused
    assert not missing, f"Add {sorted(missing)} to tests/models/zoo.py, or excuse them there."


def test_excused_augmentations_list_their_seeds():
    (names,) = (names for reason, names in EXCUSED.items() if "seed generator" in reason)
    for name in filter(lambda name: hasattr(keras.layers, name), names.split()):
        cls = getattr(keras.layers, name)
        factor = inspect.signature(cls.__init__).parameters.get("factor")
        layer = cls(1) if factor and factor.default is factor.empty else cls()
        assert len(layer.variables) > len(layer.weights), name
