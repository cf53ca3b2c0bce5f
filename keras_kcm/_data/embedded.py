"""The small sets that come with scikit-learn."""

import numpy as np
import sklearn.datasets

from keras_kcm._data.dataset import Dataset, Split


def _digits() -> Dataset:
    digits = sklearn.datasets.load_digits()
    everything = Split((digits.images[..., None] / 16).astype(np.float32), digits.target)
    return Dataset(*everything.hold_out(0.25), list("0123456789"))


def _moons() -> Dataset:
    x, y = sklearn.datasets.make_moons(500, noise=0.15, random_state=0)
    x = (x - x.min(0)) / np.ptp(x, axis=0)
    return Dataset(*Split(x.astype(np.float32), y).hold_out(0.25), ["upper", "lower"])


EMBEDDED = {"digits": _digits, "moons": _moons}
