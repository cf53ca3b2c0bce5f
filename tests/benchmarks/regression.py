"""Accuracy, speed and memory of `SmoothedKernelRegressor`, beside its peers.

    python -m tests.benchmarks.regression [--uci DIR] [--tables DIR] [PART...]

`--uci` holds `NAME.npz` files with `x_train`, `y_train`, `x_test` and `y_test`, and `--tables` the
CSV files that `regression_tables` names. A part is skipped without its folder. Errors are test
RMSE in standard deviations of the training target.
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

from tests.benchmarks import regression_tables

SMALL = ("airfoil", "concrete", "energy", "yacht")
LARGE = {"pol": 9_600, "kin40k": 25_600, "protein": 29_267}
SPEED_SETS = ("airfoil", "concrete", *LARGE)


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
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{index}.npz") for index in range(len(splits))]
        for file, split in zip(files, splits, strict=True):
            np.savez(file, *split)
        command = [sys.executable, "-m", "tests.benchmarks.regression_fits", method]
        return json.loads(subprocess.check_output([*command, *files]))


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


def compared(title, sets, methods):
    """Prints each method's errors and times, and returns its results on each split of each set."""
    results = {}
    for method in methods:
        found = iter(measure(method, [split for splits in sets.values() for split in splits]))
        results[method] = {name: [next(found) for _ in splits] for name, splits in sets.items()}
    for key in ("rmse", "cpu"):
        means = [
            [np.mean([r[key] for r in part]) for part in each.values()] for each in results.values()
        ]
        header(f"{title}: {key}", "Set", *methods)
        for cells in zip(sets, *means, strict=True):
            row(*cells)
        row("The default over each", *(geometric_mean(np.divide(means[0], m)) for m in means))
    return results


def accuracy(folder):
    compared("UCI sets", seven_sets(folder), ("default", "catboost", "ridge"))


def intervals(results):
    """Coverage in each quarter of the predictions, pooled over folds, and the mean deviation."""
    mean, std, y = np.hstack([each["predictions"] for each in results])
    covered = (np.abs(mean - y) < 1.645 * std)[np.argsort(mean, kind="stable")]
    return ", ".join(f"{100 * part.mean():.0f}" for part in np.array_split(covered, 4)), std.mean()


def encoded(folder, encode):
    return {
        name: [standardized(*encode(*fold)) for fold in regression_tables.folds(folder, name)]
        for name in regression_tables.TABLES
    }


def tables(folder):
    sets = encoded(folder, regression_tables.one_hot)
    results = compared("Real tables", sets, ("default", "catboost", "ridge"))
    header("90% intervals", "Set", "Coverage by quarter", "Mean deviation")
    for name in sets:
        row(name, *intervals(results["default"][name]))


def skrub(folder):
    compared("Real tables through skrub", encoded(folder, regression_tables.by_skrub), ("default",))


def speed(folder):
    """Each process's first fit, which also traces, stands apart."""
    header("CPU seconds", "Rows", "First fit", *SPEED_SETS)
    for rows in (300, 1000):
        splits = [load(folder, name, rows) for name in (SPEED_SETS[0], *SPEED_SETS)]
        row(rows, *(result["cpu"] for result in measure("default", splits)))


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
        weigh(name, load(folder, name, rows), ("default", "catboost"))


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


# The option that names each part's data.
NEEDS = dict.fromkeys((accuracy, speed, ablation, large, handover), "uci")
NEEDS |= {tables: "tables", skrub: "tables", synthetic: None}
PARTS = {part.__name__: part for part in NEEDS}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--uci", default=os.environ.get("KCM_UCI"), metavar="DIR")
    parser.add_argument("--tables", default=os.environ.get("KCM_TABLES"), metavar="DIR")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {', '.join(PARTS)}")
    for name in arguments.parts or PARTS:
        option = NEEDS[PARTS[name]]
        folder = vars(arguments).get(option)
        if option and not folder:
            print(f"\nSkipped `{name}`: pass --{option} DIR or set KCM_{option.upper()}.")
        else:
            PARTS[name](folder)


if __name__ == "__main__":
    main()
