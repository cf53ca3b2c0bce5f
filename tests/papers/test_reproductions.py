"""Every reproduction at its smallest scale."""

import dataclasses
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import keras_kcm as kcm
from keras_kcm import cli
from keras_kcm._compare.candidates import Candidate
from keras_kcm._data import sources
from keras_kcm._papers import cat_dog, rates, spaces, table1, trade_off
from keras_kcm._papers.refitting import Refitter
from keras_kcm._papers.study import Study
from keras_kcm._reports.intervals import Interval
from keras_kcm._runs import epochs, recipe
from keras_kcm._runs.defaults import resolve
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm.applications import blocks, compact
from keras_kcm.robustness import accuracy, pgd
from tests.helpers import dense_net, sparse_loss


def reproduce(name, out, *options):
    command = ["reproduce", name, "--scale", "smoke", "--out", out, *options]
    assert cli.main(list(map(str, command))) == 0
    assert "data:image/png" in (out / "report.html").read_text("utf-8")
    return json.loads((out / "numbers.json").read_text())


@pytest.fixture(scope="module")
def cifar(tmp_path_factory):
    path, y = tmp_path_factory.mktemp("data") / "cifar.npz", np.arange(200) % 10
    x = np.random.default_rng(0).integers(0, 25, (200, 32, 32, 3)) + 25 * y[:, None, None, None]
    np.savez(path, x_train=x, y_train=y, x_test=x[:40], y_test=y[:40])
    return path


@pytest.fixture
def shallow(monkeypatch):
    """One block in place of `small`'s six, whose tracing would take most of a test's time."""

    def body(x, num_classes, synchronized):
        x = blocks.norm_relu(blocks.conv(x, 16, size=2, stride=2), synchronized)
        return blocks.pooled_logits(x, num_classes)

    monkeypatch.setattr(compact, "_residual_body", body)


def compile_only(is_compiled, monkeypatch):
    """XLA takes seconds for each model, so those whose parts another one has do without it."""
    compile_, function = Refitter._compile, tf.function

    def without_xla(*args, **options):
        return function(*args, **options | {"jit_compile": False})

    def chosen(fitter, model):
        with monkeypatch.context() as patch:
            patch.setattr(tf, "function", function if is_compiled(model) else without_xla)
            compile_(fitter, model)

    monkeypatch.setattr(Refitter, "_compile", chosen)


def test_a_refit_equals_a_fresh_fit_in_keras():
    def build(seed):
        model = kcm.KCM(dense_net(2, 1, seed=seed))
        model.compile(keras.optimizers.Adam(0.1), "mse")
        return model

    x = np.random.default_rng(0).normal(size=(10, 2)).astype("float32")
    fitter, fresh = Refitter(build), build(1)
    for seed in (0, 1):
        list(fitter.fit(seed, x, x[:, 0], batch_size=10, stages=2, steps=3))
    fresh.fit(x, x[:, 0], batch_size=10, epochs=6, verbose=0)
    np.testing.assert_allclose(fitter.predict(x), fresh(x)[:, 0], atol=1e-4)


