import json
from html.parser import HTMLParser

import keras
import numpy as np

from keras_kcm import cli
from tests.commands import Epochs
from tests.compare.problems import CLASSES as ARRAYS
from tests.helpers import dense_net


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(page.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_own_files_on_the_command_line_stay_text_in_the_report(tmp_path, monkeypatch, capsys):
    names = ["<script>alert(1)</script>", "$a_b^$ & c"]
    data, model = tmp_path / "<b>data.npz", tmp_path / "<i>My Net.keras"
    keys = ("x_train", "y_train", "x_test", "y_test")
    np.savez(data, **dict(zip(keys, ARRAYS, strict=True)), class_names=names)
    dense_net(4, 2, activation="softmax").save(model)
    options = ["--noise", "0", "--alpha", "0.2,1", "--seeds", "1", "--epochs", "1"]
    Epochs(monkeypatch)
    out = tmp_path / "out"
    files = ["--data", str(data), "--model", str(model), "--out", str(out)]
    assert cli.main(["compare", *files, *options]) == 0
    numbers = json.loads((out / "numbers.json").read_text())
    assert [row["alpha"] for row in numbers["rows"]] == [None, 0.2, 1]
    assert numbers["verdict"]["code"] in capsys.readouterr().out

    page = Parsed(out / "report.html")
    assert not page.tags & {"script", "b", "i"}
    assert all(name in page.text for name in (*names, data.name, model.name, keras.__version__))
    assert len(page.sources) == 3 and all(source.startswith("data:") for source in page.sources)
