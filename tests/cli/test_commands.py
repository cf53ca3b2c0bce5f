import shutil
import statistics
import sysconfig

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_kcm as kcm
from keras_kcm import cli
from keras_kcm._data import sources
from keras_kcm._runs import epochs
from keras_kcm._runs.settings import OPTIONS
from tests.commands import MOONS, logged, read, run
from tests.helpers import ROOT, python

TRAIN = ["train", "--rule", "kcm", "--noise", "0.25", "--epochs", "3", "--train-size", "640"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert run(*TRAIN, "--out", folder) == 0
    return folder


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    out = tmp_path_factory.mktemp("compare")
    options = ["--seeds", 1, "--epochs", 4, "--mix", "labels", "--validation", 0.2]
    options += ["--noise", 0.1, "--noise-units", "normalised"]
    options += ["--sampling", "sobol", "--gradient-samples", 2, "--chunk-size", 8]
    assert run("compare", "--data", "moons", *options, "--out", out) == 0
    return out


def test_train_leaves_a_model_that_scores_as_reported(trained):
    test, result = sources.load("digits").test, read(trained / "result.json")
    model = keras.saving.load_model(trained / "model.keras")
    assert model.evaluate(test.x, test.y, verbose=0)[1] == pytest.approx(result["test_accuracy"])
    assert result["test_accuracy"] > 0.8
    assert model.noise == kcm.noise.Gaussian(0.25) and model.mixup is None
    assert read(trained / "run.json")["versions"]["keras"] == keras.__version__
    assert [row["epoch"] for row in read(trained / "history.json")] == [1, 2, 3]


def test_a_run_on_some_of_the_examples_says_how_many(tmp_path, capsys):
    options = ["--train-size", 80, "--epochs", 1, "--rule", "erm"]
    assert run("train", "--data", "moons", *options, "--out", tmp_path) == 0
    assert "Training on 80 of the 374 training examples." in capsys.readouterr().out


def test_a_finished_run_is_replaced_only_on_request(trained, tmp_path, capsys):
    folder = shutil.copytree(trained, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    assert run(*TRAIN, "--out", folder) == 0
    assert "already holds a finished run" in capsys.readouterr().out
    assert run(*TRAIN, "--epochs", 4, "--out", folder) == 1
    assert "--epochs was 3, now 4" in capsys.readouterr().err
    assert run(*TRAIN, "--gradient-samples", 9, "--overwrite", "--out", folder) == 1
    assert (folder / "model.keras").read_bytes() == (trained / "model.keras").read_bytes()
    options = ["--epochs", 1, "--precision", "mixed_bfloat16", "--overwrite"]
    assert run("train", *MOONS, *options, "--out", folder) == 0
    assert read(folder / "result.json")["epochs"] == 1 and (folder / "notes.txt").exists()


@pytest.mark.slow
def test_quick_with_views_serves_the_mean_of_six_and_certifies_its_base(tmp_path):
    options = ["--model", "quick", "--views", "--noise", 0.05, "--epochs", 2, "--train-size", 640]
    assert run("train", *options, "--out", tmp_path) == 0
    model, test = keras.saving.load_model(tmp_path / "model.keras"), sources.load("digits").test
    views = kcm.noise.Flip(), kcm.noise.Shift(1)
    assert (model.inference_noise, model.mixup) == (kcm.noise.Compose(*views, 0.05), None)
    accuracy = np.mean(np.argmax(model(test.x), 1) == test.y)
    assert read(tmp_path / "result.json")["test_accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0.6
    assert run("certify", tmp_path, "--examples", 2, "--num-samples", 20) == 0
    assert read(tmp_path / "certificates.json")["scale"] == 0.05


@pytest.mark.slow
def test_compare(compared):
    numbers = read(compared / "numbers.json")
    means = {}
    for row in numbers["rows"]:
        results = [read(compared / run / "result.json") for run in row["runs"]]
        assert row["test"] == pytest.approx([result["test_accuracy"] for result in results])
        means[row["label"]] = np.mean([result["validation_accuracy"] for result in results])
    assert len(means) == 4 and min(means.values()) > 0.7
    assert numbers["verdict"]["label"] == "ERM" and "One seed" in str(numbers["verdict"]["notes"])
    for name in ("gains.png", "trade-off.png", "learning-curves.png"):
        assert np.ptp(Image.open(compared / name).convert("L")) > 100


def test_tensorboard_has_every_epoch_once(trained):
    events = logged(trained, "test_accuracy")
    values = [(event.step, tf.make_ndarray(event.tensor_proto).item()) for event in events]
    history = [(row["epoch"], row["test_accuracy"]) for row in read(trained / "history.json")]
    np.testing.assert_allclose(values, history, rtol=1e-6)


@pytest.mark.slow
def test_attack(compared, tmp_path, capsys):
    runs = [compared / "kcm-h0.1-n16/seed-0", compared / "erm/seed-0"]
    assert run("attack", *runs, "--epsilon", 0.1, "--out", tmp_path) == 0
    assert "0.1 in normalised units" in capsys.readouterr().out
    tables = read(tmp_path / "attack.json")["tables"]
    smoothed, erm = tables["pixels"]
    assert smoothed["clean"] == pytest.approx(read(runs[0] / "result.json")["test_accuracy"])
    assert smoothed["white_pgd"] <= smoothed["black_fgsm"] < smoothed["clean"]
    assert "black_fgsm" not in erm and erm["white_pgd"] < tables["normalised"][1]["white_pgd"]


def test_certify(trained, tmp_path, capsys):
    assert run("certify", trained, "--examples", 10, "--num-samples", 200, "--out", tmp_path) == 0
    printed, report = capsys.readouterr().out, read(tmp_path / "certificates.json")
    limit = report["scale"] * statistics.NormalDist().inv_cdf(0.001 ** (1 / 200))
    assert "majority vote" in printed and f"above {limit:.3g} needs" in printed
    correct = np.equal(report["labels"], report["true_labels"])
    for radius, share in report["certified_accuracy"]:
        assert share == np.mean(correct & (np.array(report["radii"]) >= radius))
    assert correct.mean() > 0.5 and (tmp_path / "certified-accuracy.png").exists()


def test_export(trained, tmp_path):
    pixels = (sources.load("digits").test.x[:5] * 255).astype("uint8")
    x = pixels / np.float32(255)
    expected = keras.saving.load_model(trained / "model.keras")(x)

    assert run("export", trained, "--uint8", "--out", tmp_path / "served") == 0
    served = tf.saved_model.load(tmp_path / "served")
    (logits,) = served.signatures["serving_default"](tf.constant(pixels)).values()
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    assert b"".join(served.signatures["class_names"]()["class_names"].numpy()) == b"0123456789"

    assert (
        run("export", trained, "--format", "reusable", "--backbone", "--out", tmp_path / "b") == 0
    )
    assert kcm.layers.Reusable(tmp_path / "b")(x).shape == (5, 128)

    onnxruntime = pytest.importorskip("onnxruntime")
    assert run("export", trained, "--format", "onnx", "--out", tmp_path / "m.onnx") == 0
    (logits,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"image": x})
    np.testing.assert_allclose(logits, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("train --noise -1", "--noise must be a finite number of at least 0, got -1"),
        ("train --noise nan", "got nan"),
        ("train --num-samples 0", "--num-samples must"),
        ("train --data missing.npz", "missing.npz does not exist"),
        ("train --data moons --model small", "needs images"),
        ("train --train-size 99999", "only 1343"),
        ("train --strategy multi-worker", "TF_CONFIG"),
        ("compare --seeds 0", "--seeds must"),
        ("compare --seeds 99999999999", "above the limit"),
        ("compare --noise 0.1,-1", "--noise must be a finite number of at least 0, got -1"),
        ("compare --noise 0 --alpha 0", "nothing to compare"),
        ("compare --sampling antithetic --num-samples 3 4", "must be even, got 3"),
        ("compare --validation 0", "--validation above 0"),
        ("compare --model missing.keras", "missing.keras is missing"),
        ("train --gradient-samples 9", "--gradient-samples"),
        ("train --data moons --flip", "--flip needs images"),
        ("train --train-split a", "--train-split is for folders"),
        ("train --data sales.csv", "`kcm.compare`"),
        ("certify nowhere --failure-probability 2", "--failure-probability must"),
        ("train --keep-weights", "for your own model"),
        ("reproduce rates --epochs 3", "Leave --epochs out"),
        ("reproduce two-moons --data digits", "for the CIFAR experiments"),
        ("reproduce table1 --data digits", "32 x 32 colour images"),
        ("report nowhere", "has no numbers.json"),
        ("attack nowhere", "not a run folder"),
        ("attack nowhere --epsilon -1", "--epsilon must"),
        ("export nowhere --backbone", "--format reusable"),
    ],
)
def test_a_mistake_gets_one_line(args, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run(*args.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_bug_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr(epochs, "fit", lambda *_: np.ones(2) + np.ones(3))
    with pytest.raises(ValueError, match="broadcast"):
        run("train", *MOONS, "--out", tmp_path)


def test_every_training_option_has_its_flag():
    flags = vars(cli.parser().parse_args(["train"]))
    assert {name for name in OPTIONS if OPTIONS[name].group} == flags.keys() & OPTIONS.keys()
    assert all(flags[name] is None for name in flags.keys() & OPTIONS.keys())


@pytest.mark.slow
def test_the_real_command_prints_nothing_but_that_line(tmp_path):
    command = [shutil.which("keras-kcm", path=sysconfig.get_path("scripts")), "train"]
    command += ["--data", tmp_path / "a.npz"]
    done = python(*command, cwd=ROOT, env={"TF_CPP_MIN_LOG_LEVEL": "0"}, check=False)
    assert (done.returncode, len(done.stderr.splitlines()), done.stdout) == (1, 1, "")


@pytest.mark.parametrize(
    "command", ["train", "compare", "attack", "certify", "export", "reproduce", "report"]
)
def test_help_has_an_example_that_parses(command, capsys):
    with pytest.raises(SystemExit):
        run(command, "--help")
    example = capsys.readouterr().out.splitlines()[-1].split()
    assert cli.parser().parse_args(example[1:]).command.__name__.endswith(f".{command}")
