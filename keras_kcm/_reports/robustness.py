"""Accuracy under attack and certified accuracy, as text."""

import numpy as np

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
_EUCLIDEAN_COLUMNS = {"clean": "Clean", "white_pgd": "White PGD", "black_pgd": "Black PGD"}


def format_attacks(report: Json) -> str:
    parts, is_euclidean = [], report["norm"] != "inf"
    columns, norm = (_EUCLIDEAN_COLUMNS, "L2") if is_euclidean else (COLUMNS, "L-infinity")
    for unit, rows in report["tables"].items():
        cells = [
            [row["run"], RULES[row["rule"]]]
            + [f"{100 * row[key]:.1f}" if key in row else "-" for key in columns]
            for row in rows
        ]
        parts.append(
            f"Accuracy (%) on {report['examples']} test examples, {norm} budget "
            f"{report['epsilon']:g} in {UNIT_NAMES[unit]}\n"
            + format_table(["Run", "Rule", *columns.values()], cells, labels=2)
        )
    black = "Black-box columns need a second run, or a source run."
    if report["source"]:
        black = f"Black-box examples are made on {printable(report['source'])}."
    steps = f"White-box I-FGSM takes {report['steps']} steps and PGD {report['pgd_steps']}."
    steps = f"PGD takes {report['pgd_steps']} steps." if is_euclidean else steps
    return "\n\n".join([*parts, f"{steps} {black}"])


def format_certificates(report: Json) -> str:
    rows = [
        [f"{radius:.4g}", f"{100 * share:.1f}"] for radius, share in report["certified_accuracy"]
    ]
    header = [f"{report['norm'].upper()} radius ({report['units']})", "Certified accuracy (%)"]
    cap, draws = report["num_samples"], np.array(report["draws"])
    average = f"The average certified radius is {report['average_radius']:.3f}"
    if report["radius"] is None:
        spent = f"{cap:,} draws each"
        average += f". A radius above {report['largest_radius']:.3g} needs more draws."
    else:
        spent = (
            f"{draws.mean():,.0f} draws on average, {np.sum(draws == cap)} at the cap of {cap:,}"
        )
        average += " or more: stopping early understates every other radius."
    return (
        format_table(header, rows) + f"\n{len(draws)} test examples, {spent}, failure probability "
        f"{report['failure_probability']:g}; {report['labels'].count(-1)} abstained and count as "
        f"errors.\n{average}\nThe certificate is for the {report['classifier']}."
    )


def format_vote_attack(report: Json) -> str:
    pairs = zip(report["certified_accuracy"], report["attacked_accuracy"], strict=True)
    rows = [[f"{r:.4g}", f"{100 * low:.1f}", f"{100 * high:.1f}"] for (r, low), (_, high) in pairs]
    header = [f"L2 radius ({report['units']})", "Certified: at least (%)", "Attacked: at most (%)"]
    return (
        format_table(header, rows)
        + f"\nThe accuracy of the vote on {len(report['labels'])} test examples. PGD takes "
        f"{report['steps']} steps of {report['eot_samples']} draws, and each vote "
        f"{report['num_samples']:,}.\nThe attack changed {report['contradictions']} vote(s) inside "
        "a certified radius."
    )
