"""Reading `noise=` arguments, and writing them to configs and back."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_kcm.noise import distributions, resize, transformations
from keras_kcm.noise.adapter import FromDistribution
from keras_kcm.noise.base import Noise

# The only classes that a stored config can name. `Compose`, which reads configs, adds itself.
CLASSES: dict[str, type[Noise]] = {
    "Empirical": distributions.Empirical,
    "Epanechnikov": distributions.Epanechnikov,
    "Flip": transformations.Flip,
    "FromDistribution": FromDistribution,
    "Gaussian": distributions.Gaussian,
    "Laplace": distributions.Laplace,
    "Polynomial": distributions.Polynomial,
    "Resize": resize.Resize,
    "Rotate90": transformations.Rotate90,
    "Shift": transformations.Shift,
    "TensorPolynomial": distributions.TensorPolynomial,
    "Uniform": distributions.Uniform,
}


def as_noise(value: Any) -> Noise | None:
    """Reads the noise of one input. A number is a Gaussian's scale; None or 0 is no noise."""
    if isinstance(value, tfp.distributions.Distribution):
        return FromDistribution(value)
    if isinstance(value, int | float | np.number | np.ndarray | keras.Variable) or tf.is_tensor(
        value
    ):
        try:
            value = distributions.Gaussian(value)
        except ValueError as error:
            raise ValueError(f"`noise` is read as a Gaussian's scale, and {error}") from None
    if isinstance(value, distributions.ScaledNoise) and not np.any(value.scale):
        return None
    if isinstance(value, Noise) and len(value.parts) < 2:
        return value.parts[0] if value.parts else None
    if value is None or isinstance(value, Noise):
        return value
    raise TypeError(
        f"`noise` must be a number, a `kcm.noise` object, a TFP distribution or None, got "
        f"{value!r}. For a scale per feature, use `kcm.noise.Gaussian([...])`."
    )


def as_additive(value: Any, user: str) -> Noise | None:
    """Like `as_noise`, for mathematics that holds for one distribution of offsets."""
    noise = as_noise(value)
    if noise is not None and (len(noise.parts) > 1 or not noise.additive):
        raise ValueError(
            f"{user} needs one additive noise, not a transformation or a composition; got "
            f"{noise!r}. Pass an additive `noise`, such as a Gaussian's scale."
        )
    return noise


def as_noises(value: Any) -> Any:
    """Like `as_noise`, and also reads a dict or list with one noise per input."""
    if isinstance(value, Mapping):
        return {key: as_noises(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_noises(item) for item in value]
    return as_noise(value)


def parts_of(noises: Any) -> list[Noise]:
    """Every part of what `as_noises` returned."""
    return [part for noise in keras.tree.flatten(noises) if noise for part in noise.parts]


def serialize(noise: Any) -> Any:
    """Describes what `as_noises` returned in JSON values."""
    if noise is None:
        return None
    if isinstance(noise, Mapping):
        return {"inputs": {key: serialize(item) for key, item in noise.items()}}
    if isinstance(noise, list):
        return [serialize(item) for item in noise]
    name = type(noise).__name__
    if CLASSES.get(name) is not type(noise):
        raise ValueError(
            f"The noise {name} cannot be saved, as it is not one of {sorted(CLASSES)}. "
            "Express it as a TFP distribution."
        )
    return {"family": name, "parameters": noise.get_config()}


def deserialize(config: Any) -> Any:
    """The inverse of `serialize`. It imports nothing and calls nothing but noise constructors."""
    if config is None:
        return None
    if isinstance(config, list):
        return [deserialize(item) for item in config]
    try:
        if "inputs" in config:
            return {key: deserialize(item) for key, item in config["inputs"].items()}
        return CLASSES[config["family"]].from_config(config["parameters"])
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            f"The noise config {str(config)[:200]} cannot be read ({error!r}). It may name only "
            f"{sorted(CLASSES)}; the file is damaged or was not written by keras_kcm."
        ) from None


def describe(noise: Any) -> str:
    """JSON that tells one noise from another, also for a noise that cannot be saved."""
    with tf.init_scope():
        try:
            return json.dumps(serialize(noise))
        except ValueError:
            return json.dumps({"text": str(noise)})


def identity(description: str) -> str:
    """The same for two descriptions that agree in float32, whichever release wrote them.

    A view's draws depend on how many axes it has, and not on which.
    """
    config = json.loads(description)
    if not (isinstance(config, dict) and "text" in config):
        with tf.init_scope():
            description = describe(deserialize(config))

    def rounded(text: str) -> float:
        return float(np.float32(text))

    def unplaced(entry: Any) -> Any:
        if entry.get("family") not in ("Flip", "Shift"):
            return entry
        default = 1 + (entry["family"] == "Shift")
        own = entry["parameters"]
        return [entry["family"], own.get("pixels"), len(own.get("axes", ())) or default]

    numbers = json.loads(description, parse_float=rounded, parse_int=rounded, object_hook=unplaced)
    return hashlib.sha256(json.dumps(numbers, sort_keys=True).encode()).hexdigest()
