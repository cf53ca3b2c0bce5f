"""The line of Python that wraps `base` as a trained model does, without its seeds."""

import inspect
import json
from typing import Any

import numpy as np

from keras_kcm import noise
from keras_kcm._core.types import Config
from keras_kcm.layers import KernelConvoluted, Mixup
from keras_kcm.layers.kernel_convoluted import OPTIONS
from keras_kcm.models import KCM


def python_line(model: KCM) -> str:
    arguments = []
    if model.noise is not None:
        arguments.append(f"noise={_noise(model.noise)}")
    options = {name: getattr(model.smoothed, name) for name in OPTIONS if name != "seed"}
    if model.inference_noise != model.noise:
        arguments.append(f"inference_noise={_noise(model.inference_noise)}")
    if arguments or model.mixup is not None:
        arguments += _keywords(options, KernelConvoluted)
    if model.consistency:
        arguments.append(f"consistency={_value(model.consistency)}")
    if model.mixup is not None:
        arguments.append(f"mixup={_mixer(model.mixup)}")
    return f"model = kcm.KCM(base, {', '.join(arguments)})" if arguments else "model = base"


def _noise(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_value(k)}: {_noise(own)}" for k, own in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_noise, value))}]"
    if value is None:
        return "None"
    if isinstance(value, noise.Compose):
        return f"kcm.noise.Compose({', '.join(map(_noise, value.parts))})"
    name, config = type(value).__name__, value.get_config()
    if hasattr(value, "distribution"):
        return f"kcm.noise.Compose.from_config({noise.Compose(value).get_config()!r})"
    if name == "Gaussian" and isinstance(config["scale"], float):
        return _value(config["scale"])
    factors = config.pop("factors", [])
    keywords = {key: config.pop(key) for key in ("axes", "multiple") if key in config}
    values = [*map(_value, factors), *(_value(v) for k, v in config.items() if k != "data_format")]
    values += _keywords(keywords, type(value))
    if config.get("data_format") == "channels_first":
        values.append('data_format="channels_first"')
    return f"kcm.noise.{name}({', '.join(values)})"


def _mixer(layer: Mixup) -> str:
    names = ("mix", "num_classes", "per_example", "probability")
    keywords = _keywords({name: getattr(layer, name) for name in names}, Mixup)
    if getattr(layer, "data_format", None) == "channels_first":
        keywords.append('data_format="channels_first"')
    if type(layer) is Mixup and not keywords:
        return _value(layer.alpha)
    return f"kcm.layers.{type(layer).__name__}({', '.join([_value(layer.alpha), *keywords])})"


def _keywords(values: Config, owner: type) -> list[str]:
    """Those that are not the owner's defaults."""
    defaults = inspect.signature(owner).parameters
    return [f"{k}={_value(v)}" for k, v in values.items() if v != defaults[k].default]


def _value(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, float):  # A weights file knows its noise to these digits.
        return repr(float(str(np.float32(value))))
    return json.dumps(value) if isinstance(value, str) else repr(value)
