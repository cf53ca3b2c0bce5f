"""The papers' experiments.

Each module has `PRESETS` by scale, `run(study)`, which returns its numbers, and `page(numbers)`,
which draws them without training.
"""

import importlib
from types import ModuleType

from keras_kcm._core import arguments

NAMES = ("two-moons", "cat-dog", "table1", "table2", "trade-off", "smoothing-nets", "rates")
ON_CIFAR = ("cat-dog", "table1", "table2", "trade-off")
ON_TABLE1 = ("table2", "trade-off")


def module(name: str) -> ModuleType:
    arguments.choice("name", name, NAMES)
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
