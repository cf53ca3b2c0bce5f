"""Lets one weights file serve both a `KCM` and its base."""

import contextlib
import os
import zipfile
from typing import IO

import h5py

# Where Keras puts a KCM's parts: under the names of its attributes, and of its layers' classes.
_BASE, _SMOOTHING = "base", "layers/kernel_convoluted"


def is_of_a_bare_model(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a local `.weights.h5` or `.keras` file that no `KCM` wrote."""
    path = os.fspath(path)
    if not path.endswith((".weights.h5", ".keras")) or not os.path.isfile(path):
        return False
    with contextlib.ExitStack() as stack:
        source: str | IO[bytes] = path
        if path.endswith(".keras"):
            archive = stack.enter_context(zipfile.ZipFile(path))
            source = stack.enter_context(archive.open("model.weights.h5"))
        file = stack.enter_context(h5py.File(source))
        return not (_BASE in file and _SMOOTHING in file)


def link_base(path: str | os.PathLike[str]) -> None:
    """Gives the base's weights a second name: the one that its own `load_weights` looks for."""
    if not os.fspath(path).endswith(".weights.h5") or not os.path.isfile(path):
        return
    with h5py.File(path, "r+") as file:
        base = file[_BASE]
        names = [name for name in base if name not in ("layers", "vars", "optimizer")]
        names += [f"{group}/{name}" for group in ("layers", "vars") for name in base.get(group, ())]
        # A KCM has no variables at its root, and would refuse to load some.
        if not any(name in file or name.startswith("vars/") for name in names):
            for name in names:
                file[name] = base[name]
