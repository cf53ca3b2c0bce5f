"""Imports point down."""

import ast

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "keras_kcm"
LEVELS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"_papers"},
    {"_compare"},
    {"_runs"},
    {"_reports", "_data"},
    {"models"},
    {"robustness", "bounds", "export", "applications"},
    {"_adapters"},
    {"layers", "regression", "losses"},
    {"noise"},
    {"_core"},
    {"_startup", "_version"},
]
DEPTH = {part: depth for depth, parts in enumerate(LEVELS) for part in parts}
FILES = sorted(PACKAGE.rglob("*.py"))


def part_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_parts(source):
    """Those of `keras_kcm`, wherever in the file they are imported."""
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "Import by the full name."
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for package, *inner in (name.split(".") for name in names):
            if package == "keras_kcm":
                yield inner[0] if inner and inner[0] in DEPTH else "__init__"


def test_every_part_has_its_level():
    assert set(map(part_of, FILES)) == set(DEPTH)


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("from keras_kcm import cli, KCM", ["cli", "__init__"]),
        ("def f():\n    import keras_kcm._runs.trainer, keras", ["_runs"]),
    ],
)
def test_imports_are_found(source, parts):
    assert list(imported_parts(source)) == parts


def test_imports_point_down():
    upwards = [
        f"{file.relative_to(ROOT)} imports {part}"
        for file in FILES
        for part in imported_parts(file.read_text("utf-8"))
        if part != part_of(file) and DEPTH[part] <= DEPTH[part_of(file)]
    ]
    assert not upwards


def test_only_the_command_line_knows_a_flag():
    strings = [
        f"{file.relative_to(ROOT)}: {node.value}"
        for file in FILES
        if part_of(file) != "cli"
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if any(word.startswith("--") and word[2:3].isalpha() for word in node.value.split())
    ]
    assert not strings
