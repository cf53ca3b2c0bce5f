"""Whole commands on CIFAR-10, from start-up to the saved model, and what the views add.

Usage: KCM_CIFAR=cifar10.npz python -m tests.benchmarks.time_to_accuracy [CASE...]
The runs are kept in runs/bench-time, and a case that has finished there is not repeated.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from keras_kcm._data import sources
from keras_kcm._reports.intervals import Interval
from keras_kcm._runs.folder.run_folder import RunFolder
from tests.benchmarks.cpu import HAS_BFLOAT16

DATA, OUT = os.environ.get("KCM_CIFAR", "cifar10"), Path("runs/bench-time")
QUICK = "--model quick --views"
CASES = {"quick-0": QUICK}
CASES |= {f"quick_large-{seed}": f"--model quick_large --views --seed {seed}" for seed in range(3)}
CASES |= {f"quick-{seed}": f"{QUICK} --seed {seed}" for seed in (1, 2)}
if HAS_BFLOAT16:
    CASES["bfloat16"] = f"{QUICK} --precision mixed_bfloat16"


def timed(name):
    """The seconds that the case's command takes."""
    record = OUT / f"{name}.json"
    if not record.exists():
        arguments = ["train", "--data", DATA, *CASES[name].split(), "--out", OUT / name]
        if (OUT / name).exists():
            raise SystemExit(f"{OUT / name} was interrupted, and has no true time. Remove it.")
        program, start = Path(sys.executable).with_name("keras-kcm"), time.perf_counter()
        subprocess.run([program, *arguments], stdout=sys.stderr, check=True)
        record.write_text(json.dumps(time.perf_counter() - start))
    return json.loads(record.read_text())


def main(names):
    seconds = {name: timed(name) for name in names}
    test, gains = sources.load(DATA).test, {}
    print("| Case | Seconds | Over the first | Test accuracy | Its base alone |\n|" + "---|" * 5)
    for name in names:
        folder = RunFolder(OUT / name)
        logits = folder.load_model().base.predict(test.inputs(), batch_size=256, verbose=0)
        served, alone = folder.result()["test_accuracy"], np.mean(logits.argmax(1) == test.y)
        ratio = seconds[name] / seconds[names[0]]
        print(f"| {name} | {seconds[name]:.0f} | {ratio:.2f} | {served:.2%} | {alone:.2%} |")
        gains.setdefault(name.partition("-")[0], []).append((served, served - alone))
    for network, pairs in gains.items():
        accuracy, gain = (Interval.of(list(own)).text() for own in zip(*pairs, strict=True))
        print(f"{network}: {accuracy}%, of which six views give {gain} points")


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES))
