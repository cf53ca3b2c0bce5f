"""Which files we wrote, in a folder of format 1 or 2. Those have no manifest."""

import base64
import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_kcm._core import digests
from keras_kcm._core.files import read_json

_VERSIONED = ["run", "result", "fit", "scores", "study", "numbers", "attack", "vote-attack"]
_VERSIONED += ["certificates", "certificates-unfinished"]
_PAGE_POLICY = b""" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""
_EVENTS_TO_READ = 32  # More than one epoch has.


def recognised(folder: Path) -> Iterator[Path]:
    found = {name: _json(folder / f"{name}.json") for name in _VERSIONED}
    records = {k: v for k, v in found.items() if isinstance(v, dict) and "format_version" in v}
    if not records:
        return
    yield from (folder / f"{name}.json" for name in records)
    known = {"checkpoint.npz": "run", "model.weights.h5": "fit"}
    yield from (folder / name for name, record in known.items() if record in records)
    model, digest = folder / "model.keras", records.get("result", {}).get("model_sha256")
    if model.is_file() and digest == digests.of_file(model):
        yield model
    with contextlib.suppress(KeyError, IndexError, TypeError):
        first = np.float32(_json(folder / "history.json")[0]["train_seconds"])
        yield folder / "history.json"
        yield from (log for log in folder.glob("tensorboard/events.*") if _seconds(log) == first)
    page = (folder / "report.html").read_bytes() if (folder / "report.html").is_file() else b""
    if _PAGE_POLICY in page[:400]:
        yield folder / "report.html"
    for figure in folder.glob("*.png"):
        image = figure.read_bytes()
        if b"tEXtSoftware\0keras-kcm" in image or b'base64,%s"' % base64.b64encode(image) in page:
            yield figure


def _json(path: Path) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return read_json(path)


def _seconds(log: Path) -> np.float32 | None:
    """Those of the first epoch, which tell a run's TensorBoard log from any other."""
    with contextlib.suppress(tf.errors.OpError):
        for record in itertools.islice(tf.data.TFRecordDataset(str(log)), _EVENTS_TO_READ):
            for value in tf.compat.v1.Event.FromString(record.numpy()).summary.value:
                if value.tag == "train_seconds" and value.tensor.dtype == tf.float32:
                    return tf.make_ndarray(value.tensor).flat[0]
    return None
