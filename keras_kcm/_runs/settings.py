"""The settings of a training run. They determine its result, and a resume keeps them."""

import dataclasses
from typing import Any

from keras_kcm._core.errors import UsageError
from keras_kcm._data.arrays import CHANNELS
from keras_kcm._reports.rows import RULES
from keras_kcm._runs.options import Option, Options, option
from keras_kcm.noise.sampling import SCHEMES

MODELS = ("small", "quick", "quick_large", "resnet10", "resnet18", "resnet34", "cat_dog", "mlp")
FROM_PYTHON = "your own"  # In place of a name, for a model that `kcm.compare` was given.
UNITS = ("pixels", "normalised")
MAX_SEED = 2**30
DATA, TRAINING = "data", "training"
SMOOTHING, MIXING = "smoothing, for the rules with KCM", "mixing, for the rules with Mixup"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Every option of a run, with its value. `defaults.resolve` fills in those not given."""

    data: str = option(
        str,
        DATA,
        "digits, moons, a TFDS name, an .npz file or a folder of images by class",
        default="digits",
    )
    train_split: str | None = option(
        str, DATA, "the subfolder or TFDS split to train on; . is the folder itself", default=None
    )
    test_split: str | None = option(str, DATA, "the one to test on", default=None)
    channels: str | None = option(
        CHANNELS, DATA, "their axis in an .npz, if its shape leaves that open", default=None
    )
    image_size: int | None = option(
        int,
        DATA,
        "resize a folder's or a TFDS set's images to N x N (folders: 32, or a backbone's own)",
        default=None,
        minimum=1,
    )
    train_size: int | None = option(
        int, DATA, "use only N training examples, of every class", default=None, minimum=1
    )
    validation: float = option(float, DATA, "hold out this fraction", default=0.0, maximum=0.9)
    pad: int = option(
        int,
        DATA,
        "pad by N and crop at random (at 32 pixels: 2 for small and the quick ones, else 4)",
        in_python=True,
    )
    flip: bool = option(
        bool,
        DATA,
        "mirror at random (on for CIFAR, some TFDS photographs, and with views)",
        in_python=True,
    )

    rule: str = option(
        tuple(RULES),
        TRAINING,
        "with quick, a backbone or consistency, only what the other options ask for",
        default="mixup+kcm",
    )
    views: bool = option(
        bool, TRAINING, "serve the mean of six mirrored and shifted views", default=False
    )
    model: str = option(
        str,
        TRAINING,
        f"{', '.join(MODELS)}, a .keras file, or a pretrained KerasHub backbone: hf://OWNER/NAME, "
        "a preset or its folder (default: small; tables mlp)",
    )
    keep_weights: bool = option(
        bool, TRAINING, "start from a .keras file's weights (default), or not", before=False
    )
    pixel_max: str | None = option(
        ("1", "255"),
        TRAINING,
        "the value that a .keras file's model takes as white; needed if it rescales",
        default=None,
        before="1",
    )
    epochs: int = option(
        int,
        TRAINING,
        "default: 10 for images, 20 for quick, 12 for quick_large, 100 for tables",
    )
    unfreeze_epochs: int = option(
        int, TRAINING, "after the head's epochs, also train a pretrained backbone", default=0
    )
    seed: int = option(int, TRAINING, default=0, maximum=MAX_SEED)
    batch_size: int = option(
        int,
        TRAINING,
        "over all replicas (default: 128; quick 256; 32 below 2,000 examples)",
        minimum=1,
        in_python=True,
    )
    optimizer: str = option(
        ("adamw", "adam", "sgd", "muon"),
        TRAINING,
        "adamw follows a cosine; sgd is the paper's; muon is quick's",
        default="adamw",
        in_python=True,
    )
    learning_rate: float = option(
        float,
        TRAINING,
        "the peak rate (default: 0.005; tables 0.02; sgd 0.1; muon 0.08; a backbone's head 0.002)",
        in_python=True,
    )
    weight_decay: float = option(
        float, TRAINING, "default: 0.05; tables 0; sgd 0.0001", in_python=True
    )
    label_smoothing: float = option(
        float, TRAINING, "quick 0.1, quick_large 0.2", default=0.0, maximum=1
    )
    precision: str = option(
        ("float32", "mixed_bfloat16", "mixed_float16"),
        TRAINING,
        "of training; the saved model is float32",
        default="float32",
    )
    sync_batch_norm: bool = option(
        bool, TRAINING, "pool batch statistics over the replicas", default=False
    )

    noise: float = option(
        float, SMOOTHING, "the bandwidth h (default: 0.01 normalised; tables 0.1 normalised)"
    )
    noise_units: str = option(
        UNITS,
        SMOOTHING,
        "of a given noise: pixels in [0, 1] (default) or normalised",
        in_python=True,
    )
    noise_family: str = option(
        ("gaussian", "laplace", "uniform", "epanechnikov"),
        SMOOTHING,
        default="gaussian",
        in_python=True,
    )
    num_samples: int = option(
        int, SMOOTHING, "draws per step (default: 1; tables 16; consistency 2)", minimum=1
    )
    consistency: float = option(
        float,
        SMOOTHING,
        "the weight of the objective that trains for a certificate; try 10, with a noise of 0.25",
        default=0.0,
        in_python=True,
    )
    gradient_samples: int | None = option(
        int,
        SMOOTHING,
        "back-propagate through only N of them",
        default=None,
        minimum=1,
        in_python=True,
    )
    inference_samples: int | None = option(
        int,
        SMOOTHING,
        "draws at inference (default: those per step, made even)",
        default=None,
        minimum=1,
        in_python=True,
    )
    sampling: str = option(SCHEMES, SMOOTHING, default="iid", in_python=True)
    share_noise: bool = option(
        bool, SMOOTHING, "one set of draws for the whole batch", default=False, in_python=True
    )
    inference: str = option(
        ("fixed", "random", "none"),
        SMOOTHING,
        "stored offsets, fresh draws, or noise in training alone",
        default="fixed",
        in_python=True,
    )
    chunk_size: int | None = option(
        int,
        SMOOTHING,
        "draws per pass where no gradient is needed",
        default=None,
        minimum=1,
        in_python=True,
    )

    alpha: float = option(float, MIXING, "the Beta distribution's parameter", default=1.0)
    mix: str = option(
        ("auto", "losses", "labels"),
        MIXING,
        "what is blended; auto goes by the labels and the loss",
        default="auto",
        in_python=True,
    )

    # Configs of what a comparison's candidate brings: a noise before `noise`, and a mixing layer.
    custom_noise: Any = option(object, default=None)  # noqa: RUF009
    custom_mixup: Any = option(object, default=None)  # noqa: RUF009
    inference_only: bool = option(bool, default=False)  # That noise does not act in training.
    early_exit: float | None = option(float, default=None, maximum=1)
    outputs: Any = option(object, default=None)  # noqa: RUF009
    at: str | None = option(str, default=None)
    test_size: int | None = option(int, default=None, minimum=1)
    # In place of the training examples' own statistics.
    mean: list[float] | None = option(list, default=None)  # noqa: RUF009
    std: list[float] | None = option(list, default=None)  # noqa: RUF009
    mix_per_example: bool = option(bool, default=True)
    hinge: bool = option(bool, default=False)
    evaluate_every: int = option(int, default=1, minimum=1)
    # That many epochs at the end are always evaluated.
    last_epochs: int = option(int, default=10, minimum=1)
    # Stop early, and keep the epoch of least validation loss.
    patience: int | None = option(int, default=None, minimum=1)
    # How `pad` and `flip` act: see `pipeline.batches`.
    reflect: bool = option(bool, default=False)
    alternate: bool = option(bool, default=False)
    # Without it, `train_size` takes the first rows whatever their classes.
    every_class: bool = option(bool, default=True, before=False)
    # Without it, a held-out share may have copies of training rows.
    copies_together: bool = option(bool, default=True, before=False)

    @property
    def all_epochs(self) -> int:
        return self.epochs + self.unfreeze_epochs

    @property
    def smooths(self) -> bool:
        return "kcm" in self.rule

    @property
    def mixes(self) -> bool:
        return "mixup" in self.rule


_FIELDS = dataclasses.fields(Settings)
OPTIONS: dict[str, Option] = {field.name: field.metadata[Option] for field in _FIELDS}
DEFAULTS: Options = {f.name: f.default for f in _FIELDS if f.default is not dataclasses.MISSING}
# They say where the examples are. A resume compares the examples themselves.
READING = ("data", "train_split", "test_split", "channels")
# These differ between the runs of a comparison.
VARIED = {"rule", "seed", "noise", "num_samples", "alpha", "custom_noise", "custom_mixup"}
VARIED |= {"inference_only", "early_exit", "outputs"}
# The others are the recipe's, or say how a command reads its data.
OF_ANY_FIT = {*VARIED, "data", "model", "epochs", "batch_size", "keep_weights", "validation", "at"}
OF_ANY_FIT |= {
    "copies_together",
    *(k for k, o in OPTIONS.items() if o.group in (SMOOTHING, MIXING)),
}


def checked(options: Options) -> Options:
    """Those that are not None, as they are stored. Raises if one is out of range."""
    return {k: OPTIONS[k].check(k, value) for k, value in options.items() if value is not None}


def as_stored(settings: Options) -> Options:
    """What a stored run was trained with, also for the options that it does not list."""
    before = {name: option.before for name, option in OPTIONS.items() if option.before is not None}
    if unknown := settings.keys() - OPTIONS.keys():
        raise UsageError(f"The stored run has the option {min(unknown)}. Upgrade keras-kcm.")
    return DEFAULTS | before | settings


def is_a_preset(model: str | None) -> bool:
    """Whether that names a pretrained backbone."""
    return model not in (*MODELS, FROM_PYTHON, None) and not str(model).lower().endswith(".keras")
