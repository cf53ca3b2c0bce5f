"""Accuracy, speed and memory of `SmoothedKernelRegressor`, beside release 0.1.0 and two peers.

    python -m tests.benchmarks.regression [--uci DIR] [PART...]

DIR holds `NAME.npz` files with `x_train`, `y_train`, `x_test` and `y_test`. Parts that need it
are skipped without it. Errors are test RMSE in standard deviations of the training target.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.model_selection import KFold

from tests.benchmarks import release

SMALL = ("airfoil", "concrete", "energy", "yacht")
LARGE = {"pol": 9_600, "kin40k": 25_600, "protein": 29_267}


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


def seven_sets(folder):
    """Five folds of all rows of each small set, and 4,000 training rows of each large one."""
    sets = {}
    for name in SMALL:
        x, y, x_test, y_test = load(folder, name, None)
        x, y = np.vstack([x, x_test]), np.append(y, y_test)
        folds = KFold(5, shuffle=True, random_state=0).split(x)
        sets[name] = [standardized(x[a], y[a], x[b], y[b]) for a, b in folds]
    return sets | {name: [load(folder, name, 4000)] for name in LARGE}


def measure(method, splits):
    """What `regression_fits` reports on each split, all from one new process."""
    with tempfile.TemporaryDirectory() as folder, release.environment() as earlier:
        files = [Path(folder, f"{index}.npz") for index in range(len(splits))]
        for file, split in zip(files, splits, strict=True):
            np.savez(file, *split)
        options, env = (["-P"], earlier) if method == "release" else ([], None)
        command = [sys.executable, *options, "-m", "tests.benchmarks.regression_fits", method]
        return json.loads(subprocess.check_output([*command, *files], env=env))


def by_set(method, sets, *keys):
    """For each key, its mean over the splits of each set."""
    results = iter(measure(method, [split for splits in sets.values() for split in splits]))
    parts = [[next(results) for _ in splits] for splits in sets.values()]
    return [
        np.array([np.mean([r.get(key, np.nan) for r in part]) for part in parts]) for key in keys
    ]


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
    return float(np.exp(np.mean(np.log(values))))


def accuracy(folder):
    sets, errors, seconds = seven_sets(folder), {}, {}
    keys = "rmse", "seconds", "coverage", "metric", "smoothed"
    errors["default"], seconds["default"], *traits = by_set("default", sets, *keys)
    for method in ("release", "catboost", "kernel_ridge"):
        errors[method], seconds[method] = by_set(method, sets, *keys[:2])
    header("Default accuracy", "Set", *errors, "Over the release", *keys[2:])
    ratios = errors["default"] / errors["release"]
    for cells in zip(sets, *errors.values(), ratios, *traits, strict=True):
        row(*cells)
    row("The default over each", *(geometric_mean(errors["default"] / e) for e in errors.values()))
    header("Seconds to fit", "Set", *seconds)
    for cells in zip(sets, *seconds.values(), strict=True):
        row(*cells)


def ablation(folder):
    sets, keys = seven_sets(folder), ("one_scale", "per_feature", "with_metric", "rmse")
    errors = by_set("ablation", sets, *keys)
    header("Where the gain comes from", "Set", "One scale", "Per feature", "Metric", "Smoothing")
    for cells in zip(sets, *errors, strict=True):
        row(*cells)
    row("Relative", *(geometric_mean(each / errors[0]) for each in errors))


def weigh(name, data, methods):
    for method in methods:
        (result,) = measure(method, [data])
        cells = [result.get(key, "") for key in ("seconds", "gib", "solver", "coverage")]
        row(name, len(data[0]), method, f"{result['rmse']:.4f}", *cells)


WEIGHED = "Set", "Rows", "Method", "RMSE", "Seconds", "Peak GiB", "Solver", "Coverage"


def large(folder):
    header("Larger sets", *WEIGHED)
    for name, rows in LARGE.items():
        weigh(name, load(folder, name, rows), ("default", "release", "catboost"))


def handover(folder):
    header("Both routes, where one hands over to the other", *WEIGHED)
    weigh("kin40k", load(folder, "kin40k", 12_288), ("default", "local"))


def ripples(num_rows, label_noise, seed):
    """Fifty plane waves in a cube of four dimensions, with about four periods along its side."""
    waves, rng = np.random.default_rng(0), np.random.default_rng(seed)
    frequencies, phases = 6 * waves.normal(size=(4, 50)), waves.uniform(0, 2 * np.pi, 50)
    x = rng.uniform(-1, 1, (num_rows, 4))
    return x, np.sin(x @ frequencies + phases).sum(1) / 5 + label_noise * rng.normal(size=num_rows)


def synthetic(_):
    header("Synthetic sets, scored against the noiseless truth", *WEIGHED)
    train = make_friedman1(100_000, n_features=8, noise=1.0, random_state=0)
    test = make_friedman1(5000, n_features=8, random_state=1)
    weigh("Friedman 1", standardized(*train, *test), ("default", "catboost"))
    for rows in (100_000, 1_000_000):
        data = standardized(*ripples(rows, 0.01, 1), *ripples(5000, 0, 2))
        weigh("Ripples", data, ("default", "catboost"))


ON_UCI = (accuracy, ablation, large, handover)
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
