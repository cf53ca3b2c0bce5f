import numpy as np
import pytest
import tensorflow as tf

from keras_kcm._core.errors import UsageError
from keras_kcm._data import arrays, dataset, npz, sources
from keras_kcm._data.tfds import fail_fast

X = np.random.default_rng(0).integers(0, 256, (6, 5, 5, 3), "uint8")
Y = np.arange(6) % 3
NAMES = np.array(["ant", "bee", "cat"])


def load_npz(tmp_path, x=X, y=Y, channels=None, **more):
    np.savez(
        tmp_path / "data.npz", **{"x_train": x, "y_train": y, "x_test": x, "y_test": y, **more}
    )
    return sources.load(str(tmp_path / "data.npz"), channels=channels)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X.astype("int64"), Y[:, None].astype("uint8")),
        (X / 255, np.eye(3)[Y]),
        (X.astype("float32"), Y + 1.0),
        (X.transpose(0, 3, 1, 2), NAMES[Y]),
    ],
)
def test_npz_as_people_save_it(tmp_path, x, y):
    data = load_npz(tmp_path, x, y)
    np.testing.assert_allclose(data.train.inputs(), X / 255, atol=1e-7)
    np.testing.assert_array_equal(data.test.y, Y)
    assert len(data.class_names) == 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"y_train": Y[:5]}, "x_train has 6 rows but y_train has 5"),
        ({"x": X / 128 - 1}, "without normalising"),
        ({"x_test": X / 255}, r"both in \[0, 255\]"),
        ({"x_test": X * np.nan}, "x_test holds NaN"),
        ({"y": Y / 2}, "one class per example"),
        ({"y_train": NAMES[Y]}, "the label '0', which y_train lacks"),
        ({"y_test": Y + 1}, "the label 3, which y_train lacks"),
        ({"y_train": np.eye(3)[Y], "y_test": Y % 2 + 1}, "3 columns, and the other the labels 1"),
        ({"y_train": np.eye(3)[Y], "y_test": np.eye(2)[Y % 2]}, "3 columns but y_test has 2"),
        ({"y": 2 * (Y % 2) - 1, "y_test": -np.ones(6)}, "-1 throughout"),
        ({"x": np.full((6, 2), 1e300)}, "range of float32"),
        ({"y": np.arange(6) - 1}, "y_train has -1"),
        ({"y": 1 + Y % 2, "class_names": [1, 2, 3]}, "or the position of another"),
        ({"class_names": [b"\xe9", b"b", b"c"]}, "not UTF-8"),
        ({"x": X.reshape(30, -1), "x_train": X.reshape(30, -1) / 255}, "on one scale"),
        ({"class_names": ["a", "b"]}, "class_names"),
        ({"y_test": np.array([{}] * 6)}, "no Python objects"),
    ],
)
def test_bad_npz(tmp_path, given, message):
    with pytest.raises(UsageError, match=message):
        load_npz(tmp_path, **given)


