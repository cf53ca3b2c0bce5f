"""The error that the command line reports in one line."""


class RunError(ValueError):
    """Something that the user can put right. The message says how."""
