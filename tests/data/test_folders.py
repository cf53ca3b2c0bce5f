"""A folder of images is read rightly, or refused."""

import itertools
import unicodedata

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from keras_kcm._core.errors import UsageError
from keras_kcm._data import sources
from tests.commands import Epochs, read, run

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def make(root, folders, count=5):
    """Fills each folder with random images. In `folders`, a * stands for both cat and dog."""
    rng = np.random.default_rng(0)
    for pattern in folders.split():
        for name in sorted({pattern.replace("*", animal) for animal in ("cat", "dog")}):
            (root / name).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                pixels = rng.integers(0, 256, (8, 8, 3), "uint8")
                Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


def load(root, **options):
    return sources.load(str(root), 8, **options)


def summary(data):
    return " ".join(data.class_names), len(data.train), len(data.test)


# The fingerprints are those in stored runs, and never change.
@pytest.mark.parametrize(
    ("folders", "expected", "fingerprint"),
    [
        ("*", ("cat dog", 8, 2), "a9676b951d09887c"),
        ("bus car train", ("bus car train", 12, 3), "d85cc94441247802"),
        ("cat/tabby cat/tom dog/pug", ("cat dog", 12, 3), "4b3819b3902d5e2a"),
        ("Train/* test/*", ("cat dog", 10, 10), "b636035d0e2b3b84"),
        ("train/* test/cat val/* extra/*", ("cat dog", 10, 5), "6919c033e471da45"),
        ("train/* test", ("cat dog", 8, 2), "a9676b951d09887c"),
        ("seg_train/* seg_test/* seg_pred", ("cat dog", 10, 10), "b636035d0e2b3b84"),
        ("train_val/* test/cat", ("cat dog", 10, 5), "6919c033e471da45"),
    ],
)
def test_plain_layouts(folders, expected, fingerprint, tmp_path):
    data = load(make(tmp_path, folders))
    assert (summary(data), data.fingerprint) == (expected, fingerprint)
    assert load(tmp_path, stored={"class_names": data.class_names}).fingerprint == fingerprint


def test_one_folder_is_never_both_splits(tmp_path):
    data = load(make(tmp_path, "train_val/*"))
    assert summary(data) == ("cat dog", 8, 2)
    assert not {x.tobytes() for x in data.train.x} & {x.tobytes() for x in data.test.x}
    with pytest.raises(UsageError, match="one folder"):
        load(tmp_path, train_split="train_val", test_split="train_val/")
    (tmp_path / "test").symlink_to(tmp_path / "train_val")
    with pytest.raises(UsageError, match="same file as a training image"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("folders", "train", "test", "expected"),
    [
        ("trainset/* testset/*", "trainset", "testset", ("cat dog", 10, 10)),
        ("train test", ".", None, ("test train", 8, 2)),
        ("* test", ".", None, ("cat dog test", 12, 3)),
        ("* test1", ".", None, ("cat dog test1", 12, 3)),
        ("* test_images", ".", None, ("cat dog test_images", 12, 3)),
        ("aTrain aTest", ".", None, ("aTest aTrain", 8, 2)),
        ("* test/*", None, "test", ("cat dog", 10, 10)),
        ("* rest/*", ".", "rest", ("cat dog", 10, 10)),
        ("bus/a car/b freight_train/*", ".", None, ("bus car freight_train", 16, 4)),
        ("bus car train/*", ".", None, ("bus car train", 16, 4)),
        ("train/* eval/*", "train", "eval", ("cat dog", 10, 10)),
        ("seg_train/seg_train/*", "seg_train/seg_train", None, ("cat dog", 8, 2)),
        ("lernen/* prüfen/*", "lernen", "prüfen", ("cat dog", 10, 10)),
        ("train/* test_a/* test_b/cat", "train", "test_b", ("cat dog", 10, 5)),
    ],
)
def test_other_layouts_need_their_splits_named(folders, train, test, expected, tmp_path):
    with pytest.raises(UsageError, match=r"leaves open.*`train_split`.*`test_split`"):
        load(make(tmp_path, folders))
    assert summary(load(tmp_path, train_split=train, test_split=test)) == expected


