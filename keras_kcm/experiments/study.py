"""The folder of a comparison or a reproduction."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from keras_kcm.experiments import run_folder
from keras_kcm.experiments.errors import RunError
from keras_kcm.experiments.strategy import Devices

NUMBERS = "numbers.json"
# "format_version", "name", "settings", "versions", "seeds", and the study's own results.
Numbers = dict[str, Any]


def read_numbers(out: Path) -> Numbers:
    if not (out / NUMBERS).is_file():
        raise RunError(
            f"{out} has no {NUMBERS}. Give the --out folder of a finished `compare` or `reproduce`."
        )
    return run_folder.read_versioned(out / NUMBERS)


def claim(out: Path, name: str) -> None:
    """Keeps one study's report from replacing another's."""
    if (out / NUMBERS).exists() and (found := read_numbers(out).get("name")) != name:
        raise RunError(f"{out} holds the results of {found}. Choose another --out for {name}.")


@dataclasses.dataclass(frozen=True)
class Study:
    """What a reproduction runs with.

    Attributes:
        preset: The reproduction's own dataclass of settings.
        sources: The `--data` arguments.
        models: The folder of `table1`, for `table2`.
    """

    name: str
    scale: str
    preset: Any
    seeds: list[int]
    out: Path
    devices: Devices
    sources: Sequence[str] = ()
    models: Path | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """As they read back from JSON."""
        preset = json.loads(json.dumps(dataclasses.asdict(self.preset)))
        return {"scale": self.scale, **{k: v for k, v in preset.items() if k != "seeds"}}

    def begin(self) -> None:
        """Raises unless the folder is free or holds this study, which may have had other seeds."""
        claim(self.out, self.name)
        file, now = self.out / "study.json", {"name": self.name, **self.settings}
        before = run_folder.read_versioned(file) if file.exists() else now
        changes = [f"{k} was {before[k]}, now {v}" for k, v in now.items() if before.get(k, v) != v]
        if changes:
            raise RunError(
                f"{self.out} holds a reproduction with other settings: {'; '.join(changes[:3])}. "
                "Repeat its settings, or choose another --out."
            )
        run_folder.write_json(file, {"format_version": run_folder.FORMAT_VERSION, **now})

    def step(self, key: str, compute: Callable[..., Any], *args: Any) -> Any:
        """The saved result of `compute(*args)`, which is called only if there is none."""
        file = self.out / "steps" / f"{key}.json"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            run_folder.write_json(file, compute(*args))
        return run_folder.read_json(file)

    def finish(self, results: dict[str, Any]) -> Numbers:
        numbers = {
            "format_version": run_folder.FORMAT_VERSION,
            "name": self.name,
            "settings": self.settings,
            "versions": run_folder.versions(),
            "seeds": self.seeds,
            **results,
        }
        run_folder.write_json(self.out / NUMBERS, numbers)
        return read_numbers(self.out)
