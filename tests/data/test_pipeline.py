import threading

import numpy as np
import tensorflow as tf

from keras_kcm._data import dataset, pipeline

X = np.random.default_rng(0).integers(0, 256, (6, 5, 5, 3), "uint8")


def test_pad_crop_and_flip():
    split = dataset.Split(np.repeat(X[:1], 400, 0), np.arange(400))
    x, y = map(
        np.concatenate,
        zip(*pipeline.batches(split, 64, seed=0, pad=1, flip=True), strict=True),
    )
    padded = np.pad(split.inputs()[0], [(1, 1), (1, 1), (0, 0)])
    crops = [padded[i : i + 5, j : j + 5] for i in range(3) for j in range(3)]
    possible = {crop[:, ::step].tobytes() for crop in crops for step in (1, -1)}
    assert {image.tobytes() for image in x} == possible
    assert sorted(y) == list(range(400)) != y.tolist()


def test_workers_read_disjoint_parts_of_the_same_batches():
    def labels(context=None):
        data = pipeline.batches(
            dataset.Split(X, np.arange(6)), 5, seed=0, epochs=range(3, 4), context=context
        )
        return [y.numpy().tolist() for _, y in data]

    first, second = (labels(tf.distribute.InputContext(2, worker, 2)) for worker in (0, 1))
    assert [a + b for a, b in zip(first, second, strict=True)] == labels()


def test_reflected_crops_that_flip_in_every_other_epoch():
    split = dataset.Split(np.repeat(X[:1], 200, 0), np.arange(200))
    padded = np.pad(split.inputs()[0], [(1, 1), (1, 1), (0, 0)], "reflect")
    crops = [padded[i : i + 5, j : j + 5] for i in range(3) for j in range(3)]
    flipped = {crop[:, ::step].tobytes(): step < 0 for crop in crops for step in (1, -1)}

    def flips(epoch):
        options = {"pad": 1, "flip": True, "reflect": True, "alternate": True}
        ((x, y),) = pipeline.batches(
            split, 200, seed=0, epochs=range(epoch, epoch + 1), **options
        ).as_numpy_iterator()
        return np.array([flipped[image.tobytes()] for image in x])[np.argsort(y)]

    assert 70 < flips(0).sum() < 130 and (flips(0) != flips(1)).all()


def test_no_tuner_runs_for_the_end_of_an_epoch_to_wait_on():
    assert pipeline.batches(dataset.Split(X, np.arange(6)), 5).options().autotune.enabled is False


def test_batches_are_made_side_by_side_and_keep_their_order():
    second_is_read, overlapped = threading.Event(), []

    class Slow(dataset.Split):
        def batch(self, rows):
            if isinstance(rows, slice):
                return super().batch(rows)
            if rows[0] == 0:
                overlapped.append(second_is_read.wait(5))
                threading.Event().wait(0.2)
            second_is_read.set()
            return super().batch(rows)

    labels = [y.numpy().tolist() for _, y in pipeline.batches(Slow(X, np.arange(6)), 2)]
    assert overlapped == [True] and labels == [[0, 1], [2, 3], [4, 5]]


def test_later_epochs_are_the_same_whichever_comes_first():
    def labels(*epochs):
        data = pipeline.batches(dataset.Split(X, np.arange(6)), 4, seed=5, epochs=range(*epochs))
        return [y.numpy().tolist() for _, y in data]

    assert labels(3) == labels(1) + labels(1, 3) and labels(1) != labels(1, 2)
