"""The examples, the docstrings' examples and the README's code all run."""

import doctest
import importlib
import pkgutil
import re
import runpy

import pytest

import keras_kcm
from tests.helpers import ROOT, dense_net, table


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_example(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    output = capsys.readouterr().out
    assert output.strip() and not re.search(r"\bnan\b", output)
    assert all(float(score) > 85 for score in re.findall(r"Test accuracy: ([\d.]+)%", output))


def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(keras_kcm.__path__, "keras_kcm.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(r.attempted for r in results) > 0 == sum(r.failed for r in results)


def test_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    x, y = table()
    exec(code, {"base": dense_net(), "x": x, "y": y})
    assert list(tmp_path.rglob("saved_model.pb"))


def test_links_between_pages():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
