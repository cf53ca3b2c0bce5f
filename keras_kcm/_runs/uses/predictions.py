"""What the model of a finished run answers for image files."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
from scipy import special

from keras_kcm import robustness
from keras_kcm._core.errors import UsageError, refusals
from keras_kcm._core.files import Json
from keras_kcm._core.graphs import compiled, without_retracing_notices
from keras_kcm._data.images import read_image
from keras_kcm._runs import task
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.settings import MODELS, is_a_preset
from keras_kcm._runs.uses import certificates

_BATCH_SIZE = 32


class Predictions:
    """`voting` has the options of `robustness.certify`, if each answer is to have the vote too."""

    def __init__(self, folder: RunFolder, voting: Json | None = None) -> None:
        record = folder.record()
        self._names, self._whites = record["data"]["class_names"], record["data"].get("whites", {})
        self._model, self._voting = folder.load_model(), voting
        self._shape = tuple(record["data"].get("example_shape") or self._model.input_shape[1:])
        if len(self._shape) != 3 or self._shape[2] not in (1, 3):
            raise UsageError(
                f"{folder.path} was trained on examples of shape {self._shape}, which are not "
                "grayscale or RGB images. Load its model.keras in Python, and call `predict`."
            )
        if voting is not None:
            noise = certificates.voting_noise(folder, self._model, None)
            self._voting = voting | {"noise": noise, "norm": certificates.default_norm(noise)}
        name = record["settings"]["model"]
        is_ours = name in MODELS or is_a_preset(name)
        self._forward = compiled(self._model, tf.TensorSpec((None, *self._shape)))
        self._returns_logits: bool | None = True if is_ours else None

    def of(self, paths: Iterable[Path], failed: Callable[[UsageError], object]) -> Iterator[Json]:
        """An answer for each file in turn, a batch at a time. `failed` is told of the others."""

        def images() -> Iterator[tuple[Path, np.ndarray]]:
            for path in paths:
                try:
                    yield path, read_image(path, self._shape, self._whites)
                except UsageError as error:
                    failed(error)

        left = images()
        for index in itertools.count():
            if not (batch := list(itertools.islice(left, _BATCH_SIZE))):
                return
            x = np.stack([pixels for _, pixels in batch]) / np.float32(255)
            votes = self._votes(x, index) if self._voting else [{}] * len(x)
            for (path, _), shares, vote in zip(batch, self._probabilities(x), votes, strict=True):
                answer = {"class": self._names[shares.argmax()], "probability": float(shares.max())}
                yield {"path": str(path), **answer, **vote}

    def _probabilities(self, x: np.ndarray) -> np.ndarray:
        if self._returns_logits is None:
            batch = tf.constant(x), tf.zeros(len(x), tf.int64)
            self._returns_logits = task.for_the_recipe(self._model.base, batch, self._names).logits
        outputs = np.asarray(self._forward(tf.constant(x)), np.float64)
        if outputs.shape[1] > 1:
            return special.softmax(outputs, 1) if self._returns_logits else outputs
        second = special.expit(outputs) if self._returns_logits else outputs
        return np.hstack([1 - second, second])

    def _votes(self, x: np.ndarray, seed: int) -> list[Json]:
        assert self._voting
        with refusals(), without_retracing_notices():
            found = robustness.certify(self._model, x, seed=seed, **self._voting)
        return [
            {"vote": None if label < 0 else self._names[label], "radius": float(radius)}
            for label, radius in zip(found.labels, found.radii, strict=True)
        ]
