"""Outputs that are maps of the input, and how each draw's is moved back before the mean."""

import enum
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core import arguments
from keras_kcm._core.images import has_spatial_axes
from keras_kcm._core.keras_internals import get_logits, get_mask, with_mask
from keras_kcm._core.types import Tensors
from keras_kcm.layers._draws import probabilities
from keras_kcm.layers._draws.stored import is_restoring
from keras_kcm.layers._network.outputs import Form
from keras_kcm.noise.base import Size
from keras_kcm.noise.resize import Resize, resized
from keras_kcm.noise.transformations import Axes, Rotate90, Shift, Transformation, View

KINDS = ("aligned", "invariant")
HOW_TO_STATE = (
    'Pass `outputs="aligned"` for a mask, a heat map or an image, whose draws are then moved back, '
    'or `outputs="invariant"` for what does not move with the input. A dict or list gives each '
    "output its own. Coordinates, such as keypoints and boxes, are not supported."
)
# Each transformation of one pass, in order, with its draw for each row.
Moves = Sequence[tuple[Transformation, tf.Tensor]]


class Gaps(enum.Flag):
    """The places that no draw saw are `FILLED` from the plain view, or `MARKED` for `get_seen`."""

    FILLED = enum.auto()
    MARKED = enum.auto()
    BOTH = FILLED | MARKED


def checked(outputs: Any) -> Any:
    """The `outputs` argument as JSON values."""
    if isinstance(outputs, Mapping):
        return {name: arguments.choice("outputs", kind, KINDS) for name, kind in outputs.items()}
    if isinstance(outputs, list | tuple):
        return [arguments.choice("outputs", kind, KINDS) for kind in outputs]
    return None if outputs is None else arguments.choice("outputs", outputs, KINDS)


def require_stated(view: View, shape: Sequence[int | None], is_flattened: bool = False) -> None:
    """Raises if an output of which nothing is stated may be a map."""
    if is_flattened or has_spatial_axes(shape):
        what = "has spatial axes" if has_spatial_axes(shape) else "may be a flattened map"
        raise ValueError(
            f"{view!r} moves the input, and an output of shape {tuple(shape)} {what}, whose "
            f"average would be of different places. {HOW_TO_STATE}"
        )


def may_follow(grid: Sequence[int | None], shape: Sequence[int | None]) -> bool:
    """Whether an example of `shape` has the axes of `grid`, or if those are several, a fraction."""

    def fits(own: Sequence[int | None]) -> bool:
        ratios = {
            a / b if a and b and b > 1 else float(a == b) for a, b in zip(grid, own, strict=True)
        }
        return ratios == {1} or (len(ratios) == 1 < len(grid) and ratios.pop() in range(2, 65))

    return any(fits(shape[i : i + len(grid)]) for i in range(len(shape) - len(grid) + 1))


def get_seen(output: Tensors) -> tf.Tensor | None:
    """False at the places that its draws did not see, if there can be any. It broadcasts."""
    return getattr(output, "seen", None)


def with_seen(output: tf.Tensor, seen: tf.Tensor | None) -> tf.Tensor:
    output.seen = seen
    return output


