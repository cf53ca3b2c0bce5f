"""The full preset of `table1` against a PyTorch ResNet-34 with the same weights.

Usage: python -m tests.benchmarks.parity

A deep ReLU network amplifies rounding at this learning rate, so PyTorch in float64 is the
reference, and PyTorch in float32 shows how close float32 can come.
"""

import copy

import keras
import numpy as np
import torch

from keras_kcm.experiments import recipe, sweep
from keras_kcm.experiments.heads import Head
from keras_kcm.experiments.reproductions import table1
from tests.benchmarks import torch_baseline

BATCH, STEPS = 16, 3


def keras_model():
    settings = sweep.Candidate().applied_to(table1.settings_of(table1.PRESETS["full"], "cifar10"))
    settings = settings.with_defaults((32, 32, 3), 50_000)
    statistics = {"mean": settings.mean, "std": settings.std}
    model = recipe.build_model(settings, (32, 32, 3), 10, statistics)
    recipe.compile_for_training(model, settings, Head(10), steps_per_epoch=391)
    return model


def paired_layers(base, net):
    """Both networks create their layers in the same order; Keras's names record it."""
    kinds = {
        keras.layers.Conv2D: torch.nn.Conv2d,
        keras.layers.BatchNormalization: torch.nn.BatchNorm2d,
        keras.layers.Dense: torch.nn.Linear,
    }
    for ours, theirs in kinds.items():
        layers = [layer for layer in base.layers if isinstance(layer, ours)]
        layers.sort(key=lambda layer: (len(layer.name), layer.name))
        yield from zip(layers, [m for m in net.modules() if isinstance(m, theirs)], strict=True)


def paired_weights(base, net):
    """Each Keras variable, and a copy of its PyTorch twin in Keras's layout."""
    for layer, module in paired_layers(base, net):
        tensors = [t.detach().numpy() for t in module.state_dict().values() if t.ndim]
        for variable, value in zip(layer.weights, tensors, strict=True):
            yield variable, np.array(value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T)


def torch_logits(net, x):
    normalised = (x - [0.4914, 0.4822, 0.4465]) / [0.2023, 0.1994, 0.2010]
    dtype = next(net.parameters()).dtype
    return net(torch.tensor(normalised, dtype=dtype).permute(0, 3, 1, 2))


def distance(values, reference, origin=None):
    """Relative to the reference's norm, or to how far it has moved from `origin`."""
    flat = [np.concatenate(list(map(np.ravel, v))) for v in (values, reference, origin or [0])]
    return np.linalg.norm(flat[0] - flat[1]) / np.linalg.norm(flat[1] - flat[2])


def main():
    torch.manual_seed(0)
    model, single = keras_model(), torch_baseline.resnet34()
    double = copy.deepcopy(single).double()
    variables, start = zip(*paired_weights(model.base, single), strict=True)
    pairs = zip(variables, start, strict=True)
    spreads = [np.std(v.numpy()) / w.std() for v, w in pairs if w.ndim > 1]
    print(f"Spread of initial kernels over PyTorch's: {min(spreads):.2f} to {max(spreads):.2f}\n")
    for variable, value in zip(variables, start, strict=True):
        variable.assign(value)

    rng = np.random.default_rng(0)
    xs, ys = rng.random((STEPS, BATCH, 32, 32, 3), np.float32), rng.integers(0, 10, (STEPS, BATCH))
    print("| Relative distance from PyTorch in float64 | Keras | PyTorch, float32 |\n|---|---|---|")

    def row(name, ours, theirs, reference, origin=None):
        gaps = [f"{distance(values, reference, origin):.1e}" for values in (ours, theirs)]
        print(f"| {name} | {' | '.join(gaps)} |", flush=True)

    logits = [torch_logits(net.eval(), xs[0]).detach().numpy() for net in (single, double)]
    row("Logits", model(xs[0]).numpy(), *logits)

    optimizers = {net: torch_baseline.optimizer_for(net.train()) for net in (single, double)}
    for step, (x, y) in enumerate(zip(xs, ys, strict=True), 1):
        model.train_on_batch(x, y)
        for net, optimizer in optimizers.items():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(torch_logits(net, x), torch.tensor(y)).backward()
            optimizer.step()
        states = [[v.numpy() for v in variables]]
        states += [[w for _, w in paired_weights(model.base, net)] for net in optimizers]
        for name, trainable in ("Weights", True), ("Moving statistics", False):
            kept = [i for i, variable in enumerate(variables) if variable.trainable == trainable]
            parts = ([state[i] for i in kept] for state in (*states, start))
            row(f"{name} after step {step}, over their change", *parts)


if __name__ == "__main__":
    main()
