"""The stages of a run on a pretrained backbone: its head alone, and then all of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.graphs import compiled
from keras_kcm._core.progress import counted
from keras_kcm._data.dataset import Split
from keras_kcm._runs import pretrained, recipe
from keras_kcm._runs.run import Run
from keras_kcm.models import KCM


def stages(run: Run) -> list[Run]:
    """They train one after the other, each up to its `last_epoch`."""
    if not run.problem.preset:
        return [run]
    return [_Head(run), _Whole(run)] if run.settings.unfreeze_epochs else [_Head(run)]


class _Stage(Run):
    def __init__(self, run: Run) -> None:
        vars(self).update(vars(run))


class _Head(_Stage):
    """The backbone runs once on whatever repeats: all but fresh noise, mixing and random crops.

    The head is linear, so a KCM's mean output is the head's output on the mean features. Held-out
    examples are scored from those.
    """

    @property
    def repeats(self) -> bool:
        """Whether every epoch has the same images, or their mirrors."""
        return self.settings.rule == "erm" and not self.settings.pad

    def for_training(self) -> KCM:
        with self.problem.devices.strategy.scope():
            self.problem.start.reset(self.settings.seed)
            part = self._part(pretrained.head if self.repeats else pretrained.frozen)
            return self._compiled(part, self.settings)

    def scored(self, model: KCM) -> KCM:
        return model if self.repeats else self._scorer

    def batches(self, name: str, size: int, **options: Any) -> tf.data.Dataset:
        if name == "train" and not self.repeats:
            return super().batches(name, size, **options)
        features = self._features(name, mirrored=options.get("flip", False))
        first = tf.autograph.experimental.do_not_convert(lambda x, y: (x[:, 0, 0], y))
        return self.problem.batches(features, size, self.task, **options).map(first)

    def outputs(self, served: KCM, name: str) -> np.ndarray:
        features = self._features(name, with_views=self.settings.views).x[:, 0, 0]
        return served.base.get_layer(pretrained.LOGITS)(features).numpy()

    @functools.cached_property
    def _scorer(self) -> KCM:
        assert self.task
        with self.problem.devices.strategy.scope():
            model = KCM(self._part(pretrained.head))
            recipe.compile_for_training(model, self.settings, self.task, self.steps)
        return model

    def _part(self, make: Callable[[keras.Model], keras.Model]) -> keras.Model:
        return _once(self.problem.frozen, make, lambda: make(self.problem.start.base))

    def _features(self, name: str, with_views: bool = False, mirrored: bool = False) -> Split:
        """As images of one row: those of an example, and beside them those of its mirror.

        The pipeline's flip then exchanges the two.
        """
        split, size = self.problem.examples.splits[name], self.problem.evaluation_batch
        assert isinstance(split, Split)
        model = self._wrapped(self._part(pretrained.extractor), for_training=not with_views)

        def extracted() -> Split:
            spec, rows = tf.TensorSpec((None, *split.x.shape[1:])), []
            traces = self.problem.models[self._key]
            extract = _once(traces, (model, "trace"), lambda: compiled(model, spec))
            for start in counted(range(0, len(split), size), f"Features, {name}", " batches"):
                x = tf.cast(split.inputs(slice(start, start + size)), tf.float32)
                rows.append(np.stack(list(map(extract, (x, x[:, :, ::-1])[: 1 + mirrored])), 1))
            return Split(np.concatenate(rows)[:, None], split.y)

        draws = model.inference_noise and (self._key, self.settings.seed, with_views)
        return _once(self.problem.frozen, (name, mirrored, draws), extracted)


class _Whole(_Stage):
    """It goes on from the head that the first stage left, with a schedule of its own."""

    @property
    def last_epoch(self) -> int:
        return self.settings.all_epochs

    def for_training(self) -> KCM:
        full, share = self.settings, self.problem.rate_share
        settings = dataclasses.replace(
            full, learning_rate=full.learning_rate * share, epochs=full.unfreeze_epochs
        )
        with self.problem.devices.strategy.scope():
            return self._compiled(self.problem.start.base, settings)


def _once(known: dict[object, Any], key: object, make: Callable[[], Any]) -> Any:
    if key not in known:
        known[key] = make()
    return known[key]
