"""How a training option is declared. Its check, flag, help and stored form all follow from that."""

import dataclasses
from collections.abc import Collection
from typing import Any, TypeAlias

from keras_kcm._core import arguments

# By name, the options that a user or a preset gave. What is missing or None has its default.
Options: TypeAlias = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Option:
    """One field of `Settings`.

    Attributes:
        kind: `int`, `float`, `bool` or `str`, or the choices.
        group: Its heading in the help. None if only the reproductions set it.
        minimum, maximum: Of a number.
        in_python: Whether `kcm.compare` takes it among its `**options`.
        before: What a run stored without this option was trained with, if not the default.
    """

    kind: type | Collection[str]
    group: str | None
    help: str
    minimum: int = 0
    maximum: int | float | None = None
    in_python: bool = False
    before: object = None

    def check(self, name: str, value: object) -> object:
        """Returns `value` as it is stored, or raises."""
        maximum = float("inf") if self.maximum is None else self.maximum
        if self.kind is int:
            return arguments.count(name, value, minimum=self.minimum, maximum=maximum)
        if self.kind is float:
            return arguments.number(name, value, maximum=maximum)
        if self.kind is bool:
            return arguments.boolean(name, value)
        return value if isinstance(self.kind, type) else arguments.choice(name, value, self.kind)


def option(
    kind: type | Collection[str],
    group: str | None = None,
    help: str = "",
    *,
    default: object = dataclasses.MISSING,
    **more: Any,
) -> Any:
    """A dataclass field. One without a default depends on the data."""
    return dataclasses.field(default=default, metadata={Option: Option(kind, group, help, **more)})
