"""Which of the smoothing layer's options go together, and the number of draws that they imply."""

import math
from typing import Any

import keras

from keras_kcm.layers._network.network import Network
from keras_kcm.noise import Resize, stored_views
from keras_kcm.noise.config import parts_of


def inference_draws(layer: Any, is_apart: bool) -> int:
    """By default a whole number of rounds of what stored draws go through.

    A shift in an `inference_noise` that `is_apart` from training's can act only in those draws.
    """
    noises = filter(None, keras.tree.flatten(layer.inference_noise))
    rounds = [stored_views.covering(noise, is_apart) for noise in noises if not noise.additive]
    rounds += [2 for part in parts_of(layer.inference_noise) if part.additive and part.symmetric]
    unit = math.lcm(*rounds) if layer.inference == "fixed" else 1
    return layer.inference_samples or unit * math.ceil(layer.num_samples / unit)


def check(layer: Any, serves_none: bool) -> None:
    if layer.at is not None:
        Network.check_cut(layer.layer, layer.at)
        if keras.tree.is_nested(layer.noise):
            raise ValueError("With `at`, `noise` is that of one layer's output. Give just one.")
    if (layer.gradient_samples or 0) > layer.num_samples:
        raise ValueError(
            f"`gradient_samples` ({layer.gradient_samples}) cannot exceed `num_samples` "
            f"({layer.num_samples}). Lower it, or leave it out to use every draw."
        )
    if serves_none and (layer.inference_samples or 1) > 1:
        raise ValueError(
            "With `inference_noise=None` there is nothing to average at inference. Leave "
            "`inference_samples` out."
        )
    if layer.early_exit is not None and not parts_of(layer.inference_noise):
        raise ValueError("`early_exit` has no draws to skip. Give views as `inference_noise`.")
    _check_resizing(layer)
    if layer.sampling == "antithetic":
        _check_pairs(layer)


def _check_resizing(layer: Any) -> None:
    if any(isinstance(part, Resize) for part in parts_of(layer.noise)):
        raise ValueError(
            "`Resize` is for inference, since a training batch has one size. Pass it as "
            "`inference_noise`."
        )
    for noise in filter(None, keras.tree.flatten(layer.inference_noise)):
        for part in (part for part in noise.parts if isinstance(part, Resize)):
            if layer.inference == "random":
                raise ValueError("`Resize` needs stored draws. Leave `inference` at 'fixed'.")
            if layer.inference_draws < (least := len(part.factors) * min(len(noise.parts), 2)):
                raise ValueError(
                    f"{layer.inference_draws} draws would not use every factor of {noise!r} alike. "
                    f"Give `inference_samples` at least {least}, or leave it out."
                )


def _check_pairs(layer: Any) -> None:
    parts = parts_of(layer.noise) + parts_of(layer.inference_noise)
    if skewed := [noise for noise in parts if not noise.symmetric]:
        raise ValueError(
            f"`sampling='antithetic'` needs noise known to be symmetric about 0, got "
            f"{skewed[0]}. Use `sampling='iid'`."
        )
    counts = {"num_samples": layer.num_samples, "inference_samples": layer.inference_draws}
    for name, value in counts.items():
        if value % 2:
            raise ValueError(
                f"`sampling='antithetic'` draws pairs, so `{name}` must be even, got {value}. "
                f"Use {value + 1}."
            )
