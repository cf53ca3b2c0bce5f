"""What views add to a U-Net's masks, what an early exit keeps of their gain, and what both cost.

Usage: KCM_CAMVID=DIR KCM_CIFAR=cifar10.npz python -m tests.benchmarks.views [PART...]
DIR has train/, validation/ and test/, each with images/ and masks/. The trained models are kept in
runs/bench-views, and the same command resumes.
"""

import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_kcm as kcm
from keras_kcm import cli
from keras_kcm._compare.outcomes import Outcomes
from keras_kcm._data import census, sources
from keras_kcm._reports.intervals import Interval
from keras_kcm._reports.numbers import read_numbers
from keras_kcm.noise import Compose, Flip, Resize, Shift
from tests.benchmarks import serving, unet

CAMVID, CIFAR = os.environ.get("KCM_CAMVID"), os.environ.get("KCM_CIFAR", "cifar10")
OUT = Path("runs/bench-views")
SIX = Compose(Flip(), Shift(1))
SIZES = Compose(Flip(), Resize(0.75, 1, 1.25))
THRESHOLDS = 0.5, 0.6, 0.7, 0.8, 0.9
MOST_LOST = 0.0015  # Of the six views' accuracy on the validation images.


def scenes(split):
    return unet.scenes(Path(CAMVID, split))


def trained_unet(seed=0):
    return unet.trained(CAMVID, seed, OUT / f"unet-{seed}.keras")


def masks():
    """`compare` scores each set of views, and the best on the validation images counts."""
    data, seeds = (*scenes("validation"), *scenes("test")), []
    for seed in range(3):
        options = {"epochs": 0, "outputs": "aligned", "corruptions": [], "verbose": False}
        verdict = kcm.compare(trained_unet(seed), *data, out=OUT / f"masks-{seed}", **options)
        print(f"Seed {seed}: {verdict.code}")
        seeds.append(read_numbers(OUT / f"masks-{seed}"))
    print("| Views | Passes | Validation | Test | Change |\n" + "|---" * 5 + "|")
    for rows in zip(*(numbers["rows"] for numbers in seeds), strict=True):
        means = (100 * np.mean([row[split] for row in rows]) for split in ("validation", "test"))
        gains = [
            Outcomes(n).values(row, "score")[0] - Outcomes(n).values(n["rows"][0], "score")[0]
            for n, row in zip(seeds, rows, strict=True)
        ]
        cells = rows[0]["label"], rows[0]["inference_passes"], *(f"{m:.1f}" for m in means)
        print(f"| {' | '.join(map(str, cells))} | {Interval.jackknifed(np.array(gains)).text()} |")
    gains = [100 * numbers["verdict"]["gain"] for numbers in seeds]
    print(
        f"Each seed's verdict gains {np.round(gains, 2)} on the test images: {np.mean(gains):+.2f}"
    )


