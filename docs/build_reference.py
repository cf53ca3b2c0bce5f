"""Writes reference.md from the public names' signatures and docstrings. Run as `make docs`."""

import inspect
import re
import textwrap
from pathlib import Path

import keras_kcm

PAGE = Path(__file__).with_name("reference.md")
# The package's parts call these on each other.
INTERNAL = {
    "around",
    "axes_in",
    "check_inputs",
    "in_a_step",
    "in_steps",
    "moves",
    "objective",
    "ranked",
}


def modules(module=keras_kcm):
    yield module
    for name in module.__all__:
        if inspect.ismodule(getattr(module, name)):
            yield from modules(getattr(module, name))


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    call = f"{name}{inspect.Signature(plain)}"
    return f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```"


def markdown(docstring):
    """Fences doctests, and turns the entries under `Args:` and the like into a list."""
    blocks = []
    for block in inspect.cleandoc(docstring or "").split("\n\n"):
        title, _, body = block.partition("\n")
        if block.startswith(">>>"):
            blocks.append(f"```pycon\n{block}\n```")
        elif re.fullmatch(r"[A-Z]\w+:", title):
            entries = [" ".join(e.split()) for e in re.split(r"\n(?=\S)", textwrap.dedent(body))]
            items = ["- " + re.sub(r"^([*\w, ]+):", r"`\1`:", entry) for entry in entries]
            blocks.append("\n".join([title, "", *items]))
        else:
            blocks.append(textwrap.dedent(block) if block.lstrip().startswith("|") else block)
    return "\n\n".join(blocks)


def public_bases(cls):
    public = [getattr(module, name) for module in modules() for name in module.__all__]
    return [base for base in cls.__mro__[1:] if any(base is value for value in public)]


def methods(cls):
    """Those that this package documents. What Keras or scikit-learn call is in their manuals."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("keras_kcm")]
    foreign = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    foreign |= {name for base in public_bases(cls) for name in dir(base)}
    found = {name: value for base in reversed(ours) for name, value in vars(base).items()}
    for name, value in found.items():
        is_own = name not in foreign | INTERNAL or name == "export"
        if inspect.isfunction(value) and value.__doc__ and is_own and not name.startswith("_"):
            yield name, value


def render():
    parts = ["# API reference", "Generated from the docstrings by `make docs`."]
    for module in modules():
        prefix = module.__name__.replace("keras_kcm", "kcm")
        parts += [f"## `{prefix}`", markdown(module.__doc__)]
        for name in module.__all__:
            value = getattr(module, name)
            if not callable(value):
                continue
            parts += [f"### `{prefix}.{name}`", signature(name, value), markdown(value.__doc__)]
            if not inspect.isclass(value):
                continue
            parts += [f"It has the methods of `{base.__name__}`." for base in public_bases(value)]
            for method, function in methods(value):
                parts += [signature(f"{name}.{method}", function), markdown(function.__doc__)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
