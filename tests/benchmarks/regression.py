"""Accuracy, speed and memory of `SmoothedKernelRegressor`, against a tuned `KernelRidge`.

    python -m tests.benchmarks.regression [--uci DIR] [PART...]

DIR holds `NAME.npz` files with `x_train`, `y_train`, `x_test` and `y_test`. Parts that need it
are skipped without it. Errors are test RMSE in standard deviations of the training target.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, KFold
from threadpoolctl import threadpool_limits

from keras_kcm.regression import RBF, Matern, SmoothedKernelRegressor

SETS = ("airfoil", "concrete", "energy", "yacht", "kin40k", "protein", "pol")
LARGE = {"pol": (9_600, 0.11), "kin40k": (25_600, 0.09), "protein": (29_267, 0.54)}
LENGTH_SCALES = 2.0 ** np.arange(-2, 5)
CORES = os.cpu_count() or 1


def load(folder, name, max_rows):
    """A seeded subset of the training rows and all test rows, standardised by the former."""
    with np.load(Path(folder) / f"{name}.npz") as data:
        rows = np.random.default_rng(0).permutation(len(data["y_train"]))[:max_rows]
        return standardized(
            data["x_train"][rows], data["y_train"][rows], data["x_test"], data["y_test"]
        )


def standardized(x, y, x_test, y_test):
    x, y = x.astype(float), y.astype(float).ravel()
    center, spread = x.mean(0), np.where(x.std(0) > 0, x.std(0), 1)
    targets = [(each.ravel() - y.mean()) / y.std() for each in (y, y_test)]
    return (x - center) / spread, targets[0], (x_test - center) / spread, targets[1]


def measure(model, data):
    """The test RMSE, and the seconds that `fit` took."""
    x, y, x_test, y_test = data
    start = time.perf_counter()
    model.fit(x, y)
    seconds = time.perf_counter() - start
    return float(np.sqrt(np.mean(np.square(model.predict(x_test) - y_test)))), seconds


def ours(*arguments, **options):
    return SmoothedKernelRegressor(*arguments, verbose=False, **options)


def grid_search(length_scales=LENGTH_SCALES, num_ridges=7, jobs=CORES):
    grid = {"gamma": 0.5 / np.square(length_scales), "alpha": np.logspace(-6, 0, num_ridges)}
    folds = KFold(3, shuffle=True, random_state=0)
    scoring = "neg_mean_squared_error"
    return GridSearchCV(KernelRidge(kernel="rbf"), grid, scoring=scoring, cv=folds, n_jobs=jobs)


def row(*cells):
    print(
        "|",
        " | ".join(f"{c:.3f}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def header(title, *cells):
    print(f"\n### {title}\n")
    row(*cells)
    row(*["---"] * len(cells))


def geometric_mean(values):
    return np.exp(np.mean(np.log(values), axis=0))


def describe(model):
    order = getattr(model.kernel_, "nu", np.inf)
    return f"{order:g}", "no" if model.noise_ is None else "yes", f"{model.num_steps_:.1e}"


def accuracy(folder):
    title = "Default accuracy (target: mean ratio at most 0.80, none above 1.15)"
    header(title, "Set", "Rows", "KernelRidge", "Default", "Ratio", "Order", "Smoothed", "Steps")
    ratios = []
    for name in SETS:
        data, model = load(folder, name, 4000), ours()
        peer, error = measure(grid_search(), data)[0], measure(model, data)[0]
        ratios.append(error / peer)
        row(name, len(data[0]), peer, error, ratios[-1], *describe(model))
    row("Geometric mean", "", "", "", float(geometric_mean(ratios)), "", "", "")


def ablation(folder):
    columns = "One scale", "One scale, smoothing", "Per-feature scales", "Both (default)"
    header("Where the gain comes from", "Set", *columns)
    errors = []
    for name in SETS:
        data, both = load(folder, name, 4000), ours()
        default = measure(both, data)[0]
        per_feature = default if both.noise_ is None else measure(ours(both.kernel_, None), data)[0]
        # The same order with one length scale, the best of the peer's grid on held-out rows.
        order = getattr(both.kernel_, "nu", np.inf)
        fits = [ours(Matern(scale, order), None).fit(*data[:2]) for scale in LENGTH_SCALES]
        kernel = min(fits, key=lambda fit: fit.validation_path_.rmse.min()).kernel_
        single = [measure(ours(kernel, noise), data)[0] for noise in (None, "auto")]
        errors.append([*single, per_feature, default])
        row(name, *errors[-1])
    means = geometric_mean(errors)
    row("Geometric mean, relative", *map(float, means / means[0]))


def race(title, data, make_peer, make_ours):
    """Times the peer under each way to use the cores, then ours under the peer's best."""
    header(title, "Method", "BLAS threads", "RMSE", "Seconds", "Speed-up")
    results = []
    for jobs, threads in ((1, CORES), (CORES, 1)):
        with threadpool_limits(threads):
            error, seconds = measure(make_peer(jobs), data)
        results.append((seconds, threads))
        row(f"Grid search, n_jobs={jobs}", threads, error, f"{seconds:.1f}", "")
    fastest, threads = min(results)
    for label in ("first fit, with compilation", "second fit", "third fit"):
        with threadpool_limits(threads):
            error, seconds = measure(make_ours(), data)
        row(f"Ours, {label}", threads, error, f"{seconds:.1f}", f"{fastest / seconds:.1f}")


