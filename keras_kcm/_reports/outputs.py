"""Writes pages and figures, and never in the place of a file that this package did not write."""

import base64
import io
from pathlib import Path

from matplotlib.figure import Figure

from keras_kcm._core.files import foreign, replacing
from keras_kcm._core.progress import say

PAGE = "report.html"
# Every page starts so, which is how a stored one is recognised.
PAGE_START = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
"""
_SOFTWARE = "keras-kcm"


def png(figure: Figure, dpi: int) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=dpi, metadata={"Software": _SOFTWARE})
    return image.getvalue()


def own_page(path: Path) -> bytes:
    """The page at `path`, or nothing if there is none. Raises if it is the user's."""
    page = path.read_bytes() if path.exists() else b""
    if path.exists() and not page.startswith(PAGE_START.encode()):
        raise foreign(path)
    return page


def is_own_figure(path: Path, page: bytes = b"") -> bool:
    """Whether `path` is free, or holds a figure that is signed or is embedded in `page`."""
    if not path.exists():
        return True
    image = path.read_bytes()
    is_embedded = b'base64,%s"' % base64.b64encode(image) in page
    return is_embedded or f"tEXtSoftware\0{_SOFTWARE}".encode() in image


def write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_page(folder: Path, page: bytes, figures: dict[str, bytes]) -> None:
    old = own_page(folder / PAGE)
    for name, figure in figures.items():
        if is_own_figure(folder / name, old):
            write(folder / name, figure)
        else:
            say(f"{folder / name} is not keras-kcm's, so it stays. The figure is in the report.")
    write(folder / PAGE, page)
