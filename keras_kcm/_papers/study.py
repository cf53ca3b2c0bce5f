"""The folder of a reproduction."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from keras_kcm._core import arguments, files
from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._core.store import Store
from keras_kcm._reports.numbers import NUMBERS, STUDY, Numbers, claim, read_numbers
from keras_kcm._runs.devices import Devices
from keras_kcm._runs.folder import run_folder
from keras_kcm._runs.options import Options
from keras_kcm._runs.settings import MAX_SEED

SCALES = ("reduced", "full", "smoke")
_MAX_SEEDS = 10_000
_Result = TypeVar("_Result")


def stored_options(out: Path, name: str) -> Options:
    """The options of the reproduction that `out` holds, if any."""
    claim(out, name)
    study = files.read_versioned(out / STUDY) if (out / STUDY).exists() else {}
    stored: Options = {key: study[key] for key in ("scale", "epochs") if key in study}
    if (out / NUMBERS).exists():
        seeds = read_numbers(out)["seeds"]
        stored |= {"seed": seeds[0], "seeds": len(seeds)}
    return stored | study.get("options", {})


@dataclasses.dataclass(frozen=True)
class Study:
    """What a reproduction runs with.

    Attributes:
        preset: The reproduction's own dataclass of settings.
        options: Given or stored: `scale`, `epochs`, `seed` and `seeds`, the list `data`, and for
            those that share Table 1's runs the folder `models`.
    """

    name: str
    scale: str
    preset: Any
    seeds: list[int]
    out: Path
    devices: Devices
    options: Options

    @classmethod
    def of(
        cls, name: str, presets: Mapping[str, Any], out: Path, devices: Devices, given: Options
    ) -> "Study":
        """An option that is not given is as stored in `out`, or else as in the preset."""
        options = stored_options(out, name) | {k: v for k, v in given.items() if v is not None}
        scale = options.get("scale", SCALES[0])
        preset = presets[scale]
        stored = files.read_versioned(out / STUDY) if (out / STUDY).exists() else {}
        if stored.get("scale") == scale:  # It goes on as it began, whatever the preset is now.
            names = {field.name for field in dataclasses.fields(preset)} & stored.keys()
            preset = type(preset)(seeds=preset.seeds, **{name: stored[name] for name in names})
        if "epochs" in options:
            if not hasattr(preset, "epochs"):
                raise UsageError(f"{name} does not train in epochs. Leave `epochs` out.")
            epochs = arguments.count("epochs", options["epochs"])
            preset = dataclasses.replace(preset, epochs=epochs)
        count = arguments.count("seeds", options.get("seeds", preset.seeds), maximum=_MAX_SEEDS)
        seed = arguments.count("seed", options.get("seed", 0), minimum=0, maximum=MAX_SEED)
        return cls(name, scale, preset, list(range(seed, seed + count)), out, devices, options)

    @property
    def settings(self) -> Json:
        """As they read back from JSON."""
        preset = json.loads(json.dumps(dataclasses.asdict(self.preset)))
        return {"scale": self.scale, **{k: v for k, v in preset.items() if k != "seeds"}}

    def carry_out(self, run: Callable[["Study"], Json]) -> Numbers:
        """Calls a reproduction's `run`, and writes its numbers."""
        with Store(self.out).locked():
            self._begin()
            numbers = {
                "format_version": files.FORMAT_VERSION,
                "name": self.name,
                "settings": self.settings,
                "versions": run_folder.versions(),
                "devices": self.devices.names,
                "seeds": self.seeds,
                **run(self),
            }
            Store(self.out).write_json(self.out / NUMBERS, numbers)
            return read_numbers(self.out)

    def store(self, **options: object) -> None:
        """Keeps options for a resume, once they are known to work."""
        study = files.read_versioned(self.out / STUDY)
        Store(self.out).write_json(
            self.out / STUDY, study | {"options": study["options"] | options}
        )

    def step(self, key: str, compute: Callable[..., _Result], *args: object) -> _Result:
        """The saved result of `compute(*args)`, which is called only if there is none."""
        file = self.out / "steps" / f"{key}.json"
        return Store(self.out).step(file, functools.partial(compute, *args))

    def _begin(self) -> None:
        """Raises unless the folder is free or holds this study, which may have had other seeds."""
        file, now = self.out / STUDY, {"name": self.name, **self.settings}
        before = files.read_versioned(file) if file.exists() else now
        changes = [f"{k} was {before[k]}, now {v}" for k, v in now.items() if before.get(k, v) != v]
        if changes:
            raise UsageError(
                f"{self.out} holds a reproduction with other settings: {'; '.join(changes[:3])}. "
                "Repeat its settings, or choose another `out`."
            )
        options = before.get("options", {}) | {"seed": self.seeds[0], "seeds": len(self.seeds)}
        options["devices"] = self.devices.options
        if "models" in self.options:
            options["models"] = str(Path(self.options["models"]).resolve())
        Store(self.out).write_json(
            file, {"format_version": files.FORMAT_VERSION, **now, "options": options}
        )
