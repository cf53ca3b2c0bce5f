"""Finds a KerasHub image backbone by name, and how it wants its pixels."""

import contextlib
import dataclasses
import importlib
import json
import re
import textwrap
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._core.progress import say

HUGGING_FACE = "hf://"
_CONVERTER = "image_converter.json"
_INSTALL = 'Install KerasHub with `pip install ".[hub]"` in a checkout of keras-kcm.'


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
            config = _config(name, "config.json")
            if config is None and Path(name).is_dir():
                raise UsageError(
                    f"{name} has no config.json, and so is no preset's folder. To go on from a "
                    "run, give its model.keras."
                )
            if config and "model_type" in config:
                found = _of_transformers(_config(name, "preprocessor_config.json") or {})
            elif config and "registered_name" in config and not _config(name, _CONVERTER):
                found = None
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
        remedy *= size != self.size
        with _explained(self.name, remedy), _listing_downloads(self.name):
            backbone = load(self.name, image_shape=(size, size, 3))
        backbone = getattr(backbone, "vision_encoder", backbone)  # Of a model such as CLIP.
        shapes = [x.shape[1:] for x in backbone.inputs]
        if shapes not in ([(size, size, 3)], [(None, None, 3)]):
            raise UsageError(
                f"{self.name} takes inputs of shapes {shapes}, and not one image of {size} pixels "
                f"a side.{remedy or ' Name an image backbone.'}"
            )
        if remedy and size % (patch := int(np.max(getattr(backbone, "patch_size", 1)))):
            raise UsageError(
                f"{self.name} reads patches of {patch} pixels, and would miss the edges of an "
                f"image of {size}. Give a multiple, such as `image_size={size + -size % patch}`."
            )
        return backbone


def is_built_in(name: str) -> bool:
    with contextlib.suppress(UsageError):
        return name in _imported("keras_hub").models.Backbone.presets
    return False


def require_for(file: Path) -> None:
    """Raises if that `.keras` file holds layers of KerasHub's, and KerasHub is missing."""
    config = zipfile.Path(file, "config.json")
    if config.exists() and b'"module": "keras_hub' in config.read_bytes():
        _imported("keras_hub")


def _imported(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UsageError(f"A pretrained model needs {package} ({error}). {_INSTALL}") from None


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
    client, repository = _imported("huggingface_hub"), name.removeprefix(HUGGING_FACE)
    try:
        if not isinstance(client.try_to_load_from_cache(repository, file), str):
            # This fails at once, where the download would try again for half a minute.
            client.get_hf_file_metadata(client.hf_hub_url(repository, file))
        return Path(client.hf_hub_download(repository, file))
    except _imported("huggingface_hub.errors").HFValidationError:
        pass
    except Exception as error:  # Its HTTP library has errors of its own.
        if not 400 <= getattr(getattr(error, "response", None), "status_code", 0) < 429:
            raise UsageError(
                f"Hugging Face cannot be reached ({type(error).__name__}), and {name} has not been "
                "downloaded before. Check the connection, or give a folder that holds the model."
            ) from error
        if file != "config.json":
            return None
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
        reason = textwrap.shorten(re.sub(r"\x1b\[\d+m|`", "", str(error)), 200)
        raise UsageError(
            f"KerasHub cannot load {name} as a backbone for square images ({type(error).__name__}: "
            f"{reason}).{remedy or ' Check the name, and the connection or the folder.'}"
        ) from error
