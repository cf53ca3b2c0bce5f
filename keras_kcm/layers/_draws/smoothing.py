"""One call of a smoothing layer: its draws, the passes that they take, and their mean."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.keras_internals import ThrowawayScope
from keras_kcm._core.types import Tensors
from keras_kcm.layers._draws import alignment, averaging, early_exit, stacking
from keras_kcm.layers._draws.offsets import Offsets
from keras_kcm.layers._draws.placement import Placement, perturbed
from keras_kcm.layers._draws.plan import Plan
from keras_kcm.layers._network.facts import Facts
from keras_kcm.layers._network.rows import Rows
from keras_kcm.noise import Resize, Shift
from keras_kcm.noise.transformations import Transformation, View

_USUAL_BATCH_SIZE = 32


@dataclass(frozen=True)
class Smoothing:
    """The layer's options, as they are in one mode.

    Attributes:
        total: The number of draws.
        with_gradient: How many of them are back-propagated through.
        next_seed: Gives a seed for fresh draws. Without it, the `stored` ones are taken.
        exit_at: The probability at which the plain view answers alone, if any.
        gaps: What becomes of the places of an aligned output that no draw saw.
    """

    plan: Plan
    training: bool
    total: int
    with_gradient: int
    scheme: str
    share_noise: bool
    chunk_size: int | None
    independent_rows: bool
    next_seed: Callable[[], tf.Tensor] | None
    stored: Mapping[str, Offsets]
    exit_at: float | None
    gaps: alignment.Gaps

    def __call__(
        self, inputs: Tensors, mix: Callable[[Tensors], Tensors] | None, average: bool
    ) -> Tensors:
        """`mix` acts on the tensors that cross a cut. Without `average`, draws are a first axis."""
        placed, inputs = self.plan.placed, self._placed_inputs(inputs, mix)
        if not placed.parts:
            run = functools.partial(placed.network, inputs, self.training)
            return run() if average else averaging.each_draw(lambda *_: run(), 1, 1)

        facts = placed.facts(inputs, self.training)
        if any(map(np.any, facts.discrete)):  # That may have been unknown until now.
            placed.check(facts)
        if facts.unrepeatable and self.total > 1:
            raise ValueError(
                f"Every draw must see the same network, but '{placed.network.name}' "
                f"{facts.unrepeatable}; or pass "
                f"`{'num' if self.training else 'inference'}_samples=1`."
            )
        seed = self.next_seed and self.next_seed()
        if self.exit_at is None or not average:
            return self._over_draws(inputs, seed, average)

        def every_view(hard: Tensors, plain: Tensors) -> Tensors:
            return self._over_draws(hard, seed, True, plain if self._starts_plain else None)

        return early_exit.answers(inputs, self._plain(inputs), every_view, self.exit_at, facts)

    def passes(self, inputs: Tensors) -> tf.Tensor:
        """How often each example goes through the network."""
        placed, inputs = self.plan.placed, self._placed_inputs(inputs, None)
        rows, total = tf.shape(keras.tree.flatten(inputs)[0])[:1], self.total if placed.parts else 1
        if self.exit_at is None:
            return tf.fill(rows, total + self._needs_the_plain_view)
        is_hard = early_exit.is_hard(self._plain(inputs), self.exit_at, placed.facts(inputs))
        return tf.where(is_hard, total + (not self._starts_plain), 1)

    def _placed_inputs(self, inputs: Tensors, mix: Callable[[Tensors], Tensors] | None) -> Tensors:
        if self.plan.front and self.plan.placed.is_cut:
            inputs = self.plan.front(inputs, self.training)
            inputs = mix(inputs) if mix else inputs
        return self.plan.placed.as_quantities(inputs)

    def _over_draws(
        self, inputs: Tensors, seed: tf.Tensor | None, average: bool, first: Tensors = None
    ) -> Tensors:
        """`first` are the outputs of draw 0, if those are in hand."""
        placed = self.plan.placed
        facts, flat = placed.facts(inputs, self.training), keras.tree.flatten(inputs)
        rows = next(x.shape[0] for x in flat if x is not None) or _USUAL_BATCH_SIZE
        passes = averaging.schedule(
            placed.network.function,
            training=self.training,
            stackable=stacking.can_stack(flat) and self._may_share_a_pass(facts),
            total=self.total,
            with_gradient=self.with_gradient if average else self.total,
            chunk_size=self.chunk_size,
            values_per_draw=rows * facts.width,
            resizes=placed.resizes,
        )
        with ThrowawayScope():  # Like every pass but draw 0's, it starts from the present state.
            plain = self._plain(inputs) if self._needs_the_plain_view else None
        drawn = self._evaluator(placed, inputs, seed, max(part.size for part in passes))

        def evaluate(start: int | tf.Tensor, count: int) -> Tensors:
            is_known = first is not None and isinstance(start, int) and not start
            return first if is_known else drawn(start, count)

        if average:
            outputs = averaging.average(evaluate, passes, facts.class_axes)
            placed.check_outputs(outputs, facts)
        else:
            outputs = averaging.each_draw(evaluate, self.total, max(passes[0].size, 1))
        if plain is not None:
            return alignment.filled(outputs, plain, self._gaps is alignment.Gaps.BOTH)
        return outputs

    @functools.cached_property
    def _views(self) -> dict[View, np.ndarray]:
        return {} if self.next_seed else self.plan.placed.stored_views(self.total)

    @property
    def _starts_plain(self) -> bool:
        parts = [part for placed in self.plan.placements for part in placed.parts]
        is_still = all(list(draws[0]) == view.still for view, draws in self._views.items())
        return is_still and all(part in self._views for part in parts)

    @property
    def _gaps(self) -> alignment.Gaps:
        """Marks are of use only where a loss has a value for each place."""
        aligned = self.plan.placed.alignment
        can_mark = aligned and all(own.has_channels_last for own in aligned.maps.values())
        return self.gaps if can_mark else alignment.Gaps.FILLED

    @functools.cached_property
    def _needs_the_plain_view(self) -> bool:
        """For the places of an aligned output that no draw saw."""
        placed, aligned = self.plan.placed, self.plan.placed.alignment
        if not aligned or not any(isinstance(v, Shift) and v.pixels for v in placed.views):
            return False
        if self.next_seed:
            return self._gaps is not alignment.Gaps.MARKED
        with tf.init_scope():
            return aligned.leaves_gaps(keras.tree.flatten(placed.specs)[placed.moved], self._views)

    def _may_share_a_pass(self, facts: Facts) -> bool:
        """Each draw must also have the same random masks, and rows of its own for a later noise."""
        is_stated = self.independent_rows and (facts.is_traced or not self.training)
        is_alone = facts.rows is Rows.ALONE or (facts.rows is Rows.UNKNOWN and is_stated)
        return is_alone and not (facts.is_random or self.plan.inner or self.plan.placed.resizes)

    def _plain(self, inputs: Tensors) -> Tensors:
        """The outputs without any noise."""
        placed = self.plan.placed
        viewed, facts = placed.resized(inputs, 1), placed.facts(inputs, self.training)
        return self._moved_back(placed.network(viewed, self.training, facts), inputs, viewed, [])

    def _evaluator(
        self, placed: Placement, inputs: Tensors, seed: tf.Tensor | None, longest_run: int
    ) -> averaging.Evaluate:
        facts, front, inner = placed.facts(inputs, self.training), self.plan.front, self.plan.inner
        placed.check_rounding(inputs, facts)
        options = {"scheme": self.scheme, "total": self.total, "longest_run": longest_run}
        sources = placed.sources(inputs, seed, self.stored, self.share_noise, options)
        factors = [d for view, d in self._views.items() if isinstance(view, Resize)]

        def evaluate(start: int | tf.Tensor, count: int) -> Tensors:
            noisy = perturbed(inputs, sources, facts, start, count)
            if placed.resizes:
                noisy = placed.resized(noisy, factors[0][start, 0])
            if front and inner and placed is not inner:
                hidden = inner.as_quantities(front(noisy, self.training))
                outputs = self._evaluator(inner, hidden, seed, longest_run)(start, count)
            else:
                with _explaining_sizes(placed, noisy):
                    outputs = placed.network(noisy, self.training, facts)
                facts.require_known(placed.network.name)
            if not placed.alignment:
                return outputs
            rows = keras.ops.shape(keras.tree.flatten(inputs)[placed.moved])[0]
            moves = [
                (view, stacking.for_each_row(draws(start, count), count, rows))
                for view, draws in sources[placed.moved]
                if isinstance(view, Transformation)
            ]
            return self._moved_back(outputs, inputs, noisy, moves)

        return evaluate

    def _moved_back(
        self, outputs: Tensors, inputs: Tensors, viewed: Tensors, moves: alignment.Moves
    ) -> Tensors:
        placed = self.plan.placed
        if not placed.alignment:
            return outputs
        x, seen = (keras.tree.flatten(part)[placed.moved] for part in (inputs, viewed))
        class_axes = placed.facts(inputs, self.training).class_axes
        return placed.alignment.back(outputs, x, seen, moves, class_axes)


@contextlib.contextmanager
def _explaining_sizes(placed: Placement, inputs: Tensors) -> Iterator[None]:
    try:
        yield
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        if not placed.resizes:
            raise
        shape = tuple(keras.tree.flatten(inputs)[placed.moved].shape[1:])
        raise ValueError(
            f"'{placed.network.name}' failed on an example that `Resize` made {shape}. If it takes "
            "only multiples of some size, as a U-Net does, give `Resize` that as its `multiple`."
        ) from error