def test_a_stored_run_settles_the_layout_and_every_run_says_what_it_read(
    tmp_path, monkeypatch, capsys
):
    Epochs(monkeypatch)
    root, out = make(tmp_path / "data", "bus/* car/* ."), tmp_path / "run"
    (root / "bus/notes.txt").write_text("")
    command = ["train", "--data", root, "--image-size", 8, "--model", "mlp", "--epochs", 1]
    assert run(*command, "--out", out) == 1
    assert "bus/{cat, dog}, car/{cat, dog}" in (error := capsys.readouterr().err)
    assert "--train-split (. for the top one)" in error
    assert run(*command, "--train-split", ".", "--out", out) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("bus: 8+2, car: 8+2", "5 in ./", "1 .txt", "--flip"))
    assert not read(out / "run.json")["settings"]["flip"]

    record = (out / "run.json").read_text()
    (out / "run.json").write_text(record.replace('"train_split": ".",', ""))
    assert run(*command, "--out", out) == 0
    assert run("certify", out, "--examples", 1, "--num-samples", 2) == 0


def test_whatever_pillow_reads_is_read(tmp_path):
    make(tmp_path / "elsewhere", "more")
    root = make(tmp_path / "data", "*")
    (root / "cat/linked").symlink_to(tmp_path / "elsewhere/more")
    (root / "cat/loop").symlink_to(root)
    image = Image.new("RGB", (8, 8), "red")
    for name in ("a.jp2", "b.pnm", "c.mpo", "d.tga"):
        image.save(root / "dog" / name)
    image.save(root / "dog/bare", "PNG")
    for name in ("README", "boxes.xml", "weights.h5"):
        (root / "dog" / name).write_text("not an image")
    data = load(root)
    assert np.bincount([*data.train.y, *data.test.y]).tolist() == [10, 10]
    assert "Passed over other files: 1 .h5, 1 .xml, 1 with no extension." in data.describe()
    (root / "dog/photo.HEIC").write_bytes(b"")
    with pytest.raises(UsageError, match="pillow-heif"):
        load(root)


