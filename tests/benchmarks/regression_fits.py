"""Fits one method on each given split, and prints the results as JSON. `regression` runs this."""

import json
import resource
import sys
import time

import numpy as np
import tensorflow as tf
from sklearn.linear_model import RidgeCV

from keras_kcm import regression

LENGTH_SCALES = 2.0 ** np.arange(-2, 5)


def ours(*arguments, **options):
    return regression.SmoothedKernelRegressor(*arguments, verbose=False, **options)


def catboost():
    from catboost import CatBoostRegressor

    return CatBoostRegressor(verbose=False, allow_writing_files=False)


def ridge():
    return RidgeCV(np.logspace(-3, 4, 15))


def peak_gib():
    """Of the process and of any GPU together."""
    unit = 1 if sys.platform == "darwin" else 1024
    gpus = tf.config.list_logical_devices("GPU")
    on_gpus = sum(tf.config.experimental.get_memory_info(gpu.name)["peak"] for gpu in gpus)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit + on_gpus) / 2**30


def stages(default, x, y):
    """The default's choices taken away one by one."""
    from keras_kcm.regression._selection import search

    least, search._METRIC_ROWS = search._METRIC_ROWS, np.inf
    per_feature = ours(noise=None).fit(x, y)
    search._METRIC_ROWS = least
    order = getattr(per_feature.kernel_, "nu", np.inf)
    single = [ours(regression.Matern(scale, order), None).fit(x, y) for scale in LENGTH_SCALES[2:]]
    return {
        "one_scale": min(single, key=lambda fit: fit.validation_path_.rmse.min()),
        "per_feature": per_feature,
        "with_metric": ours(default.kernel_, None).fit(x, y) if default.noise_ else default,
    }


def measure(method, x, y, x_test, y_test):
    makers = {
        "catboost": catboost,
        "ridge": ridge,
        "local": lambda: ours(solver=method),
    }
    model, before, start = makers.get(method, ours)(), peak_gib(), time.perf_counter()
    cpu = time.process_time()
    model.fit(x, y)
    result = {"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu}
    result["gib"] = peak_gib() - before
    models = {"rmse": model} | (stages(model, x, y) if method == "ablation" else {})
    for key, each in models.items():
        result[key] = np.sqrt(np.mean(np.square(each.predict(x_test) - y_test)))
    if hasattr(model, "solver_"):
        result["solver"] = model.solver_ + ("" if model.converged_ else ", not converged")
    if method == "default":
        mean, std = model.predict(x_test, return_std=True)
        result["coverage"] = np.mean(np.abs(mean - y_test) < 1.645 * std)
        result["predictions"] = [mean.tolist(), std.tolist(), y_test.tolist()]
    return result


if __name__ == "__main__":
    print(json.dumps([measure(sys.argv[1], *np.load(file).values()) for file in sys.argv[2:]]))
