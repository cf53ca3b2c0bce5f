"""Both bounds on the robust accuracy of a run's vote: an attack's, and the certificate's."""

from collections.abc import Sequence

import numpy as np

from keras_kcm import robustness
from keras_kcm._core.errors import UsageError, refusals
from keras_kcm._core.files import FORMAT_VERSION, Json
from keras_kcm._core.types import Config
from keras_kcm._data.dataset import Split
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.uses import certificates

NUMBERS, PLOT = "vote-attack.json", "vote-attack.png"


def attack(
    folder: RunFolder,
    test: Split,
    radii: Sequence[float] | None,
    *,
    steps: int,
    eot_samples: int,
    num_samples: int,
    seed: int,
) -> Json:
    """An example is lost once the vote is shown to be another class; abstaining shows nothing."""
    (model, name), x = folder.named_model(), test.inputs()
    voting: Config = {"noise": certificates.voting_noise(folder, model, None), "seed": seed}
    if certificates.default_norm(voting["noise"]) != 2:
        raise UsageError(f"The attack is in L2, and the noise of {folder.path} certifies L1 alone.")
    with refusals():
        proved = robustness.certify(model, x, num_samples=num_samples, **voting)
    radii = sorted(set(radii or [proved.scale * multiple for multiple in (0.5, 1, 2, 3)]))
    labels = robustness.predict(model, x, num_samples=num_samples, **voting)
    standing = (labels == test.y) | (labels < 0)
    bounds, contradictions = [[0.0, float(standing.mean())]], 0
    options: Config = {"norm": 2, "clip": (0, 1) if x.ndim == 4 else None, "steps": steps}
    options |= {"vote": True, "eot_samples": eot_samples}
    for radius in radii:
        if (rows := np.flatnonzero(standing)).size:
            moved = robustness.pgd(model, x[rows], test.y[rows], radius, **options, **voting)
            fresh: Config = voting | {"seed": seed + len(bounds)}
            labels = robustness.predict(model, moved, num_samples=num_samples, **fresh)
            lost = rows[(labels >= 0) & (labels != test.y[rows])]
            standing[lost] = False
            contradictions += int(np.sum(proved.radii[lost] > radius))
        bounds.append([radius, float(standing.mean())])
    return {
        "format_version": FORMAT_VERSION,
        **name,
        **{
            key: getattr(proved, key)
            for key in ("norm", "scale", "num_samples", "failure_probability")
        },
        "units": certificates.units(test),
        "steps": steps,
        "eot_samples": eot_samples,
        "attacked_accuracy": bounds,
        "certified_accuracy": [[r, float(proved.accuracy(test.y, r))] for r, _ in bounds],
        "contradictions": contradictions,
        "true_labels": test.y.tolist(),
        "labels": proved.labels.tolist(),
        "radii": proved.radii.tolist(),
    }
