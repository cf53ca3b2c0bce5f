"""The certified classifier as a SavedModel."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._adapters.agreement import require_agreement
from keras_kcm._adapters.portable import for_a_cpu, load_on_cpu
from keras_kcm._adapters.signature import signature
from keras_kcm._adapters.unwrap import base_and_noise
from keras_kcm._core import arguments
from keras_kcm._core.errors import UsageError
from keras_kcm._core.export_mode import exporting
from keras_kcm._core.keras_internals import saved_root
from keras_kcm._core.staging import staged
from keras_kcm._core.types import Specs, Tensors
from keras_kcm.robustness.radii import clopper_pearson, norm_name
from keras_kcm.robustness.voting import ABSTAIN, Voter

_MAX_SAMPLES = 1_000_000  # The export holds a radius for each number of votes.


def export_vote(
    model: keras.Model,
    path: str | os.PathLike[str],
    num_samples: int = 1000,
    *,
    noise: Any = None,
    norm: int = 2,
    selection_samples: int = 100,
    failure_probability: float = 0.001,
    batch_size: int | None = None,
    input_signature: Specs = None,
    class_names: Sequence[str] | None = None,
    from_logits: bool | None = None,
    output: str | int | None = None,
    examples: Tensors = None,
    verbose: bool = True,
) -> None:
    """Writes `certify` as a SavedModel that needs only TensorFlow.

    Its `serving_default` takes a batch of floats and returns `label`, an int64 that is -1 where it
    abstains, `radius` and that radius's `norm`. It also abstains on an input with NaN or infinity.
    The noise is fresh at every call and in every process, whatever seeds are set, since noise that
    is known can be attacked. Memory depends on `batch_size`, and not on `num_samples`.

    Args:
        model: A built Keras classifier. Of a `KCM`, the base is what votes; wrap a loaded
            SavedModel in one.
        path: A local folder. Nothing but an earlier export is replaced.
        num_samples: Estimation draws for each example, up to a million.
        input_signature: A `tf.TensorSpec` with the shape of a batch. Default: the model's input.
        class_names: One for each class. The result then has `class_name` too, empty for -1.
        examples: A batch of inputs on which to compare the export's scores and votes with the
            model's, before it is moved to `path`. Default: made-up ones.
        verbose: Print one line when done.

    The other arguments are those of `certify`.
    """
    arguments.count("num_samples", num_samples, maximum=_MAX_SAMPLES)
    arguments.counts(selection_samples=selection_samples)
    arguments.failure_probability(failure_probability)
    (nested, *_) = specs = signature(model, input_signature)
    flat = tf.nest.flatten(specs)
    if len(flat) != 1 or not flat[0].shape[1:].is_fully_defined():
        raise UsageError(
            f"The vote takes one input, but the model takes {flat}. Join the "
            "quantities into one, and hold any other input constant inside the model."
            if len(flat) != 1
            else f"The vote needs the shape of {flat[0]}. State that shape in `input_signature`."
        )
    rng = np.random.default_rng(0)
    probe = tf.nest.map_structure(lambda spec: rng.random((8, *spec.shape[1:]), "float32"), nested)
    options: dict[str, Any] = {
        "batch_size": batch_size,
        "from_logits": from_logits,
        "output": output,
    }
    with for_a_cpu(model):
        voter = Voter(model, probe, noise, norm, **options)
        radii = _radii(voter, num_samples, failure_probability)
        with voter.predictor.running(rng):
            if voter.predictor.is_random:
                raise UsageError(
                    f"'{base_and_noise(model)[0].name}' draws random numbers at inference, from a "
                    "seed that would be stored and so be known. Export a deterministic base."
                )
            names = _checked_names(class_names, voter.predictor.num_classes)
        spec = tf.TensorSpec((None, *flat[0].shape[1:]), voter.predictor.dtype, flat[0].name or "x")
        # One graph of the loop serves both rounds of the vote, and the check.
        counts = tf.TensorSpec([None], tf.int64), tf.TensorSpec([2], tf.int32)
        tally = tf.function(voter.tally, [voter.predictor.spec, *counts], autograph=False)
        serve = _serving(tally, spec, selection_samples, radii, int(norm_name(norm)[1]), names)
        with staged(path) as scratch:
            with exporting():
                archive = keras.export.ExportArchive()
                archive.track(model)
                archive.add_endpoint("serve", serve, [spec])
                trial = tf.function(lambda x: _trial(voter, tally, x), [spec], autograph=False)
                saved_root(archive).trial, traced = trial, trial.get_concrete_function()
                archive.write_out(str(scratch), verbose=False)
            loaded, eager = load_on_cpu(scratch), functools.partial(_trial, voter, voter.tally)
            require_agreement(model, traced, loaded.trial, examples, function=eager)
    if verbose:
        print(f"Exported the vote of '{model.name}' to '{path}'.")


def _radii(voter: Voter, num_samples: int, failure_probability: float) -> np.ndarray:
    """The radius for each number of votes."""
    bounds = clopper_pearson(np.arange(num_samples + 1), num_samples, failure_probability)
    # Rounding to float32 must not enlarge a radius.
    radii = np.nextafter(voter.smoothing.radius(bounds).astype("float32"), np.float32(0))
    if not radii[-1]:
        raise UsageError(f"With {num_samples} draws it would always abstain. Raise `num_samples`.")
    return radii


def _trial(voter: Voter, tally: Callable[..., tf.Tensor], x: tf.Tensor) -> dict[str, tf.Tensor]:
    """What an export is checked by, since its vote is slow and cannot be repeated."""
    rows, seed = _rows(x), tf.constant([0, 0])
    scores = voter.predictor.outputs(voter.noisy(rows, seed))
    return {"scores": scores, "votes": tally(rows, _ends(rows, 2), seed)}


def _rows(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [-1, x.shape[1:].num_elements()])


def _ends(rows: tf.Tensor, draws: int) -> tf.Tensor:
    return draws * (1 + tf.range(tf.shape(rows, tf.int64)[0]))


def _checked_names(class_names: Sequence[str] | None, count: int) -> list[str]:
    if class_names is None:
        return []
    if isinstance(class_names, str) or len(class_names) != count:
        raise UsageError(f"`class_names` must name the {count} classes, got {class_names!r}.")
    return list(map(str, class_names))


def _serving(
    tally: Callable[..., tf.Tensor],
    spec: tf.TensorSpec,
    selection_samples: int,
    radii: np.ndarray,
    norm: int,
    names: list[str],
) -> Any:
    def serve(x: tf.Tensor) -> dict[str, tf.Tensor]:
        # Other shapes could otherwise be cut into rows that are no one's examples.
        rows = _rows(tf.ensure_shape(x, spec.shape))

        def votes(draws: int) -> tf.Tensor:
            # The one random operation that no seed reaches.
            seed = tf.raw_ops.NonDeterministicInts(shape=[2], dtype=tf.int32)
            return tally(rows, _ends(rows, draws), seed)

        selected = tf.argmax(votes(selection_samples), 1)
        radius = tf.gather(radii, tf.gather(votes(len(radii) - 1), selected, batch_dims=1))
        radius = tf.where(tf.reduce_all(tf.math.is_finite(rows), 1), radius, 0.0)
        label = tf.where(radius > 0, selected, np.int64(ABSTAIN))
        named = {"class_name": tf.gather(["", *names], label + 1)} if names else {}
        return {"label": label, "radius": radius, "norm": tf.fill(tf.shape(label), norm), **named}

    return serve
