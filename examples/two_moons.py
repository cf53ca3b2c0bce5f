"""The paper's Algorithm 1 to the letter: shared noise, mixed labels and the hinge loss."""

import keras
import numpy as np
from sklearn.datasets import make_moons

import keras_kcm as kcm

keras.utils.set_random_seed(0)
x, y = make_moons(500, noise=0.15, random_state=0)
y = 2 * y - 1  # Margin losses take -1 and +1.

model = kcm.KCM(
    kcm.applications.mlp(),
    noise=0.15,
    num_samples=64,
    sampling="sobol",  # In two dimensions, far more even than independent draws.
    share_noise=True,
    mixup=kcm.layers.Mixup(0.1, mix="labels"),
)
model.compile(keras.optimizers.Adam(0.01), kcm.losses.Hinge(), steps_per_execution=6)
model.fit(x[:375], y[:375], batch_size=64, epochs=60, verbose=0)

predicted = np.sign(model.predict(x[375:], verbose=0)[:, 0])
print(f"Test accuracy: {np.mean(predicted == y[375:]):.1%}")
