"""What a pickle of the regressor holds: a version, public classes, and dicts of arrays.

Versions 1 and 2 had no number, and named inner modules. Those names are served from here.
"""

import sys
from collections import namedtuple
from types import ModuleType
from typing import Any

import numpy as np

from keras_kcm.regression._fitted.calibration import Calibration
from keras_kcm.regression._fitted.deviation import Deviation
from keras_kcm.regression._fitted.function import Function
from keras_kcm.regression._kernels import kernels, smoothing
from keras_kcm.regression._solvers.cells import Cells
from keras_kcm.regression._solvers.path import ValidationPath
from keras_kcm.regression._tables.rows import Fold, Rows
from keras_kcm.regression._tables.scaling import Scaling

VERSION = 3
State = dict[str, Any]


def packed(state: State) -> State:
    """The estimator's attributes, for a pickle."""
    parts = {name: _plain(state[name]) for name in ("_function", "_deviation") if name in state}
    return state | parts | {"_version": VERSION}


def unpacked(state: State) -> State:
    """The estimator's attributes, from a pickle of any version."""
    state = dict(state) if "_version" in state else _migrated(state)
    if (version := state.pop("_version")) > VERSION:
        raise ValueError(f"This regressor was stored in format {version}. Upgrade keras-kcm.")
    if function := state.get("_function"):
        cells = function["cells"] and Cells(**function["cells"])
        parts = {"scaling": Scaling(**function["scaling"]), "cells": cells}
        state["_function"] = Function(**function | parts)
    if (deviation := state.get("_deviation")) and "folds" in deviation:
        parts = {
            "rows": Rows(**deviation["rows"]),
            "folds": [Fold(**f) for f in deviation["folds"]],
        }
        state["_deviation"] = Calibration(**deviation | parts)
    elif deviation:
        state["_deviation"] = Deviation(**deviation)
    return state


def _plain(value: Any) -> Any:
    """Turns named tuples into dicts, at any depth."""
    if isinstance(value, list):
        return list(map(_plain, value))
    value = value._asdict() if hasattr(value, "_asdict") else value
    return {k: _plain(part) for k, part in value.items()} if isinstance(value, dict) else value


def _migrated(state: State) -> State:
    state = packed({"cv": None, "keep_outliers": None, **state})
    if "_weights" in state:  # Version 1.
        state["_function"] = {
            "kernel": state.pop("_smoothed"),
            "scaling": {"offset": state.pop("_offset"), "scale": state.pop("_scale")},
            "centers": state["centers_"],
            "coefficients": state.pop("_weights"),
            "intercept": state.pop("_intercept"),
            "cells": None,
        }
        state |= {"_deviation": None, "cell_path_": None, "outliers_": np.zeros(0, np.int64)}
    if "table" in (deferred := state.get("_deviation") or {}):
        table = deferred.pop("table")
        deferred |= {"rows": table["rows"], "folds": table["folds"], "follows_noise": False}
        deferred |= {"intercept": table["y_scaling"]["offset"], "unit": table["y_scaling"]["scale"]}
    return state


_EARLIER_TUPLES = {
    "_cells.Cells": "rows members anchors reach coefficients",
    "_deviation.Deviation": "landmarks whitener edge floor slope growth unit",
    "_fitting.Deferred": "settings kernel table optimism",
    "_function.Function": "kernel scaling centers coefficients intercept cells",
    "_memory.Limits": "solver memory_budget max_products num_centers prefers_exact",
    "_rows.Fold": "train held held_weights",
    "_rows.Rows": "x y weights copies groups",
    "_scaling.Scaling": "offset scale limit",
    "_table.Table": "rows folds x_scaling y_scaling position outliers",
}
_EARLIER_NAMES = {
    **{path: namedtuple("Earlier", fields) for path, fields in _EARLIER_TUPLES.items()},
    **{
        f"_kernels.{name}": getattr(kernels, name)
        for name in ("RBF", "Matern", "TensorMatern", "NeuralTangent", "MetricBlend")
    },
    "_smoothing.SmoothedKernel": smoothing.SmoothedKernel,
    "_path.ValidationPath": ValidationPath,
}
for _path, _value in _EARLIER_NAMES.items():
    _module, _, _name = f"keras_kcm.regression.{_path}".rpartition(".")
    setattr(sys.modules.setdefault(_module, ModuleType(_module)), _name, _value)
