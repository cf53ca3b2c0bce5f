"""The test examples of finished runs."""

from collections.abc import Sequence

from keras_kcm._core.errors import UsageError
from keras_kcm._data.dataset import Split
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.settings import load_data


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
