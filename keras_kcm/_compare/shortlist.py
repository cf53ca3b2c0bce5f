"""The candidates of a search: those that the user lists, and a short list for what is left open."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_kcm._compare.candidates import Candidate
from keras_kcm._core import arguments
from keras_kcm._core.errors import UsageError, refusals
from keras_kcm._core.files import Json
from keras_kcm._data.inputs import Inputs
from keras_kcm._runs.options import Options
from keras_kcm.layers import CutMix, Mixup
from keras_kcm.noise import Compose, Flip, Noise, Resize, Shift
from keras_kcm.noise import config as noise_config

# In standard deviations of the input. The middle one is also tried together with the others.
_ON_IMAGES, _ON_FEATURES = (0.05, 0.2, 0.5), (0.03, 0.1, 0.3)
_AFTER_A_LAYER = (0.02, 0.1, 0.5)  # In its own units, since its spread changes as it trains.
# For maps. A network does best near the sizes that it was trained at, which nothing here knows.
_SIZES = ((0.75, 1, 1.25), (0.5, 0.75, 1), (1, 1.25, 1.5))
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)
_MAX_RUNS = 10_000


def stored_form(
    noise: Any,
    inference_noise: Any,
    num_samples: Any,
    alpha: Any,
    early_exit: Any,
    width: int | None,
) -> Options:
    """The arguments of `kcm.compare` as lists of numbers and configs.

    `width` is the number of features or channels, if the input is one array.
    """
    for name, given in ("noise", noise), ("inference_noise", inference_noise):
        if getattr(given, "ndim", 0) == 1 and len(given) == width != 1:
            raise UsageError(
                f"`{name}` is an array of {len(given)}, which could be that many settings or a "
                f"scale for each feature. Pass `list({name})` for the first, and `[{name}]` for "
                "the second."
            )
    noises, served, counts, alphas = map(_entries, (noise, inference_noise, num_samples, alpha))
    mixers = [_mixer(entry) for entry in noises or () if isinstance(entry, Mixup)]
    return {
        "noise": noises and [_noise(entry) for entry in noises if not isinstance(entry, Mixup)],
        "inference_noise": served and list(map(_noise, served)),
        "num_samples": counts,
        "early_exit": _entries(early_exit),
        "alpha": alphas and [_mixer(entry) for entry in alphas],
        "mixers": mixers if noises else None,
    }


def _entries(value: Any) -> list[Any] | None:
    if value is None:
        return None
    is_list = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0
    return list(value) if is_list else [value]


def _noise(entry: Any) -> Any:
    if entry is None or arguments.is_real(entry):
        return 0 if entry is None else entry
    is_scales = not isinstance(entry, Mapping) and all(
        map(arguments.is_real, keras.tree.flatten(entry))
    )
    with refusals():
        given = np.asarray(entry) if is_scales or hasattr(entry, "to_numpy") else entry
        return noise_config.serialize(noise_config.as_noises(given)) or 0


def _mixer(entry: Any) -> Any:
    if not isinstance(entry, Mixup):
        return entry
    config = keras.saving.serialize_keras_object(entry)
    config["config"] = {
        k: v for k, v in config["config"].items() if k not in ("name", "dtype", "seed")
    }
    return {key: config[key] for key in ("module", "class_name", "config", "registered_name")}


def candidates(
    options: Options, inputs: Inputs, suits: Callable[[Candidate], bool]
) -> list[Candidate]:
    """ERM, the noises, the mixers and their combinations. A default must pass `suits`."""
    noises, alphas = options.get("noise"), options.get("alpha")
    served, is_plain = _at_inference(options, inputs, suits), noises is None and alphas is None
    if options.get("early_exit") and not served:
        raise UsageError("`early_exit` has no draws to skip. Give views as `inference_noise`.")
    # Of equally good settings the first is chosen, so the cheaper ones go first.
    thresholds = [*sorted(set(options.get("early_exit", ()))), None]
    served = [dataclasses.replace(entry, early_exit=p) for entry in served for p in thresholds]
    if not options["epochs"]:
        return _listed(served)
    if noises is None:
        smoothings, combined = _default_noises(options, inputs)
    else:
        smoothings = combined = _smoothings(noises, options)
    mixers = _mixers([1.0] if alphas is None else alphas)
    alone = _mixers(options.get("mixers", []))
    if is_plain and inputs.has_images and not options.get("at"):
        alone = _mixers([_mixer(CutMix(1.0))])

    counts = sorted(set(options["num_samples"]))
    total = (
        1
        + len(counts) * (len(smoothings) + len(combined) * len(mixers))
        + len(mixers + alone + served)
    )
    check_size(total, options["seeds"])
    smoothings, combined = (
        [dataclasses.replace(entry, num_samples=count) for entry in entries for count in counts]
        for entries in (smoothings, combined)
    )
    if noises is None:
        smoothings = [entry for entry in smoothings if not entry.custom_noise or suits(entry)]
    if alphas is None:
        mixers = list(filter(suits, mixers))
    alone = list(filter(suits, alone)) if is_plain else alone
    both = [
        dataclasses.replace(entry, alpha=mixer.alpha, custom_mixup=mixer.custom_mixup)
        for entry in combined
        for mixer in mixers
    ]
    return _listed([*served, *smoothings, *mixers, *alone, *both])


def _listed(others: list[Candidate]) -> list[Candidate]:
    if not others:
        raise UsageError("There is nothing to compare with ERM. Give `noise` or `alpha` above 0.")
    return list({c.folder_name: c for c in (Candidate(), *others)}.values())


def _smoothings(noises: list[Any], options: Options) -> list[Candidate]:
    units = options["noise_units"]
    numbers = sorted({entry for entry in noises if arguments.is_real(entry)} - {0})
    added = [Candidate(arguments.number("noise", number), noise_units=units) for number in numbers]
    return added + [_of(e, options) for e in noises if not arguments.is_real(e)]


def _of(config: Any, options: Options) -> Candidate:
    """`outputs` concerns views alone, and stating it later leaves the other runs as they are."""
    candidate = Candidate(custom_noise=config)
    return dataclasses.replace(
        candidate, outputs=options.get("outputs") if candidate.num_views else None
    )


def _at_inference(
    options: Options, inputs: Inputs, suits: Callable[[Candidate], bool]
) -> list[Candidate]:
    """Those that take ERM's weights. With `epochs=0`, every noise does."""
    noises = [*options.get("inference_noise", ())]
    noises += [] if options["epochs"] else options.get("noise", ())
    is_default = not options.keys() & {"noise", "inference_noise"}
    entries = _smoothings(noises, options)

    def served(entry: Candidate, n: int = 1) -> Candidate:
        count = entry.num_views if n <= entry.num_views else n + n % 2  # Others come in pairs.
        return dataclasses.replace(entry, num_samples=count, inference_only=True)

    if is_default:
        entries = _views(options, inputs, with_flip_alone=not options["epochs"])
        if entries and _has_maps(options):
            entries += _with_sizes(options, inputs, lambda entry: suits(served(entry)))
        entries = entries or ([] if options["epochs"] else _default_noises(options, inputs)[0])
    check_size(len(entries) * len(options["num_samples"]), options["seeds"])
    found = [served(entry, n) for entry in entries for n in sorted(options["num_samples"])]
    if not is_default:
        return found
    # With nothing else to try, they stay, and the refusal says what the model lacks.
    return list(filter(suits, found)) or found * (not options["epochs"])


