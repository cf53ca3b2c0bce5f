import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from keras_kcm.experiments import dataset, pipeline, sources
from keras_kcm.experiments.errors import RunError

X = np.random.default_rng(0).integers(0, 256, (6, 5, 5, 3), "uint8")
Y = np.arange(6) % 3


def load_npz(tmp_path, x=X, y=Y, **more):
    np.savez(
        tmp_path / "data.npz", **{"x_train": x, "y_train": y, "x_test": x, "y_test": y, **more}
    )
    return sources.load(str(tmp_path / "data.npz"))


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X.astype("int64"), Y[:, None].astype("uint8")),
        (X / 255, np.eye(3)[Y]),
        (X.astype("float32"), Y + 1.0),
        (X.transpose(0, 3, 1, 2), np.array(["ant", "bee", "cat"])[Y]),
    ],
)
def test_npz_as_people_save_it(tmp_path, x, y):
    data = load_npz(tmp_path, x, y)
    np.testing.assert_allclose(data.train.inputs(), X / 255, atol=1e-7)
    np.testing.assert_array_equal(data.test.y, Y)
    assert len(data.class_names) == 3


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y_train": Y[:5]}, "x_train has 6 rows but y_train has 5"),
        ({"x": X / 128 - 1}, "without normalising"),
        ({"x_test": X / 255}, r"both in \[0, 255\]"),
        ({"x_test": X * np.nan}, "x_test holds NaN"),
        ({"y": Y / 2}, "one class per example"),
        ({"class_names": ["a", "b"]}, "class_names"),
        ({"y_test": np.array([{}] * 6)}, "no Python objects"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    with pytest.raises(RunError, match=message):
        load_npz(tmp_path, **arrays)


def test_missing_key_and_size_limit(tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", X_train=X, y_train=Y, x_test=X)
    with pytest.raises(RunError, match=r"lacks y_test; it has .*X_train"):
        sources.load(str(tmp_path / "a.npz"))
    monkeypatch.setattr(dataset, "MAX_BYTES", 100)
    with pytest.raises(RunError, match="above the limit"):
        load_npz(tmp_path)


def test_folder_as_people_keep_it(tmp_path):
    files = {
        "Train/dark/a.JPG": Image.new("L", (40, 9), 51),
        "Train/dark/more/b.png": Image.fromarray(np.full((3, 3), 51 * 257, "uint16")),
        "Train/light/c.PNG": Image.new("RGBA", (7, 7), (204, 204, 204, 255)),
        "test/Light/d.bmp": Image.new("RGB", (64, 64), (204, 204, 204)),
        "Train/.ipynb_checkpoints/e.png": Image.new("L", (2, 2)),
    }
    for name, image in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / name)
    for stray in (".DS_Store", "._a.JPG", "Thumbs.db"):
        (tmp_path / "Train/dark" / stray).write_text("not an image")

    data = sources.load(str(tmp_path), 8)
    assert data.class_names == ["dark", "light"] and data.train.x.shape == (3, 8, 8, 3)
    for split in data.train, data.test:
        np.testing.assert_allclose(split.inputs().mean((1, 2, 3)), 0.2 + 0.6 * split.y, atol=0.01)
    assert len(sources.load(str(tmp_path / "Train")).test) == 1

    (tmp_path / "Train/light/broken.png").write_bytes(b"\x89PNG")
    with pytest.raises(RunError, match=r"broken\.png cannot be read"):
        sources.load(str(tmp_path))


@pytest.fixture
def tfds(tmp_path, monkeypatch):
    import tensorflow_datasets

    def offline(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr("requests.Session.send", offline)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    return tensorflow_datasets


def test_cifar10_through_tfds(tfds, tmp_path):
    from keras_kcm.experiments.tfds_source import fail_fast

    fail_fast(tfds)
    images, names = np.resize(X, (6, 32, 32, 3)), [f"class {i}" for i in range(10)]
    features = {
        "id": tfds.features.Text(),
        "image": tfds.features.Image(shape=(32, 32, 3)),
        "label": tfds.features.ClassLabel(names=names),
    }
    rows = tf.data.Dataset.from_tensor_slices({"id": list("abcdef"), "image": images, "label": Y})
    tfds.dataset_builders.store_as_tfds_dataset(
        "cifar10",
        "3.0.2",
        tfds.features.FeaturesDict(features),
        {"train": rows.take(6), "test": rows.take(2)},
        data_dir=tmp_path,
    )
    data = sources.load("CIFAR10")
    stored = {(x.tobytes(), y) for x, y in zip(images, Y, strict=True)}
    assert {(x.tobytes(), y) for x, y in zip(data.train.x, data.train.y, strict=True)} == stored
    assert len(data.test) == 2 and data.class_names == names
    assert sources.load("cifar10", 8).example_shape == (8, 8, 3)


def test_tfds_failures_say_how_to_give_local_data(tfds):
    for name in ("cifar100", "no_such_set", "cifar10:9.9.9"):
        with pytest.raises(RunError, match=rf"{name}.*\.npz file"):
            sources.load(name)


def test_pad_crop_and_flip():
    split = dataset.Split(np.repeat(X[:1], 400, 0), np.arange(400))
    x, y = map(
        np.concatenate,
        zip(*pipeline.batches(split, 64, seed=(0, 0), pad=1, flip=True), strict=True),
    )
    padded = np.pad(split.inputs(0), [(1, 1), (1, 1), (0, 0)])
    crops = [padded[i : i + 5, j : j + 5] for i in range(3) for j in range(3)]
    possible = {crop[:, ::step].tobytes() for crop in crops for step in (1, -1)}
    assert {image.tobytes() for image in x} == possible
    assert sorted(y) == list(range(400)) != y.tolist()


def test_workers_read_disjoint_parts_of_the_same_batches():
    def labels(context=None):
        data = pipeline.batches(dataset.Split(X, np.arange(6)), 5, seed=(0, 3), context=context)
        return [y.numpy().tolist() for _, y in data]

    first, second = (labels(tf.distribute.InputContext(2, worker, 2)) for worker in (0, 1))
    assert [a + b for a, b in zip(first, second, strict=True)] == labels()


def test_named_splits_and_transparency(tmp_path):
    for name in ("seg_train/a", "seg_train/b", "val/a", "test"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(tmp_path / name / "1.png")
    data = sources.load(str(tmp_path))
    assert (data.class_names, len(data.train), len(data.test)) == (["a", "b"], 2, 1)
    assert data.train.x.min() == 255
