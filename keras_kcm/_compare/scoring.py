"""A trained model's scores on clean, corrupted and attacked examples."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from scipy import special

from keras_kcm._adapters.labels import class_indices
from keras_kcm._adapters.unwrap import smoothing_layer
from keras_kcm._compare.judge import GROUPS, Judge, outputs_of
from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._core.graphs import compiled
from keras_kcm._core.types import Config, Tensors
from keras_kcm._data.census import row_hashes
from keras_kcm._data.inputs import Input, Inputs
from keras_kcm._runs.task import Task
from keras_kcm.robustness.attacks import repeatable_pgd

ATTACK_STEPS = 10
_BYTES_TO_KEEP = 2**27
_Batch: TypeAlias = tuple[Tensors, Tensors, Tensors, np.ndarray]  # x, y, weights and groups
_Damage: TypeAlias = Callable[[Tensors, np.random.Generator], Tensors]
# By measure: its value on all examples, and then without each of the judge's groups. Under "kinds",
# the monitored score under each corruption.
Scores: TypeAlias = Json


def corruptions_for(inputs: Inputs, given: Any) -> dict[str, _Damage]:
    """From None for the defaults, or names and functions: one, a list, or a dict by title."""
    given = inputs.kinds if given is None else given or []
    given = [given] if callable(given) or isinstance(given, str) else given
    if not isinstance(given, Mapping):
        names = [getattr(entry, "__name__", entry) for entry in given]
        is_apt = [isinstance(n, str) and n != "<lambda>" and names.count(n) == 1 for n in names]
        given = {names[i] if is_apt[i] else f"corruption {i + 1}": e for i, e in enumerate(given)}

    def damage(entry: Any) -> _Damage:
        if callable(entry):
            return functools.partial(_by_the_user, entry)
        if not isinstance(entry, str) or entry.lower() not in inputs.kinds:
            raise UsageError(
                f"`corruptions` has {entry!r}, but those for these inputs are {inputs.kinds}. In "
                "Python, it also takes functions of a batch of inputs."
            )
        return lambda x, rng: inputs.corrupted(x, entry.lower(), rng)

    return {str(title): damage(entry) for title, entry in given.items()}


def _by_the_user(function: Callable[[Tensors], Tensors], x: Tensors, _: object) -> Tensors:
    def narrowed(part: Any, clean: tf.Tensor) -> tf.Tensor:
        part = tf.convert_to_tensor(part)
        if part.shape[:1] != clean.shape[:1]:
            raise UsageError(f"A corruption turned a batch {clean.shape} into {part.shape}.")
        return tf.cast(part, "float32") if part.dtype == "float64" != clean.dtype else part

    mode = {"training": True} if isinstance(function, keras.Layer) else {}
    result = function(keras.tree.map_structure(lambda part: part.numpy().copy(), x), **mode)
    if result is None or len(keras.tree.flatten(result)) != len(keras.tree.flatten(x)):
        raise UsageError("A corruption must return the batch of inputs, with every input in it.")
    flat = map(narrowed, keras.tree.flatten(result), keras.tree.flatten(x))
    return keras.tree.pack_sequence_as(x, list(flat))


@dataclasses.dataclass
class Scorer:
    """Every model gets the same corrupted inputs, and is attacked on the same examples.

    Attributes:
        task: For a model that gives each example one class; otherwise None.
        epsilon: The attack's budget in the inputs' units; None for one that suits them, 0 for no
            attack.
        batch_size: Of the attack.
    """

    judge: Judge
    inputs: Inputs
    task: Task | None
    corruptions: dict[str, _Damage]
    epsilon: float | None = None
    batch_size: int = 128
    attacked_examples: int = 250

    def __post_init__(self) -> None:
        self._kept: dict[tuple[tf.data.Dataset, str | None], list[_Batch]] = {}
        self._room = _BYTES_TO_KEEP
        self._traces: dict[object, Any] = {}  # Of the model in hand, which serves every seed.

    @property
    def attacks(self) -> bool:
        is_plain = all(self.inputs.each) and self.inputs.has_one_shape
        return bool(self.task) and is_plain and self.epsilon != 0

    def describe(self) -> Json:
        return {
            "metric": self.judge.metric,
            "sign": self.judge.sign,
            "corruptions": list(self.corruptions),
            "attack": self._attack_in_words() if self.attacks else None,
        }

    def scores(
        self, model: keras.Model, data: tf.data.Dataset, *, corrupt: bool, attack: bool
    ) -> Scores:
        scores: Json = self._pass(model, data, None)
        if corrupt and self.corruptions:
            kinds = {kind: self._pass(model, data, kind)["score"] for kind in self.corruptions}
            scores["corrupted"] = np.mean(list(kinds.values()), axis=0)
            scores["kinds"] = {kind: float(values[0]) for kind, values in kinds.items()}
        if attack and self.attacks:
            scores["attacked"] = self._attacked(model, data)
        if (layer := smoothing_layer(model)) is not None and layer.early_exit is not None:
            counts = [layer.passes(x) for x, *_ in self.batches(data, None)]
            scores["passes"] = np.concatenate(counts).mean()
        return {k: v if k == "kinds" else v.tolist() for k, v in scores.items()}

    def beats_a_constant(self, model: keras.Model, data: tf.data.Dataset) -> bool:
        """Whether its loss is clearly below that of answering each batch with its mean output.

        Untrained weights often gain a little by luck. Without targets, nothing tells them apart.
        """

        def mean(outputs: tf.Tensor) -> tf.Tensor:
            return tf.broadcast_to(tf.reduce_mean(outputs, 0), outputs.shape)

        own = constant = self.judge.start()
        for x, y, weights, groups in self.batches(data, None):
            found = self._forward(model, x)
            flat: Config = found | {
                "outputs": tf.nest.map_structure(mean, found["outputs"]),
                "logits": {},
            }
            own = self.judge.add(own, found, y, weights, groups, with_loss=True)
            constant = self.judge.add(constant, flat, y, weights, groups, with_loss=True)
        loss, baseline = (self.judge.scores(state, "loss")[0] for state in (own, constant))
        return not self.judge.has_loss or loss < baseline - 0.1 * abs(baseline)

    def batches(self, data: tf.data.Dataset, kind: str | None) -> Iterator[_Batch]:
        """Under that corruption. As many passes are kept in memory as fit in a small budget."""
        if (data, kind) in self._kept:
            yield from self._kept[data, kind]
            return
        if kind and isinstance(self.corruptions[kind], functools.partial):
            keras.utils.set_random_seed(0)  # For the user's own.
        rng, room = np.random.default_rng(0), self._room
        kept: list[_Batch] = []
        for index, batch in enumerate(data):
            x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
            groups = _groups(batch)
            groups = groups if self.judge.has_loss else np.full_like(groups, 1 + index % GROUPS)
            x = self.corruptions[kind](x, rng) if kind else x
            room -= sum(8 * np.size(part) for part in keras.tree.flatten(batch))
            if room > 0:
                kept.append((x, y, weights, groups))
            yield x, y, weights, groups
        if room > 0:
            self._kept[data, kind], self._room = kept, room

    def _traces_of(self, model: keras.Model) -> dict[object, Any]:
        if self._traces.get(None) is not model:
            self._traces = {None: model}
        return self._traces

    def _forward(self, model: keras.Model, x: Tensors) -> Config:
        """Traced once for batches of any size."""
        x = keras.tree.map_structure(tf.convert_to_tensor, keras.tree.lists_to_tuples(x))
        specs = keras.tree.map_structure(lambda p: tf.TensorSpec((None, *p.shape[1:]), p.dtype), x)
        if (key := str(specs)) not in (traces := self._traces_of(model)):
            traces[key] = compiled(functools.partial(outputs_of, model), specs)
        return traces[key](x)

    def _pass(self, model: keras.Model, data: tf.data.Dataset, damage: str | None) -> Json:
        state, sums = self.judge.start(), np.zeros((3, 1 + GROUPS))
        for x, y, weights, groups in self.batches(data, damage):
            found = self._forward(model, x)
            state = self.judge.add(state, found, y, weights, groups)
            if self.task and not damage:
                sums += self._class_sums(found, y, groups)
        scores = {"score": self.judge.scores(state)}
        if not np.isfinite(scores["score"][0]):
            raise UsageError(
                f"The {self.judge.metric} is NaN or infinite on held-out examples. "
                + ("Give `corruptions` that the model takes." if damage else "Check the metric.")
            )
        if sums.any():
            scores |= dict(zip(("accuracy", "log_loss"), _means(sums), strict=True))
        return {name: np.where(np.isfinite(v), v, v[0]) for name, v in scores.items()}

    def _class_sums(self, found: Config, y: Tensors, groups: np.ndarray) -> np.ndarray:
        """The count, the correct answers and the log loss of each group."""
        assert self.task
        outputs = np.asarray(found["logits"].get(0, keras.tree.flatten(found["outputs"])[0]), float)
        if not (found["logits"] or self.task.logits):
            outputs = outputs.clip(1e-7, 1 - 1e-7)
            outputs = special.logit(outputs) if self.task.outputs == 1 else np.log(outputs)
        if self.task.outputs == 1:
            outputs = np.hstack([0 * outputs, outputs])
        labels = class_indices(keras.tree.flatten(y)[0], len(groups), outputs.shape[1])
        losses = -special.log_softmax(outputs, axis=1)[np.arange(len(labels)), labels]
        values = None, outputs.argmax(1) == labels, losses
        return np.array([np.bincount(groups, value, 1 + GROUPS) for value in values])

    def _attacked(self, model: keras.Model, data: tf.data.Dataset) -> np.ndarray:
        if data not in (traces := self._traces_of(model)):
            traces[data] = self._attack(model, data)
        attack, y, groups = traces[data]
        x, sums = attack(), np.zeros((3, 1 + GROUPS))
        for start in range(0, len(y), self.batch_size):
            rows = operator.itemgetter(slice(start, start + self.batch_size))
            found = self._forward(model, keras.tree.map_structure(rows, x))
            sums += self._class_sums(found, rows(y), rows(groups))
        return _means(sums)[0]

    def _attack(self, model: keras.Model, data: tf.data.Dataset) -> tuple[Any, ...]:
        """A function that attacks the model as it then is, and its examples' labels and groups."""
        assert self.task
        batch = _sample(data, self.attacked_examples)
        x, y = self.inputs.arranged(batch[0]), keras.tree.flatten(batch[1])[0]
        x = keras.tree.lists_to_tuples(x)

        def budget(entry: Input) -> np.ndarray:
            return entry.attack_budget if self.epsilon is None else self.epsilon * entry.moves

        def box(entry: Input) -> object:
            part = keras.tree.flatten(x)[[e is entry for e in self.inputs.each].index(True)]
            limits = np.minimum(entry.low, part.min(0)), np.maximum(entry.high, part.max(0))
            return limits if entry.is_image else None

        limits = self.inputs.nested(budget), self.inputs.nested(box)
        attack = repeatable_pgd(
            model, x, y, *limits, ATTACK_STEPS, self.batch_size, self.task.logits
        )
        return attack, y, _groups(batch)

    def _attack_in_words(self) -> str:
        budget = (
            "2/255 of the pixels' range" if self.inputs.has_images else "0.1 standard deviations"
        )
        budget = budget if self.epsilon is None else f"{self.epsilon:g} in the inputs' units"
        return (
            f"{ATTACK_STEPS} steps of PGD within an L-infinity budget of {budget}, on up to "
            f"{self.attacked_examples:,} examples"
        )


def _hashes(batch: Tensors) -> np.ndarray:
    return row_hashes(batch).numpy().astype(np.uint64)


def _groups(batch: Tensors) -> np.ndarray:
    """By content, so that shuffling does not change them, and copies share one."""
    return 1 + (_hashes(batch[:2]) % GROUPS).astype(int)


def _means(sums: np.ndarray) -> np.ndarray:
    """From counts and sums by group, the means without each group. Group 0 is empty."""
    without = sums.sum(1, keepdims=True) - sums
    return np.where(without[0] > 0, without[1:], without[1:, :1]) / np.where(
        without[0] > 0, without[0], without[0, 0]
    )


def _sample(data: tf.data.Dataset, size: int) -> Tensors:
    """A random choice of examples that does not depend on their order, in bounded memory."""
    kept = None
    for batch in data:
        parts = [batch[:2]] if kept is None else [kept, batch[:2]]
        kept = keras.tree.map_structure(lambda *some: tf.concat(some, 0), *parts)
        rows = np.argsort(_hashes(kept))[:size]
        kept = keras.tree.map_structure(functools.partial(tf.gather, indices=rows), kept)
    return kept
