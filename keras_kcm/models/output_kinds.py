"""Refuses views and `early_exit` where the loss shows that an output is not one class's scores."""

from typing import Any

import keras

from keras_kcm.layers import KernelConvoluted
from keras_kcm.layers._draws.alignment import HOW_TO_STATE
from keras_kcm.layers._draws.early_exit import NOT_A_CLASSIFIER
from keras_kcm.layers._network.inputs import declared_inputs
from keras_kcm.models import loss_traits
from keras_kcm.noise.config import parts_of


def check_loss(layer: KernelConvoluted, loss: Any) -> None:
    """`loss` is as `compile` takes it."""
    views = [part for part in parts_of([layer.noise, layer.inference_noise]) if not part.additive]
    is_unstated, exits = bool(views) and layer.outputs is None, layer.early_exit is not None
    if loss is None or not (is_unstated or exits):
        return
    is_declared = declared_inputs(layer.layer) is not None
    shapes = [y.shape for y in layer.layer.outputs] if is_declared else [(None, None)]
    for own in (entry for entry in keras.tree.flatten(loss) if entry is not None):
        name = own if isinstance(own, str) else getattr(own, "name", getattr(own, "__name__", own))
        is_regression = any(loss_traits.is_for_regression(own, shape) for shape in shapes)
        if exits and (is_regression or (shapes[0][-1] != 1 and loss_traits.is_binary(own))):
            raise ValueError(f"{NOT_A_CLASSIFIER} its loss is '{name}'. Leave it out.")
        if is_unstated and is_regression:
            raise ValueError(
                f"{views[0]!r} moves the input, and an output under the regression loss '{name}' "
                f"may move with it. {HOW_TO_STATE}"
            )
