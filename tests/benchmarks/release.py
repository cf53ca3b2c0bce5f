"""Release 0.1.0 as a baseline, taken from this repository's history."""

import contextlib
import os
import subprocess
import tempfile

COMMIT = "35538b6"


@contextlib.contextmanager
def environment(commit=COMMIT):
    """In it, `python -P` imports the release's `keras_kcm` and this checkout's `tests`."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "keras_kcm"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield os.environ | {"PYTHONPATH": os.pathsep.join([folder, os.getcwd()])}
