"""A run's history as TensorBoard scalars, if TensorBoard is installed."""

import importlib.util
import time

import tensorflow as tf

from keras_kcm._runs.folder.run_folder import History, RunFolder

_SCALAR = {"plugin_data": {"plugin_name": "scalars"}}


def log(folder: RunFolder, history: History, start: int) -> None:
    """Writes the epochs after `start`. Their file is named by it, so none appears twice."""
    if importlib.util.find_spec("tensorboard") is None or not history[start:]:
        return
    file = folder.tensorboard_folder / f"events.out.tfevents.epoch-{start + 1:06}.kcm"
    with folder.writing(file) as partial, tf.io.TFRecordWriter(str(partial)) as writer:
        for epoch in history[start:]:
            values = [
                {"tag": name, "tensor": tf.make_tensor_proto(float(value)), "metadata": _SCALAR}
                for name, value in epoch.items()
                if name != "epoch"
            ]
            event = {"wall_time": time.time(), "step": epoch["epoch"], "summary": {"value": values}}
            writer.write(tf.compat.v1.Event(**event).SerializeToString())
