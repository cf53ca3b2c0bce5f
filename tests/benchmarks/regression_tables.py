"""Real tables with categories, gaps and dates, as CSV files in one folder."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold
from sklearn.preprocessing import OneHotEncoder

from keras_kcm.regression import SmoothedKernelRegressor

# Each target, and the columns that only number the rows or that give the target away.
TABLES = {
    "abalone": ("8", []),
    "AutoBi": ("LOSS", ["rownames", "CASENUM"]),
    "baker": ("yield", ["rownames"]),
    "bikes": ("rides", ["rownames"]),
    "diamonds": ("price", []),
    "insurance": ("charges", []),
    "meats": ("fat", ["rownames", "water", "protein"]),
    "mpg": ("mpg", []),
    "penguins": ("body_mass_g", []),
    "taxis": ("tip", ["total"]),
    "titanic": ("survived", ["alive"]),
}
DATES = ["date", "pickup", "dropoff"]
MAX_TRAIN, MAX_TEST = 2000, 1000


def read(folder, name):
    """The features as a DataFrame, and the target."""
    target, dropped = TABLES[name]
    table = pd.read_csv(Path(folder, f"{name}.csv"), header=None if name == "abalone" else 0)
    table = table.rename(columns=str).drop(columns=dropped).dropna(subset=target)
    table = table.assign(**{c: pd.to_datetime(table[c]) for c in DATES if c in table})
    return table.drop(columns=target), table[target].to_numpy(float)


def folds(folder, name):
    """Five of them, each cut at random to `MAX_TRAIN` and `MAX_TEST` rows."""
    x, y = read(folder, name)
    rng = np.random.default_rng(0)
    for train, test in KFold(5, shuffle=True, random_state=0).split(x):
        train, test = rng.permutation(train)[:MAX_TRAIN], rng.permutation(test)[:MAX_TEST]
        yield x.iloc[train], y[train], x.iloc[test], y[test]


def one_hot(x, y, x_test, y_test):
    """Medians for gaps, a column for each category, and dates as seconds."""
    numbers = SimpleImputer(strategy="median", add_indicator=True)
    categories = OneHotEncoder(handle_unknown="ignore", max_categories=30, sparse_output=False)
    columns = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (categories, make_column_selector(dtype_exclude="number")),
    )
    x, x_test = (
        part.assign(**{c: part[c].dt.as_unit("s").astype("int64") for c in DATES if c in part})
        for part in (x, x_test)
    )
    return columns.fit_transform(x), y, columns.transform(x_test), y_test


def by_skrub(x, y, x_test, y_test):
    """What `tabular_pipeline` puts before the regressor."""
    from skrub import tabular_pipeline

    steps = tabular_pipeline(SmoothedKernelRegressor())[:-1]
    return np.asarray(steps.fit_transform(x)), y, np.asarray(steps.transform(x_test)), y_test
