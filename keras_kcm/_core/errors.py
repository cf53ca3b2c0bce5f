"""The error for a user's mistake, which the command line reports in one line."""

import contextlib
from collections.abc import Iterator


class UsageError(ValueError):
    """Something that the user can put right. The message says how.

    It names an argument as `name` or `name=value`, in backticks. The command line shows its flag.
    """


@contextlib.contextmanager
def refusals(*kinds: type[Exception]) -> Iterator[None]:
    """Around one public call with a user's values: what it refuses is that user's mistake."""
    refused: tuple[type[Exception], ...] = (ValueError, *kinds)
    try:
        yield
    except refused as error:
        raise UsageError(str(error)) from error
