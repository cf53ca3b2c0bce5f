"""The full preset of `table1` against a PyTorch ResNet-34 with the same weights.

Usage: python -m tests.benchmarks.parity

At this learning rate a deep ReLU network amplifies float32's rounding until it would hide a wrong
recipe. So PyTorch in float64 is the reference, and both libraries also run in both precisions.
"""

import copy

import keras
import numpy as np
import torch

from keras_kcm import KCM
from keras_kcm._papers import table1
from keras_kcm._runs import recipe
from keras_kcm._runs.defaults import resolve
from keras_kcm._runs.task import Task
from tests.benchmarks import torch_baseline
from tests.helpers import by_the_recipe

BATCH, STEPS = 16, 3
KINDS = {
    keras.layers.Conv2D: torch.nn.Conv2d,
    keras.layers.BatchNormalization: torch.nn.BatchNorm2d,
    keras.layers.Dense: torch.nn.Linear,
}


def keras_model(dtype):
    options = table1.options_of(table1.PRESETS["full"], "cifar10") | {"rule": "erm"}
    settings = resolve(options, (32, 32, 3), 50_000)
    statistics = {"mean": settings.mean, "std": settings.std}
    model = by_the_recipe(settings, (32, 32, 3), 10, statistics)
    if dtype == "float64":
        model = KCM(in_float64(model.base))
    keras.config.set_floatx(dtype)  # For the loss.
    recipe.compile_for_training(model, settings, Task(10), steps_per_epoch=391)
    keras.config.set_floatx("float32")
    return model


def in_float64(base):
    """A twin, since the networks keep their first and last layers in float32 under any policy."""

    def widened(layer):
        return layer.from_config({**layer.get_config(), "dtype": "float64"})

    return keras.models.clone_model(base, keras.Input((32, 32, 3), dtype="float64"), widened)


def keras_variables(base):
    """By kind, then in the order of creation, which both networks share and the names record."""
    layers = sorted(base.layers, key=lambda layer: (len(layer.name), layer.name))
    layers = [layer for kind in KINDS for layer in layers if isinstance(layer, kind)]
    return [variable for layer in layers for variable in layer.weights]


def torch_weights(net):
    """Copies, in the order and the layout of `keras_variables`."""
    modules = [m for kind in KINDS.values() for m in net.modules() if isinstance(m, kind)]
    values = [t.detach().numpy() for m in modules for t in m.state_dict().values() if t.ndim]
    return [np.array(v.transpose(2, 3, 1, 0) if v.ndim == 4 else v.T) for v in values]


def rounded(constant):
    """Keras holds the normalisation and the learning rate in float32, whatever the dtype."""
    return np.float64(np.float32(constant))


def torch_logits(net, x):
    mean, std = np.array([[0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]])
    normalised = x * rounded(1 / std) - rounded(mean / std)
    dtype = next(net.parameters()).dtype
    return net(torch.tensor(normalised, dtype=dtype).permute(0, 3, 1, 2))


def distance(values, reference, origin=None):
    """Relative to the reference's norm, or to how far it has moved from `origin`."""
    flat = [np.concatenate(list(map(np.ravel, v))) for v in (values, reference, origin or [0])]
    return np.linalg.norm(flat[0] - flat[1]) / np.linalg.norm(flat[1] - flat[2])


def main():
    torch.manual_seed(0)
    single = torch_baseline.resnet34()
    nets = [single, copy.deepcopy(single).double()]
    models = [keras_model("float32"), keras_model("float64")]
    variables, start = keras_variables(models[0].base), torch_weights(single)
    pairs = zip(variables, start, strict=True)
    spreads = [np.std(v.numpy()) / w.std() for v, w in pairs if w.ndim > 1]
    print(f"Spread of initial kernels over PyTorch's: {min(spreads):.2f} to {max(spreads):.2f}\n")
    for model in models:
        for variable, value in zip(keras_variables(model.base), start, strict=True):
            variable.assign(value)

    rng = np.random.default_rng(0)
    xs, ys = rng.random((STEPS, BATCH, 32, 32, 3), np.float32), rng.integers(0, 10, (STEPS, BATCH))
    print(
        "| Distance from PyTorch in float64 | Keras, float32 | Keras, float64 | PyTorch, float32 |"
    )
    print("|---|---|---|---|")

    def row(name, values, origin=None):
        *others, reference = values
        gaps = [f"{distance(value, reference, origin):.1e}" for value in others]
        print(f"| {name} | {' | '.join(gaps)} |", flush=True)

    logits = [model(xs[0]).numpy() for model in models]
    row("Logits", logits + [torch_logits(net.eval(), xs[0]).detach().numpy() for net in nets])

    optimizers = {net: torch_baseline.optimizer_for(net.train()) for net in nets}
    for optimizer in optimizers.values():
        optimizer.param_groups[0]["lr"] = rounded(optimizer.param_groups[0]["lr"])
    for step, (x, y) in enumerate(zip(xs, ys, strict=True), 1):
        states = []
        for model in models:
            model.train_on_batch(x, y)
            states.append([v.numpy() for v in keras_variables(model.base)])
        for net, optimizer in optimizers.items():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(torch_logits(net, x), torch.tensor(y)).backward()
            optimizer.step()
            states.append(torch_weights(net))
        for name, trainable in ("Weights", True), ("Moving statistics", False):
            kept = [i for i, variable in enumerate(variables) if variable.trainable == trainable]
            *values, origin = ([state[i] for i in kept] for state in (*states, start))
            row(f"{name} after step {step}, over their change", values, origin)


if __name__ == "__main__":
    main()
