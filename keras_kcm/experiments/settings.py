"""The settings of a training run. They determine its result, and a resume must repeat them."""

import dataclasses
from typing import Any

from keras_kcm._core import arguments
from keras_kcm.experiments.errors import RunError

RULES = {"erm": "ERM", "kcm": "KCM", "mixup": "Mixup", "mixup+kcm": "Mixup+KCM"}
MODELS = ("small", "resnet10", "resnet18", "resnet34", "cat_dog", "mlp")
NOISE_FAMILIES = ("gaussian", "laplace", "uniform", "epanechnikov")
OPTIMIZERS = ("adamw", "adam", "sgd")
PRECISIONS = ("float32", "mixed_bfloat16", "mixed_float16")
UNITS = ("pixels", "normalised")
LAST_EPOCHS = 10
_CHOICES = {
    "optimizer": OPTIMIZERS,
    "noise_units": UNITS,
    "noise_family": NOISE_FAMILIES,
    "mix": ("losses", "labels"),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of `keras-kcm train`. `with_defaults` fills in those left as None."""

    data: str
    rule: str = "mixup+kcm"
    model: str | None = None
    epochs: int | None = None
    seed: int = 0
    batch_size: int | None = None
    optimizer: str = "adamw"
    learning_rate: float | None = None
    weight_decay: float | None = None
    train_size: int | None = None
    validation: float = 0.0
    image_size: int | None = None
    pad: int | None = None
    flip: bool | None = None
    noise: float | None = None
    noise_units: str | None = None
    noise_family: str = "gaussian"
    num_samples: int | None = None
    gradient_samples: int | None = None
    inference_samples: int | None = None
    sampling: str = "iid"
    share_noise: bool = False
    inference: str = "fixed"
    chunk_size: int | None = None
    alpha: float = 1.0
    mix: str = "losses"
    precision: str = "float32"
    sync_batch_norm: bool = False
    keep_weights: bool = False
    # Only the reproductions set these.
    test_size: int | None = None
    mean: list[float] | None = None  # In place of the training examples' own statistics.
    std: list[float] | None = None
    mix_per_example: bool = True
    hinge: bool = False
    evaluate_every: int = 1  # The last `LAST_EPOCHS` epochs are always evaluated.
    patience: int | None = None  # Stop early, and keep the epoch of least validation loss.

    def __post_init__(self) -> None:
        at_least_one = ["epochs", "batch_size", "train_size", "image_size", "num_samples"]
        at_least_one += ["gradient_samples", "inference_samples", "chunk_size"]
        for name, value in dataclasses.asdict(self).items():
            if value is None:
                continue
            if name in (*at_least_one, "seed", "pad"):
                arguments.count(flag(name), value, minimum=int(name in at_least_one))
            elif name in ("learning_rate", "weight_decay", "noise", "alpha"):
                arguments.number(flag(name), value)
        for name, choices in _CHOICES.items():
            if getattr(self, name) is not None:
                arguments.choice(flag(name), getattr(self, name), choices)
        arguments.number("--validation", self.validation, "It is a fraction.", maximum=0.9)
        arguments.number("--seed", self.seed, maximum=2**30)

    @property
    def smooths(self) -> bool:
        return "kcm" in self.rule

    @property
    def mixes(self) -> bool:
        return "mixup" in self.rule

    def with_defaults(self, example_shape: tuple[int, ...], rows: int) -> "Settings":
        """Fills in what depends on the data."""
        images = len(example_shape) == 3
        model = self.model or ("small" if images else "mlp")
        own = model not in MODELS
        if own and (self.precision != "float32" or self.sync_batch_norm):
            raise RunError(
                "--precision and --sync-batch-norm cannot change your own model. Set them in its "
                "layers."
            )
        if self.keep_weights and not own:
            raise RunError("--keep-weights is for your own model. Give a .keras file as --model.")
        if not images and not own and model != "mlp":
            raise RunError(
                f"--model {model} needs images, but the examples have shape {example_shape}. "
                "Use --model mlp."
            )
        if not images and (self.pad or self.flip):
            raise RunError("--pad and --flip need images. Leave them out for a table.")
        sgd, augment = self.optimizer == "sgd", images and not own
        defaults: dict[str, Any] = {
            "model": model,
            "epochs": 10 if images else 100,
            "batch_size": 128 if rows >= 2000 else 32,
            "learning_rate": 0.1 if sgd else 0.005 if images or own else 0.02,
            "weight_decay": 1e-4 if sgd else 0.05 if images and self.optimizer == "adamw" else 0.0,
            "pad": min(example_shape[:2]) // (16 if model == "small" else 8) if augment else 0,
            "flip": augment and example_shape[-1] == 3,  # Grey images are often of characters.
            "noise": 0.01 if images else 0.1,
            "noise_units": "normalised" if self.noise is None else "pixels",
            "num_samples": 2 if self.sampling == "antithetic" else 1 if images else 16,
        }
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset)


def flag(name: str) -> str:
    """The command-line option of a field."""
    return "--" + name.replace("_", "-")
