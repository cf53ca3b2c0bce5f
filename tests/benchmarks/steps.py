"""Time and peak memory of one training step at batch 128, each case in its own process.

The "epoch" cases time 10,240 images of `small` at batch 256 instead, input pipeline included.

Usage: python -m tests.benchmarks.steps [CASE...]
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import time

import numpy as np

from tests.benchmarks.cpu import HAS_BFLOAT16

ONE, BFLOAT16 = {"gradient_samples": 1}, {"policy": "mixed_bfloat16"}
# name: (network, timed steps, options)
CASES = {
    "torch": ("torch", 2, {"num_samples": 5}),
    "torch-tuned": ("torch", 2, {"num_samples": 5, "tuned": True}),
    "exact": ("resnet34", 2, {"num_samples": 5}),
    "subsampled": ("resnet34", 3, {"num_samples": 5, **ONE}),
    "bfloat16": ("resnet34", 3, {"num_samples": 5, **ONE, **BFLOAT16}),
    "pair": ("resnet34", 3, {"num_samples": 2, **ONE, "sampling": "antithetic"}),
    "bare": ("resnet34", 5, {}),
    "single": ("resnet34", 5, {"num_samples": 1}),
    "small-bare": ("small", 80, {}),
    "small-single": ("small", 80, {"num_samples": 1}),
    "small-5": ("small", 15, {"num_samples": 5, **ONE, "chunk_size": 1}),
    "small-50": ("small", 4, {"num_samples": 50, **ONE, "chunk_size": 1}),
    "pipeline": ("pipeline", 1, {}),
    "epoch": ("epoch", 5, {}),
    "epoch-torch": ("torch-epoch", 5, {}),
    "epoch-bfloat16": ("epoch", 5, BFLOAT16),
    "epoch-torch-bfloat16": ("torch-epoch", 5, BFLOAT16),
}
if not HAS_BFLOAT16:
    CASES = {n: case for n, case in CASES.items() if "bfloat16" not in n and n != "torch-tuned"}
IN_TURNS = [  # Their ratios are close to 1.
    ["bare", "single"],
    ["small-bare", "small-single"],
    [name for name in CASES if name.startswith(("subsampled", "bfloat16"))],
    [name for name in CASES if name.startswith("epoch")],
]
# (description, numerator, denominator, measure)
RATIOS = [
    ("N = 1 over the bare model, ResNet-34", "single", "bare", "seconds"),
    ("N = 1 over the bare model, `small`", "small-single", "small-bare", "seconds"),
    ("Speed-up, exact N = 5", "torch", "exact", "seconds"),
    ("Speed-up, N = 5 with one gradient", "torch", "subsampled", "seconds"),
    ("Its peak memory over the baseline's", "subsampled", "torch", "peak_gb"),
    ("Speed-up, the same in bfloat16", "torch", "bfloat16", "seconds"),
    ("Speed-up, one pair with one gradient", "torch", "pair", "seconds"),
    ("Speed-up, PyTorch at its best", "torch", "torch-tuned", "seconds"),
    ("Peak memory, N = 50 over N = 5", "small-50", "small-5", "peak_gb"),
    ("Time, N = 50 over N = 5", "small-50", "small-5", "seconds"),
    ("One input batch over one step of `small`", "pipeline", "small-bare", "seconds"),
    ("An epoch of `small` over PyTorch's", "epoch", "epoch-torch", "seconds"),
    ("The same in bfloat16", "epoch-bfloat16", "epoch-torch-bfloat16", "seconds"),
]


def keras_step(network, x, y, policy="float32", **options):
    import keras

    import keras_kcm as kcm
    from keras_kcm._runs.optimizers.torch_sgd import TorchSGD

    keras.mixed_precision.set_global_policy(policy)
    model = getattr(kcm.applications, network)()
    if options:
        model = kcm.KCM(model, 0.01, mixup=1.0, **options)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(TorchSGD(0.1, 1e-4), loss)
    return lambda: model.train_on_batch(x, y)


def keras_epoch(x, y, policy="float32"):
    import keras

    import keras_kcm as kcm
    from keras_kcm._data import dataset, pipeline

    keras.mixed_precision.set_global_policy(policy)
    model, split = kcm.applications.small(mean=0.5, std=0.25), dataset.Split(x, y)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(0.005, weight_decay=0.05), loss)
    batches = pipeline.batches(split, 256, seed=0, pad=2, flip=True)
    return lambda: model.fit(batches, shuffle=False, verbose=0).history["loss"][0]


def pipeline_step(x, y):
    from keras_kcm._data import dataset, pipeline

    split = dataset.Split(np.tile(x.astype("uint8"), (250, 1, 1, 1)), np.tile(y, 250))
    batches = iter(pipeline.batches(split, 128, seed=0, pad=4, flip=True))
    return lambda: float(next(batches)[0][0, 0, 0, 0])


def make_step(name):
    network, _, options = CASES[name]
    rng = np.random.default_rng(0)
    if network.startswith("torch"):
        from tests.benchmarks import torch_baseline
    if network.endswith("epoch"):
        x, y = rng.integers(0, 256, (10_240, 32, 32, 3), np.uint8), rng.integers(0, 10, 10_240)
        return (keras_epoch if network == "epoch" else torch_baseline.make_epoch)(x, y, **options)
    x, y = rng.normal(size=(128, 32, 32, 3)).astype("float32"), rng.integers(0, 10, 128)
    if network == "torch":
        return torch_baseline.make_step(x, y, **options)
    if network == "pipeline":
        return pipeline_step(np.abs(x), y)
    return keras_step(network, x, y, **options)


def serve(name):
    """Answers each line of input with one step's seconds and the peak memory so far."""
    step = make_step(name)
    for _ in sys.stdin:
        start = time.perf_counter()
        for _ in range(100 if name == "pipeline" else 1):  # Far more than it prefetches.
            assert np.isfinite(step())
        seconds = (time.perf_counter() - start) / (100 if name == "pipeline" else 1)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(json.dumps([seconds, peak]), flush=True)


def measure(names):
    """The cases take turns, so that a drift in the machine's speed affects them alike."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = ["-m", "tests.benchmarks.steps", "--serve"]
    workers = {name: subprocess.Popen([sys.executable, *command, name], **pipes) for name in names}
    rows = {name: [] for name in names}
    for _ in range(1 + CASES[names[0]][1]):
        for name, worker in workers.items():
            worker.stdin.write("\n")
            rows[name].append(json.loads(worker.stdout.readline()))
    for name, worker in workers.items():
        worker.communicate()
        times, peaks = zip(*rows[name], strict=True)
        yield (
            name,
            {"seconds": statistics.median(times[1:]), "first": times[0], "peak_gb": peaks[-1]},
        )


def main(names):
    results = {}
    print("| Case | Seconds per step | First step | Peak GB |\n|---|---|---|---|")
    for name in names:
        if name in results:
            continue
        group = next((group for group in IN_TURNS if name in group), [name])
        for case, row in measure(group):
            results[case] = row
            figures = f"{row['seconds']:.4g} | {row['first']:.1f} | {row['peak_gb']:.2f}"
            print(f"| {case} | {figures} |", flush=True)
    print("\n| Ratio | Value |\n|---|---|")
    for text, above, below, key in RATIOS:
        if above in results and below in results:
            print(f"| {text} | {results[above][key] / results[below][key]:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2])
    else:
        # As the command does. TensorFlow's own default depends on the CPU.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
        main(sys.argv[1:] or CASES)
