"""Finds CIFAR-10 and CIFAR-100 among a study's data."""

from keras_kcm._core.errors import UsageError
from keras_kcm._core.progress import say
from keras_kcm._data import sources
from keras_kcm._data.dataset import Dataset
from keras_kcm._papers.study import Study


def load(study: Study, default: list[str]) -> list[tuple[str, str, Dataset]]:
    """For each source: "CIFAR-10" or "CIFAR-100", by its classes; where it is; and its data."""
    found = {}
    for source in study.options.get("data") or default:
        data = sources.load(source)
        name = f"CIFAR-{len(data.class_names)}"
        if name not in ("CIFAR-10", "CIFAR-100") or data.example_shape != (32, 32, 3):
            raise UsageError(
                f"`data` {source} has {len(data.class_names)} classes of shape "
                f"{data.example_shape}. This experiment needs CIFAR's 32 x 32 colour images."
            )
        if name in found:
            raise UsageError(f"`data` names {name} twice. Give each set once.")
        found[name] = name, sources.locate(source), data
        for line in data.describe():
            say(line)
    study.store(data=[source for _, source, _ in found.values()])
    return list(found.values())