def test_one_name_in_two_unicode_forms_is_one_class(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
    data = load(make(tmp_path, f"train/{composed} train/{decomposed} train/tea test/{decomposed}"))
    assert summary(data) == (f"{composed} tea", 15, 5) and not data.test.y.any()


def save_ramps(root, bright, dark, suffix="tif"):
    for name, values in ("train/a", bright), ("train/b", dark), ("test/b", dark):
        (root / name).mkdir(parents=True)
        Image.fromarray(values).save(root / name / f"0.{suffix}")
    return root


@pytest.mark.parametrize(
    ("white", "dtype", "suffix"),
    [
        (1, "float32", "tif"),
        (5, "float32", "tif"),
        (255, "float32", "tif"),
        (255, "int32", "tif"),
        (255, "uint16", "png"),
        (4095, "uint16", "png"),
        (65535, "uint16", "tif"),
    ],
)
def test_deep_images_share_one_range(white, dtype, suffix, tmp_path):
    bright, dark = ((share * white * RAMP).astype(dtype) for share in (1, 0.25))
    data = load(save_ramps(tmp_path, bright, dark, suffix))
    np.testing.assert_allclose(data.train.inputs(data.train.y == 0)[0, ..., 0], RAMP, atol=0.005)
    np.testing.assert_allclose(data.test.inputs(0)[..., 0], RAMP / 4, atol=0.005)
    assert f"{white} is white" in " ".join(data.describe())


@pytest.mark.parametrize(
    ("bright", "dark", "message"),
    [
        ((2000 * RAMP - 1000).astype("int32"), RAMP.astype("int32"), "from -1000 to 1000"),
        (np.float32(RAMP * np.nan), np.float32(RAMP), "from nan to nan"),
        (np.float32(255 * RAMP), np.float32(RAMP), "on one scale"),
        (np.uint8(0 * RAMP), np.uint8(0 * RAMP), "Every image is blank"),
    ],
)
def test_values_that_make_no_picture_are_refused(bright, dark, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        load(save_ramps(tmp_path, bright, dark))


def test_bits_and_signs_that_pillow_would_lose_are_refused(tmp_path):
    path = make(tmp_path, "*") / "cat/0.png"
    colour = np.repeat(RAMP[..., None], 3, -1)
    path.write_bytes(tf.io.encode_png(np.uint16(65535 * colour)).numpy())
    assert len(load(tmp_path).train) == 8
    path.write_bytes(tf.io.encode_png(np.uint16(4095 * colour)).numpy())
    with pytest.raises(UsageError, match="lower bits"):
        load(tmp_path)
    Image.new("L", (8, 8), 200).save(path, "TIFF", tiffinfo={339: 2})
    with pytest.raises(UsageError, match="signed bytes"):
        load(tmp_path)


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
    with pytest.raises(UsageError, match=r"broken\.png cannot be read"):
        sources.load(str(tmp_path))


def test_named_splits_and_transparency(tmp_path):
    for name in ("seg_train/a", "seg_train/b", "val/a", "test"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(tmp_path / name / "1.png")
    with pytest.raises(UsageError, match="Every image is blank"):
        sources.load(str(tmp_path))
    Image.new("L", (4, 4)).save(tmp_path / "val/a/1.png")
    data = sources.load(str(tmp_path))
    assert (data.class_names, len(data.train), len(data.test)) == (["a", "b"], 2, 1)
    assert data.train.x.min() == 255


@pytest.mark.parametrize("splits", [["."], ["train", "test"]])
def test_classes_are_in_the_order_of_keras_unless_a_run_has_stored_another(splits, tmp_path):
    levels = {"Tulip": 10, "daisy": 100, "rose": 200}
    for split, (name, level), index in itertools.product(splits, levels.items(), range(2)):
        (tmp_path / split / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), level + index).save(tmp_path / split / name / f"{index}.png")
    in_keras = keras.utils.image_dataset_from_directory(tmp_path / splits[0], verbose=False)
    earlier = ["daisy", "rose", "Tulip"]
    for names, stored in (in_keras.class_names, {}), (earlier, {"class_names": earlier}):
        data = sources.load(str(tmp_path), 4, stored=stored)
        assert data.class_names == names
        for split in data.train, data.test:
            assert (split.x[:, 0, 0, 0] // 2 * 2).tolist() == [levels[names[y]] for y in split.y]
    # As commit 6993645 read them.
    assert data.fingerprint == ["df5bf9ddcec3d591", "9816c8cae2648610"][len(splits) - 1]


def two_classes(root, save):
    """Calls `save(path without a suffix, index)` for ten images."""
    for index in range(10):
        (folder := root / "ab"[index % 2]).mkdir(exist_ok=True)
        save(folder / str(index), index)
    return str(root)


def test_a_tiff_of_several_pages_is_refused_unless_a_run_has_read_it(tmp_path):
    def save(path, index):
        page, *more = (Image.new("L", (4, 4), 9 * index + i) for i in range(1 + (index == 3)))
        page.save(path.with_suffix(".tif"), save_all=True, append_images=more)

    with pytest.raises(ValueError, match=r"3\.tif has several pages"):
        sources.load(two_classes(tmp_path, save))
    assert len(sources.load(str(tmp_path), stored={"class_names": ["a", "b"]}).train) == 8
    with pytest.raises(ValueError, match="several pages"):  # A new run, from that run's model.
        sources.load(str(tmp_path), like={"class_names": ["a", "b"]})


@pytest.mark.parametrize("bright", [(0, 0), slice(None)], ids=["a pixel", "an image"])
def test_a_hot_pixel_does_not_turn_a_set_dark(bright, tmp_path):
    def save(path, index):
        pixels = np.random.default_rng(index).integers(0, 4096, (16, 16), "uint16")
        pixels[bright] = 65535 if index == 3 else pixels[bright]
        Image.fromarray(pixels).save(path.with_suffix(".png"))

    if bright == slice(None):
        assert "65535 is white" in " ".join(sources.load(two_classes(tmp_path, save)).notes)
        return
    with pytest.raises(ValueError, match=r"few pixels of .*3\.png reach 65535"):
        sources.load(two_classes(tmp_path, save))


def test_copies_of_a_photograph_stay_on_one_side(tmp_path):
    def save(path, index):
        pixels = np.random.default_rng(index).integers(0, 256, (8, 8, 3), "uint8")
        for copy in range(3):
            Image.fromarray(pixels).save(f"{path} ({copy}).png")

    data = sources.load(two_classes(tmp_path, save))
    assert len(data.test) == 6 and not {*map(bytes, data.train.x)} & {*map(bytes, data.test.x)}
