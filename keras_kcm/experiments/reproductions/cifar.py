"""Finds CIFAR-10 and CIFAR-100 among the `--data` arguments."""

from collections.abc import Iterator, Sequence

from keras_kcm.experiments import sources
from keras_kcm.experiments.dataset import Dataset
from keras_kcm.experiments.errors import RunError


def load(given: Sequence[str]) -> Iterator[tuple[str, str, Dataset]]:
    """Yields "CIFAR-10" or "CIFAR-100", by the number of classes, with the source and its data."""
    seen = set()
    for source in given:
        data = sources.load(source)
        name = f"CIFAR-{len(data.class_names)}"
        if name not in ("CIFAR-10", "CIFAR-100") or data.example_shape != (32, 32, 3):
            raise RunError(
                f"--data {source} has {len(data.class_names)} classes of shape "
                f"{data.example_shape}. This experiment needs CIFAR's 32 x 32 colour images."
            )
        if name in seen:
            raise RunError(f"--data names {name} twice. Give each set once.")
        seen.add(name)
        yield name, sources.locate(source), data
