"""Reads the JSON files that this package writes."""

import json
from pathlib import Path
from typing import Any, TypeAlias

from keras_kcm._core.errors import UsageError

FORMAT_VERSION = 1
Json: TypeAlias = dict[str, Any]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is damaged ({error}). Restore it, or move it away.") from None


def read_versioned(path: Path) -> Json:
    """A JSON file that this package wrote."""
    content = read_json(path)
    if not isinstance(content, dict) or "format_version" not in content:
        raise foreign(path)
    if content["format_version"] != FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {content['format_version']}, and this keras-kcm reads "
            f"{FORMAT_VERSION}. Upgrade keras-kcm."
        )
    return content


def foreign(path: Path) -> UsageError:
    """The refusal to replace a file of the user's."""
    return UsageError(f"keras-kcm did not write {path}. Move it away, or choose another `out`.")
