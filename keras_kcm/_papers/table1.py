"""Kim et al.'s Table 1: four learning rules on CIFAR-10 and CIFAR-100."""

import dataclasses

import numpy as np

from keras_kcm._compare.candidates import Candidate
from keras_kcm._core.files import Json
from keras_kcm._papers import cifar
from keras_kcm._papers.study import Study
from keras_kcm._papers.sweep import Sweep
from keras_kcm._reports import sweeps
from keras_kcm._reports.intervals import Interval
from keras_kcm._reports.numbers import Numbers
from keras_kcm._reports.page import Page
from keras_kcm._reports.rows import BASELINES, RULES, Row, best
from keras_kcm._runs.folder.run_folder import History
from keras_kcm._runs.options import Options

PAPER = {
    "CIFAR-10": {"erm": 95.01, "kcm": 95.06, "mixup": 96.11, "mixup+kcm": 96.39},
    "CIFAR-100": {"erm": 74.44, "kcm": 75.34, "mixup": 78.47, "mixup+kcm": 79.12},
}
_PAPER_NOISE, _PAPER_DRAWS = 0.01, {"CIFAR-10": 5, "CIFAR-100": 1}  # Those draws are Mixup+KCM's.
# The authors' constants for CIFAR-10. They released no CIFAR-100 script, so it gets them too.
_MEAN, _STD = [0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]


@dataclasses.dataclass(frozen=True)
class Preset:
    """The defaults are the authors' recipe."""

    seeds: int = 3
    epochs: int = 200
    model: str = "resnet34"
    optimizer: str = "sgd"
    weight_decay: float | None = None  # Default: the optimiser's.
    batch_size: int = 128
    pad: int = 4
    noise: tuple[float, ...] = (0.01,)  # Of several, validation images choose one.
    num_samples: int = 5  # For Mixup+KCM on CIFAR-10. The paper's other rows have N = 1.
    variants: tuple[tuple[float, int], ...] = ()  # More rows of Mixup+KCM: h and N.
    gradient_samples: int | None = None
    inference: str = "random"
    train_size: int | None = None  # With the validation images.
    validation: float = 0.0
    test_size: int | None = None
    evaluate_every: int = 1
    last_epochs: int = 10  # A run's score is its median test accuracy over these.
    reflect: bool = False
    alternate: bool = False


# Mixup and KCM regularise, so ERM must overfit, as it does in the paper: few images, many epochs
# and weak decay. The rate falls to 0, so only the last epoch is scored.
_REDUCED = Preset(
    seeds=5,
    epochs=100,
    model="small",
    optimizer="adamw",
    weight_decay=0.01,
    pad=2,
    num_samples=1,
    variants=((0.01, 5), (0.1, 1)),
    gradient_samples=1,
    inference="fixed",
    train_size=2000,
    evaluate_every=50,
    last_epochs=1,
)
PRESETS = {
    "full": Preset(),
    "reduced": _REDUCED,
    "smoke": dataclasses.replace(
        _REDUCED,
        seeds=1,
        epochs=2,
        noise=(0.01, 0.05),
        variants=((0.1, 2),),
        train_size=200,
        validation=0.5,
        test_size=20,
        evaluate_every=1,
    ),
}


def options_of(preset: Preset, source: str) -> Options:
    own = ("seeds", "noise", "num_samples", "variants")
    shared = {key: value for key, value in dataclasses.asdict(preset).items() if key not in own}
    paper = {"mean": _MEAN, "std": _STD, "flip": True, "mix_per_example": False}
    return {"data": source, "noise_units": "normalised", **paper, **shared}


def score(history: History, last_epochs: int) -> float:
    """The paper's measure of a run: its median test accuracy over the last epochs."""
    return float(np.median([epoch["test_accuracy"] for epoch in history[-last_epochs:]]))


