"""The examples, the docstrings' examples and the manual's code all run."""

import doctest
import importlib
import pkgutil
import re
import runpy
import shlex

import keras
import nbclient
import nbformat
import numpy as np
import pytest

import keras_kcm
from keras_kcm import cli
from tests.helpers import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GPU_CHECK = ROOT / "examples/check_gpus.py"
EXAMPLES = sorted(set((ROOT / "examples").glob("*.py")) - {GPU_CHECK})


@pytest.mark.slow
@pytest.mark.parametrize("script", EXAMPLES, ids=lambda p: p.stem)
def test_example(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    output = capsys.readouterr().out
    assert output.strip() and not re.search(r"\bnan\b", output)
    scores = re.findall(r"(?:Test accuracy[^:]*:|[Tt]est R\^2:?|clean) ([\d.]+)(%?)", output)
    assert scores, "An example prints how well its model does."
    assert all(float(score) > (85 if percent else 0.85) for score, percent in scores), scores
    if "kcm.compare(" in script.read_text("utf-8"):
        monkeypatch.setattr(keras.Model, "fit", None)
        runpy.run_path(str(script), run_name="__main__")
        assert capsys.readouterr().out.split("\n\n")[1:] == output.split("\n\n")[1:]


@pytest.mark.slow
def test_the_notebook(tmp_path):
    notebook = nbformat.read(ROOT / "examples/compare_to_export.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    nbformat.write(notebook, tmp_path / "executed.ipynb")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 3
    assert any("ERM" in output.get("data", {}).get("text/html", "") for output in outputs)
    printed = "".join(output.get("text", "") for output in outputs)
    clean, dirty = (
        float(re.search(rf"{name}: ([\d.]+)", printed)[1]) for name in ("Clean", "Dirty")
    )
    assert clean > 95 and dirty > 80


FAULTY = """
import keras, runpy, sys
call = keras.layers.Dense.call
keras.layers.Dense.call = lambda layer, x: call(layer, x) * (
    1.5 if layer.kernel.value.device.endswith("CPU:1") else 1
)
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def test_the_gpu_check_does_not_pass_without_a_gpu(monkeypatch):
    monkeypatch.setattr("sys.argv", [str(GPU_CHECK)])
    with pytest.raises(SystemExit, match="--cpu"):
        runpy.run_path(str(GPU_CHECK), run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_gpu_check_on_logical_devices(is_faulty):
    """In a process of its own, since two strategies in one would share their collectives' keys."""
    done = python(*["-c", FAULTY] * is_faulty, GPU_CHECK, "--cpu", check=False)
    verdicts = re.findall(r"^(\w+) .* differs by", done.stdout, re.M)
    assert verdicts == ["FAILED" if is_faulty else "ok"] * 7, done.stdout + done.stderr[-2000:]
    assert done.returncode == is_faulty


def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(keras_kcm.__path__, "keras_kcm.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(r.attempted for r in results) > 0 == sum(r.failed for r in results)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.stem)
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    """Pages may take `base`, `convnet`, `model`, `x` and `y` for granted."""
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).random((400, 2), np.float32)
    base = keras_kcm.applications.mlp((2,), 1 if page.stem == "bounds" else 2, hidden=(4, 4))
    scope = {"keras": keras, "kcm": keras_kcm, "base": base, "x": x, "y": np.arange(400) % 2}
    scope["model"] = keras_kcm.KCM(base, 0.1)
    steps = [keras.layers.Conv2D(2, 3), keras.layers.GlobalAveragePooling2D()]
    scope["convnet"] = keras.Sequential([keras.Input((8, 8, 3)), *steps])
    for code in blocks(page, "python"):
        for _ in range(1 + ("kcm.compare(" in code and 'out="' in code)):  # It must resume too.
            exec(code, scope)
    exports = re.search(r"\.export\(|export_vote\(", "".join(blocks(page, "python")))
    assert bool(list(tmp_path.rglob("saved_model.pb"))) == bool(exports)


def test_the_manuals_commands_parse():
    lines = [line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("keras-kcm")]
    assert len(commands) > 10
    for _, *arguments in commands:
        assert cli.parser().parse_args(arguments).command.__name__.endswith(f".{arguments[0]}")


def test_the_reference_is_current():
    builder = runpy.run_path(str(ROOT / "docs/build_reference.py"))
    assert builder["PAGE"].read_text("utf-8") == builder["render"](), "Run `make docs`."


def test_links_between_pages():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
