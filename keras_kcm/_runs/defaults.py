"""The settings that a user leaves open, which depend on the network and the data."""

from keras_kcm._core.errors import UsageError
from keras_kcm._runs.options import Options
from keras_kcm._runs.settings import (
    DEFAULTS,
    MIXING,
    MODELS,
    OPTIONS,
    SMOOTHING,
    Settings,
    checked,
    is_a_preset,
)

HEAD_RATE = 0.002  # On a pretrained backbone.
# The recipes of the quick networks, chosen on validation images of CIFAR-10.
_QUICK: Options = {"epochs": 20, "optimizer": "muon", "label_smoothing": 0.1}
_QUICK |= {"reflect": True, "alternate": True}
_RECIPES = {"quick": _QUICK, "quick_large": _QUICK | {"epochs": 12, "label_smoothing": 0.2}}


def default_rule(options: Options) -> str:
    """With `quick`, a backbone or `consistency`, a run smooths and mixes only if it is asked."""
    model = options.get("model")
    if not (model in _RECIPES or is_a_preset(model) or options.get("consistency")):
        return DEFAULTS["rule"]
    asked = {OPTIONS[name].group for name in options}
    return "+".join(["mixup"] * (MIXING in asked) + ["kcm"] * (SMOOTHING in asked)) or "erm"


def resolve(
    options: Options, example_shape: tuple[int, ...], rows: int, mirrors: bool = False
) -> Settings:
    """Fills in the defaults, some of which depend on the data."""
    options = checked(options)
    recipe = _RECIPES.get(options.get("model", ""), {})
    given = DEFAULTS | recipe | options
    images = len(example_shape) == 3
    model = given.get("model", "small" if images else "mlp")
    own, is_preset = model not in MODELS, is_a_preset(model)
    if own and (given["precision"] != "float32" or given["sync_batch_norm"]):
        raise UsageError(
            "`precision` and `sync_batch_norm` are for the built-in networks. Leave them out"
            + ("." if is_preset else ", and set them in your own model.")
        )
    if given["unfreeze_epochs"] and not is_preset:
        raise UsageError("`unfreeze_epochs` is for a pretrained backbone. Give one as `model`.")
    if is_preset and (given.get("keep_weights") is False or given["pixel_max"] == "255"):
        name = "pixel_max" if given["pixel_max"] == "255" else "keep_weights=False"
        raise UsageError(f"{model} brings its weights and its preprocessing. Leave `{name}` out.")
    if not own and (given.get("keep_weights") or given["pixel_max"] == "255"):
        name = "keep_weights" if given.get("keep_weights") else "pixel_max"
        raise UsageError(f"`{name}` is for your own model. Give a .keras file as `model`.")
    if not images and not own and model != "mlp":
        raise UsageError(
            f"`model={model}` needs images, but the examples have shape {example_shape}. "
            "Use `model=mlp`."
        )
    for_images = {name: given.get(name) for name in ("pad", "flip", "views")}
    for name in filter(for_images.get, for_images) if not images else ():
        raise UsageError(f"`{name}` needs images. Leave it out for a table.")
    if not images and given["pixel_max"] == "255":
        raise UsageError("`pixel_max` needs images. Leave it out for a table.")
    if given["views"] and given.get("flip") is False:
        raise UsageError("`views` include mirrors, which training must then see. Leave `flip` on.")
    optimizer, augment = given["optimizer"], images and not own
    if optimizer == "muon" and (own or model == "mlp"):
        raise UsageError("`optimizer=muon` is for the built-in convnets. Use `optimizer=adamw`.")
    sgd, is_small = optimizer == "sgd", model == "small" or bool(recipe)
    rate = {"sgd": 0.1, "muon": 0.08}.get(optimizer, 0.005 if images or own else 0.02)
    if (
        given["consistency"]
        and "noise" not in options
        and options.get("rule") in (None, "kcm", "mixup+kcm")
    ):
        raise UsageError("`consistency` is for large noise. Give that too, such as `noise=0.25`.")
    in_pairs = given["sampling"] == "antithetic" or given["consistency"]
    defaults: Options = {
        "model": model,
        "keep_weights": own,
        "rule": default_rule(options),
        "epochs": 10 if images else 100,
        "batch_size": 32 if rows < 2000 else 256 if recipe else 128,
        "learning_rate": HEAD_RATE if is_preset else rate,
        "weight_decay": 1e-4 if sgd else 0.05 if images and optimizer != "adam" else 0.0,
        "pad": min(example_shape[:2]) // (16 if is_small else 8) if augment else 0,
        "flip": given["views"] or ((augment or is_preset) and mirrors),
        "pixel_max": "1",
        "noise": 0.01 if images else 0.1,
        "noise_units": "pixels" if "noise" in options else "normalised",
        "num_samples": 2 if in_pairs else 1 if images else 16,
    }
    return _checked_pad(Settings(**(defaults | recipe | options)), example_shape)


def _checked_pad(settings: Settings, example_shape: tuple[int, ...]) -> Settings:
    if settings.reflect and settings.pad >= (side := min(example_shape[:2])):
        raise UsageError(f"`pad` reflects the image, so it must be below its side, {side}.")
    return settings
