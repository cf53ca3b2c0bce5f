"""What long work shows of itself. `verbose` means the same everywhere: without it, nothing."""

import sys
from collections.abc import Collection, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

from keras_kcm._core.text import printable

_SECONDS_BEFORE_PROGRESS = 3
_Item = TypeVar("_Item")


def progress(total: int | None, description: str, unit: str, verbose: bool, done: int = 0) -> tqdm:
    """A bar on standard error that appears only once the work has proved long."""
    return tqdm(
        total=total,
        initial=done,
        desc=description,
        unit=unit,
        unit_scale=(total or 0) > 10_000,
        disable=not verbose,
        delay=_SECONDS_BEFORE_PROGRESS,
        mininterval=1,
        miniters=1,
        leave=False,
    )


def share_done(description: str, verbose: bool) -> tqdm:
    """Such a bar from 0 to 1, with the time left, for work that has no one unit."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"
    options = {"delay": _SECONDS_BEFORE_PROGRESS, "mininterval": 1, "miniters": 0, "smoothing": 0}
    # Shares that sum to 1 can round to more, which tqdm takes for an unknown total.
    return tqdm(None, description, 1.001, False, disable=not verbose, bar_format=layout, **options)


def on_terminal() -> bool:
    """Work that prints lines of its own keeps its bar out of log files."""
    return sys.stderr is not None and sys.stderr.isatty()


def counted(items: Collection[_Item], description: str, unit: str) -> Iterator[_Item]:
    """Yields `items` under a bar, on a terminal."""
    with progress(len(items), description, unit, on_terminal()) as bar:
        for item in items:
            yield item
            bar.update()


def say(line: str, verbose: bool = True) -> None:
    """Prints one line on standard output, clear of any bar."""
    if verbose:
        with tqdm.external_write_mode():
            print(printable(line), flush=True)