@dataclass(frozen=True)
class Map:
    """One aligned output.

    Attributes:
        form: Its shapes on a trial input.
        sizes: Its shape there, with its axes where the input has them.
        strides: For each of those axes that follows the input's, by how much it is shorter.
        has_channels_last: Whether a loss over its last axis leaves a value for each place.
    """

    form: Form
    sizes: tuple[int, ...]
    strides: dict[int, int]
    has_channels_last: bool

    @classmethod
    def of(
        cls, form: Form, given: tuple[int, ...], moved: set[int], image: set[int]
    ) -> "Map | None":
        """None unless it follows an input of shape `given`, but for an axis of channels."""
        shape = form.unflattened or form.shape
        options = [shape] if len(shape) - len(given) in (0, 1) else []
        if len(shape) == len(given) - 1:
            options = [(*shape, 1)] * (len(shape) not in moved)
            options += [(shape[0], 1, *shape[1:])] * (1 not in moved)
        for sizes in options:
            axes = range(1, len(given))
            strides = {a: given[a] // sizes[a] for a in axes if not given[a] % sizes[a]}
            others, has_own_channels = set(axes) - set(strides), len(shape) == len(given)
            fits = len(others) <= has_own_channels and others <= {1, len(given) - 1} - moved
            alike = {strides.get(axis) for axis in image}
            if len(shape) < len(given):  # An axis of classes must not pass for one of places.
                places = axes[:-1] if sizes == (*shape, 1) else axes[1:]
                alike = {strides.get(axis) for axis in places} | ({1} if len(places) < 2 else set())
            if fits and len(alike) < 2:
                is_own = len(sizes) == len(shape) and len(sizes) - 1 not in moved
                return cls(form, sizes, strides, is_own and form.shape[-1] == sizes[-1])
        return None

    def shape_for(self, x: tf.Tensor, rows: Size, checks: bool = True) -> list[Size]:
        """With `checks`, a size that is no whole fraction is below -1, which no runtime takes."""
        given, shape = keras.ops.shape(x), [rows, *self.sizes[1:]]
        for axis, stride in self.strides.items():
            shape[axis] = given[axis] // stride
            if checks and stride > 1:
                shape[axis] -= given[axis] % stride * (given[axis] + 1)
        return shape

    def unfolded(self, y: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        """The output for `x`, with its axes where `x` has them."""
        shape = self.shape_for(x, keras.ops.shape(y)[0])
        is_known = all(isinstance(size, int) for size in (*shape[1:], *y.shape[1:]))
        if is_known and (min(shape[1:]) < 0 or math.prod(shape[1:]) != math.prod(y.shape[1:])):
            raise ValueError(
                f"An input of shape {tuple(x.shape[1:])} gives an output of shape "
                f"{tuple(y.shape[1:])}, which is not the same whole fraction of it as for other "
                "sizes, and cannot be aligned. Pad the input to a multiple of the network's "
                "stride, and give a `Resize` that number as its `multiple`."
            )
        # Where the sizes are known only at run time, this is that check, in exports too.
        return tf.reshape(y, shape, "an_aligned_output_must_be_a_whole_fraction_of_the_input")

    def folded(self, y: tf.Tensor) -> tf.Tensor:
        """As the network returns it."""
        own, shape = list(self.form.shape), list(keras.ops.shape(y))
        if self.form.unflattened:
            axis = 1 + int(np.argmax(own[1:]))
            own[axis] = math.prod(shape[1:]) // (math.prod(own[1:]) // own[axis])
            return tf.reshape(y, [shape[0], *own[1:]])
        if len(own) == len(shape):
            return y
        return tf.squeeze(y, -1 if (*own, 1) == self.sizes else 1)


class Alignment:
    """Reads the `outputs` argument against the `forms` of the outputs on an input of shape `given`.

    That is a trial size wherever the `declared` shape is free.

    Attributes:
        maps: The aligned outputs, by their flat position.
        step: What every shift must be a multiple of.
    """

    def __init__(
        self,
        outputs: Any,
        forms: Sequence[Form],
        views: Sequence[View],
        given: tuple[int, ...],
        declared: Sequence[int | None],
    ) -> None:
        self._axes = {type(view): view.axes_in([None] * (len(given) - 1)) for view in views}
        image = {axis for view in views for axis in view.image_axes}
        self._moved = image.union(*self._axes.values())
        self.maps: dict[int, Map] = {}
        for index, (kind, form) in enumerate(zip(_per_output(outputs, forms), forms, strict=True)):
            if kind == "invariant":
                continue
            found = Map.of(form, given, self._moved, image)
            if found is None and len(form.shape) == len(given) < len(form.unflattened or ()):
                # It was put together from patches or groups, and not flattened.
                found = Map.of(replace(form, unflattened=None), given, self._moved, image)
            strides = [found and found.strides[axis] for axis in self._axes.get(Rotate90, ())]
            if found is None or len(set(strides)) > 1:
                raise ValueError(
                    f"The output '{form.name}' cannot be aligned: it has shape {form.shape[1:]} "
                    f"for a trial input of {given[1:]}, and must have the input's axes in their "
                    "order, with no transpose, at its size or one whole fraction of it. "
                    'If it is not a map, state it as "invariant" in a dict or list of `outputs`. '
                    "If the network crops, pad its output to the input's size, and if it takes "
                    "only some sizes, declare one of them in its `keras.Input`. Coordinates, and "
                    "maps that are larger than the input, are not supported."
                )
            self.maps[index] = found
        shifted = self._axes.get(Shift, ())
        self.step = math.lcm(*(own.strides[a] for own in self.maps.values() for a in shifted))
        for view in (view for view in views if isinstance(view, Shift)):
            for own in self.maps.values() if not is_restoring() else ():
                stride = min(own.strides[axis] for axis in shifted)
                _require_whole(own.form, stride, view.pixels, all(declared[a] for a in shifted))
            if view.pixels % self.step:
                raise ValueError(
                    f"An aligned output has a stride of {self.step}, and cannot be moved back by a "
                    f"part of that. Give `Shift` a multiple of {self.step}, not {view.pixels}."
                )

    def back(
        self,
        outputs: Tensors,
        x: tf.Tensor,
        viewed: tf.Tensor,
        moves: Moves,
        class_axes: Mapping[int, probabilities.ClassAxes],
    ) -> Tensors:
        """The `outputs` for `viewed`, which `moves` and perhaps a resizing made of `x`."""
        flat = keras.tree.flatten(outputs)
        for index, own in self.maps.items():
            y, back = flat[index], functools.partial(self._back, own, x, viewed, moves)
            aligned, logits = back(y), get_logits(y)
            # The softmax of interpolated logits is not the interpolated softmax.
            if logits is not None and Resize not in self._axes:
                axes = class_axes[index] if index in class_axes else probabilities.class_axes(y)
                if self._keeps_classes(own, axes):
                    probabilities.averaged(aligned, back(logits), axes)
            seen = self._seen(own, x, moves)
            flat[index] = with_seen(with_mask(aligned, get_mask(y)), seen)
        return keras.tree.pack_sequence_as(outputs, flat)

    def _keeps_classes(self, own: Map, axes: probabilities.ClassAxes) -> bool:
        """Whether each place has its own softmax, which leaving out other places does not touch."""
        rank = len(own.form.shape)
        if rank != len(own.sizes):
            return not axes or (axes == (-1,) and own.has_channels_last)
        return not self._moved & {axis % rank for axis in axes}

    def _back(
        self, own: Map, x: tf.Tensor, viewed: tf.Tensor, moves: Moves, y: tf.Tensor
    ) -> tf.Tensor:
        y = own.unfolded(tf.cast(y, tf.float32) if y.dtype.is_bool else y, viewed)
        if axes := self._axes.get(Resize):
            y = resized(y, axes, [own.shape_for(x, 0)[axis] for axis in axes])
        for view, draws in reversed(moves):
            y = view.move(y, *self._undone(own, view, draws))
        return own.folded(y)

    def _undone(self, own: Map, view: Transformation, draws: tf.Tensor) -> tuple[tf.Tensor, Axes]:
        axes = self._axes[type(view)]
        return view.undone(draws, [own.strides[axis] for axis in axes]), axes

    def _seen(self, own: Map, x: tf.Tensor, moves: Moves) -> tf.Tensor | None:
        """A shift pushes a border out of sight, and what came before it has moved that border."""
        seen = None
        for view, draws in reversed(moves):
            back, axes = self._undone(own, view, draws)
            if seen is not None:
                seen = view.move(seen, back, axes)
            elif isinstance(view, Shift):
                shape = own.shape_for(x, keras.ops.shape(draws)[0], checks=False)
                seen = tf.ones([n if a in {0, *self._moved} else 1 for a, n in enumerate(shape)])
                for column, axis in enumerate(axes):
                    source = tf.cast(tf.range(shape[axis]), back.dtype) - back[:, column, None]
                    inside = (source >= 0) & (source < tf.cast(shape[axis], back.dtype))
                    along = [n if a in (0, axis) else 1 for a, n in enumerate(shape)]
                    seen *= tf.reshape(tf.cast(inside, tf.float32), along)
        if seen is None:
            return None
        return own.folded(tf.broadcast_to(seen, shape) if own.form.unflattened else seen) > 0

    def leaves_gaps(self, x: keras.KerasTensor, draws: Mapping[Any, np.ndarray]) -> bool:
        """Whether those stored draws can leave a place unseen. Any size includes the smallest."""
        trial = tf.zeros([0, *(size or self.step for size in x.shape[1:])])
        moves = [
            (v, tf.constant(d, "float32")) for v, d in draws.items() if not isinstance(v, Resize)
        ]
        seen = (self._seen(own, trial, moves) for own in self.maps.values())
        return any(places is not None and not np.any(places, 0).all() for places in seen)


def _require_whole(form: Form, stride: int, pixels: int, is_fixed: bool) -> None:
    """A crop moves further than its size suggests. Raises if that can be half a place or more."""
    share = form.coverage
    error = abs(1 / share - 1)
    if math.isinf(share):
        raise ValueError(
            f"The output '{form.name}' may be a crop of the input, which `Shift` could not move "
            "back: the network cannot be traced, runs Python code, or resamples its map by a box "
            "or an affine transform. Wrap the model up to that step, give it and any export within "
            "it a fixed input size, or leave `Shift` out."
        )
    if pixels / stride * error > 0.499:
        kind = "a crop, of" if share < 1 else "padded, to"
        found = f"is {kind} {share:.0%} of the input along an axis"
    elif error > 1e-6 and not is_fixed:
        found = "is cropped or padded, by a share that is known only for an input of fixed size"
    else:
        return
    raise ValueError(
        f"The output '{form.name}' {found}, and `Shift` cannot move it back. Pad the network's "
        "convolutions, or its output to the input's size; give the input a size that is a multiple "
        "of the network's stride; or shift by less, or not at all."
    )


def _per_output(outputs: Any, forms: Sequence[Form]) -> list[str]:
    names = [form.name for form in forms]
    if isinstance(outputs, str):
        return [outputs] * len(forms)
    if (set(outputs) != set(names)) if isinstance(outputs, dict) else len(outputs) != len(names):
        raise ValueError(
            f"`outputs` is {outputs}, but the model's outputs are {names}. Give each one an entry."
        )
    return [outputs[name] for name in names] if isinstance(outputs, dict) else outputs


def filled(outputs: Tensors, plain: Tensors, marks: bool) -> Tensors:
    """With the `plain` view's answer at the places that no draw saw, which `marks` keeps known."""

    def fill(y: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
        seen = get_seen(y)
        if seen is None:
            return y
        return with_seen(probabilities.chosen(seen, y, other), seen if marks else None)

    return keras.tree.map_structure(fill, outputs, plain)