@pytest.mark.slow
def test_two_moons_resumes_to_the_same_numbers(tmp_path, capsys, monkeypatch):
    compile_only(lambda model: model.noise and model.mixup, monkeypatch)
    numbers = reproduce("two-moons", tmp_path)
    assert [row["rule"] for row in numbers["rows"]] == ["erm", "kcm", "mixup", "mixup+kcm"]
    assert min(min(row["test"]) for row in numbers["rows"]) > 0.75
    (tmp_path / "steps/kcm-h0.1-n8/seed-1.json").unlink()
    assert reproduce("two-moons", tmp_path) == numbers

    page = (tmp_path / "report.html").read_bytes()
    (tmp_path / "report.html").unlink()
    assert cli.main(["report", str(tmp_path)]) == 0
    assert (tmp_path / "report.html").read_bytes() == page

    for command, message in [
        ("reproduce two-moons --scale reduced", "scale was smoke, now reduced"),
        ("compare --data moons", "holds the results of two-moons"),
    ]:
        assert cli.main([*command.split(), "--out", str(tmp_path)]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_cat_dog_keeps_the_best_epoch(cifar, tmp_path):
    numbers = reproduce("cat-dog", tmp_path, "--data", cifar)
    data = cat_dog._cats_and_dogs(sources.load(str(cifar)))
    assert set((data.train.x[:, 0, 0, 0] // 25)[data.train.y == 1]) == {5}
    held_out = data.train.take(slice(20)).hold_out(0.2)[1]
    row = numbers["rows"][-1]
    model = keras.saving.load_model(tmp_path / row["runs"][0] / "model.keras")
    assert model.mixup.mix == "labels"
    hinge = np.maximum(0, 1 - (2 * held_out.y - 1) * model(held_out.inputs()).numpy()[:, 0]).mean()
    losses = [epoch["validation_loss"] for epoch in row["histories"][0]]
    assert hinge == pytest.approx(min(losses), rel=1e-4)
    assert len(losses) == min(np.argmin(losses) + 2, 3)


@pytest.mark.slow
def test_table2_trains_table1_and_attacks_it(cifar, shallow, tmp_path, monkeypatch):
    moves, test = [], sources.load(str(cifar)).test.take(slice(None, None, 5))

    def watched(model, x, *args, **options):
        attacked = pgd(model, x, *args, **options)
        moves.append(attacked - x)
        return attacked

    monkeypatch.setattr(kcm.robustness, "pgd", watched)
    attacked = reproduce("table2", tmp_path, "--data", cifar)["tables"]["CIFAR-10"]
    table = json.loads((tmp_path / "table1/numbers.json").read_text())["tables"]["CIFAR-10"]
    assert table["rows"][1]["noise"] == max(table["trials"], key=lambda trial: trial[1])[0]
    for trained, row in zip(table["rows"], attacked["rows"], strict=True):
        epochs = [epoch["test_accuracy"] for epoch in trained["histories"][0]]
        assert trained["test"] == epochs[-1:]
        for scores in row["scores"][0].values():
            assert ("black_fgsm" in scores) == (row["rule"] != "erm")
        folder = RunFolder(tmp_path / "table1/cifar10" / trained["runs"][0])
        assert row["scores"][0]["pixels"]["clean"] == accuracy(
            folder.load_model(), test.inputs(), test.y
        )
    last = folder.load_model()
    np.testing.assert_allclose(last.noise.scale, 0.1 * np.array([0.2023, 0.1994, 0.2010]))
    assert (last.smoothed.num_samples, last.mixup.alpha) == (2, 1)
    # Each unit's budget reaches the attack, which spends all of it.
    budgets = {round(float(np.abs(moved).max()), 4) for moved in moves}
    assert len(moves) == 10 and budgets == {0.031, round(0.031 * 0.2023, 4)}
    page = (tmp_path / "table1/report.html").read_text("utf-8")
    assert "96.39" in page and "not reproduced at full scale" in page


@pytest.mark.slow
def test_trade_off_scores_the_models_that_it_names(cifar, shallow, tmp_path):
    numbers = reproduce("trade-off", tmp_path, "--data", cifar, "--epochs", 1)
    test = sources.load(str(cifar)).test.take(slice(20))
    rows = {row["label"]: row["scores"][0]["test"] for row in numbers["tables"]["CIFAR-10"]["rows"]}
    erm = RunFolder(tmp_path / "cifar10/erm/seed-0").load_model()
    views = kcm.noise.Compose(kcm.noise.Flip(), kcm.noise.Shift(1))
    models = {"ERM": erm, "Views": kcm.KCM(erm.base, views, inference_samples=6)}
    for scale in (0.02, 0.08):
        noisy = RunFolder(tmp_path / f"cifar10/kcm-h{scale}-n1/seed-0").load_model()
        assert noisy.noise == kcm.noise.Gaussian(scale)
        layer = keras.Sequential([keras.layers.GaussianNoise(scale), noisy.base])
        models |= {f"KCM at {scale}": noisy, f"GaussianNoise layer at {scale}": layer}
    for label, model in models.items():
        loss = sparse_loss()(test.y, model(test.inputs()))
        # Its own row is the only one that has this loss.
        expected = pytest.approx(float(loss), rel=5e-6)
        assert [name for name in models if rows[name]["log_loss"][0] == expected] == [label]


def test_the_rival_is_read_at_equal_clean_accuracy():
    def row(setting, scale, clean, corrupted):
        seeds = [{"score": [clean + d], "corrupted": [corrupted + d]} for d in (0, 0.01)]
        scores = [{"test": own | {"attacked": [0.3 - own["corrupted"][0] / 4]}} for own in seeds]
        costs = {"training_cost": 1, "inference_passes": 1, "test": []}
        return {
            "label": f"{setting} {scale}",
            "setting": setting,
            "noise": scale,
            "scores": scores,
        } | costs

    rows = [row("ERM", 0, 0.9, 0.6), row("KCM", 1, 0.85, 0.72), row("KCM", 2, 0.6, 0.5)]
    rows += [row(trade_off.LAYER, 1, 0.8, 0.7), row(trade_off.LAYER, 2, 0.7, 0.6)]
    scoring = {"metric": "accuracy", "sign": 1, "corruptions": [], "attack": "PGD"}
    numbers = {"settings": {"epochs": 1, "corrupted": 1}, "model": "", "seeds": [0, 1]}
    numbers |= {"versions": {}, "tables": {"CIFAR-10": {"scoring": scoring, "rows": rows}}}
    lines = [line.split() for line in str(trade_off.page(numbers)).splitlines()]
    # Halfway from ERM to its first scale, the layer has 65%. It never comes down to 60% clean.
    assert ["KCM", "1", "+7.0", "+/-", "0.0", "-1.8", "+/-", "0.0"] in lines
    assert ["KCM", "2", "-", "-"] in lines


@pytest.mark.parametrize(
    ("mean", "margin", "reading"),
    [
        (3, 1, "reproduces"),
        (0.5, 0.2, "reproduces, but smaller"),
        (0.4, 0.5, "does not reproduce"),
        (-2, 1, "does not reproduce"),
        (-0.2, 1.5, "too small to resolve"),
        (3, None, "one seed: unknown"),
    ],
)
def test_a_gain_is_read_beside_the_papers(mean, margin, reading):
    assert Interval(mean, margin).beside_a_claim(1) == reading


@pytest.mark.parametrize(("name", "draws"), [("CIFAR-10", 5), ("CIFAR-100", 1)])
def test_the_papers_figure_stands_beside_its_own_setting(name, draws):
    rows = [Candidate(*values).describe() for values in [(), (0.01, 1), (None, None, 1.0)]]
    rows += [Candidate(h, n, 1.0).describe() for h, n in [(0.1, draws), (0.01, 1), (0.01, 5)]]
    found = table1.as_in_the_paper(name, rows)["mixup+kcm"]
    assert (found["noise"], found["num_samples"]) == (0.01, draws)


def test_one_draw_trains_on_what_a_gaussian_noise_layer_gives():
    x, passing = np.zeros((200, 50), "float32"), keras.Sequential([keras.layers.Identity()])
    layers = kcm.KCM(passing, 0.08), keras.layers.GaussianNoise(0.08)
    ours, theirs = (np.asarray(layer(x, training=True)) for layer in layers)
    assert stats.ks_2samp(ours.ravel(), theirs.ravel()).pvalue > 0.001
    assert abs(np.corrcoef(ours[::2].ravel(), ours[1::2].ravel())[0, 1]) < 4 / np.sqrt(5000)


def test_a_stored_study_keeps_its_preset(tmp_path):
    stored = {"format_version": 1, "name": "table1", "scale": "reduced", "epochs": 30}
    (tmp_path / "study.json").write_text(json.dumps(stored | {"train_size": 4000}))
    preset = Study.of("table1", table1.PRESETS, tmp_path, None, {}).preset
    assert (preset.epochs, preset.train_size, preset.last_epochs) == (30, 4000, 10)


def test_a_run_is_scored_by_its_last_ten_epochs():
    preset = table1.Preset(epochs=30, evaluate_every=10)
    settings = resolve(table1.options_of(preset, ""), (32, 32, 3), 2000)
    scored = [epoch for epoch in range(1, 31) if epochs.is_tested_after(settings, epoch)]
    assert scored == [10, 20, *range(21, 31)]
    history = [{"test_accuracy": epoch**2} if epoch in scored else {} for epoch in range(1, 31)]
    assert table1.score(history, preset.last_epochs) == (25**2 + 26**2) / 2


def test_the_full_preset_is_the_authors_recipe():
    settings = resolve(table1.options_of(table1.PRESETS["full"], ""), (32, 32, 3), 50_000)
    expected = {"model": "resnet34", "optimizer": "sgd", "learning_rate": 0.1, "pad": 4}
    expected |= {"weight_decay": 1e-4, "batch_size": 128, "epochs": 200, "validation": 0}
    assert expected.items() <= dataclasses.asdict(settings).items()
    schedule = recipe.optimizer(settings, 391).get_config()
    assert schedule["learning_rate"]["config"]["boundaries"] == [100 * 391 - 1, 150 * 391 - 1]


@pytest.mark.slow
def test_smoothing_nets(tmp_path, monkeypatch):
    def is_compiled(model):
        """The linear example, and the network with Laplace noise and decay."""
        noise = getattr(model.base.layers[0], "noise", None)
        is_fullest = isinstance(noise, kcm.noise.Laplace) and model.optimizer.weight_decay
        return is_fullest or isinstance(model.optimizer, keras.optimizers.SGD)

    compile_only(is_compiled, monkeypatch)
    numbers = reproduce("smoothing-nets", tmp_path)
    variance = np.var(numbers["examples"]["circle"]["truth"])
    assert len(numbers["cells"]) == 12
    assert all(cell["error"][0] < variance for cell in numbers["cells"] if cell["size"] == 50)
    for case in numbers["ridge"]:
        np.testing.assert_allclose(case["trained"], case["ridge"], atol=0.03)
    assert numbers["ridge"][1]["ridge"][0] < 0.6 * numbers["ridge"][0]["ridge"][0]


@pytest.mark.slow
def test_rates(tmp_path):
    curves = reproduce("rates", tmp_path)["curves"]
    assert {curve["family"] for curve in curves} == {"gaussian", "polynomial", "tensor"}
    assert all(np.mean(curve["errors"][1]) < np.mean(curve["errors"][0]) for curve in curves)
    assert rates._slope([10, 1000], [1, 0.1]) == pytest.approx(-0.5)


def test_the_spaces_have_their_dimensions():
    rng = np.random.default_rng(0)
    for space, dimension in spaces.DIMENSIONS.items():
        assert np.linalg.matrix_rank(spaces.draw(space, 100, rng)[0]) == dimension
    np.testing.assert_allclose(np.linalg.norm(spaces.draw("sphere", 9, rng)[0], axis=1), 0.5)
