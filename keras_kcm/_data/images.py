"""Image files as one array of RGB bytes. Pillow does the decoding."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from keras_kcm._core.errors import UsageError
from keras_kcm._core.progress import counted

_HEIF = {".heic", ".heif"}
# Pillow knows these, but only writes them, or needs another program to draw them.
_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PALM", "PDF", "WMF"}
_SAMPLE_FORMAT = 339  # A TIFF tag.
_WHOLE_WHITES = (1, 255, 1023, 4095, 65535)
_DEEP = "IF"  # Pillow's modes of whole numbers and of floats, which `convert` clips.
Whites = dict[str, float]  # For each of those that a set has, the value that stands for white.


@functools.cache
def _formats() -> dict[str, str]:
    """By extension."""
    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    known = Image.registered_extensions()
    return {suffix: name for suffix, name in known.items() if name not in _NOT_PICTURES}


def _open(path: Path) -> ImageFile.ImageFile:
    return Image.open(path, formats=[name for name in Image.ID if name not in _NOT_PICTURES])


def is_image(path: Path) -> bool:
    """Whether the file has an image's extension, or has none and Pillow knows its content."""
    formats = _formats()
    if path.suffix:
        return path.suffix.lower() in formats or path.suffix.lower() in _HEIF
    if not path.is_file():
        return False
    try:
        with _open(path):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, SyntaxError, ValueError):
        return False


def centre(image: Image.Image, height: int, width: int) -> np.ndarray:
    return np.asarray(ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC))


def read_image(path: Path, shape: Sequence[int], whites: Whites) -> np.ndarray:
    """One image, as `read_images` read those of a set that had these `whites`."""
    with _opened(path) as image:
        _require_one_page(path, image)
        if (mode := image.mode[0]) in _DEEP:
            if _peak(path, np.asarray(image)) > whites.get(mode, -1):
                raise UsageError(
                    f"{path} has more than 8 bits, on a scale that the run did not record for its "
                    "training images. Save it as those were, or with values from 0 to 255."
                )
            image = _in_bytes(image, whites[mode])
        pixels = _rgb(image, *shape[:2])
    return pixels if shape[2] == 3 else np.asarray(Image.fromarray(pixels).convert("L"))[..., None]


def read_images(
    paths: Sequence[Path], size: int, is_stored: bool = False
) -> tuple[np.ndarray, Whites, list[str]]:
    """Shape `(n, size, size, 3)`, and the ranges that deep images were scaled from, with notes.

    `is_stored` says that a run has already trained on them, and must read them as it did.
    """
    images = np.empty((len(paths), size, size, 3), np.uint8)
    peaks: dict[str, dict[int, float]] = {mode: {} for mode in _DEEP}  # By row.
    cut_short = []  # Of 16-bit colour, Pillow keeps the high byte.
    for row, path in enumerate(counted(paths, "Reading images", " images")):
        with _opened(path) as image:
            if not is_stored:
                _require_one_page(path, image)
            if image.mode[0] in peaks:
                peaks[image.mode[0]][row] = _peak(path, np.asarray(image))
            else:
                images[row] = _rgb(image, size, size)
                cut_short += [row] * (";16" in image.info["encoding"])
    if cut_short and images[cut_short].max() < 64:
        raise UsageError(
            f"The 16-bit colour images, such as {paths[cut_short[0]]}, use only their lower bits, "
            "which Pillow drops. Save them with 8 bits."
        )
    whites, notes = {}, []
    for mode in filter(peaks.get, peaks):
        white = _white({paths[row]: peak for row, peak in peaks[mode].items()}, mode == "F")
        whites[mode] = white
        for row in peaks[mode]:
            with _opened(paths[row]) as image:
                images[row] = _rgb(_in_bytes(image, white), size, size)
        if np.median(list(peaks[mode].values())) < white / 12 and not is_stored:
            brightest = max(peaks[mode], key=peaks[mode].__getitem__)
            _refuse_a_hot_pixel(paths[brightest], white)
        notes.append(
            f"{len(peaks[mode]):,} images have more than 8 bits; in them, {white:g} is white."
        )
    if images.min() == images.max():
        raise UsageError(
            f"Every image is blank, such as {paths[0]}. What is transparent shows white: save "
            "white drawings on a dark ground."
        )
    return images, whites, notes


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    if path.suffix.lower() in _HEIF - _formats().keys():
        raise UsageError(f"Pillow needs a plug-in for {path}. Run `pip install pillow-heif`.")
    try:
        with _open(path) as file:
            if file.mode == "L" and getattr(file, "tag_v2", {}).get(_SAMPLE_FORMAT) == (2,):
                raise UsageError(f"{path} has signed bytes. Save it with values from 0 to 255.")
            file.info["encoding"] = str(file.tile)  # Decoding forgets it.
            file.info["pages"] = getattr(file, "n_frames", 1) if file.format == "TIFF" else 1
            yield ImageOps.exif_transpose(file)
    except UsageError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(
            f"The image {path} cannot be read ({error}). Replace or remove it."
        ) from None


def _require_one_page(path: Path, image: Image.Image) -> None:
    if image.info["pages"] > 1:
        raise UsageError(f"{path} has several pages. Save each as an image of its own.")


def _in_bytes(image: Image.Image, white: float) -> Image.Image:
    factor = 256 / (white + 1) if white >= 255 else 255 / white
    return Image.fromarray((np.asarray(image, np.float64) * factor).astype(np.uint8))


def _rgb(image: Image.Image, height: int, width: int) -> np.ndarray:
    image = image.convert("RGBA")  # What is transparent shows white, as in a viewer.
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return centre(image.convert("RGB"), height, width)


def _peak(path: Path, values: np.ndarray) -> float:
    low, high = float(values.min()), float(values.max())
    if not 0 <= low <= high <= _WHOLE_WHITES[-1]:
        raise UsageError(
            f"The image {path} has values from {low:g} to {high:g}. Choose the range to show, and "
            "save the set with that range mapped to [0, 1] or [0, 255]."
        )
    return high


def _refuse_a_hot_pixel(path: Path, white: float) -> None:
    """Most images would be dark on the scale that this one sets."""
    with _opened(path) as image:
        values = np.asarray(image)
    if np.quantile(values, 0.99, method="lower") < white / 12 < values.max() / 1.5:
        raise UsageError(
            f"A few pixels of {path} reach {values.max():g}, far above the rest of the set, which "
            "would turn dark. Clip the images to the range that they use."
        )


def _white(peaks: dict[Path, float], floats: bool) -> float:
    """One value for the whole set, so that a dark image stays dark."""
    brightest = max(peaks, key=lambda path: peaks[path])
    peak = peaks[brightest]
    if floats and 1 < peak < 64:  # On the way to 255, bytes would leave it few levels.
        return peak
    white = next(white for white in _WHOLE_WHITES if peak <= white)
    for path in peaks if floats and white > 1 else ():
        if 0 < peaks[path] <= 1:
            raise UsageError(
                f"The values reach {peak:g} in {brightest} but only {peaks[path]:g} in {path}. "
                "Save every image on one scale."
            )
    return white
