"""Puts the library's messages in terms of flags."""

import re
import shlex
from collections.abc import Collection

import tensorflow as tf

from keras_kcm._core.text import printable
from keras_kcm._runs.settings import OPTIONS


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_typed(name: str, value: object) -> str:
    """An option with its value, as on the command line."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    values = value if isinstance(value, list) else [value]
    return shlex.join([flag(name), *map(str, values)])


def explain(error: BaseException, names: Collection[str]) -> str:
    """One line on why a command stopped. `names` are that command's options."""
    if isinstance(error, MemoryError | tf.errors.ResourceExhaustedError):
        remedy = " Lower --batch-size, or set --gradient-samples 1 and --chunk-size."
        return "Out of memory." + remedy * ("batch_size" in names)

    def as_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in names and name not in OPTIONS:
            return match[0]
        value = value and value.strip('"').replace("tf_saved_model", "saved-model")
        if value == "False":
            return as_typed(name, False)
        return flag(name) if value in (None, "True") else f"{flag(name)} {value}"

    return printable(re.sub(r"`(\w+)(?:=([^`]+))?`", as_flag, " ".join(str(error).split())))
