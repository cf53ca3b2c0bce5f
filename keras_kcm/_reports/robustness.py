"""Accuracy under attack and certified accuracy, as text."""

from keras_kcm import robustness
from keras_kcm._core.files import Json
from keras_kcm._core.text import printable
from keras_kcm._reports.rows import RULES
from keras_kcm._reports.tables import format_table

UNIT_NAMES = {"pixels": "pixels", "normalised": "normalised units (standard deviations)"}
COLUMNS = {
    "clean": "Clean",
    "white_fgsm": "White FGSM",
    "white_ifgsm": "White I-FGSM",
    "white_pgd": "White PGD",
    "black_fgsm": "Black FGSM",
    "black_ifgsm": "Black I-FGSM",
}


def format_attacks(report: Json) -> str:
    parts = []
    for unit, rows in report["tables"].items():
        cells = [
            [row["run"], RULES[row["rule"]]]
            + [f"{100 * row[key]:.1f}" if key in row else "-" for key in COLUMNS]
            for row in rows
        ]
        parts.append(
            f"Accuracy (%) on {report['examples']} test examples, L-infinity budget "
            f"{report['epsilon']:g} in {UNIT_NAMES[unit]}\n"
            + format_table(["Run", "Rule", *COLUMNS.values()], cells, labels=2)
        )
    black = "Black-box columns need a second run, or a source run."
    if report["source"]:
        black = f"Black-box examples are made on {printable(report['source'])}."
    steps = f"White-box I-FGSM takes {report['steps']} steps and PGD {report['pgd_steps']}."
    return "\n\n".join([*parts, f"{steps} {black}"])


def format_certificates(report: Json) -> str:
    rows = [
        [f"{radius:.4g}", f"{100 * share:.1f}"] for radius, share in report["certified_accuracy"]
    ]
    draws = report["num_samples"]
    limit = robustness.certified_radius(
        draws, draws, report["scale"], report["failure_probability"]
    )
    return (
        format_table([f"L2 radius ({report['units']})", "Certified accuracy (%)"], rows)
        + f"\n{len(report['labels'])} test examples, {draws:,} draws each, failure "
        f"probability {report['failure_probability']:g}; {report['labels'].count(-1)} abstained "
        f"and count as errors.\nA radius above {limit:.3g} needs more draws.\n"
        f"The certificate is for the {report['classifier']}."
    )
