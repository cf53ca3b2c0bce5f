"""The report of `keras-kcm compare`."""

from pathlib import PurePath

from keras_kcm._compare.verdict import in_words, reach_verdict, training_cost
from keras_kcm._reports import sweeps
from keras_kcm._reports.numbers import Numbers
from keras_kcm._reports.page import Page


def page(numbers: Numbers) -> Page:
    settings, data, rows = numbers["settings"], numbers["data"], numbers["rows"]
    model, source = (PurePath(settings[key]).name for key in ("model", "data"))
    result = Page(f"KCM and Mixup on {source}")
    units = "standard deviations" if settings["noise_units"] == "normalised" else "input units"
    result.text(
        f"Model: {model}. {data['train_examples']:,} training and {data['test_examples']:,} test "
        f"examples, {settings['epochs']} epochs, {len(numbers['seeds'])} seed(s). h is in {units}."
    )
    result.table(
        [*sweeps.HEADER, "Epoch time"],
        [[*sweeps.cells(row, rows[0]), f"{training_cost(row, rows[0]):.1f}x"] for row in rows],
    )
    if len(numbers["seeds"]) > 1:
        result.text(sweeps.INTERVALS)
    result.heading("Verdict")
    verdict = reach_verdict(numbers)
    result.text(in_words(verdict))
    result.code(verdict.code)
    sweeps.add_figures(result, rows, ["loss", "validation_accuracy", "test_accuracy"])
    result.appendix(numbers)
    return result
