"""Finds a KerasHub image backbone by name, and how it wants its pixels."""

import contextlib
import dataclasses
import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._core.progress import say

HUGGING_FACE = "hf://"
INSTALL = 'Install KerasHub with `pip install ".[hub]"` in a checkout of keras-kcm.'


@dataclasses.dataclass(frozen=True)
class Preset:
    """The backbone takes `pixels * scale + offset`, for pixels in [0, 1].

    Attributes:
        size: The side of the images that it was trained on.
    """

    name: str
    size: int
    scale: list[float]
    offset: list[float]

    @classmethod
    def named(cls, name: str) -> "Preset":
        """Reads its settings, and not yet its weights."""
        hub = _imported("keras_hub")
        if name.startswith(HUGGING_FACE):
            cache = _imported("huggingface_hub.constants").HF_HUB_CACHE
            say(f"Reading {name}. What {cache} lacks of it is downloaded from Hugging Face.")
        # KerasHub reads most models of the transformers library without their preprocessing.
        with _explained(name):
            if "model_type" in (_config(name, "config.json") or {}):
                found = _of_transformers(_config(name, "preprocessor_config.json") or {})
            else:
                found = _of_a_converter(hub.layers.ImageConverter.from_preset(name))
        if found is None:
            raise UsageError(
                f"{name} does not say how it takes images. Name an image backbone that has its "
                "preprocessing, such as hf://facebook/dinov2-small. For text, use `kcm.KCM`."
            )
        size, scale, offset = found
        return cls(name, size, *(np.broadcast_to(v, 3).tolist() for v in (scale, offset)))

    def backbone(self, size: int) -> keras.Model:
        """With its pretrained weights, for images of that side."""
        load = _imported("keras_hub").models.Backbone.from_preset
        remedy = f" It was made for {self.size} pixels: leave `image_size` out."
        with _explained(self.name, remedy * (size != self.size)), _listing_downloads(self.name):
            backbone = load(self.name, image_shape=(size, size, 3))
        if len(backbone.inputs) != 1:
            raise UsageError(f"{self.name} takes more than an image. Name an image backbone.")
        return backbone


def is_built_in(name: str) -> bool:
    with contextlib.suppress(UsageError):
        return name in _imported("keras_hub").models.Backbone.presets
    return False


def _imported(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UsageError(f"A pretrained model needs {package} ({error}). {INSTALL}") from None


def _of_a_converter(converter: Any) -> tuple[int, Any, Any] | None:
    if converter is None or not converter.image_size:
        return None
    scale = 1.0 if converter.scale is None else np.array(converter.scale)
    return min(converter.image_size), 255 * scale, converter.offset or 0.0


def _of_transformers(config: Json) -> tuple[int, Any, Any] | None:
    size = (config.get("do_center_crop", True) and config.get("crop_size")) or config.get("size")
    if not size:
        return None
    size = min(filter(None, size.values())) if isinstance(size, dict) else size
    scale = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    if not config.get("do_normalize", True):
        return size, scale, 0.0
    mean, std = np.array(config["image_mean"]), np.array(config["image_std"])
    return size, scale / std, -mean / std


def _config(name: str, file: str) -> Json | None:
    """None if there is no such file, or the preset is one of KerasHub's own on Kaggle."""
    path = _fetched(name, file) if name.startswith(HUGGING_FACE) else Path(name, file)
    return json.loads(path.read_bytes()) if path and path.is_file() else None


def _fetched(name: str, file: str) -> Path | None:
    """KerasHub reports a wrong name and a lost connection alike, as a missing file."""
    client, errors = map(_imported, ("huggingface_hub", "huggingface_hub.errors"))
    try:
        return Path(client.hf_hub_download(name.removeprefix(HUGGING_FACE), file))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        is_answer = response is not None and 400 <= response.status_code < 429
        if file != "config.json" and is_answer:
            return None
        if not (is_answer or isinstance(error, errors.HFValidationError)):
            raise UsageError(
                f"Hugging Face cannot be reached, and {name} has not been downloaded before. Check "
                "the connection, or give a folder that holds the model."
            ) from error
    raise UsageError(
        f"Hugging Face has no model {name} that you may read. Check the name, which is "
        "hf://OWNER/NAME. For a private or gated model, set HF_TOKEN."
    )


@contextlib.contextmanager
def _listing_downloads(name: str) -> Iterator[None]:
    """Kaggle's client names its own."""
    config = _fetched(name, "config.json") if name.startswith(HUGGING_FACE) else None
    before = set(config.parent.iterdir()) if config else set()
    yield
    for file in sorted(set(config.parent.iterdir()) - before) if config else ():
        say(f"Downloaded {file.name}, {file.stat().st_size / 1e6:,.1f} MB.")


@contextlib.contextmanager
def _explained(name: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # KerasHub, its converters and three clients run here.
        raise UsageError(
            f"KerasHub cannot load {name} as an image backbone ({type(error).__name__}: "
            f"{str(error)[:200]}).{remedy or ' Check the name, and the connection or the folder.'}"
        ) from error
