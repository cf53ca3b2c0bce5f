"""Wrote `regressor-routes-v2.*`, with commit 6993645 on the path. They are never regenerated."""

import pickle
import sys
from pathlib import Path

import numpy as np
from sklearn.model_selection import KFold

from keras_kcm import noise
from keras_kcm.regression import Matern, NeuralTangent, SmoothedKernelRegressor, TensorMatern

rng = np.random.default_rng(0)
x, x_new = rng.normal(size=(90, 3)), 2 * rng.normal(size=(6, 3))
y = np.sin(x.sum(1)) + 0.05 * rng.normal(size=90)
few, both, wild = x[:35], np.c_[y, 10 - y][:35], np.append(1e3, y[1:35])


def regressor(*arguments, **options):
    return SmoothedKernelRegressor(*arguments, verbose=False, **options)


regressors = {
    "default": regressor().fit(x, y),
    "eigen": regressor(Matern(), 0.1, solver="eigen").fit(few, wild),
    "lanczos": regressor(TensorMatern(), noise.Laplace(0.1), solver="lanczos").fit(few, both),
    "low_rank": regressor(Matern(), None, solver="low_rank", num_centers=9, cv=KFold(3)).fit(
        few, y[:35], np.arange(35) % 3
    ),
    "literal": regressor(NeuralTangent(), 0.1, 50, 0.001, standardize=False, num_samples=2).fit(
        few, both, groups=np.arange(35) // 2
    ),
}
folder = Path(sys.argv[1])
(folder / "regressor-routes-v2.pkl").write_bytes(pickle.dumps(regressors))
expected = {name: each.predict(x_new, return_std=True) for name, each in regressors.items()}
np.savez(folder / "regressor-routes-v2.npz", x=x_new, **expected)
regressors["lanczos"].to_keras(return_std=True).save(folder / "regressor-routes-v2.keras")
