"""Kernel regression with no settings: fit, inspect the choices, plot, and save as Keras."""

import keras
import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.inspection import permutation_importance
from sklearn.model_selection import train_test_split

import keras_kcm as kcm

# Only the first five of the eight features matter. The labels carry noise of size 1.
x, y = make_friedman1(n_samples=800, n_features=8, noise=1.0, random_state=0)
x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=300, random_state=0)

regressor = kcm.regression.SmoothedKernelRegressor().fit(x_train, y_train)
print(f"Test R^2: {regressor.score(x_test, y_test):.3f}")
print("Length scales, long for idle features:", regressor.kernel_.length_scale.round(1))
print(f"Noise: {regressor.noise_}; steps: {regressor.num_steps_:,}")

mean, std = regressor.predict(x_test, return_std=True)
print(f"The 90% interval covers {np.mean(np.abs(y_test - mean) < 1.645 * std):.0%} of test rows.")

# A column matters if shuffling it lowers the score. This works on a whole pipeline too.
drops = permutation_importance(regressor, x_test, y_test, random_state=0).importances_mean
print(
    "Columns that matter:",
    [f"x{i} ({drops[i]:.2f})" for i in np.argsort(-drops) if drops[i] > 0.01],
)

# The paper's estimator: a rough kernel, a given noise, and early stopping.
rough = kcm.regression.Matern(length_scale=5.0, nu=0.5)
for noise in (None, kcm.noise.Gaussian(1.0)):
    fixed = kcm.regression.SmoothedKernelRegressor(rough, noise).fit(x_train, y_train)
    print(f"Matern 1/2 with noise {noise}: test R^2 {fixed.score(x_test, y_test):.3f}")

regressor.plot_validation_path().figure.savefig("validation_path.png")

regressor.to_keras().save("regressor.keras")
model = keras.saving.load_model("regressor.keras")
gap = np.abs(model(x_test) - regressor.predict(x_test)).max()
print(f"Wrote validation_path.png and regressor.keras, which agrees to {gap:.0e}.")
