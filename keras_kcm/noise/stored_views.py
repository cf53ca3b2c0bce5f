"""Which views fixed inference averages over: balanced, and distinct until all have been used.

They come in pairs, of which the second mirrors every flip, turn and shift of the first, at the same
size. An odd count begins with the plain view.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_kcm.noise.base import Noise, Shape
from keras_kcm.noise.resize import Resize
from keras_kcm.noise.transformations import Flip, Rotate90, Shift, View

# A pair of draws, each by the class of its parts. A part that is left out stays still.
_Pair = tuple[dict[type, Any], dict[type, Any]]


def covering(noise: Noise, shifts: bool = False) -> int:
    """The number of draws that has each combination of its flips, turns and sizes.

    Where it flips or turns, those draws are not shifted. `shifts` adds twice as many that are.
    """
    sizes = math.prod(len(part.factors) for part in noise.parts if isinstance(part, Resize))
    if isinstance(noise, Resize):
        return sizes
    pairs = len(_orientations(noise, lambda view: view.stated_axes))
    rounds = 3 if shifts and any(isinstance(part, Shift) for part in noise.parts) else 1
    return 2 * max(pairs * rounds, 1) * sizes


def draws(noise: Noise, example_shape: Shape, count: int) -> dict[View, np.ndarray]:
    """For each view among the parts of `noise`, `count` draws."""
    views = {type(part): part for part in noise.parts if isinstance(part, View)}
    factors: Sequence[float] = getattr(views.get(Resize), "factors", [1])
    factors = sorted(factors, key=lambda factor: abs(math.log(factor)))
    if isinstance(noise, Resize):
        return {noise: np.resize(factors, (count, 1))}
    sizes: list[_Pair] = [({Resize: [factor]}, {Resize: [factor]}) for factor in factors]
    shift, pairs, odd = views.get(Shift), count // 2, count % 2
    moves = shift.ranked()[: pairs + 1] if isinstance(shift, Shift) else []
    there: list[_Pair] = [({Shift: move}, {Shift: np.negative(move)}) for move in moves]
    if orientations := _orientations(noise, lambda view: view.axes_in(example_shape)):
        # A pair's second is flipped or turned, so it differs even where nothing moves.
        shifts = [({}, {}), *there, *((back, forth) for forth, back in there)]
        chosen = _crossed([orientations, sizes, shifts], range(odd, odd + pairs))
    else:  # A pair that stays still counts twice, so it comes once in two rounds.
        moving = _crossed([sizes, there], range(min(len(sizes) * len(there), pairs)))
        rounds = moving + sizes[odd:] + sizes[:odd] + moving
        chosen = [rounds[index % len(rounds)] for index in range(pairs)]
    flat = [sizes[0][0]] * odd + [draw for pair in chosen for draw in pair]
    return {view: np.array([d.get(kind, view.still) for d in flat]) for kind, view in views.items()}


def _orientations(noise: Noise, axes_of: Callable[[View], Sequence[int]]) -> list[_Pair]:
    """Every distinct way to flip and turn."""
    axes = {type(p): axes_of(p) for p in noise.parts if isinstance(p, Flip | Rotate90)}
    flipped, turned = axes.get(Flip, ()), axes.get(Rotate90, ())
    # To flip both axes of a square is to turn it, so one of them stays as it is.
    idle = turned[:1] if set(turned) <= set(flipped) else ()
    opposite = np.array([1 if axis in idle else -1 for axis in flipped])
    signs = list(itertools.product(*({1: [1], -1: [1, -1]}[sign] for sign in opposite)))
    flips: list[_Pair] = [({Flip: s}, {Flip: s * opposite}) for s in signs]
    turns: list[_Pair] = [({Rotate90: t}, {Rotate90: np.negative(t)}) for t in ((1, 0), (0, 1))]
    if not flipped:
        return turns if turned else []
    if not turned:
        return flips[: len(flips) // 2]
    return [_joined(flip, turn) for flip in flips for turn in turns]


def _crossed(lists: list[list[_Pair]], indices: range) -> list[_Pair]:
    """Those of their combinations, in an order in which each list goes round at every step."""

    def combination(index: int) -> _Pair:
        period, parts = 1, []
        for options in lists:
            within, together = index % (period * len(options)), math.lcm(period, len(options))
            parts.append(options[(within + within // together) % len(options)])
            period *= len(options)
        return _joined(*parts)

    return list(map(combination, indices))


def _joined(*pairs: _Pair) -> _Pair:
    first, second = ({k: v for pair in pairs for k, v in pair[side].items()} for side in (0, 1))
    return first, second
