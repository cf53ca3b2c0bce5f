"""The attacks against closed forms and the Adversarial Robustness Toolbox, and on bad input."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_kcm as kcm
from keras_kcm.robustness import accuracy, fgsm, ifgsm, pgd
from tests.robustness.models import convnet, linear, peer_classifier

RNG = np.random.default_rng(0)
IMAGES = RNG.random((48, 6, 6, 3), np.float32)
POINTS = RNG.normal(size=(16, 4)).astype(np.float32)
WEIGHTS = RNG.normal(size=(4, 3)).astype(np.float32)
CLASSES = (POINTS @ WEIGHTS).argmax(axis=1)


def log_odds_gradient(logits, weights, labels):
    """The input gradient of log((1 - p_y) / p_y) for linear logits, in float64."""
    rows = np.arange(len(labels))
    others = logits.astype(np.float64)
    others[rows, labels] = -np.inf
    shares = np.exp(others - others.max(axis=1, keepdims=True))
    shares /= shares.sum(axis=1, keepdims=True)
    shares[rows, labels] = -1
    return shares @ weights.T


@pytest.fixture(scope="module")
def network():
    model = convnet()
    return model, np.argmax(model(IMAGES), axis=1)


@pytest.mark.parametrize("activation", [None, "sigmoid"])
@pytest.mark.parametrize("gain", [1, 1000])
def test_fgsm_on_one_binary_output(activation, gain):
    model = linear(gain * np.float32([[1], [-2]]), activation)
    x = np.float32([[0.75, 0.25], [0.25, 0.5]])
    expected = x + 0.125 * np.float32([[-1, 1], [1, -1]])
    np.testing.assert_array_equal(fgsm(model, x, [1, 0], 0.125), expected)
    np.testing.assert_array_equal(fgsm(model, x, [[1.0], [-1.0]], 0.125), expected)
    assert accuracy(model, x, [True, False]) == 1


def test_a_small_logit_is_not_taken_for_a_probability():
    assert accuracy(linear([[1.0]]), [[0.1], [0.3]], [1, 1]) == 1
    assert accuracy(linear([[1.0]]), [[0.1], [0.3]], [0, 0], from_logits=False) == 1


def saved(model, folder):
    kcm.export_model(model, folder, verbose=False)
    return tf.saved_model.load(folder)


def reusable(model, folder):
    kcm.export_reusable(model, folder)
    return tf.saved_model.load(folder)


WRAPPERS = {
    "keras": lambda model, _: model,
    "function": lambda model, _: lambda x: model(x),
    "smoothed": lambda model, _: kcm.KCM(model, 1e-6, 4),
    "chunked": lambda model, _: kcm.KCM(model, 1e-6, 4, chunk_size=2),
    "saved": saved,
    "saved-smoothed": lambda model, folder: saved(kcm.KCM(model, 1e-6, 2), folder),
    "saved-chunked": lambda model, folder: saved(kcm.KCM(model, 1e-6, 6, chunk_size=2), folder),
    "reshaped": lambda model, _: keras.Sequential([model, keras.layers.Reshape((1, 3))]),
    "reusable": reusable,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_saturated_softmax_does_not_hide_the_gradient(wrap, tmp_path):
    weights = 1e4 * WEIGHTS
    model = linear(weights, "softmax")
    assert (np.count_nonzero(model(POINTS), axis=1) == 1).all()
    expected = POINTS + 0.1 * np.sign(log_odds_gradient(POINTS @ weights, weights, CLASSES))
    result = fgsm(wrap(model, str(tmp_path)), POINTS, CLASSES, 0.1)
    np.testing.assert_allclose(result, expected, atol=1e-6)


def test_a_signature_is_a_model(tmp_path):
    loaded = saved(linear(WEIGHTS), tmp_path)
    assert accuracy(loaded.signatures["serving_default"], POINTS, CLASSES) == 1


def test_probabilities_without_a_visible_softmax():
    def model(x):
        odds = tf.exp(x @ WEIGHTS)
        return odds / tf.reduce_sum(odds, axis=1, keepdims=True)

    expected = POINTS + 0.1 * np.sign(log_odds_gradient(POINTS @ WEIGHTS, WEIGHTS, CLASSES))
    np.testing.assert_allclose(fgsm(model, POINTS, CLASSES, 0.1), expected, atol=1e-6)


def test_every_form_of_data_gives_the_same_result():
    def model(x):
        return x @ WEIGHTS

    x = RNG.integers(0, 256, (16, 4))
    expected = fgsm(model, x.astype(np.float32), CLASSES, 8, clip=(0, 255))
    forms = [
        (x.astype(np.uint8), CLASSES.astype(np.uint8)[:, None]),
        (x.astype(np.float64), np.eye(3)[CLASSES]),
        (x.tolist(), CLASSES.astype(float).tolist()),
        (tf.constant(x), tf.constant(CLASSES)),
    ]
    for inputs, labels in forms:
        result = fgsm(model, inputs, labels, 8, clip=(0, 255), batch_size=5)
        np.testing.assert_array_equal(result, expected)


def test_fgsm_and_ifgsm_agree_with_the_peer(network):
    from art.attacks.evasion import BasicIterativeMethod, FastGradientMethod

    model, y = network
    peer = peer_classifier(model)
    theirs = FastGradientMethod(peer, eps=0.03).generate(IMAGES, y)
    np.testing.assert_allclose(fgsm(model, IMAGES, y, 0.03, clip=(0, 1)), theirs, atol=1e-6)
    iterated = BasicIterativeMethod(peer, 0.03, 0.003, max_iter=10, batch_size=48, verbose=False)
    ours = ifgsm(model, IMAGES, y, 0.03, clip=(0, 1))
    np.testing.assert_allclose(ours, iterated.generate(IMAGES, y), atol=1e-6)


@pytest.mark.parametrize(("norm", "epsilon"), [(np.inf, 0.01), (2, 0.08)])
def test_pgd_is_at_least_as_strong_as_the_peer(network, norm, epsilon):
    from art.attacks.evasion import ProjectedGradientDescent

    model, y = network
    peer = ProjectedGradientDescent(
        peer_classifier(model),
        norm,
        epsilon,
        epsilon / 4,
        max_iter=10,
        batch_size=48,
        verbose=False,
    )
    theirs = np.mean(np.argmax(model(peer.generate(IMAGES, y)), axis=1) == y)
    found = pgd(model, IMAGES, y, epsilon, steps=10, norm=norm, clip=(0, 1), random_start=False)
    assert 0 < np.mean(np.argmax(model(found), axis=1) == y) <= theirs < 1


def test_pgd_reaches_the_optimum_of_a_linear_model():
    w, epsilon = WEIGHTS[:, :1], np.float32([0.1, 0.2, 0.0, 0.4])
    model, y = linear(w), np.ones(16)
    box = pgd(model, POINTS, y, epsilon, seed=0)
    np.testing.assert_allclose(box, POINTS - epsilon * np.sign(w.T), atol=1e-6)
    ball = pgd(model, POINTS, y, epsilon, norm=2, step_size=4 * epsilon, seed=0)
    direction = epsilon * w.T / np.linalg.norm(epsilon * w.T)
    optimum = POINTS - epsilon * direction
    np.testing.assert_allclose(ball @ w, optimum @ w, atol=1e-5)
    # The loss is flat at its maximum, so float32 places that only to the root of its precision.
    np.testing.assert_allclose(ball, optimum, atol=1e-3)


def test_restarts_escape_local_maxima():
    def model(x):
        # Only the right half of [-1, 1] leads to a negative logit.
        return 1 - 0.1 * tf.nn.relu(-x) - 2 * tf.nn.relu(x)

    x, y = np.zeros((400, 1)), np.ones(400)
    for restarts in (1, 3):
        left = accuracy(model, pgd(model, x, y, 1, restarts=restarts, seed=0), y)
        chance = 0.5**restarts
        assert abs(left - chance) < 4 * np.sqrt(chance * (1 - chance) / 400)


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**16),
    norm=st.sampled_from(["inf", 2]),
    dtype=st.sampled_from([np.float32, np.float64]),
    top=st.sampled_from([0.1, 1.0, 255.0]),
    share=st.lists(st.sampled_from([0, 1e-7, 0.03, 5]), min_size=1, max_size=1)
    | st.lists(st.sampled_from([0, 1e-7, 0.03, 5]), min_size=3, max_size=3),
)
def test_the_result_never_leaves_the_budget_or_the_clip(seed, norm, dtype, top, share):
    rng = np.random.default_rng(seed)
    x = np.clip(rng.uniform(-0.2, 1.2, (7, 2, 3)) * top, 0, top).astype(dtype)
    weights, epsilon = rng.normal(size=(6, 3)).astype(np.float32), np.array(share) * top

    def model(x):
        return tf.sin(tf.reshape(x, (-1, 6)) @ weights)

    y = rng.integers(3, size=7)
    result = pgd(model, x, y, epsilon, steps=2, norm=norm, clip=(0, top), seed=seed)
    change = result.astype(np.float64) - x
    assert result.shape == x.shape
    assert result.dtype == dtype
    assert result.min() >= 0
    assert result.max() <= top
    assert (np.abs(change) <= epsilon).all()
    if norm == 2:
        unit = (change / np.where(epsilon > 0, epsilon, 1)).reshape(7, -1)
        assert (np.linalg.norm(unit, axis=1) <= 1).all()


def test_the_fixed_offsets_are_what_is_attacked(network):
    base, y = network
    model = kcm.KCM(base, 0.3, 4, seed=0)
    x = tf.constant(IMAGES)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = keras.losses.sparse_categorical_crossentropy(y, model(x), from_logits=True)
    expected = IMAGES + 0.03 * np.sign(tape.gradient(loss, x))
    np.testing.assert_allclose(fgsm(model, IMAGES, y, 0.03), expected, atol=1e-6)


def test_averaging_over_draws_finds_the_expected_gradient():
    # The smoothed parabola has slope 2 x; one draw has the right sign with chance Phi(x / scale).
    model = kcm.KCM(keras.Sequential([keras.layers.Lambda(tf.square)]), 1.0, inference="random")
    x, y = np.full((2000, 1), 0.25, np.float32), np.ones(2000)
    for draws, chance in ((1, 0.5987), (64, 0.9772)):
        share = np.mean(fgsm(model, x, y, 0.1, eot_samples=draws, batch_size=2000, seed=0) < x)
        assert abs(share - chance) < 4 * np.sqrt(chance * (1 - chance) / 2000)


def test_a_random_model_is_left_unchanged_and_a_seed_repeats_the_attack(network):
    base, y = network
    model = kcm.KCM(base, 0.3, inference="random")
    model(IMAGES)
    before = [variable.numpy() for variable in model.variables]
    first, second = (pgd(model, IMAGES, y, 0.03, steps=2, eot_samples=2, seed=1) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)


def test_the_attack_does_not_see_the_noise_that_is_served_next():
    model = kcm.KCM(keras.Sequential([keras.layers.Lambda(tf.square)]), 1.0, inference="random")
    x = np.zeros((8, 64), np.float32)
    model(x)
    reference = kcm.KCM(keras.Sequential([keras.layers.Identity()]), 1.0, inference="random")
    reference(x)
    attacked = fgsm(lambda x: tf.reduce_sum(model(x), axis=1), x, np.zeros(8), 1, seed=0)
    for target, source in zip(reference.variables, model.variables, strict=True):
        target.assign(source)
    for _ in range(5):
        assert abs(np.mean(np.sign(reference(x)) * attacked)) < 4 / np.sqrt(x.size)


def test_several_inputs_and_outputs():
    inputs = {
        "table": keras.Input((4,), name="table"),
        "token": keras.Input((), dtype="int32", name="token"),
    }
    score = linear(WEIGHTS[:, :1])(inputs["table"]) + keras.layers.Embedding(5, 1)(inputs["token"])
    model = keras.Model(inputs, {"score": score, "other": -score})
    x = {"table": POINTS, "token": np.arange(16) % 5}
    clip = {"table": None, "token": (0, 4)}
    result = pgd(model, x, np.ones(16), 0.5, clip=clip, output="score", seed=0)
    np.testing.assert_array_equal(result["token"], x["token"])
    np.testing.assert_allclose(result["table"], POINTS - 0.5 * np.sign(WEIGHTS[:, 0]), atol=1e-6)
    with pytest.raises(ValueError, match="Choose one with `output=`"):
        fgsm(model, x, np.ones(16), 0.5)


def test_transfer_from_another_model():
    source, target = linear([[1.0], [1.0]]), linear([[1.0], [0.2]])
    x, y = np.float32([[0.1, 0.1], [1, 1]]), [1, 1]
    assert accuracy(target, x, y) == 1
    assert accuracy(target, pgd(source, x, y, 0.2, seed=0), y) == 0.5


def test_a_flat_gradient_is_refused_if_everywhere_and_otherwise_counted():
    with pytest.raises(ValueError, match="zero or NaN for every example"):
        fgsm(tf.sign, [[1.0], [2.0]], [1, 1], 0.1)
    with pytest.warns(UserWarning, match="zero or NaN at every step for 1 of 2"):
        fgsm(lambda x: 2 + tf.nn.relu(x), [[-1.0], [2.0]], [1, 1], 0.1)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_saturation_without_the_logits_is_refused(activation, tmp_path):
    weights = 1e4 * WEIGHTS[:, : 3 if activation == "softmax" else 1]
    model = linear(weights, activation)
    model(POINTS), model.export(str(tmp_path), verbose=False)
    with pytest.raises(ValueError, match="round to exactly 0 and 1"):
        pgd(tf.saved_model.load(tmp_path), POINTS, np.zeros(16), 0.1, from_logits=False)


def test_one_output_is_told_apart_or_refused():
    x, y = np.float32([[0.1], [0.3]]), [0, 1]
    shifted = keras.Sequential([keras.layers.Rescaling(1, -0.2), linear([[1.0]], "sigmoid")])
    flattened = keras.Sequential([shifted, keras.layers.Flatten()])
    assert accuracy(flattened, x, y) == accuracy(kcm.KCM(flattened, 1e-3), x, y) == 1
    assert accuracy(lambda x: 2 * x, x, [1, 1]) == 1
    with pytest.raises(ValueError, match="from_logits=False"):
        accuracy(lambda x: 1 / (1 + tf.exp(0.2 - x)), x, y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epsilon": -0.1}, "`epsilon` must be finite and not negative"),
        ({"epsilon": np.nan}, "`epsilon` must be finite"),
        ({"epsilon": [0.1, 0.2]}, "broadcast against one example"),
        ({"clip": (0, 1)}, "outside `clip`"),
        ({"clip": (9, -9)}, "low <= high"),
        ({"clip": 1}, r"`clip` must be a tuple"),
        ({"x": np.where(np.arange(16)[:, None] == 3, np.nan, POINTS)}, "NaN.*example 3"),
        ({"x": POINTS[:0]}, "at least one example"),
        ({"y": CLASSES[:5]}, "one label for each of 16"),
        ({"y": np.full(16, 3)}, "label 3 does not match the model's 3 classes"),
        ({"y": np.full(16, 0.5)}, "label 0.5 does not match"),
        ({"y": np.eye(4)[CLASSES]}, "do not match the model's 3 classes"),
        ({"y": np.ones((16, 3))}, "must sum to 1"),
        ({"y": ["cat"] * 16}, "Encode them as indices"),
        ({"norm": 1}, "`norm` must be"),
        ({"steps": 0}, "`steps` must be a whole number of at least 1"),
        ({"step_size": -1}, "`step_size` must be finite"),
        ({"restarts": 0}, "`restarts` must be"),
        ({"model": lambda x: tf.stop_gradient(x @ WEIGHTS)}, "no gradient with respect to its"),
        ({"model": lambda x: tf.argmax(x, axis=1)}, "returns int64"),
    ],
)
def test_bad_input_is_refused(change, message):
    arguments = {"model": lambda x: x @ WEIGHTS, "x": POINTS, "y": CLASSES, "epsilon": 0.1}
    with pytest.raises(ValueError, match=message):
        pgd(**{**arguments, **change})


def test_a_path_is_not_a_model():
    with pytest.raises(TypeError, match="load_model"):
        fgsm("model.keras", POINTS, CLASSES, 0.1)


@pytest.mark.parametrize("verbose", [True, False])
def test_long_attacks_show_progress_and_leave_no_line(verbose, monkeypatch, capsys):
    monkeypatch.setattr("keras_kcm._core.progress._SECONDS_BEFORE_PROGRESS", 0)
    pgd(linear(WEIGHTS), POINTS, CLASSES, 0.1, steps=1, verbose=verbose)
    shown = capsys.readouterr().err
    assert ("PGD" in shown) == verbose
    assert "\n" not in shown
