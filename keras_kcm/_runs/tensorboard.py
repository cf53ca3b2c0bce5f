"""A run's history as TensorBoard scalars, if TensorBoard is installed."""

import contextlib
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from keras_kcm._runs.run_folder import Epoch, History

_EVENTS_TO_READ = 32  # More than one epoch has.


@contextlib.contextmanager
def log(folder: Path, history: History) -> Iterator[Callable[[Epoch], None]]:
    """Yields `write(epoch)`. The log restarts from `history`, so no epoch appears twice."""
    if importlib.util.find_spec("tensorboard") is None:
        yield lambda epoch: None
        return
    stale = logs_of(folder, history)
    writer = tf.summary.create_file_writer(str(folder))

    def write(epoch: Epoch) -> None:
        with writer.as_default(step=int(epoch["epoch"])):
            for name in epoch.keys() - {"epoch"}:
                tf.summary.scalar(name, epoch[name])
        writer.flush()

    with contextlib.closing(writer):
        for epoch in history:
            write(epoch)
        for file in stale:
            file.unlink()
        yield write


def logs_of(folder: Path, history: History) -> list[Path]:
    """The event files of the run with this history, known by its first epoch's exact time."""
    files = sorted(folder.glob("events.out.tfevents.*")) if history else []
    return [file for file in files if _seconds(file) == np.float32(history[0]["train_seconds"])]


def _seconds(file: Path) -> np.float32 | None:
    with contextlib.suppress(tf.errors.OpError):
        for record in itertools.islice(tf.data.TFRecordDataset(str(file)), _EVENTS_TO_READ):
            for value in tf.compat.v1.Event.FromString(record.numpy()).summary.value:
                if value.tag == "train_seconds" and value.tensor.dtype == tf.float32:
                    return tf.make_ndarray(value.tensor).flat[0]
    return None