def run(study: Study) -> Json:
    preset, tables = study.preset, {}
    for name, source, data in cifar.load(study, ["cifar10", "cifar100"]):
        folder = name.replace("-", "").lower()
        runs = Sweep.resuming(options_of(preset, source), data, study.out / folder, study.devices)
        trials = [runs.train(Candidate(h, 1), study.seeds[:1]) for h in preset.noise]
        h, count = best(trials)["noise"], preset.num_samples if name == "CIFAR-10" else 1
        candidates = [(None, None, None), (h, 1, None), (None, None, 1.0), (h, count, 1.0)]
        candidates += [(scale, draws, 1.0) for scale, draws in preset.variants]
        rows = [runs.train(Candidate(*values), study.seeds) for values in candidates]
        for row in rows:
            row["test"] = [score(history, preset.last_epochs) for history in row["histories"]]
        tables[name] = {
            "source": source,
            "folder": folder,
            "train_examples": runs.record(rows[0])["data"]["train_examples"],
            "test_examples": min(len(data.test), preset.test_size or len(data.test)),
            "trials": [[trial["noise"], trial["validation"][0]] for trial in trials],
            "rows": rows,
        }
    return {"tables": tables}


def as_in_the_paper(name: str, rows: list[Row]) -> dict[str, Row]:
    """For each rule, the row whose h and N are nearest to the paper's for that data."""

    def distance(row: Row) -> tuple[bool, bool]:
        return row.get("noise") != _PAPER_NOISE, row.get("num_samples") != _PAPER_DRAWS[name]

    return {rule: min((r for r in rows if r["rule"] == rule), key=distance) for rule in RULES}


def page(numbers: Numbers) -> Page:
    settings = numbers["settings"]
    result = Page("Table 1: test accuracy on CIFAR")
    last = settings.get("last_epochs", Preset.last_epochs)
    measure = "final test accuracy" if last == 1 else f"median over the last {last} epochs"
    result.text(
        f"Model: {settings['model']}, for {settings['epochs']} epochs and {len(numbers['seeds'])} "
        f"seed(s). A run's score is its {measure}, and h is in normalised units. "
        f"{sweeps.INTERVALS}"
    )
    result.text(
        "The paper's column is Kim et al.'s own, for ResNet-34 on 50,000 images for 200 epochs."
        + ("" if settings["scale"] == "full" else " It is not reproduced at full scale here.")
    )
    for name, table in numbers["tables"].items():
        rows = table["rows"]
        result.heading(name)
        sizes = f"{table['train_examples']:,} training and {table['test_examples']:,} test images."
        if len(table["trials"]) > 1:
            scores = ", ".join(f"{value:.1%} at {h:g}" for h, value in table["trials"])
            sizes += f" h is chosen by KCM's validation accuracy on the first seed: {scores}."
        fitted = np.mean([history[-1]["accuracy"] for history in rows[0]["histories"]])
        result.text(f"{sizes} ERM ends at {fitted:.1%} on its training batches.")
        matched = as_in_the_paper(name, rows)
        paper = {row["label"]: f"{PAPER[name][rule]:.2f}" for rule, row in matched.items()}
        result.table(
            [*sweeps.HEADER, "Paper (%)"],
            [[*sweeps.cells(row, rows[0]), paper.get(row["label"], "")] for row in rows],
        )
        claims = []
        for row in rows[1:]:
            baseline = matched[BASELINES[row["rule"]]]
            gain = Interval.paired(row["test"], baseline["test"])
            claimed = PAPER[name][row["rule"]] - PAPER[name][baseline["rule"]]
            found = [f"{claimed:+.2f}", gain.beside_a_claim(claimed / 100)]
            claims.append([f"{row['label']} less {baseline['label']}", gain.text(spec="+.2f")])
            claims[-1] += found if row["label"] in paper else ["", gain.reading()]
        result.table(["Gain, in points", "Ours", "The paper's", "Reading"], claims)
        keys = ["loss", "accuracy", "test_accuracy"]
        sweeps.add_figures(result, rows, keys, f"{table['folder']}-", matched)
    result.appendix(numbers)
    return result