def test_missing_key_and_size_limit(tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", X_train=X, y_train=Y, x_test=X)
    with pytest.raises(UsageError, match=r"lacks y_test; it has .*X_train"):
        sources.load(str(tmp_path / "a.npz"))
    monkeypatch.setattr(dataset, "MAX_BYTES", 100)
    with pytest.raises(UsageError, match="above the limit"):
        load_npz(tmp_path)


@pytest.mark.parametrize("source", ["table.csv", "./table.CSV.gz"])
def test_a_csv_is_pointed_to_python(source):
    with pytest.raises(UsageError, match=r"pandas.*`kcm\.compare`"):
        sources.load(source)


def test_names_and_indices_meet_through_class_names(tmp_path):
    data = load_npz(tmp_path, y_train=NAMES[Y], class_names=NAMES[::-1])
    assert data.train.y.tolist() == (2 - Y).tolist() and data.test.y.tolist() == Y.tolist()
    assert "6 of the test examples are also among the training examples." in data.describe()


@pytest.mark.parametrize(
    ("shape", "given", "read"),
    [
        ((4, 32, 32), None, (32, 32, 4)),
        ((2, 8, 6), None, (8, 6, 2)),
        ((16, 16, 13), None, (16, 16, 13)),
        ((13, 16, 16), "first", (16, 16, 13)),
        ((3, 3, 20), "last", (3, 3, 20)),
    ],
)
def test_the_channels_are_found_or_asked_for(shape, given, read, tmp_path):
    x = np.resize(X, (6, *shape))
    if given:
        with pytest.raises(UsageError, match="`channels=first` or"):
            load_npz(tmp_path, x)
    assert load_npz(tmp_path, x, channels=given).example_shape == read
    if given == "last":
        stored = {"example_shape": list(read)}
        assert sources.load(str(tmp_path / "data.npz"), stored=stored).example_shape == read


def test_a_rare_class_may_be_only_in_the_test_split():
    x, y = np.arange(100), np.arange(100) % 50
    assert arrays.from_saved(x, y, x, [*y[1:], 77]).class_names[-1] == "77"
    for other in (y + 1, [*y[1:], -1]):
        with pytest.raises(UsageError, match="which y_train lacks"):
            arrays.from_saved(x, y, x, other)


def test_float32_may_round_a_feature_but_not_merge_it(tmp_path):
    rows, y = np.arange(300), np.arange(300) % 2
    fine = np.column_stack([1.7e9 + 86_400 * rows, 0.1 * rows / np.maximum(rows, 1), rows / 7])
    assert load_npz(tmp_path, fine[1:], y[1:]).example_shape == (3,)
    for stamps in (1.7e9 + rows, 1_700_000_000 + rows):
        x = np.column_stack([rows, stamps])
        with pytest.raises(UsageError, match=r"Feature 1 of x_train.*Subtract"):
            load_npz(tmp_path, x, y)
        with pytest.raises(UsageError, match="would merge"):
            arrays.from_saved(x, y, x, y)


def test_a_subset_has_every_class():
    def rows(y, size):
        return dataset.Split(np.arange(len(y)), np.array(y)).subset(size).x.tolist()

    assert rows([0, 1, 0, 0, 2, 1, 2], 5) == [0, 1, 2, 3, 4]
    assert rows([0, 1, 0, 0, 1, 0, 2], 3) == [0, 1, 6]
    assert rows([0] * 8 + [1] * 4, 9) == [0, 1, 2, 3, 4, 5, 8, 9, 10]
    with pytest.raises(UsageError, match="`train_size` is 2, for 3 classes"):
        rows([0, 1, 2], 2)


def test_cifar_is_known_by_its_pixels(tmp_path, monkeypatch):
    x = np.resize(X, (50, 5, 5, 3))
    monkeypatch.setattr(npz, "_CIFAR_SHAPE", x.shape)
    monkeypatch.setattr(npz, "_CIFAR_SUMS", [x.sum()])
    found = [load_npz(tmp_path, v, np.arange(50) % 2).mirrors for v in (x[::-1], x / 255, x // 2)]
    assert found == [True, True, False]


@pytest.fixture
def tfds(tmp_path, monkeypatch):
    import tensorflow_datasets

    def offline(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr("requests.Session.send", offline)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    return tensorflow_datasets


def test_cifar10_through_tfds(tfds, tmp_path):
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
    assert sources.load("cifar10", 8).example_shape == (8, 8, 3) and data.mirrors


def test_tfds_digits_are_not_mirrored_and_unread_splits_are_not_counted(
    tfds, tmp_path, monkeypatch
):
    fail_fast(tfds)
    images = np.resize(X, (6, 32, 32, 3))
    features = {
        "image": tfds.features.Image(shape=(32, 32, 3)),
        "label": tfds.features.ClassLabel(num_classes=10),
        "id": tfds.features.Text(),
    }
    rows = tf.data.Dataset.from_tensor_slices({"id": list("abcdef"), "image": images, "label": Y})
    tfds.dataset_builders.store_as_tfds_dataset(
        "svhn_cropped",
        str(tfds.builder_cls("svhn_cropped").VERSION),
        tfds.features.FeaturesDict(features),
        {"train": rows.take(4), "test": rows.take(2), "extra": rows.take(5)},
        data_dir=tmp_path,
    )
    monkeypatch.setattr(dataset, "MAX_BYTES", 7 * images[0].size)
    data = sources.load("svhn_cropped")
    assert not data.mirrors and "Passed over the splits extra." in data.describe()
    assert len(sources.load("svhn_cropped", train_split="extra").train) == 5
    with pytest.raises(UsageError, match="above the limit"):
        sources.load("svhn_cropped", test_split="extra")
    with pytest.raises(UsageError, match="has the splits"):
        sources.load("svhn_cropped", test_split="dev")


def test_tfds_failures_say_how_to_give_local_data(tfds):
    for name in ("cifar100", "no_such_set", "cifar10:9.9.9"):
        with pytest.raises(UsageError, match=rf"{name}.*\.npz file"):
            sources.load(name)


def test_two_classes_of_one_name_are_refused(tmp_path):
    x, y = np.eye(3), np.arange(3)
    np.savez(tmp_path / "a.npz", x_train=x, y_train=y, x_test=x, y_test=y, class_names=[*"aba"])
    with pytest.raises(ValueError, match="'a' more than once"):
        sources.load(str(tmp_path / "a.npz"))
