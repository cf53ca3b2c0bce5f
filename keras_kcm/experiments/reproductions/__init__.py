"""The papers' experiments.

Each module has `PRESETS` by scale, `run(study)`, which returns its numbers, and `page(numbers)`,
which draws them without training.
"""

import dataclasses
import importlib
from pathlib import Path
from typing import Any

from keras_kcm._core import arguments
from keras_kcm.experiments import run_folder
from keras_kcm.experiments.errors import RunError
from keras_kcm.experiments.study import Numbers, Study

NAMES = ("two-moons", "cat-dog", "table1", "table2", "smoothing-nets", "rates")
SCALES = ("reduced", "full", "smoke")
_MAX_SEEDS = 10_000


def module(name: str) -> Any:
    arguments.choice("name", name, NAMES)
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}")


def plan(
    name: str, scale: str, out: Path, seed: int, seeds: int | None, epochs: int | None, **more: Any
) -> Study:
    """The preset of `scale`, with the user's numbers of seeds and epochs if they gave any."""
    preset = module(name).PRESETS[scale]
    if epochs is not None:
        if not hasattr(preset, "epochs"):
            raise RunError(f"{name} does not train in epochs. Leave --epochs out.")
        preset = dataclasses.replace(preset, epochs=arguments.count("--epochs", epochs))
    count = preset.seeds if seeds is None else arguments.count("--seeds", seeds)
    arguments.number("--seeds", count, maximum=_MAX_SEEDS)
    arguments.number("--seed", seed, maximum=2**30)
    return Study(name, scale, preset, list(range(seed, seed + count)), out, **more)


def reproduce(study: Study) -> Numbers:
    with run_folder.locked(study.out):
        study.begin()
        return study.finish(module(study.name).run(study))