def check_size(settings: int, seeds: int) -> None:
    if settings * seeds > _MAX_RUNS:
        raise UsageError(
            f"That is {settings * seeds:,} runs, above the limit of {_MAX_RUNS:,}. Try fewer "
            "values or seeds."
        )


def _mixers(entries: list[Any]) -> list[Candidate]:
    numbers = sorted({entry for entry in entries if arguments.is_real(entry)} - {0})
    configs: list[Json] = [entry for entry in entries if not arguments.is_real(entry)]
    layers = [Candidate(alpha=c["config"]["alpha"], custom_mixup=c) for c in configs]
    return [Candidate(alpha=number) for number in numbers] + [c for c in layers if c.alpha]


def _default_noises(options: Options, inputs: Inputs) -> tuple[list[Candidate], list[Candidate]]:
    """All of them, and the one to combine with mixing."""
    scales = _ON_IMAGES if inputs.has_images else _ON_FEATURES
    scales = _AFTER_A_LAYER if options.get("at") else scales
    additive = [Candidate(scale, noise_units=options["noise_units"]) for scale in scales]
    moved = _views(options, inputs)
    middle = {"noise": scales[1], "noise_units": options["noise_units"]}
    with_noise = [dataclasses.replace(entry, **middle) for entry in moved[-1:]]
    return [*additive, *moved, *with_noise], additive[1:2]


def _views(options: Options, inputs: Inputs, with_flip_alone: bool = False) -> list[Candidate]:
    is_one_image = len(inputs.each) == 1 and inputs.has_images
    if not is_one_image or options.get("at") or options.get("views"):
        return []
    shifted, flipped = Shift(1, _layout(inputs)), Flip(_layout(inputs))
    # Where nothing says whether a mirror keeps the class, the validation examples will.
    mirrors = options.get("mirrors")
    mirrored: list[Noise] = [*[flipped] * with_flip_alone, Compose(flipped, shifted)]
    views = [*[shifted] * (not mirrors), *mirrored * (mirrors is not False)]
    # A shift would not suit every stride and loss of a map.
    views = [flipped] if _has_maps(options) else views
    return [_of(noise_config.serialize(view), options) for view in views]


def _with_sizes(
    options: Options, inputs: Inputs, suits: Callable[[Candidate], bool]
) -> list[Candidate]:
    """Each set of sizes with the mirror, and the first without, if the base takes any size."""

    def sized(multiple: int) -> list[Candidate]:
        layout = _layout(inputs)
        sizes = [Resize(*factors, multiple=multiple, data_format=layout) for factors in _SIZES]
        views = [sizes[0], *(Compose(Flip(layout), resize) for resize in sizes)]
        return [_of(noise_config.serialize(view), options) for view in views]

    return next((found for found in map(sized, _MULTIPLES) if all(map(suits, found))), [])


def _has_maps(options: Options) -> bool:
    return "aligned" in keras.tree.flatten(options.get("outputs"))


def _layout(inputs: Inputs) -> str:
    return "channels_first" if inputs.quantities[0].channel_axis == 1 else "channels_last"
