"""One call of a smoothing layer: its draws, the passes that they take, and their mean."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.types import Tensors
from keras_kcm.layers._draws import averaging, stacking
from keras_kcm.layers._draws.offsets import Offsets
from keras_kcm.layers._draws.placement import Placement, check_outputs, perturbed
from keras_kcm.layers._draws.plan import Plan
from keras_kcm.layers._network.facts import Facts
from keras_kcm.layers._network.rows import Rows

_USUAL_BATCH_SIZE = 32


@dataclass(frozen=True)
class Smoothing:
    """The layer's options, as they are in one mode.

    Attributes:
        total: The number of draws.
        with_gradient: How many of them are back-propagated through.
        next_seed: Gives a seed for fresh draws, or None to take the `stored` ones.
    """

    plan: Plan
    training: bool
    total: int
    with_gradient: int
    scheme: str
    share_noise: bool
    chunk_size: int | None
    independent_rows: bool
    next_seed: Callable[[], tf.Tensor | None]
    stored: Mapping[str, Offsets]

    def __call__(
        self, inputs: Tensors, mix: Callable[[Tensors], Tensors], average: bool
    ) -> Tensors:
        """`mix` acts on the tensors that cross a cut. Without `average`, draws are a first axis."""
        placed, front = self.plan.placed, self.plan.front
        if front and placed.is_cut:
            inputs = mix(front(inputs, self.training))
        inputs = placed.as_quantities(inputs)
        if not placed.parts:
            run = functools.partial(placed.network, inputs, self.training)
            return run() if average else averaging.each_draw(lambda *_: run(), 1, 1)

        facts, flat = placed.facts(inputs, self.training), keras.tree.flatten(inputs)
        if any(map(np.any, facts.discrete)):  # That may have been unknown until now.
            placed.check(facts)
        if facts.unrepeatable and self.total > 1:
            raise ValueError(
                f"Every draw must see the same network, but '{placed.network.name}' "
                f"{facts.unrepeatable}; or pass "
                f"`{'num' if self.training else 'inference'}_samples=1`."
            )
        rows = next(x.shape[0] for x in flat if x is not None) or _USUAL_BATCH_SIZE
        passes = averaging.schedule(
            placed.network.function,
            training=self.training,
            stackable=stacking.can_stack(flat) and self._may_share_a_pass(facts),
            total=self.total,
            with_gradient=self.with_gradient if average else self.total,
            chunk_size=self.chunk_size,
            values_per_draw=rows * facts.width,
        )
        longest = max(part.size for part in passes)
        evaluate = self._evaluator(placed, inputs, self.next_seed(), longest)
        if not average:
            return averaging.each_draw(evaluate, self.total, max(passes[0].size, 1))
        outputs = averaging.average(evaluate, passes, facts.class_axes)
        check_outputs(placed.parts, outputs)
        return outputs

    def _may_share_a_pass(self, facts: Facts) -> bool:
        """Each draw must also have the same random masks, and rows of its own for a later noise."""
        is_stated = self.independent_rows and (facts.is_traced or not self.training)
        is_alone = facts.rows is Rows.ALONE or (facts.rows is Rows.UNKNOWN and is_stated)
        return is_alone and not facts.is_random and not self.plan.inner

    def _evaluator(
        self, placed: Placement, inputs: Tensors, seed: tf.Tensor | None, longest_run: int
    ) -> averaging.Evaluate:
        facts, front, inner = placed.facts(inputs, self.training), self.plan.front, self.plan.inner
        placed.check_rounding(inputs, facts)
        options = {"scheme": self.scheme, "total": self.total, "longest_run": longest_run}
        sources = placed.sources(inputs, seed, self.stored, self.share_noise, options)

        def evaluate(start: int | tf.Tensor, count: int) -> Tensors:
            noisy = perturbed(inputs, sources, facts, start, count)
            if front and inner and placed is not inner:
                hidden = inner.as_quantities(front(noisy, self.training))
                return self._evaluator(inner, hidden, seed, longest_run)(start, count)
            outputs = placed.network(noisy, self.training, facts)
            facts.require_known(placed.network.name)
            return outputs

        return evaluate
