"""The progress bar."""

from tqdm.auto import tqdm

_SECONDS_BEFORE_PROGRESS = 3


def progress(total: int, description: str, unit: str, verbose: bool) -> tqdm:
    """A bar on standard error that appears only once the work has proved long."""
    return tqdm(
        total=total,
        desc=description,
        unit=unit,
        unit_scale=total > 10_000,
        disable=not verbose,
        delay=_SECONDS_BEFORE_PROGRESS,
        mininterval=1,
        leave=False,
    )
