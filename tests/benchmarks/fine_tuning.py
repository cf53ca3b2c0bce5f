"""What smoothing buys a pretrained model, and what `train --model hf://...` scores and costs.

    .venv-hub/bin/python -m tests.benchmarks.fine_tuning --photos DIR --sentences DIR [PART...]

The first DIR has `train/` and `test/`, each with a folder for each class. The second has
`train.tsv`, `dev.tsv` and `test.tsv`: a sentence, a tab and its label. The runs go to
`runs/bench-fine-tuning`, and the same command resumes.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import keras
import keras_hub as hub
import numpy as np

import keras_kcm as kcm
from keras_kcm._compare import scoring, search
from keras_kcm._compare.outcomes import Outcomes
from keras_kcm._data.folders import load_folder
from keras_kcm._reports.numbers import read_numbers
from keras_kcm._runs import defaults, pretrained, recipe
from keras_kcm._runs.presets import Preset

OUT = Path("runs/bench-fine-tuning")
DINO, RESNET = "hf://facebook/dinov2-small", "hf://timm/resnet18.a1_in1k"
MINILM = "hf://sentence-transformers/all-MiniLM-L6-v2"
SIZE, NOISES, ALPHAS = 96, [0.03, 0.1, 0.25], [0.2, 1.0]
VIEWS = kcm.noise.Compose(kcm.noise.Flip(), kcm.noise.Shift(1))
# The same work without this package: read, prepare and pass each photograph once.
EXTRACT = """
import sys, time, pathlib, numpy as np, keras_hub
from PIL import Image, ImageOps
name, photos, size = sys.argv[1], pathlib.Path(sys.argv[2]), int(sys.argv[3])
backbone = keras_hub.models.Backbone.from_preset(name, image_shape=(size, size, 3))
start = time.perf_counter()
files = sorted(photos.glob("*/*/*"))
x = np.array([ImageOps.fit(Image.open(file).convert("RGB"), (size, size)) for file in files])
x = (x / np.float32(255) - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
backbone.predict({"images": x}, verbose=0)
print(time.perf_counter() - start)
"""


def compiled(model, rate, epochs, rows):
    """With the command line's optimiser."""
    recipe_ = defaults.resolve({"learning_rate": rate, "epochs": epochs}, (SIZE, SIZE, 3), rows)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(recipe.optimizer(recipe_, -(-rows // 32)), loss, metrics=["accuracy"])
    return model


def compared(name, *data, **options):
    if not (OUT / name / "report.html").exists():
        kcm.compare(*data, out=OUT / name, resume=True, **options)
    return Outcomes(read_numbers(OUT / name))


def best(outcomes, rows):
    """By the validation examples, and among equals by their log loss."""

    def merit(row):
        loss = outcomes.values(row, "log_loss", "validation")[:, 0].mean()
        return round(outcomes.criterion(row)[:, 0].mean(), 6), -loss

    return max(rows, key=merit)


def show(title, outcomes, row, erm):
    cells = [
        f"{name} {outcomes.text(outcomes.mean(row, name), name)} "
        f"({outcomes.change_text(row, name, erm)})"
        for name in outcomes.measures
    ]
    kinds = [scores[outcomes.split].get("kinds", {}) for scores in row["scores"]]
    cells += [f"{kind} {np.mean([k[kind] for k in kinds]):.1%}" for kind in kinds[0]]
    print(f"RESULT {title}: {'; '.join(cells)}", flush=True)


def photographs(args, is_frozen):
    """One seed chooses each scale on the validation images. Three seeds then run that choice."""
    search.Scorer = lambda *given: scoring.Scorer(*given, attacked_examples=100)
    data, regime = load_folder(args.photos, SIZE, None, None), "frozen" if is_frozen else "tuned"
    (train, validation), test = data.train.hold_out(0.2), data.test.evenly_spaced(300)
    base = pretrained.classifier(Preset.named(RESNET), (SIZE, SIZE, 3), 5, SIZE)
    rate, epochs, at = (0.002, 10, "features") if is_frozen else (1e-4, 4, "stack1_block1_out")
    if is_frozen:
        next(layer for layer in base.layers if isinstance(layer, keras.Model)).trainable = False
    else:
        keras.utils.set_random_seed(0)
        features = pretrained.extractor(base).predict(train.inputs(), verbose=0)
        head = compiled(pretrained.head(base), 0.002, 10, len(train))
        head.fit(features, train.y, epochs=10, verbose=0)

    def run(name, noise_layer=0, is_final=False, **options):
        image = keras.Input((SIZE, SIZE, 3))
        layer = keras.layers.GaussianNoise(noise_layer, seed=0)
        model = keras.Model(image, base(layer(image))) if noise_layer else base
        options = {"noise": 0, "alpha": 0, "num_samples": 1, "epochs": epochs} | options
        options |= {"validation": (validation.inputs(), validation.y)}
        if is_final:
            options |= {"x_test": test.inputs(), "y_test": test.y}
        else:
            options |= {"seeds": 1, "epsilon": 0}
        model = compiled(model, rate, epochs, len(train))
        return compared(f"{regime}/{name}", model, train.inputs(), train.y, **options)

    # With one draw, a KCM trains as the layer does, and only its inference differs.
    pilots = {h: run(f"choose-{h}", h, inference_noise=[h], choose_by="both") for h in NOISES}
    rows = [[pilots[h].rows[index] for h in NOISES] for index in (0, 1)]
    scales = [NOISES[some.index(best(pilots[NOISES[0]], some))] for some in rows]
    alphas = {}
    for place, frozen in (None, None), (at, "features"):  # The frozen model chooses for both.
        name = f"../frozen/choose-mixup-{frozen}"
        assert is_frozen or (OUT / regime / name).exists(), "Run the part `frozen` first."
        pilot = run(name, alpha=ALPHAS, at=place, corruptions=[])
        alphas[place] = best(pilot, pilot.rows[1:])["alpha"]

    found = run("input", is_final=True, alpha=alphas[None], inference_noise=[VIEWS])
    for row in found.rows:
        show(f"{regime}, {row['label']}", found, row, found.erm)
    hidden = run("hidden", is_final=True, alpha=alphas[at], at=at)
    show(f"{regime}, {hidden.rows[1]['label']} at {at}", hidden, hidden.rows[1], hidden.erm)
    for index, (title, h) in enumerate(zip(("GaussianNoise", "KCM"), scales, strict=True)):
        noisy = run(f"noise-{h}", h, is_final=True, inference_noise=[h])
        show(f"{regime}, {title} {h}", noisy, noisy.rows[index], found.erm)


def sentences(args):
    def read(name, count=None):
        lines = (args.sentences / f"{name}.tsv").read_text().splitlines()
        order = np.random.default_rng(0).permutation(len(lines))[:count]
        texts, labels = zip(*(lines[row].split("\t") for row in order), strict=True)
        return list(texts), np.array(labels, int)

    task = hub.models.BertTextClassifier.from_preset(MINILM, num_classes=2)
    task.preprocessor.sequence_length = 32
    data = compiled(task, 1e-4, 3, 1000), *read("train", 1000), *read("test")
    options = {"validation": read("dev", 400), "epochs": 3, "at": "embeddings_layer_norm"}
    options |= {"alpha": 0, "out": OUT / "text", "resume": True}
    candidates = [0.05, 0.2, *map(kcm.layers.Mixup, ALPHAS)]
    kcm.compare(*data, noise=candidates, seeds=1, **options)
    pilot = Outcomes(read_numbers(OUT / "text"))
    chosen = (pilot.rows.index(best(pilot, rows)) for rows in (pilot.rows[1:3], pilot.rows[3:]))
    kcm.compare(*data, noise=[candidates[index - 1] for index in chosen], seeds=3, **options)
    found = Outcomes(read_numbers(OUT / "text"))
    for row in found.rows:
        show(f"sentences, {row['label']}", found, row, found.erm)


def command(*words):
    """Its seconds."""
    start = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("keras-kcm"), *map(str, words)], check=True)
    return time.perf_counter() - start


def one_command(args):
    for size in None, 112:
        out, sized = OUT / f"dinov2-{size}", ["--image-size", size] * bool(size)
        shutil.rmtree(out, ignore_errors=True)
        seconds = command("train", "--data", args.photos, "--model", DINO, "--out", out, *sized)
        start = time.perf_counter()
        line = [sys.executable, "-c", EXTRACT, DINO, args.photos, str(size or 224)]
        passes = float(subprocess.run(line, check=True, capture_output=True).stdout)
        whole, result = time.perf_counter() - start, json.loads((out / "result.json").read_text())
        print(
            f"RESULT {size or 224} pixels: {result['test_accuracy']:.1%} in {seconds:.0f} s. The "
            f"features take {passes:.0f} s, and {whole:.0f} s with starting and loading."
        )


def noisy(args):
    out = OUT / "dinov2-noise"
    command("train", "--data", args.photos, "--model", DINO, "--noise", 0.25, "--out", out)
    test = load_folder(args.photos, 224, None, None).test
    x = test.inputs() + np.random.default_rng(0).normal(0, 0.25, test.x.shape).astype("float32")
    served = keras.saving.load_model(out / "model.keras")
    plain = keras.saving.load_model(OUT / "dinov2-None/model.keras").base
    # The base is what the same command saves with `--inference none`.
    for title, model in ("no noise", plain), ("noise", served), ("in training alone", served.base):
        both = (
            np.mean(model.predict(v, verbose=0).argmax(1) == test.y) for v in (test.inputs(), x)
        )
        print("RESULT {}: {:.1%} clean, {:.1%} noisy".format(title, *both), flush=True)


def certified(args):
    out, model = OUT / "certified", ["--model", RESNET, "--image-size", SIZE, "--noise", 0.25]
    command("train", "--data", args.photos, *model, "--unfreeze-epochs", 6, "--out", out)
    command("certify", out, "--examples", 100, "--num-samples", 400)


PARTS = {
    "frozen": lambda args: photographs(args, is_frozen=True),
    "tuned": lambda args: photographs(args, is_frozen=False),
    "sentences": sentences,
    "command": one_command,
    "noisy": noisy,
    "certified": certified,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--sentences", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments)
