"""One report in two forms: plain text for the terminal, and a self-contained HTML page."""

import base64
from collections.abc import Sequence
from html import escape
from pathlib import Path

from matplotlib.figure import Figure

from keras_kcm._core.progress import say
from keras_kcm._core.store import Store
from keras_kcm._core.text import printable
from keras_kcm._reports import plots
from keras_kcm._reports.numbers import PAGE, Numbers
from keras_kcm._reports.tables import format_table

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
  max-width: 64rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem }
div { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 0.92rem }
th, td { padding: 0.3rem 0.7rem; border-bottom: 1px solid #ddd; text-align: left }
th { border-color: #555; vertical-align: bottom }
.number { text-align: right }
td.number { white-space: nowrap }
pre { background: #f3f3f3; padding: 0.8rem; white-space: pre-wrap }
figure { margin: 1.5rem 0 }
figcaption { color: #555; font-size: 0.92rem }
img { max-width: 100% }
</style>
"""


def _text(value: object) -> str:
    return escape(printable(str(value)))


class Page:
    """Everything added is text, never markup."""

    def __init__(self, title: str) -> None:
        self._title = _text(title)
        self._html: list[str] = []
        self._plain: list[str] = []
        self._images: dict[str, bytes] = {}

    def __str__(self) -> str:
        return "\n\n".join(self._plain)

    @property
    def html(self) -> str:
        """Without a head or a title, as a part of another page."""
        return "\n".join(self._html)

    def heading(self, text: str) -> None:
        self._html.append(f"<h2>{_text(text)}</h2>")
        self._plain.append(printable(text))

    def text(self, *lines: str) -> None:
        self._html.append(f"<p>{'<br>'.join(map(_text, lines))}</p>")
        self._plain.append("\n".join(map(printable, lines)))

    def code(self, line: str) -> None:
        self._html.append(f"<pre>{_text(line)}</pre>")
        self._plain.append(f"    {printable(line)}")

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1) -> None:
        """The first `labels` columns are words, and the others numbers."""
        self._html.append(_table(header, rows, labels))
        self._plain.append(format_table(header, rows, labels))

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        """Embeds the figure. `save` also writes it as `name.png`."""
        image = self._images[f"{name}.png"] = plots.png(figure, dpi=110)
        source = f"data:image/png;base64,{base64.b64encode(image).decode()}"
        self._html.append(
            f'<figure><img src="{source}" alt="{_text(name.replace("-", " "))}">'
            f"<figcaption>{_text(caption)}</figcaption></figure>"
        )

    def appendix(self, numbers: Numbers) -> None:
        """The settings and versions, on the page only."""
        sections = {
            "Settings": {**numbers["settings"], "seeds": numbers["seeds"]},
            "Data": numbers.get("data"),
            "Versions": numbers["versions"],
        }
        for title, values in sections.items():
            if values:
                rows = [[key, value] for key, value in values.items() if value is not None]
                self._html += [f"<h2>{title}</h2>", _table(["Name", "Value"], rows, labels=2)]

    def save(self, folder: Path) -> None:
        store = Store(folder)
        store.claim(folder / PAGE)
        for name, image in self._images.items():
            if store.foreign([folder / name]):
                say(f"{folder / name} is not keras-kcm's, so it stays. See the report's figure.")
            else:
                store.write(folder / name, image)
        start = f"{_HEAD}<title>{self._title}</title></head><body><h1>{self._title}</h1>"
        store.write(folder / PAGE, f"{start}\n{self.html}\n</body></html>\n".encode())


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], labels: int) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        kinds = [""] * labels + [' class="number"'] * (len(cells) - labels)
        pairs = zip(kinds, cells, strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{_text(cell)}</{tag}>' for kind, cell in pairs)}</tr>"

    body = "\n".join(line("td", row) for row in rows)
    return f"<div><table>\n{line('th', header)}\n{body}\n</table></div>"
