"""The progress line of a fit."""

from tqdm import tqdm

_AUTO_DELAY = 10.0  # Seconds that a fit runs before "auto" shows anything.


class Progress:
    """Shows the stage, the work done and the time on standard error. A context manager."""

    def __init__(self, verbose: bool | str = False) -> None:
        self._bar = None
        if verbose:
            self._bar = tqdm(
                bar_format="{desc}pass {n} [{elapsed}{postfix}]",
                delay=_AUTO_DELAY if verbose == "auto" else 0,
                mininterval=1.0,
                miniters=1,
            )

    def stage(self, name: str) -> None:
        """Names the work that follows."""
        if self._bar is not None:
            self._bar.set_description(name, refresh=False)
            self.note("")

    def note(self, text: str) -> None:
        """Adds the state of the current stage."""
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)

    def advance(self) -> None:
        """Counts one pass over a matrix or a block of rows."""
        if self._bar is not None:
            self._bar.update()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
