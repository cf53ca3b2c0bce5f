"""`numbers.json`, from which the report of a comparison or a reproduction is drawn."""

from pathlib import Path
from typing import TypeAlias

from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json, read_versioned
from keras_kcm._core.store import Store

NUMBERS, PAGE = "numbers.json", "report.html"
STUDY = "study.json"  # The options of a study, written before it trains.
# "format_version", "name", "settings", "versions", "seeds", and the study's own results.
Numbers: TypeAlias = Json


def read_numbers(out: Path) -> Numbers:
    if not (out / NUMBERS).is_file():
        raise UsageError(
            f"{out} has no {NUMBERS}. Give the folder of a finished `keras-kcm compare` or "
            "`keras-kcm reproduce`."
        )
    return read_versioned(out / NUMBERS)


def claim(out: Path, name: str) -> None:
    """Keeps a study from replacing another's files, or the user's."""
    for file in out / NUMBERS, out / STUDY:
        if file.exists() and (found := read_versioned(file).get("name")) != name:
            raise UsageError(
                f"{out} holds the results of {found}. Choose another `out` for {name}."
            )
    Store(out).claim(out / PAGE, out / NUMBERS, out / STUDY)
