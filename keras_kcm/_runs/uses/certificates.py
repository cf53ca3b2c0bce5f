"""The certificates of a finished run."""

from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_kcm import robustness
from keras_kcm._core import digests, files
from keras_kcm._core.errors import UsageError, refusals
from keras_kcm._core.files import FORMAT_VERSION, Json
from keras_kcm._core.progress import progress, say
from keras_kcm._core.store import Store
from keras_kcm._data.dataset import Split
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm.noise import Gaussian
from keras_kcm.robustness.radii import Smoothing, largest_radius

NUMBERS, PLOT = "certificates.json", "certified-accuracy.png"
PARTIAL = "certificates-unfinished.json"
_DRAWS_PER_PART, _EXAMPLES_PER_PART = 500_000, 100


def voting_noise(folder: RunFolder, model: keras.Model, scale: float | None) -> Any:
    """A Gaussian of that scale, or else the run's. Format 2 stored views as a part of that."""
    additive = [part for part in model.noise.parts if part.additive] if model.noise else []
    if scale is None and len(additive) != 1:
        raise UsageError(
            f"{folder.path} was trained without noise, so its vote would be a poor classifier. "
            "Train with large `noise`; `keras-kcm certify` also takes one of its own."
        )
    return additive[0] if scale is None else Gaussian(scale)


def default_norm(noise: Any) -> int:
    return 2 if Smoothing.of(noise).family is Gaussian else 1


def units(test: Split) -> str:
    return "pixels in [0, 1]" if test.x.ndim == 4 else "the features' units"


def certify(
    folder: RunFolder, test: Split, partial: Path, *, noise: float | None, seed: int, **options: Any
) -> Json:
    """The certificate of every example, and certified accuracy at multiples of the noise.

    `options` are those of `robustness.certify`. What is done is kept in `partial`, and the same
    call goes on from there, to the same result.
    """
    (model, name), x = folder.named_model(), test.inputs()
    chosen = voting_noise(folder, model, noise)
    options["norm"] = options["norm"] or default_norm(chosen)
    key = digests.digest(model.get_weights(), x, chosen.get_config(), seed, options)
    stored = files.read_versioned(partial) if partial.exists() else {}
    if stored and stored["key"] != key:
        raise UsageError(
            f"{partial} holds an unfinished job with other settings: {stored['options']}. Repeat "
            "those, choose another `out`, or delete the file."
        )
    parts: list[Json] = stored.get("parts", [])
    size = (
        _EXAMPLES_PER_PART
        if options["radius"] is not None
        else max(_DRAWS_PER_PART // options["num_samples"], 1)
    )
    say(f"Resuming after {min(len(parts) * size, len(x))} examples.", bool(parts))
    with progress(len(x), "Certifying", " examples", True, len(parts) * size) as bar:
        for start in range(len(parts) * size, len(x), size):
            own_seed = int(np.random.default_rng([seed, start]).integers(2**62))
            with refusals():
                found = robustness.certify(
                    model,
                    x[start : start + size],
                    noise=chosen,
                    seed=own_seed,
                    verbose=False,
                    **options,
                )
            parts.append({k: np.asarray(v).tolist() for k, v in vars(found).items()})
            shown = options | {"examples": len(x), "noise": noise, "seed": seed}
            record = {"format_version": FORMAT_VERSION, "key": key, "options": shown}
            Store(partial.parent).write_json(partial, record | {"parts": parts})
            bar.update(len(found.labels))
    arrays = [name for name, value in parts[0].items() if isinstance(value, list)]
    joined: Json = {name: np.concatenate([part[name] for part in parts]) for name in arrays}
    found = robustness.Certificate(**parts[0] | joined)
    return _report(found, test, options["radius"], chosen) | name


def _report(found: robustness.Certificate, test: Split, radius: float | None, noise: Any) -> Json:
    radii = (
        [found.scale * multiple for multiple in (0, 0.5, 1, 2, 3)] if radius is None else [radius]
    )
    limit = largest_radius(Smoothing.of(noise), found.num_samples, found.failure_probability)
    return {
        "format_version": FORMAT_VERSION,
        **{
            k: getattr(found, k)
            for k in ("classifier", "norm", "scale", "num_samples", "failure_probability")
        },
        "units": units(test),
        "radius": radius,
        "largest_radius": limit,
        "certified_accuracy": [[r, float(found.accuracy(test.y, r))] for r in radii],
        "average_radius": found.average_radius(test.y),
        "true_labels": test.y.tolist(),
        **{name: getattr(found, name).tolist() for name in ("labels", "radii", "draws")},
    }
