"""A compiled model's loss and metrics on a stream of outputs, with what a jackknife needs.

The examples fall into `GROUPS` groups. Each score is kept for all examples, and for all but each
group in turn. That gives the sampling error of any metric, such as an AUC, in constant memory.
"""

import re
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core import arguments, digests
from keras_kcm._core.errors import UsageError
from keras_kcm._core.graphs import operation_types, writes_variables
from keras_kcm._core.keras_internals import get_logits, get_mask, with_logits, with_mask
from keras_kcm._core.types import Config, Tensors

GROUPS = 20
MODES = ("auto", "min", "max")
_JUDGING = ("loss", "loss_weights", "metrics", "weighted_metrics")


def outputs_of(model: keras.Model, x: Tensors) -> Config:
    """What a judge reads of one pass. The tensors would lose their masks and logits on the way."""
    outputs = model(x, training=False)
    flat = dict(enumerate(keras.tree.flatten(outputs)))
    return {
        "outputs": outputs,
        "masks": {i: get_mask(y) for i, y in flat.items() if get_mask(y) is not None},
        "logits": {i: get_logits(y) for i, y in flat.items() if get_logits(y) is not None},
        "penalty": sum((tf.reduce_sum(tf.cast(v, "float32")) for v in model.losses), tf.zeros(())),
    }


