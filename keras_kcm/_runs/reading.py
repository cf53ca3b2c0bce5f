"""Reads the data that options or finished runs name."""

from collections.abc import Sequence

from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._data import sources
from keras_kcm._data.dataset import Dataset, Split
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.options import Options
from keras_kcm._runs.settings import DEFAULTS, READING, is_a_preset


def load_data(options: Options, stored: Json | None = None, like: Json | None = None) -> Dataset:
    """`stored` and `like` are the "data" of a run's record, as `sources.load` takes them."""
    reading: Options = {name: options.get(name) for name in (*READING[1:], "image_size")}
    if is_a_preset(options.get("model")):  # That is the backbone's, and arrays keep their own.
        reading["image_size"] = None
    reading["copies_together"] = options.get("copies_together", True)
    source = options.get("data") or DEFAULTS["data"]
    return sources.load(source, stored=stored, like=like, **reading)


def held_out_examples(folders: Sequence[RunFolder], source: str | None, count: int) -> Split:
    """Up to `count` test examples, evenly spaced, of the data that all the runs trained on."""
    record = folders[0].record()
    source = source or record["settings"]["data"]
    data = load_data(record["settings"] | {"data": source}, record["data"])
    for folder in folders:
        if folder.record()["data"].get("fingerprint") != data.fingerprint:
            raise UsageError(
                f"{folder.path} was not trained on what {source} holds. Give runs on one data set, "
                "and `data` if it has moved."
            )
    return data.test.evenly_spaced(count)
