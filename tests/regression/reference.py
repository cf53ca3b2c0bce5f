"""Independent truth: high-precision reference values, the literal loop, and small problems."""

import json
from pathlib import Path

import numpy as np

from keras_kcm import noise
from keras_kcm.regression import RBF, Matern, SmoothedKernelRegressor, TensorMatern

VALUES = json.loads(Path(__file__).with_name("regression_reference.json").read_text())


def kernel_of(case):
    spec = case["kernel"]
    if spec["name"] == "rbf":
        return RBF(spec["lengthscale"])
    kind = {"matern": Matern, "tensor_matern": TensorMatern}[spec["name"]]
    return kind(spec["lengthscale"], spec["nu"])


def noise_of(case):
    arguments = dict(case["noise"])
    return {
        "none": lambda: None,
        "gaussian": noise.Gaussian,
        "polynomial": noise.Polynomial,
        "tensor_polynomial": noise.TensorPolynomial,
        "empirical": noise.Empirical,
    }[arguments.pop("family")](**arguments)


def literal_loop(matrix, y, num_steps, step_size, weight_decay=0.0):
    w = np.zeros_like(y)
    for _ in range(num_steps):
        w = (1 - weight_decay) * w + step_size * (y - matrix @ w)
    return w


def wave(num_rows, num_features=2, label_noise=0.1, seed=0):
    """Rows in [-2, 2]^D and a noisy target that depends on the first two features."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (num_rows, num_features))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] / 2 + label_noise * rng.standard_normal(num_rows)


def rmse(a, b):
    return np.sqrt(np.mean(np.square(a - b)))


def slope(num_rows, label_noise=0.1, seed=0):
    """Three normal features, of which the last is idle."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(num_rows, 3))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] + label_noise * rng.normal(size=num_rows)


def fitted(x, y, sample_weight=None, groups=None, **options):
    return SmoothedKernelRegressor(verbose=False, **options).fit(x, y, sample_weight, groups)


def slope_error(model):
    """Against the noiseless truth, short of the tails, where a few rows would decide it."""
    x, truth = slope(1000, 0, seed=99)
    inside = (np.abs(x) < 2.5).all(1)
    return rmse(model.predict(x[inside]), truth[inside])
