"""The certificates of a finished run."""

from keras_kcm import robustness
from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import FORMAT_VERSION, Json
from keras_kcm._data.dataset import Split
from keras_kcm._runs.run_folder import RunFolder
from keras_kcm.noise import Gaussian

NUMBERS, PLOT = "certificates.json", "certified-accuracy.png"


def certify(
    folder: RunFolder,
    test: Split,
    noise: float | None,
    *,
    num_samples: int,
    failure_probability: float,
    seed: int,
) -> Json:
    """The certificate of every example, and certified accuracy at multiples of the noise."""
    model, x = folder.load_model(), test.inputs()
    # The base votes, without the views that only the served model has.
    trained_with = [part for part in model.noise.parts if part.additive] if model.noise else []
    if noise is None and [type(part) for part in trained_with] != [Gaussian]:
        raise UsageError(
            f"{folder.path} was trained without Gaussian noise. Give a Gaussian scale as `noise`."
        )
    with folder.blaming_its_model():
        found = robustness.certify(
            model,
            x,
            noise=trained_with[0] if noise is None else noise,
            num_samples=num_samples,
            failure_probability=failure_probability,
            seed=seed,
        )
    radii = [found.scale * multiple for multiple in (0, 0.5, 1, 2, 3)]
    return {
        "format_version": FORMAT_VERSION,
        "classifier": found.classifier,
        "units": "pixels in [0, 1]" if x.ndim == 4 else "the features' units",
        "scale": found.scale,
        "num_samples": found.num_samples,
        "failure_probability": found.failure_probability,
        "certified_accuracy": [[radius, float(found.accuracy(test.y, radius))] for radius in radii],
        "true_labels": test.y.tolist(),
        "labels": found.labels.tolist(),
        "radii": found.radii.tolist(),
    }