class Judge:
    """Scores as `evaluate` does. It changes no variable, so the metrics may be the user's own.

    Args:
        compiled: The arguments of `compile`.
        model, batch: The model, and a batch for it.

    Attributes:
        metric: The name of the monitored score.
        has_loss: False if the loss is all in `add_loss` terms, which are of a whole batch.
        sign: 1 if a higher score is better, and otherwise -1.
        held: The variables that they read, such as a weight that a callback raises.
        digest: Of how the loss and the metrics are computed.
    """

    def __init__(
        self, compiled: Config, model: keras.Model, batch: Tensors, monitor: str | None, mode: str
    ) -> None:
        self._model = _Weightless(getattr(model, "output_names", None))
        self._model.compile(None, **{name: compiled.get(name) for name in _JUDGING})
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        found = outputs_of(model, x)
        if (compiled.get("loss") is None and not model.losses) or (
            y is None and compiled.get("loss")
        ):
            raise UsageError(
                "The model needs a compiled loss and targets, or an `add_loss` term. Give it those."
            )
        self.has_loss = compiled.get("loss") is not None
        keys = found["outputs"] if isinstance(found["outputs"], dict) else ()
        self._heads = [*keys, *getattr(model, "output_names", ())]
        rows = tf.range(len(keras.tree.flatten(x)[0]))
        with keras.StatelessScope():
            self._measure(found, y, weights, rows, True)
        self._variables = self._model.metrics_variables
        with keras.StatelessScope():
            self._model.reset_metrics()
            self._zero = [*self._values(), tf.zeros(2, "float64")]
        self._add = tf.function(self._added, autograph=False, reduce_retracing=True)
        self._results = tf.function(self._all_results, autograph=False)
        traced = self._add.get_concrete_function(self.start(), found, y, weights, rows, True)
        if writes_variables(operation_types(traced.graph)):
            raise UsageError("A metric keeps its state in a `tf.Variable`. Use `add_variable`.")
        self.held = list(traced.variables)
        self.digest = digests.digest(digests.of_graph(traced), [v.numpy() for v in self.held])
        results = self._results(self.start())
        self.metric = _monitored({name: results[name] for name in self._names}, monitor)
        self.sign = self._sign(arguments.choice("mode", mode, MODES))

    def start(self) -> list[tf.Tensor]:
        """The state of no examples."""
        return [tf.stack([value] * (1 + GROUPS)) for value in self._zero]

    def add(
        self,
        state: list[tf.Tensor],
        found: Config,
        y: Tensors,
        weights: Tensors,
        groups: np.ndarray,
        with_loss: bool = False,
    ) -> list[tf.Tensor]:
        """`found` is from `outputs_of`, and `groups` has each row's group, counted from 1."""
        with_loss |= self.metric.endswith("loss")  # Otherwise it would be most of the work.
        return self._add(state, found, y, weights, tf.constant(groups, "int32"), with_loss)

    def scores(self, state: list[tf.Tensor], name: str | None = None) -> np.ndarray:
        """That score, or the monitored one, on all examples, and then without each group."""
        return self._results(state)[name or self.metric].numpy().astype(np.float64)

    def _added(
        self,
        state: list[tf.Tensor],
        found: Config,
        y: Tensors,
        weights: Tensors,
        groups: tf.Tensor,
        with_loss: bool,
    ) -> list[tf.Tensor]:
        def updated(values: list[tf.Tensor], rows: tf.Tensor) -> list[tf.Tensor]:
            with keras.StatelessScope(list(zip(self._variables, values, strict=False))):
                loss = tf.cast(self._measure(found, y, weights, rows, with_loss), "float64")
                count = tf.cast(tf.size(rows), "float64")
                new = [*self._values(), values[-1] + tf.stack([loss * count, count])]
            return [tf.ensure_shape(a, b.shape) for a, b in zip(new, values, strict=True)]

        def without(entry: tuple[tf.Tensor, list[tf.Tensor]]) -> list[tf.Tensor]:
            rows, values = tf.where(groups != entry[0])[:, 0], entry[1]
            return tf.cond(tf.size(rows) > 0, lambda: updated(values, rows), lambda: values)

        dtypes = [value.dtype for value in state]
        return tf.map_fn(without, (tf.range(1 + GROUPS), state), fn_output_signature=dtypes)

    def _measure(
        self, found: Config, y: Tensors, weights: Tensors, rows: tf.Tensor, with_loss: bool
    ) -> tf.Tensor:
        """Updates the metrics with some rows of a batch, and returns their loss."""

        def chosen(part: tf.Tensor | None) -> tf.Tensor | None:
            return None if part is None else tf.gather(part, rows)

        flat = list(map(chosen, keras.tree.flatten(found["outputs"])))
        for attach, extras in (with_mask, found["masks"]), (with_logits, found["logits"]):
            for index, extra in extras.items():
                attach(flat[index], chosen(extra))
        outputs = keras.tree.pack_sequence_as(found["outputs"], flat)
        y, weights = keras.tree.map_structure(chosen, (y, weights))
        if y is not None:
            self._model.compute_metrics(None, y, outputs, weights)
        if not (self.has_loss and with_loss):
            return found["penalty"]
        # In a strategy's scope, Keras divides a loss by the number of replicas.
        loss = self._model.compute_loss(None, y, outputs, weights, training=False)
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        return tf.cast(loss, "float32") * replicas + found["penalty"]

    def _values(self) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(variable.value) for variable in self._variables]

    def _all_results(self, state: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        def results(values: list[tf.Tensor]) -> dict[str, tf.Tensor]:
            with keras.StatelessScope(list(zip(self._variables, values, strict=False))):
                found = self._model.get_metrics_result()
            found = {name: tf.cast(value, "float64") for name, value in found.items()}
            return found | {"loss": values[-1][0] / values[-1][1]}

        self._names = list(results([value[0] for value in state]))  # In the order of `compile`.
        dtypes = dict.fromkeys(self._names, tf.float64)
        return tf.map_fn(results, state, fn_output_signature=dtypes)

    def _sign(self, mode: str) -> int:
        """`EarlyStopping` is asked, also without the name of an output in front."""
        heads = [f"{name}_" for name in self._heads]
        for name in (self.metric, *(self.metric.removeprefix(head) for head in heads)):
            stopper = keras.callbacks.EarlyStopping(name, mode=mode)
            stopper.set_model(self._model)
            try:
                stopper.on_epoch_end(0, {name: 0.0})
            except ValueError:
                continue
            return 1 if stopper.monitor_op(1, 0) else -1
        if self.metric == "accuracy":
            return 1
        raise UsageError(
            f'Keras cannot tell whether a higher {self.metric} is better. Pass `mode="max"` or '
            '`mode="min"`.'
        )


class _Weightless(keras.Model):
    """Matches losses and metrics to outputs as the user's model does."""

    def __init__(self, output_names: Sequence[str] | None) -> None:
        super().__init__(dtype="float32")
        if output_names:
            self.output_names = list(output_names)


def _monitored(results: dict[str, tf.Tensor], monitor: str | None) -> str:
    """By default the first metric. Keras numbers a name that it has used before, as in auc_1."""
    names = [name for name, value in results.items() if value.shape.rank == 1]
    if monitor is None:
        return next((name for name in names if not name.endswith("loss")), "loss")
    if monitor in names:
        return monitor
    pattern = re.escape(str(monitor).removeprefix("val_")) + r"(_\d+)?"
    found = [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]
    if (bare := str(monitor).removeprefix("val_")) in found:
        return bare
    if len(found) != 1:
        raise UsageError(
            f"`monitor` must name one of the model's single-valued metrics {names}, got "
            f"{monitor!r}. Compile the model with the metric that you want."
        )
    return found[0]
