"""Loaded weights and the reported noise never disagree."""

import keras
import numpy as np
import pytest
import tensorflow_probability as tfp
from keras import layers

import keras_kcm as kcm
from tests.helpers import dense_net, table

tfd = tfp.distributions
X = table()[0]


def move(source, target, how, folder):
    if how == "arrays":
        target.set_weights(source.get_weights())
    else:
        (source.save if how == "model.keras" else source.save_weights)(folder / how)
        target.load_weights(folder / how)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("how", ["model.weights.h5", "model.keras", "arrays"])
def test_offsets_move_only_between_equal_noises(how, nested, tmp_path):
    def make(scale, seed):
        model = kcm.KCM(dense_net(seed=seed), scale, seed=seed)
        return keras.Sequential([keras.Input((4,)), model]) if nested else model

    source, same, other = make(2.0, 0), make(np.float32(2), 1), make(50.0, 2)
    own = other.get_weights()[0]
    move(source, same, how, tmp_path)
    move(source, other, how, tmp_path)
    np.testing.assert_array_equal(same(X), source(X))
    network = dense_net(seed=0)
    np.testing.assert_allclose(other(X), np.mean([network(X - u) for u in own], 0), atol=1e-5)
    assert 20 < np.std(own) < 100


@pytest.mark.parametrize(
    "noise",
    [
        lambda: kcm.noise.Polynomial([0.1, 0.2, 0.3, 1 / 3], 2),
        lambda: tfd.MultivariateNormalDiag(scale_diag=np.float32([0.1, 0.2, 0.3, 0.4])),
        lambda: tfd.Independent(tfd.Laplace([0.0] * 4, 0.3), 1),
        lambda: tfd.MixtureSameFamily(tfd.Categorical([0.0, 1.0]), tfd.Normal(0.0, [0.1, 0.7])),
        lambda: tfd.TransformedDistribution(
            tfd.Normal(0.0, 1.0),
            tfp.bijectors.Chain([tfp.bijectors.Scale(0.3), tfp.bijectors.Tanh()]),
        ),
    ],
)
def test_a_saved_noise_is_recognised_as_itself(noise, tmp_path):
    model = expected = kcm.KCM(dense_net(), noise())
    for _ in range(2):
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(model(X), expected(X))


def test_another_number_of_offsets_is_refused(tmp_path):
    with pytest.raises(ValueError, match="inference_samples"):
        move(kcm.KCM(dense_net(), 1.0, 2), kcm.KCM(dense_net(), 1.0, 4), "m.weights.h5", tmp_path)


@pytest.mark.parametrize("how", ["model.weights.h5", "model.keras"])
def test_a_bases_file_loads_into_its_wrapper(how, tmp_path):
    base, model = dense_net(seed=0), kcm.KCM(dense_net(seed=1), 0.1, mixup=1.0)
    move(base, model, how, tmp_path)
    np.testing.assert_array_equal(model.base(X), base(X))


def test_a_wrappers_weights_file_loads_into_its_base(tmp_path):
    base, model = dense_net(seed=0), kcm.KCM(dense_net(seed=1), 0.1, mixup=1.0)
    move(model, base, "model.weights.h5", tmp_path)
    np.testing.assert_array_equal(base(X), model.base(X))


@pytest.mark.parametrize("how", ["model.weights.h5", "model.keras"])
def test_a_tile_of_another_size_is_taken_over(how, tmp_path):
    def network():
        steps = [layers.Conv1D(2, 1, activation="tanh"), layers.GlobalMaxPooling1D()]
        return keras.Sequential(steps)

    source, target = kcm.KCM(network(), 1.0), kcm.KCM(network(), 1.0)
    source(X[:, :3, None]), target.predict(X[:, :, None], verbose=0)
    move(source, target, how, tmp_path)
    target.save(tmp_path / "again.keras")
    for model in target, keras.saving.load_model(tmp_path / "again.keras"):
        np.testing.assert_allclose(
            model.predict(X[..., None], verbose=0), source(X[..., None]), 1e-5
        )