def speed(folder):
    title = "Default fit on 4,000 rows of kin40k (target: a speed-up of 3)"
    race(title, load(folder, "kin40k", 4000), lambda jobs: grid_search(jobs=jobs), ours)


def path(folder):
    title = "Stopping time of RBF(2) on 8,000 rows of kin40k (target: a speed-up of 5)"
    data = load(folder, "kin40k", 8000)
    race(title, data, lambda jobs: grid_search([2.0], 13, jobs), lambda: ours(RBF(2.0), None))


def _fit_and_weigh(data):
    unit = 1 if sys.platform == "darwin" else 1024
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = ours()
    error, seconds = measure(model, data)
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * unit / 2**30
    route = model.solver_ if model.converged_ else f"{model.solver_}, not converged"
    return error, f"{seconds:.0f}", f"{growth:.2f}", route, model.num_products_, *describe(model)


WEIGHED = "RMSE", "Seconds", "Peak GiB", "Solver", "Products", "Order", "Smoothed", "Steps"


def weighed(data):
    """Fits in a new process, whose peak memory above that after its imports is the fit's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_fit_and_weigh, data).result()


def large(folder):
    header("Default fit on larger sets", "Set", "Rows", "Target", *WEIGHED)
    for name, (rows, target) in LARGE.items():
        row(name, rows, target, *weighed(load(folder, name, rows)))


def synthetic(_):
    header(
        "Friedman's first problem, 8 features, scored against the noiseless truth", "Rows", *WEIGHED
    )
    test = make_friedman1(5000, n_features=8, random_state=1)
    for rows in (10_000, 100_000):
        train = make_friedman1(rows, n_features=8, noise=1.0, random_state=0)
        row(rows, *weighed(standardized(*train, *test)))


ON_UCI = (speed, path, accuracy, ablation, large)
PARTS = {part.__name__: part for part in (*ON_UCI, synthetic)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--uci", default=os.environ.get("KCM_UCI"), metavar="DIR")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {', '.join(PARTS)}")
    for name in arguments.parts or PARTS:
        if PARTS[name] in ON_UCI and not arguments.uci:
            print(f"\nSkipped `{name}`: pass --uci DIR or set KCM_UCI.")
        else:
            PARTS[name](arguments.uci)


if __name__ == "__main__":
    main()
