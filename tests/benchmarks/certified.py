"""A run's certificates: early stopping against ART's `certify`, and the export against ours.

    python -m tests.benchmarks.certified RUN [--radius 0.25] [--examples 24] [--num-samples 100000]

RUN was trained with Gaussian noise on images.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from art.estimators.certification.randomized_smoothing import TensorFlowV2RandomizedSmoothing

from keras_kcm import robustness
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.reading import held_out_examples
from tests.benchmarks.robustness import timed
from tests.robustness import vote_client


def against_art(model, x, y, radius, cap):
    ours, seconds = timed(robustness.certify, model, x, radius=radius, num_samples=cap, seed=0)
    print(
        f"Ours: {ours.accuracy(y, radius):.1%} at {radius} in {seconds:.1f} s, with "
        f"{ours.draws.mean():,.0f} draws on average."
    )
    forward = tf.function(lambda batch: model.base(batch, training=False), reduce_retracing=True)
    peer = TensorFlowV2RandomizedSmoothing(
        lambda batch, training=False: forward(batch),
        nb_classes=ours.num_classes,
        input_shape=x.shape[1:],
        sample_size=100,
        scale=ours.scale,
    )
    (labels, radii), theirs = timed(peer.certify, x, cap, batch_size=128)
    share = np.mean((labels == y) & (radii >= radius))
    print(f"ART: {share:.1%} in {theirs:.1f} s, {theirs / seconds:.1f} times as long.")


def against_the_export(model, x):
    """Two runs of `certify` show how far Monte Carlo error alone sets radii apart."""
    first, second = (robustness.certify(model, x, num_samples=1000, seed=s).radii for s in (0, 1))
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("vote", "x.npy", "answers.npz")]
        robustness.export_vote(model, files[0], verbose=False)
        np.save(files[1], x)
        subprocess.run([sys.executable, vote_client.__file__, *files], check=True)
        served = np.load(files[2])["radius"][0]
    for name, radii in ("The export", served), ("Another seed", second):
        gaps = radii - first
        error = gaps.std(ddof=1) / np.sqrt(len(x))
        print(f"{name} less `certify`: {gaps.mean():+.4f} +/- {error:.4f}, spread {gaps.std():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--radius", type=float, default=0.25)
    parser.add_argument("--examples", type=int, default=24)
    parser.add_argument("--num-samples", type=int, default=100_000)
    args = parser.parse_args()
    run = RunFolder(args.run)
    test, trained = held_out_examples([run], None, args.examples), run.load_model()
    against_art(trained, test.inputs(), test.y, args.radius, args.num_samples)
    against_the_export(trained, test.inputs())
