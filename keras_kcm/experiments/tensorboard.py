"""A run's history as TensorBoard scalars, if TensorBoard is installed."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path

import tensorflow as tf

Row = dict[str, float]


@contextlib.contextmanager
def log(folder: Path, history: list[Row]) -> Iterator[Callable[[Row], None]]:
    """Yields `write(row)`. The log restarts from `history`, so no epoch appears twice."""
    if importlib.util.find_spec("tensorboard") is None:
        yield lambda row: None
        return
    for stale in folder.glob("events.out.tfevents.*"):
        stale.unlink()
    writer = tf.summary.create_file_writer(str(folder))

    def write(row: Row) -> None:
        with writer.as_default(step=int(row["epoch"])):
            for name in row.keys() - {"epoch"}:
                tf.summary.scalar(name, row[name])
        writer.flush()

    with contextlib.closing(writer):
        for row in history:
            write(row)
        yield write
