"""Checks the trade-off's ten steps of PGD against ART's AutoPGD, on the first seed's models.

Usage: python -m tests.benchmarks.auto_pgd TRADE_OFF_FOLDER cifar10.npz [SCALE...]
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from art.attacks.evasion import AutoProjectedGradientDescent

import keras_kcm as kcm
from keras_kcm._data import sources
from keras_kcm._papers import trade_off
from keras_kcm._runs.folder.run_folder import RunFolder
from tests.robustness.models import peer_classifier

EXAMPLES, EPSILON, STEPS = 200, 2 / 255, 100
LOSSES = ("cross_entropy", "difference_logits_ratio")


def compiled(model):
    """ART calls its model eagerly."""
    forward = tf.function(model, input_signature=[tf.TensorSpec(model.input_shape)])

    def call(x, training=False):
        return forward(x)

    call.input_shape, call.output_shape = model.input_shape, model.output_shape
    return call


def survivors(model, x, y):
    """Whether each example is still right: clean, after our attack, and after each of ART's."""
    forward, found = compiled(model), [x]
    options = {"steps": 10, "clip": (0, 1), "seed": 0, "verbose": False}
    found.append(kcm.robustness.pgd(model, x, y, EPSILON, **options))
    for loss in LOSSES:
        np.random.seed(0)  # ART draws from it.
        options = {"nb_random_init": 1, "batch_size": 100, "loss_type": loss, "verbose": False}
        attack = AutoProjectedGradientDescent(
            peer_classifier(forward), np.inf, EPSILON, 2 * EPSILON, STEPS, **options
        )
        found.append(attack.generate(x, y))
    assert max(np.abs(moved - x).max() for moved in found) < 1.001 * EPSILON
    return np.array([np.argmax(forward(moved), 1) == y for moved in found])


def main(folder, data, *scales):
    test = sources.load(data).test.evenly_spaced(EXAMPLES)
    cases = [(setting, "", "erm") for setting in ("ERM", "Views")]
    cases += [(s, f" at {h}", f"kcm-h{h}-n1") for h in scales or [0.08] for s in trade_off.CURVES]
    print("| Setting | Clean | Our PGD | AutoPGD | With the DLR loss | The worst of all |")
    print("|---" * 6 + "|")
    for setting, at, run in cases:
        trained = RunFolder(Path(folder, "cifar10", run, "seed-0")).load_model()
        right = survivors(trade_off.served(trained, setting, 0), test.inputs(), test.y)
        cells = " | ".join(f"{100 * share:.1f}" for share in (*right.mean(1), right.all(0).mean()))
        print(f"| {setting}{at} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