def exports():
    """The share of the test pixels whose class differs from Keras's."""
    model = kcm.KCM(trained_unet(), inference_noise=SIZES, outputs="aligned")
    x, y = scenes("test")
    for name, own in ("One view", model.base), ("Six", unet.compiled(model)):
        print(f"{name}: mean IoU {own.evaluate(x, y, verbose=0)[1]:.2%}")
    expected = model.predict(x, verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        for format, file in ("onnx", "unet.onnx"), ("litert", "unet.tflite"):
            model.export(path := Path(folder, file), format, verbose=False)
            run = getattr(serving, format)(str(path))
            found = np.concatenate([run(batch) for batch in np.array_split(x, 30)])
            changed = np.sum(found.argmax(-1) != expected.argmax(-1))
            error = np.abs(found - expected).max()
            print(f"{format}: {changed} of {y.size:,} pixels differ, logits by {error:.1e}")


def picture():
    """The test scene whose share of right pixels gains the median amount."""
    model = kcm.KCM(trained_unet(), inference_noise=SIZES, outputs="aligned")
    x, y = scenes("test")
    one, six = (own.predict(x, verbose=0).argmax(-1) for own in (model.base, model))
    scene = np.argsort(np.sum(six == y, (1, 2)) - np.sum(one == y, (1, 2)))[len(x) // 2]
    figure = Figure((10, 2.2), layout="constrained")
    panels = {
        "Image": x,
        "One view": one,
        "Six views": six,
        "Labels": np.ma.masked_equal(y, unet.UNLABELLED),
    }
    for axes, (title, values) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        axes.imshow(values[scene], cmap="Paired", vmin=0, vmax=12, interpolation="nearest")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(OUT / "masks.png", dpi=100)


def ratios(runs, batches, rounds=5):
    """Each function's median time over the first's, taking turns."""
    seconds = np.zeros((1 + rounds, len(runs)))
    for round_, (index, run) in itertools.product(range(1 + rounds), enumerate(runs.values())):
        start = time.perf_counter()
        for batch in batches:
            run(batch)
        seconds[round_, index] = time.perf_counter() - start
    for name, ratio in zip(runs, np.median(seconds[1:] / seconds[1:, :1], 0), strict=True):
        print(f"{name}: {ratio:.2f}", flush=True)


def mask_time():
    base, batches = trained_unet(), np.split(scenes("test")[0][:64], 4)
    runs = {"Six bare passes": lambda x: [base.predict_on_batch(x) for _ in range(6)]}
    for views in SIX, SIZES:
        model = kcm.KCM(base, inference_noise=views, inference_samples=6, outputs="aligned")
        runs[repr(views)] = model.predict_on_batch
    ratios(runs, batches)


def quick():
    """The base, its validation images and the test images."""
    options = "--model", "quick", "--views", "--validation", "0.1", "--out", str(OUT / "quick")
    if not (OUT / "quick/result.json").exists():
        assert cli.main(["train", "--data", CIFAR, *options]) == 0
    data = sources.load(CIFAR)
    base = keras.saving.load_model(OUT / "quick/model.keras").base
    return base, census.hold_out(data.train, 0.1, True)[1], data.test


def exiting(base, threshold):
    return kcm.KCM(base, inference_noise=SIX, inference_samples=6, early_exit=threshold)


def classes(model, x):
    return model.predict(x, batch_size=250, verbose=0).argmax(1)


def accuracy(model, split):
    return np.mean(classes(model, split.inputs()) == split.y)


def chosen(base, validation):
    least = accuracy(exiting(base, None), validation) - MOST_LOST
    return next(p for p in THRESHOLDS if accuracy(exiting(base, p), validation) >= least)


def early_exit():
    base, validation, test = quick()
    x, threshold = test.inputs(), chosen(base, validation)
    print(f"The validation images choose {threshold}.")
    print("| Threshold | Validation | Test | Mean passes |\n|---|---|---|---|")
    for p in (0, *THRESHOLDS, None):
        model = exiting(base, p)
        passes = np.mean([model.smoothed.passes(batch) for batch in np.split(x, 40)])
        scores = " | ".join(f"{accuracy(model, split):.2%}" for split in (validation, test))
        print(f"| {p} | {scores} | {passes:.2f} |", flush=True)
    x, y = x[:1000], test.y[:1000]
    models = {"One view": base, "Early exit": exiting(base, threshold), "Six": exiting(base, None)}
    attacked = {
        k: kcm.robustness.pgd(m, x, y, 2 / 255, clip=(0, 1), steps=10, seed=0)
        for k, m in models.items()
    }
    for name, model in models.items():
        right = {k: classes(model, moved) == y for k, moved in attacked.items()}
        own, worst = right[name].mean(), np.all([*right.values()], 0).mean()
        print(f"{name}: {own:.1%} under its own attack, {worst:.1%} under all three")


def exit_time():
    """Every threshold in ONNX Runtime at batch 128, and the chosen one everywhere else."""
    base, validation, test = quick()
    x, threshold = test.inputs()[: 20 * 128], chosen(base, validation)
    every = {"One view": base} | {f"Exit at {p}": exiting(base, p) for p in (*THRESHOLDS, None)}
    few = {name: every[name] for name in ("One view", f"Exit at {threshold}", "Exit at None")}
    with tempfile.TemporaryDirectory() as folder:
        for format, suffix in ("onnx", ".onnx"), ("litert", ".tflite"), ("tf_saved_model", ""):
            runs = {}
            for name, model in (every if format == "onnx" else few).items():
                kcm.export_model(model, path := Path(folder, name + suffix), format, verbose=False)
                runs[name] = getattr(serving, format.removeprefix("tf_"))(str(path))
            for size, count in (128, len(x)), (1, 300):
                print(f"{format}, batches of {size}")
                ratios(runs, np.split(x[:count], count // size), 3)
    print("Keras, batches of 128")
    ratios({name: model.predict_on_batch for name, model in few.items()}, np.split(x, 20), 3)


if __name__ == "__main__":
    OUT.mkdir(parents=True, exist_ok=True)
    parts = [masks, exports, picture, mask_time] * bool(CAMVID) + [early_exit, exit_time]
    for part in parts:
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
